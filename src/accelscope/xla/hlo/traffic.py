"""The bytes that one execution of an instruction has to read and write, each counted once."""

from accelscope.xla.hlo import opcodes
from accelscope.xla.hlo.graph import Computation, Op
from accelscope.xla.hlo.shapes import arrays, elements, size_bytes


def traffic_bytes(op: Op) -> int:
    code = op.opcode
    if code in opcodes.FREE:
        return 0
    if code in opcodes.STARTING:
        return size_bytes(op.shape)
    if code in ("fusion", "call", "async-start"):
        return _fused(op.called[0])
    return _written(op) + sum(_read(op, operand) for operand in dict.fromkeys(op.operands))


def _fused(body: Computation) -> int:
    """What passes between the instructions of a body stays on the chip."""
    sources = (
        op
        for op in body.ops.values()
        if op.opcode == "parameter" or (op.opcode == "constant" and elements(op.shape) > 1)
    )
    needed: dict[Op, int] = {}
    results = body.root.operands if body.root.opcode == "tuple" else [body.root]
    return sum(_needed(op, needed) for op in sources) + sum(map(_written, results))


def _needed(source: Op, known: dict[Op, int]) -> int:
    if source not in known:
        wanted = sum(
            _needed(user, known) if user.opcode == "bitcast" else _read(user, source)
            for user in source.computation.users[source]
        )
        whole = size_bytes(source.shape)
        known[source] = whole if source is source.computation.root else min(whole, wanted)
    return known[source]


def _read(op: Op, operand: Op) -> int:
    if operand is op.operands[0]:
        if op.opcode in opcodes.SLICING:
            return min(size_bytes(op.shape), size_bytes(operand.shape))
        if op.opcode == "dynamic-update-slice":
            return 0
        if op.opcode == "scatter":
            return _written(op)
    return size_bytes(operand.shape)


def _written(op: Op) -> int:
    match op.opcode:
        case "bitcast":
            return _written(op.operands[0])
        case "dynamic-update-slice":  # in place, as is a scatter
            return size_bytes(op.operands[1].shape)
        case "scatter":
            updates = op.operands[len(op.operands) // 2 + 1 :]
            return min(size_bytes(op.shape), sum(size_bytes(each.shape) for each in updates))
        case "custom-call":  # the other results are the library's scratch space
            return size_bytes(arrays(op.shape)[0])
    return size_bytes(op.shape)
