"""The unit in which the host is read, so that one slow file costs only its own reading."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from accelscope.model.readings import HostReading


@dataclass(frozen=True, slots=True)
class Probe:
    name: str
    read: Callable[[], HostReading]
    """Runs on a worker thread, never twice at once. Raises OSError or ValueError."""
    period_seconds: float
    disturbs: bool = False
    """The read talks to a device, so the slower it is, the more rarely it is done."""


def read_text(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return file.read(4096).decode(errors="replace").strip()


def read_int(path: Path) -> int:
    return int(read_text(path))


def read_optional(path: Path) -> str:
    try:
        return read_text(path)
    except OSError:
        return ""
