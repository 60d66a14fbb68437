"""The arithmetic in one execution of an instruction, counted as XLA's cost analysis counts it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from accelscope.xla.hlo import opcodes
from accelscope.xla.hlo.graph import Computation, Op
from accelscope.xla.hlo.products import product
from accelscope.xla.hlo.shapes import arrays, elements


class Work(NamedTuple):
    flops: float = 0
    transcendentals: float = 0
    bf16_flops: float = 0
    """On a GPU's matrix units, which at best double their rate as the operands halve."""

    def times(self, count: float) -> "Work":
        return Work(*(each * count for each in self))


def _plain(flops: int) -> Work:
    return Work(flops, 0, flops)


def _total(parts: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))


class WorkCounter:
    """Raises LookupError where there is no rule, and the like where the HLO makes no sense."""

    def __init__(self) -> None:
        self._bodies: dict[Computation, Work | None] = {}

    def of(self, op: Op) -> Work:
        code = op.opcode
        if code in opcodes.FREE or code in opcodes.MOVING or code in opcodes.STARTING:
            return Work()
        if code in opcodes.ARITHMETIC:
            return _plain(elements(op.shape))
        if code in opcodes.TRANSCENDENTAL or code == "rng":
            return Work(transcendentals=elements(op.shape))
        if code in opcodes.SUMMING:
            return _plain(sum(map(elements, arrays(op.shape))))
        if code == "sort":
            count = elements(op.shape)
            return _plain(count * (count - 1).bit_length())
        if (found := product(op)) is not None:
            return Work(found.flops, 0, found.flops * min(2, found.operand_bits / 16))
        calls = zip(op.called, _call_counts(op), strict=True)
        return _total(self._body(computation).times(count) for computation, count in calls)

    def _body(self, computation: Computation) -> Work:
        if computation not in self._bodies:
            self._bodies[computation] = None  # stays so after a failure, and ends a cycle
            self._bodies[computation] = _total(map(self.of, computation.ops.values()))
        if (work := self._bodies[computation]) is None:
            raise LookupError("a body of unknown cost")
        return work


def _call_counts(op: Op) -> tuple[int, ...]:
    """How often it runs each computation that it calls."""
    window = math.prod(each.size for each in op.message.window.dimensions)
    match op.opcode:
        case "fusion" | "call" | "async-start":
            return (1,)
        case "map":
            return (elements(op.shape),)
        case "reduce":
            return (max(0, elements(op.operands[0].shape) - elements(op.shape)),)
        case "reduce-window":
            return ((window - 1) * elements(op.shape),)
        case "select-and-scatter":
            sources = elements(op.operands[1].shape)
            return (window - 1) * sources, sources
        case "scatter":
            return (elements(op.operands[-1].shape),)
        case "while":  # the body, then the condition
            trips = int(op.backend_config["known_trip_count"]["n"])
            return trips, trips + 1
    raise LookupError(op.opcode)
