"""A device's name and peaks, from what its plane says about it."""

from collections.abc import Mapping
from typing import NamedTuple

from accelscope.model.tpu_generations import GENERATIONS
from accelscope.xla.figures import plausible
from accelscope.xla.roofline import Peaks


class Chip(NamedTuple):
    name: str
    peaks: Peaks = Peaks()
    note: str = ""


class _Architecture(NamedTuple):
    name: str
    flops_per_core_cycle: int  # dense, 16 bits, on the matrix units
    least_bytes_per_second: float = 0


# By vendor and compute capability. The rates are those that xprof takes from the makers' papers.
_GPUS = {
    ("Nvidia", 7, 0): _Architecture("NVIDIA Volta", 1024),
    ("Nvidia", 7, 5): _Architecture("NVIDIA Turing", 1024),
    ("Nvidia", 8, 0): _Architecture("NVIDIA Ampere", 2048),
    ("Nvidia", 8, 6): _Architecture("NVIDIA Ampere", 1024),
    ("Nvidia", 8, 9): _Architecture("NVIDIA Ada", 1024),
    ("Nvidia", 9, 0): _Architecture("NVIDIA Hopper", 4096),
    ("Nvidia", 10, 0): _Architecture("NVIDIA Blackwell", 8192),
    ("AMD", 9, 4): _Architecture("AMD MI300 series", 2048, 5e12),
    ("AMD", 9, 5): _Architecture("AMD MI350 series", 4096, 7e12),
}
# Only chips with one core: for the others, a plane may be a core or the chip.
_NAMES_IN_TRACES = {"v5e": "TPU v5 Lite", "v6e": "TPU v6 Lite"}
_TPUS = {
    _NAMES_IN_TRACES[each.name]: Peaks(each.bf16_flops, each.hbm_bytes_per_second)
    for each in GENERATIONS
    if each.name in _NAMES_IN_TRACES
}


def tpu(stats: Mapping[str, object]) -> Chip:
    name = str(stats.get("device_type_string") or "TPU")
    return Chip(name, _stated(stats).over(_TPUS.get(name, Peaks())))


def gpu(stats: Mapping[str, object]) -> Chip:
    def number(name: str) -> float:
        return plausible(stats.get(name)) or 0

    vendor = "AMD" if stats.get("device_vendor") == "AMD" else "Nvidia"
    key = vendor, int(number("compute_cap_major")), int(number("compute_cap_minor"))
    name, rate, least_bandwidth = _GPUS.get(key, _Architecture("GPU", 0))
    bandwidth, note = number("memory_bandwidth"), ""
    # XLA takes two transfers a cycle of the memory clock. These chips make four: an MI300X is given
    # 2.66 TB/s, where its data sheet has 5.3 and a transpose in a real trace reaches 3.2.
    if bandwidth < least_bandwidth <= 2 * bandwidth:
        bandwidth *= 2
        note = f"XLA states half the memory bandwidth of the {name}, so it is doubled here"
    flops = rate * number("core_count") * number("clock_rate") * 1e3
    return Chip(name, _stated(stats).over(Peaks(flops, bandwidth)), note)


def _stated(stats: Mapping[str, object]) -> Peaks:
    return Peaks(
        (plausible(stats.get("peak_teraflops_per_second")) or 0) * 1e12,
        (plausible(stats.get("peak_hbm_bw_gigabytes_per_second")) or 0) * 1e9,
    )
