"""The sizes and the spelling of HLO shapes."""

import math
from typing import Any

_TUPLE = 13
_TYPES = {
    1: ("pred", 8), 2: ("s8", 8), 3: ("s16", 16), 4: ("s32", 32), 5: ("s64", 64),
    6: ("u8", 8), 7: ("u16", 16), 8: ("u32", 32), 9: ("u64", 64),
    10: ("f16", 16), 11: ("f32", 32), 12: ("f64", 64), 14: ("opaque", 0), 15: ("c64", 64),
    16: ("bf16", 16), 17: ("token", 0), 18: ("c128", 128),
    19: ("f8e5m2", 8), 20: ("f8e4m3fn", 8), 21: ("s4", 4), 22: ("u4", 4),
    23: ("f8e4m3b11fnuz", 8), 24: ("f8e5m2fnuz", 8), 25: ("f8e4m3fnuz", 8),
    26: ("s2", 2), 27: ("u2", 2), 28: ("f8e4m3", 8), 29: ("f8e3m4", 8), 30: ("s1", 1),
    31: ("u1", 1), 32: ("f4e2m1fn", 4), 33: ("f8e8m0fnu", 8), 35: ("f6e3m2fn", 6),
    36: ("f6e2m3fn", 6),
}  # fmt: skip
_MAX_RANK = 64
_MAX_SPELLED = 8


def arrays(shape: Any) -> list[Any]:
    if shape.element_type != _TUPLE:
        return [shape]
    return [array for part in shape.tuple_shapes for array in arrays(part)]


def elements(shape: Any) -> int:
    """Of a tuple, those of its first array."""
    dimensions = arrays(shape)[0].dimensions
    if len(dimensions) > _MAX_RANK:
        raise ValueError("too many dimensions")
    return int(math.prod(dimensions))


def bits(shape: Any) -> int:
    return _TYPES[shape.element_type][1]


def size_bytes(shape: Any) -> int:
    return sum((elements(array) * bits(array) + 7) // 8 for array in arrays(shape))


def spelled(shape: Any) -> str:
    if shape.element_type == _TUPLE:
        return f"({listed(shape.tuple_shapes)})"
    name = _TYPES.get(shape.element_type, ("?",))[0]
    return f"{name}[{','.join(map(str, shape.dimensions[:_MAX_RANK]))}]"


def listed(shapes: Any) -> str:
    more = ["..."] if len(shapes) > _MAX_SPELLED else []
    return ", ".join([*map(spelled, shapes[:_MAX_SPELLED]), *more])
