"""Pressure stall information: time that tasks spent waiting for CPU, memory or I/O."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from accelscope.model.metrics import Point, counter
from accelscope.model.readings import HostReading
from accelscope.sources.host.probe import Probe, read_text

WAITING = counter(
    "host_pressure_waiting_seconds_total", "Time in which some task waited for it.", "resource"
)
STALLED = counter(
    "host_pressure_stalled_seconds_total", "Time in which every task waited for it.", "resource"
)


def discover(procfs: Path, period_seconds: float) -> Iterator[Probe]:
    for resource in ("cpu", "io", "memory"):
        path = procfs / "pressure" / resource
        if path.exists():
            yield Probe(f"pressure/{resource}", partial(_read, path), period_seconds)


def _read(path: Path) -> HostReading:
    points = []
    for line in read_text(path).splitlines():
        metric = STALLED if line.startswith("full") else WAITING
        if (metric, path.name) != (STALLED, "cpu"):  # undefined for the whole system, and always 0
            points.append(Point(metric, (path.name,), int(line.rpartition("total=")[2]) / 1e6))
    return HostReading(points)
