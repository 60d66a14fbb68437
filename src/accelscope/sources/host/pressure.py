"""Pressure stall information: time that tasks spent waiting for CPU, memory or I/O."""

import re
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
    totals = dict(
        re.findall(r"^(some|full) .* total=([0-9]{1,20})$", read_text(path), re.MULTILINE)
    )
    if "some" not in totals:
        raise ValueError("no total in the file")
    points = [Point(WAITING, (path.name,), int(totals["some"]) / 1e6)]
    if "full" in totals and path.name != "cpu":  # undefined for the whole system, and always 0
        points.append(Point(STALLED, (path.name,), int(totals["full"]) / 1e6))
    return HostReading(points)
