"""The trees of a profile."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from accelscope.xla.instruction import HloInstructionInfo

IDLE = "IDLE"
UNNAMED = "unnamed"  # a program of which only the id is known

_PROGRAM = re.compile(r"(.*)\((\d{1,20})\)", re.DOTALL | re.ASCII)


@dataclass(frozen=True, slots=True)
class Node:
    """A root, a program, a category, an operation, or the idle time. Costs are the known ones."""

    name: str = ""
    children: tuple["Node", ...] = ()
    seconds: float | None = None
    flops: float | None = None
    bf16_flops: float | None = None
    bytes_accessed: float | None = None
    occurrences: int | None = None
    """Of a program, its runs."""
    instruction: HloInstructionInfo | None = None
    """Set on an operation. Its children, if any, are the instructions fused into it."""
    time_ratio: float | None = None
    """The share of all time, only from a file that has no seconds."""
    flop_ratio: float | None = None
    """FLOPs over what the chip could do in all that time, only from a file that has no counts."""

    def to_dict(self) -> dict[str, Any]:
        skipped = ("children", "instruction")
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in skipped}
        return {**own, "children": [child.to_dict() for child in self.children]}


def working(root: Node) -> list[Node]:
    return [child for child in root.children if child.name != IDLE]


def operations(node: Node) -> Iterator[tuple[Node, HloInstructionInfo]]:
    if node.instruction is not None:
        yield node, node.instruction
    else:
        for child in node.children:
            yield from operations(child)


def split_program(program: str) -> tuple[str, int]:
    """`jit_step(12)` as its name and its id, which changes with each compilation."""
    match = _PROGRAM.fullmatch(program)
    return (match[1], int(match[2]) % 2**64) if match else (program, 0)
