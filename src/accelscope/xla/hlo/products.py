"""The multiplications in matrix products and convolutions, XLA's own and the libraries'."""

import math
from typing import Any, NamedTuple

from accelscope.xla.hlo import shapes
from accelscope.xla.hlo.graph import Op

_GEMMS = ("__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8", "__cublas$lt$matmul$mx")
# Where the input and the output of the forward convolution are: an operand, or the result (None).
# The window and the dimension numbers are the forward convolution's in all of them.
_CONVOLUTIONS = {
    "__cudnn$convForward": (0, None),
    "__cudnn$convForwardGraph": (0, None),
    "__cudnn$convBiasActivationForward": (0, None),
    "__cudnn$convBackwardInput": (None, 0),
    "__cudnn$convBackwardFilter": (0, 1),
}
_MAX_WINDOW = 1 << 18


class Product(NamedTuple):
    flops: int
    operand_bits: int


def product(op: Op) -> Product | None:
    """None for an instruction that is no product."""
    target = op.message.custom_call_target
    if op.opcode == "dot":
        multiplications = _dot(op, op.message.dot_dimension_numbers.lhs_contracting_dimensions)
    elif op.opcode == "convolution":
        multiplications = _convolution(op.message, op.operands[0].shape, op.shape)
    elif target in _GEMMS:
        config = op.backend_config
        if "gemm_backend_config" in config:  # older XLA has no wrapper around it
            config = config["gemm_backend_config"]
        multiplications = _dot(op, config["dot_dimension_numbers"]["lhs_contracting_dimensions"])
    elif target in _CONVOLUTIONS:
        source, result = (
            shapes.arrays(op.shape)[0] if place is None else op.operands[place].shape
            for place in _CONVOLUTIONS[target]
        )
        multiplications = _convolution(op.message, source, result)
    else:
        return None
    return Product(2 * multiplications, max(shapes.bits(each.shape) for each in op.operands[:2]))


def _dot(op: Op, contracting: Any) -> int:
    left = op.operands[0].shape.dimensions
    return shapes.elements(op.shape) * int(math.prod(left[n] for n in set(map(int, contracting))))


def _convolution(message: Any, source: Any, result: Any) -> int:
    numbers = message.convolution_dimension_numbers
    spatial = zip(
        message.window.dimensions,
        numbers.input_spatial_dimensions,
        numbers.output_spatial_dimensions,
        strict=True,
    )
    taps = math.prod(_taps(w, source.dimensions[i], result.dimensions[o]) for w, i, o in spatial)
    batch = source.dimensions[numbers.input_batch_dimension] // (message.batch_group_count or 1)
    inputs = source.dimensions[numbers.input_feature_dimension] // (
        message.feature_group_count or 1
    )
    return int(taps * batch * inputs * result.dimensions[numbers.output_feature_dimension])


def _taps(window: Any, inputs: int, outputs: int) -> int:
    """Pairs of a window position and an output that meet an input, and not padding or a hole."""
    if window.size > _MAX_WINDOW:
        raise ValueError("too wide a window")
    stride, holes = window.stride or 1, window.base_dilation or 1
    common = math.gcd(stride, holes)
    period = holes // common
    inverse = pow(stride // common, -1, period)
    count = 0
    for tap in range(window.size):
        # Output o reads the dilated input at o * stride - shift.
        shift = window.padding_low - tap * (window.window_dilation or 1)
        if shift % common == 0:
            first = max(0, -(-shift // stride))
            first += (shift // common * inverse - first) % period
            last = min(outputs - 1, ((inputs - 1) * holes + shift) // stride)
            count += max(0, (last - first) // period + 1)
    return count
