"""The fields that have labels of their own, and may have several series on one GPU."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

from accelscope.config.schema import Dcgm
from accelscope.model.metrics import Labels
from accelscope.store.view import DeviceView

Parts = list[tuple[Labels, float]]
"""Labels as name, value, name..."""
Split = Callable[[DeviceView, Dcgm], Parts]

_XID_MEANINGS = {
    0: "No Error",
    13: "A program caused an exception in the graphics engine",
    31: "A program used an invalid memory address",
    32: "The command stream was corrupt",
    43: "A program's fault stopped its work",
    45: "Work was cancelled after an earlier error or a kill",
    48: "An uncorrectable memory error",
    61: "A microcontroller gave a warning",
    62: "A microcontroller halted",
    63: "A memory row or page was marked for replacement",
    64: "A memory row or page could not be marked for replacement",
    68: "The video decoder failed",
    74: "An NVLink failed",
    79: "The GPU is off the bus",
    92: "Corrected memory errors are frequent",
    94: "A memory error, confined to one program",
    95: "A memory error that could not be confined",
    109: "A context switch timed out",
    119: "The GSP firmware did not answer",
    120: "The GSP firmware failed",
    140: "A memory error that the driver could not recover from",
    154: "The driver advises a recovery action",
}
_CLOCK_EVENTS = (  # by bit
    *("gpu_idle", "clocks_setting", "power_cap", "hw_slowdown", "sync_boost", "sw_thermal"),
    *("hw_thermal", "hw_power_brake", "display_clocks"),
)
_PEER_STATUSES = (  # by nvmlGpuP2PStatus_t
    *("OK", "ChipsetNotSupported", "GPUNotSupported", "TopologyNotSupported"),
    *("DisabledByRegKey", "NotSupported", "Unknown"),
)


def last_xid(gpu: DeviceView, settings: Dcgm) -> Parts:
    """It outlasts the GPU's readings, since the worst errors are those that end them."""
    if not (gpu.xids or gpu.watches_xids):
        return []
    code = gpu.xids[-1][1] if gpu.xids else 0
    return [(("err_code", str(code), "err_msg", _XID_MEANINGS.get(code, f"Xid {code}")), code)]


def xid_counts(gpu: DeviceView, settings: Dcgm) -> Parts:
    since = time.monotonic() - settings.xid_window
    counts = Counter(str(code) for at, code in gpu.xids if at >= since)
    if not (counts or gpu.watches_xids):
        return []
    return _within(settings.xid_window, "xid", dict(counts))


def clock_events(gpu: DeviceView, settings: Dcgm) -> Parts:
    if "clock_events" not in gpu.whole.values:
        return []
    bits = _parts_of(gpu, "clock_events")
    counts = {_CLOCK_EVENTS[bit]: count for bit, count in bits if bit < len(_CLOCK_EVENTS)}
    return _within(settings.clock_events_window, "clock_event", counts)


def peers(gpu: DeviceView, settings: Dcgm) -> Parts:
    last = len(_PEER_STATUSES) - 1
    return [
        (("peer_gpu", str(peer), "link_status", _PEER_STATUSES[min(int(status), last)]), status)
        for peer, status in _parts_of(gpu, "peer_status")
    ]


def _within(window_seconds: float, label: str, counts: dict[str, float]) -> Parts:
    window = "window_size_in_ms", str(round(1000 * window_seconds))
    return [((*window, label, key), count) for key, count in counts.items()] or [(window, 0)]


def _parts_of(gpu: DeviceView, signal: str) -> Iterator[tuple[int, float]]:
    for key, value in gpu.whole.values.items():
        name, _, part = key.partition("/")
        if name == signal and part:
            yield int(part), value
