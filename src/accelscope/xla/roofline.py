"""The least time that an operation could take, and what limits it."""

import re
from dataclasses import replace
from typing import NamedTuple

from accelscope.xla.figures import plausible, ratio
from accelscope.xla.instruction import HloInstructionInfo, Limit

_TRANSFER = re.compile(
    r"%?(all[-_](reduce|gather|to[-_]all)|ragged-all-to-all|reduce[-_]scatter|(async-)?collective-"
    r"|(host )?(send|recv)\b|infeed|outfeed)"
)
_HOST_MEMORY = "S(5)"  # as a layout spells it


class Peaks(NamedTuple):
    """Of one device. FLOPs are dense bf16."""

    flops_per_second: float | None = None
    bytes_per_second: float | None = None

    def over(self, other: "Peaks") -> "Peaks":
        """These, and the other's where these are unknown."""
        return Peaks(*(_usable(a) or _usable(b) for a, b in zip(self, other, strict=True)))


def _usable(peak: float | None) -> float | None:
    # Rounded, so that a peak worked back from an exported utilization is the same number.
    return float(f"{peak:.13g}") if peak and plausible(peak) and peak >= 1 else None


def bounded(info: HloInstructionInfo, peaks: Peaks) -> HloInstructionInfo:
    compute = _least_seconds(info.bf16_flop_count, peaks.flops_per_second)
    memory = _least_seconds(info.bytes_accessed, peaks.bytes_per_second)
    optimal = info.optimal_seconds
    limit: Limit = "unknown"
    if compute is not None and memory is not None and any(peaks):
        optimal = max(compute, memory)
        if optimal:
            limit = "compute" if compute > memory else "memory"
    return replace(
        info, optimal_seconds=optimal, limit="communication" if _transfers(info) else limit
    )


def _least_seconds(amount: float | None, peak: float | None) -> float | None:
    return 0.0 if amount == 0 else ratio(amount, peak)


def _transfers(info: HloInstructionInfo) -> bool:
    if info.category in ("copy-start", "copy-done"):
        return _HOST_MEMORY in info.long_name
    return bool(_TRANSFER.match(info.category) or _TRANSFER.match(info.short_name))


def counted_flops(category: str, flops: float | None) -> float | None:
    """XLA gives 0 for a library call or a custom kernel that it cannot see into."""
    return None if flops == 0 and category == "custom-call" else flops


def counted_bytes(category: str, flops: float | None, byte_count: float | None) -> float | None:
    """Beside unknown FLOPs, such a call's 0 bytes are no count either."""
    return byte_count if flops is not None else counted_flops(category, byte_count)
