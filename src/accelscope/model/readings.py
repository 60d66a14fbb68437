"""What sources hand to the store. Nothing here changes after it is handed over."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from accelscope.model.metrics import Labels, Metric, Point

TICK_SECONDS = 1.0
"""Every device reports at least this often, whatever the interval: the driver buffers 2.4 s."""

SILENCE_SECONDS = 3.5
"""How overdue a reading may be before its values are withheld."""

PowerMethod = Literal["buffer", "instant", "average", "unspecified"]
Status = Literal["ok", "hung", "lost", "unavailable", "ended"]


def longest_hold_seconds(usual_spacing_seconds: float) -> float:
    """How long a reading stands for the time after it. A longer gap is missed time."""
    return max(2.5, 3 * usual_spacing_seconds)


@dataclass(frozen=True, slots=True)
class Trace:
    """A sensor's readings since its previous trace. A NaN marks the start of unknown time."""

    times_us: Sequence[int]
    """Microseconds on a clock that is never set."""
    values: Sequence[float]
    max_hold_seconds: float = math.inf
    continues: bool = True
    """False when readings were lost since the previous trace, however short the gap."""


@dataclass(frozen=True, slots=True)
class Identity:
    kind: str
    index: int
    uuid: str
    source: str
    model: str = ""
    pci_bus_id: str = ""
    driver_version: str = ""


def substitute_uuid(index: int, pci_bus_id: str = "") -> str:
    """The `uuid` label of a device that has none."""
    return f"pci-{pci_bus_id}" if pci_bus_id else f"index-{index}"


@dataclass(frozen=True, slots=True)
class Gauges:
    """One reading of all signals, keyed as `device_metrics.SIGNALS` is."""

    values: Mapping[str, float]
    missing: Mapping[str, str] = field(default_factory=dict)


def memory_signals(used_bytes: float, total_bytes: float) -> dict[str, float]:
    signals = {"memory_used_bytes": used_bytes, "memory_total_bytes": total_bytes}
    if total_bytes > 0:
        signals["memory_utilization"] = 100 * used_bytes / total_bytes
    return signals


@dataclass(frozen=True, slots=True)
class DeviceReading:
    identity: Identity
    gauges: Gauges | None = None
    """`None` between intervals: the previous gauges stand."""
    energy_joules: float | None = None
    """Used since the previous reading."""
    power: Trace | None = None
    power_method: PowerMethod | None = None
    utilization_percent: Trace | None = None


@dataclass(frozen=True, slots=True)
class HostReading:
    """What one probe of the host found. It replaces the same probe's previous reading."""

    points: Sequence[Point] = ()
    state: Mapping[str, float] = field(default_factory=dict)
    """Fields of the host's state. Where probes give the same field, the greatest counts."""
    missing: Mapping[str, str] = field(default_factory=dict)
    traces: Mapping[Metric, Trace] = field(default_factory=dict)


class Sink(Protocol):
    """Where a source delivers. Call it only on the event loop."""

    def put_device(self, reading: DeviceReading) -> None: ...

    def device_down(self, identity: Identity, status: Status, reason: str) -> None: ...

    def put_host(self, probe: str, reading: HostReading, next_in_seconds: float) -> None: ...

    def source_status(self, name: str, failure: str | None) -> None:
        """Say whether the source works. The first call also says that its first poll is done."""

    def observe(self, metric: Metric, labels: Labels, values: Sequence[float]) -> None: ...

    def increase(self, metric: Metric, labels: Labels, amount: float) -> None: ...
