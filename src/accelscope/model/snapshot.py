"""The state of a machine at one moment, as the API and the JSON route give it."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from accelscope.model.workloads import ProcessSnapshot, WorkloadSnapshot


@dataclass(frozen=True, slots=True)
class HardwareUtilizationState:
    """Six readings of one device. `None` means unknown, never zero."""

    gpu_utilization: float | None = None
    """Percent of time with a kernel running."""
    memory_utilization: float | None = None
    """Percent of memory capacity in use."""
    tensor_core_utilization: float | None = None
    """Percent of time with a tensor operation running."""
    bandwidth_utilization: float | None = None
    """Memory traffic, in percent of the peak."""
    temperature: float | None = None
    """Degrees Celsius at the die."""
    power_consumption: float | None = None
    """Watts: the newest instantaneous reading."""


STATE_FIELDS = tuple(each.name for each in fields(HardwareUtilizationState))


@dataclass(frozen=True, slots=True)
class TPUTopology:
    """The slice that a TPU host is part of. `None` means unknown."""

    num_chips: int | None = None
    chips_per_host: int | None = None
    num_hosts: int | None = None
    interconnect_bandwidth: float | None = None
    """One chip's, in GB/s over all links and in both directions. It is nominal, not measured."""


@dataclass(frozen=True, slots=True)
class DeviceSnapshot:
    kind: str
    index: int
    uuid: str
    model: str
    status: str
    state: HardwareUtilizationState
    missing: dict[str, str]
    """For each field of `state` that is `None`, the reason."""
    workloads: tuple[WorkloadSnapshot, ...] = ()
    """Its holders now."""
    processes: tuple[ProcessSnapshot, ...] | None = None
    """`None` unless `workloads.processes` is set."""


@dataclass(frozen=True, slots=True)
class HostSnapshot:
    state: HardwareUtilizationState
    missing: dict[str, str]


@dataclass(frozen=True, slots=True)
class SourceSnapshot:
    up: bool
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    timestamp: float
    """Seconds since the Unix epoch."""
    devices: tuple[DeviceSnapshot, ...]
    host: HostSnapshot
    tpu_topology: TPUTopology | None = None
    sources: dict[str, SourceSnapshot] = field(default_factory=dict)
    """Tells a machine with no GPU from one whose driver fails."""

    def to_dict(self) -> dict[str, Any]:
        """The form that `/api/v1/snapshot` serves."""
        return asdict(self, dict_factory=_with_lists)


def _with_lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in items}
