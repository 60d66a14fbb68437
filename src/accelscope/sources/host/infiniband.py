"""Bytes through InfiniBand and RoCE ports, which bypass the network interfaces' counters."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from accelscope.model.metrics import Labels, Metric, Point, counter
from accelscope.model.readings import HostReading
from accelscope.sources.host.probe import Probe, as_label, read_int

RECEIVED = counter("host_infiniband_receive_bytes_total", "Bytes received.", "adapter", "port")
SENT = counter("host_infiniband_transmit_bytes_total", "Bytes sent.", "adapter", "port")

_FILES = {"port_rcv_data": RECEIVED, "port_xmit_data": SENT}
_BYTES_PER_COUNT = 4  # the specification counts data in 32-bit words
_SATURATED = (2**32 - 1, 2**64 - 1)  # these counters stop at their limit instead of wrapping


def discover(sysfs: Path, period_seconds: float) -> Iterator[Probe]:
    for folder in sorted(sysfs.glob("class/infiniband/*/ports/*/counters")):
        labels = as_label(folder.parents[2].name), as_label(folder.parent.name)
        for name, metric in _FILES.items():
            read = partial(_read, folder / name, metric, labels)
            yield Probe("/".join(("infiniband", *labels, name)), read, period_seconds, True)


def _read(path: Path, metric: Metric, labels: Labels) -> HostReading:
    words = read_int(path)
    if words in _SATURATED:
        raise ValueError("the counter is stuck at its limit")
    if words < 0:
        raise ValueError("the counter is negative")
    return HostReading([Point(metric, labels, words * _BYTES_PER_COUNT)])
