"""Words a diagnosis as plain text, which can be pasted into a bug report."""

from collections.abc import Iterator
from itertools import groupby

from accelscope.model.diagnosis import Diagnosis, Problem, SignalDiagnosis


def lines(found: Diagnosis) -> Iterator[str]:
    remedies: list[str] = []

    def explain(problem: Problem) -> str:
        if problem.remedy is None:
            return problem.detail
        if problem.remedy not in remedies:
            remedies.append(problem.remedy)
        return f"{problem.detail} [{remedies.index(problem.remedy) + 1}]"

    def table(signals: list[SignalDiagnosis]) -> Iterator[str]:
        """A line for each metric's values, and one for each reason that some are missing."""
        width = max((len(each.signal) for each in signals), default=0)
        for (name, problem), group in groupby(signals, lambda each: (each.signal, each.problem)):
            text = f"missing: {explain(problem)}" if problem else ", ".join(map(_value, group))
            yield f"  {name:{width}}  {text}"

    for name, source in found.sources.items():
        yield ""
        yield f"Source {name}: {'up' if source.up else 'down'}"
        for part, problem in source.problems.items():
            yield f"  {'' if part == 'all' else f'{part}: '}{explain(problem)}"
    for it in found.devices:
        yield ""
        yield f"{it.kind} {it.index}: {it.status}{f': {explain(it.problem)}' if it.problem else ''}"
        driver = it.driver_version and f"driver {it.driver_version}"
        yield "  " + ", ".join(filter(None, (it.model, it.uuid, it.pci_bus_id, driver)))
        yield from table(it.signals)
    yield ""
    yield "host"
    yield from table(found.host)
    if remedies:
        yield ""
        yield "Remedies"
        for number, remedy in enumerate(remedies, 1):
            yield f"  [{number}] {remedy}"


def _value(signal: SignalDiagnosis) -> str:
    assert signal.value is not None
    number = f"{signal.value:.0f}" if abs(signal.value) >= 1000 else f"{signal.value:.4g}"
    if signal.signal.endswith("_info"):
        return " ".join(signal.labels.values())
    return f"{' '.join(signal.labels.values())}: {number}" if signal.labels else number
