"""Each signal's value, or why it is missing: what `accelscope doctor` shows."""

from dataclasses import dataclass

from accelscope.model.reasons import ASLEEP, NO_KERNEL_LOG, classify


@dataclass(frozen=True, slots=True)
class Problem:
    reason: str
    """One of a bounded set, as in the metrics' `reason` labels."""
    detail: str
    remedy: str | None

    @classmethod
    def of(cls, text: str) -> "Problem":
        row = classify(text)
        return cls(row.code, text, row.remedy or None)


@dataclass(frozen=True, slots=True)
class SignalDiagnosis:
    signal: str
    """The metric's name, without the prefix."""
    labels: dict[str, str]
    value: float | None
    problem: Problem | None = None


@dataclass(frozen=True, slots=True)
class DeviceDiagnosis:
    kind: str
    index: int
    uuid: str
    source: str
    model: str
    pci_bus_id: str
    driver_version: str
    minor: int | None
    status: str
    problem: Problem | None
    signals: list[SignalDiagnosis]


@dataclass(frozen=True, slots=True)
class SourceDiagnosis:
    up: bool
    problems: dict[str, Problem]
    """By the part that is missing. `all` is the whole source."""


@dataclass(frozen=True, slots=True)
class Diagnosis:
    sources: dict[str, SourceDiagnosis]
    devices: list[DeviceDiagnosis]
    host: list[SignalDiagnosis]

    @property
    def is_healthy(self) -> bool:
        """Whether everything answers. A signal that a card lacks is no fault."""
        failing = [p for s in self.sources.values() for p in s.problems.values()]
        failing += filter(None, (device.problem for device in self.devices))
        return all(problem.reason in (ASLEEP.code, NO_KERNEL_LOG.code) for problem in failing)
