"""What the agent and its NVML child say to each other.

The orders go in the child's one argument, as JSON. Its messages come back on its standard output,
each as MessagePack after a four-byte length.
"""

import struct

from msgspec import Struct

from accelscope.model.readings import DeviceReading, Identity
from accelscope.model.selection import DeviceSelection

LENGTH = struct.Struct("!I")


class Orders(Struct, frozen=True):
    interval_seconds: float
    selection: DeviceSelection


class Started(Struct, frozen=True, tag=True):
    count: int
    driver_version: str


class Failed(Struct, frozen=True, tag=True):
    """The driver is of no use in this process, which ends."""

    reason: str
    absent: bool = False  # there is nothing to read, rather than something broken


class Polled(Struct, frozen=True, tag=True):
    reading: DeviceReading
    energy_counter_joules: float | None  # since the driver was loaded
    poll_seconds: float
    call_seconds: dict[str, list[float]]


class Excluded(Struct, frozen=True, tag=True):
    index: int
    uuid: str  # empty if the index alone decided


class Unreachable(Struct, frozen=True, tag=True):
    index: int
    identity: Identity | None  # None if it has never answered
    reason: str


Message = Started | Failed | Polled | Excluded | Unreachable
