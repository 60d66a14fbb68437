"""Adds up what the devices of a capture ran."""

from collections import Counter
from dataclasses import dataclass, replace

from accelscope.xla import trees
from accelscope.xla.chips import Chip
from accelscope.xla.figures import PICOSECONDS
from accelscope.xla.instruction import HloInstructionInfo
from accelscope.xla.node import IDLE, Node
from accelscope.xla.profile import Profile
from accelscope.xla.roofline import Peaks, bounded

_COSTS = ("flop_count", "bf16_flop_count", "transcendental_count", "bytes_accessed")


def costing(info: HloInstructionInfo, cost: float | None) -> HloInstructionInfo:
    return replace(
        info, flop_count=cost, bf16_flop_count=cost, transcendental_count=cost, bytes_accessed=cost
    )


@dataclass(slots=True)
class _Operation:
    info: HloInstructionInfo
    costs: list[float | None]
    picoseconds: int = 0
    occurrences: int = 0


class Tally:
    def __init__(self) -> None:
        self._operations: dict[tuple[str, str], _Operation] = {}
        self._chips: set[Chip] = set()
        self._total_ps = self._idle_ps = 0
        self.runs: Counter[str] = Counter()
        self.notes: list[str] = []
        self.timestamp: float | None = None
        self.additions = 0

    def add_device(self, chip: Chip, extent_ps: int, covered_ps: int) -> None:
        if extent_ps:
            self._chips.add(chip)
            self._total_ps += extent_ps
            self._idle_ps += extent_ps - covered_ps

    def add(self, once: HloInstructionInfo, picoseconds: int, occurrences: int) -> None:
        """`once` has the costs of one execution."""
        key = once.program, once.short_name
        if key not in self._operations:
            self._operations[key] = _Operation(once, [0.0] * len(_COSTS))
        operation = self._operations[key]
        operation.picoseconds += picoseconds
        operation.occurrences += occurrences
        for place, name in enumerate(_COSTS):
            so_far, cost = operation.costs[place], getattr(once, name)
            known = so_far is not None and cost is not None
            operation.costs[place] = so_far + cost * occurrences if known else None
        self.additions += 1

    def profile(self, given: Peaks) -> Profile:
        chip = self._chip()
        peaks = given.over(chip.peaks)
        leaves = [trees.leaf(bounded(_totalled(each), peaks)) for each in self._operations.values()]
        notes = [*self.notes, chip.note if given.bytes_per_second is None else ""]
        return Profile(
            self._with_idle(trees.by_category(leaves)),
            self._with_idle(trees.by_program(leaves, self.runs)),
            chip.name,
            *peaks,
            timestamp=self.timestamp,
            notes=tuple(dict.fromkeys(filter(None, notes))),
        )

    def _chip(self) -> Chip:
        if len(self._chips) == 1:
            return next(iter(self._chips))
        name = ", ".join(sorted({chip.name for chip in self._chips}))
        return Chip(name, note="the devices have different peaks, so none is used" * bool(name))

    def _with_idle(self, root: Node) -> Node:
        idle = Node(IDLE, seconds=self._idle_ps / PICOSECONDS)
        children = trees.longest_first([*root.children, idle])
        return replace(root, children=children, seconds=self._total_ps / PICOSECONDS)


def _totalled(operation: _Operation) -> HloInstructionInfo:
    flops, bf16_flops, transcendentals, byte_count = operation.costs
    return replace(
        operation.info,
        flop_count=flops,
        bf16_flop_count=bf16_flops,
        transcendental_count=transcendentals,
        bytes_accessed=byte_count,
        seconds=operation.picoseconds / PICOSECONDS,
        occurrences=operation.occurrences,
    )
