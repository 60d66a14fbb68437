"""Each missing signal with its reason, and the sources whose absence is a fault."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from accelscope.model import reasons
from accelscope.model.diagnosis import Diagnosis, Problem, SignalDiagnosis
from accelscope.web.status.health import Finding

# A host may have no accelerator, and an administrator may pause the agent.
_NO_FAULT = {
    each.code
    for each in (
        *(reasons.NO_LIBRARY, reasons.NOT_LOADED, reasons.NO_GPU, reasons.TPU_NO_CHIPS),
        *(reasons.PAUSED, reasons.ASLEEP, reasons.STARTING, reasons.NO_KERNEL_LOG),
    )
}
_MAY_BE_DOWN = ("replay", "xla")  # a log ends, and a folder need not exist before a capture
_OF_DEVICES = ("nvml", "tpu")


def source_faults(diagnosis: Diagnosis) -> list[dict[str, Any]]:
    """They include a GPU that was never opened, and so is not among the devices."""
    return [
        _fault(name, part, problem)
        for name, source in diagnosis.sources.items()
        for part, problem in source.problems.items()
        if problem.reason not in _NO_FAULT and name not in _MAY_BE_DOWN
    ]


def _fault(source: str, part: str, problem: Problem) -> dict[str, Any]:
    hides_devices = source in _OF_DEVICES and (part == "all" or part.startswith("gpu"))
    return {
        "subject": f"Source {source}" if part == "all" else f"Source {source}, {part}",
        "finding": Finding(
            "critical" if hides_devices else "warning", problem.detail, problem.remedy
        ),
    }


def by_reason(diagnosis: Diagnosis) -> list[dict[str, Any]]:
    """Devices that lack the same signals for the same reason share an entry."""
    lacking: defaultdict[tuple[Problem, str], list[str]] = defaultdict(list)
    for subject, signal, problem in _gaps(diagnosis):
        lacking[problem, subject].append(signal)
    subjects: defaultdict[tuple[Problem, tuple[str, ...]], list[str]] = defaultdict(list)
    for (problem, subject), signals in lacking.items():
        subjects[problem, tuple(filter(None, dict.fromkeys(signals)))].append(subject)
    return [
        {"subjects": names, "signals": signals, "detail": problem.detail, "remedy": problem.remedy}
        for (problem, signals), names in subjects.items()
    ]


def _gaps(diagnosis: Diagnosis) -> Iterator[tuple[str, str, Problem]]:
    """The subject, the signal, which is empty for all of them, and the reason."""
    for name, source in diagnosis.sources.items():
        for part, problem in source.problems.items():
            yield f"Source {name}", "" if part == "all" else part, problem
    for device in diagnosis.devices:
        subject = f"{device.kind.upper()} {device.index}"
        if device.problem is not None:
            yield subject, "", device.problem
        yield from ((subject, _name(each), each.problem) for each in device.signals if each.problem)
    if "host" in diagnosis.sources:
        yield from (("Host", each.signal, each.problem) for each in diagnosis.host if each.problem)


def _name(signal: SignalDiagnosis) -> str:
    labels = ",".join(f"{name}={value}" for name, value in signal.labels.items())
    return f"{signal.signal}{{{labels}}}" if labels else signal.signal
