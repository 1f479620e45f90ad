"""Linear quantisation: real = (code - zero point) * scale."""

from __future__ import annotations

from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.elementwise import converted
from weftgrad.frontends.onnx.operators.table import along, operator, take, wide
from weftgrad.frontends.onnx.operators.windows import WINDOW_ATTRIBUTES, conv
from weftgrad.frontends.onnx.values import from_code
from weftgrad.ir.dtype import DType, float32, int32, uint8
from weftgrad.tensor import Tensor


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point is for the whole tensor, for each place on an axis, or for blocks."""
    if block_size:
        return take(parameter.repeat_interleave(block_size, axis), axis, slice(x.shape[axis]))
    if parameter.numel() == 1:
        return parameter.reshape(())
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def to_codes(steps: Tensor, zero: Tensor | None, dtype: DType, saturate: int = 1) -> Tensor:
    if dtype.is_int and dtype.bitsize == 8 and wide(steps).dtype is float32:
        return _nearest_byte(wide(steps), zero, dtype)
    steps = wide(steps) if dtype.is_float else wide(steps).round()
    steps = steps if zero is None else steps + zero.cast(steps.dtype)
    if dtype.is_float:
        return converted(steps, dtype, saturate)
    return steps.clip(dtype.min, dtype.max).cast(dtype)


def _nearest_byte(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Adding a number that has no fraction bits rounds, and leaves the result in the low bits.

    That takes a third of the instructions of `round` and `cast`, in every quantised epilogue.
    """
    offset = 0 if zero is None else zero.cast(float32)
    least, most = dtype.min - offset, dtype.max - offset
    steps = (steps > least).where(steps, least)
    bits = ((steps < most).where(steps, most) + 1.5 * 2**23).bitcast(int32)
    return (bits if zero is None else bits + zero.cast(int32)).cast(dtype)


def centred(codes: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    dtype = float32 if codes.dtype.is_float else int32
    offset = None if zero is None else spread(zero, codes, axis, block_size).cast(dtype)
    return codes.cast(dtype) if offset is None else codes.cast(dtype) - offset


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    node: OnnxNode,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    working = from_code(precision) if precision else scale.dtype
    steps = x.cast(working) / spread(scale, x, axis, block_size).cast(working)
    zero = None if zero is None else spread(zero, x, axis, block_size)
    if narrow := node.sub_byte_output:
        codes = to_codes(steps, zero, narrow.carrier)
        if narrow.carrier.is_float:
            return narrow.cast(codes)
        return codes.clip(min(narrow.values), max(narrow.values))
    dtype = from_code(output_dtype) if output_dtype else uint8 if zero is None else zero.dtype
    return to_codes(steps, zero, dtype, saturate)


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = centred(x, zero, axis, block_size) * wide(spread(scale, x, axis, block_size))
    return y.cast(from_code(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    least, most = x.min().minimum(0), x.max().maximum(0)
    scale = most.eq(least).where(1, (most - least) / 255)
    zero = to_codes(-least / scale, None, uint8)
    return to_codes(x / scale, zero, uint8), scale, zero


@operator("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return centred(a, a_zero, -2) @ centred(b, b_zero, -1)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    factor = wide(spread(a_scale, a, -2)) * wide(spread(b_scale, b, -1)) / wide(scale)
    return to_codes(matmul_integer(a, b, a_zero, b_zero) * factor, zero, zero.dtype)


@operator("ConvInteger", reads=WINDOW_ATTRIBUTES)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    node: OnnxNode,
    group: int = 1,
) -> Tensor:
    return conv(centred(x, x_zero, 1), centred(w, w_zero, 0), node=node, group=group)


@operator("QLinearConv", reads=WINDOW_ATTRIBUTES)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    node: OnnxNode,
    group: int = 1,
) -> Tensor:
    y = conv(centred(x, x_zero, 1), centred(w, w_zero, 0), bias, node=node, group=group)
    return to_codes(y * (x_scale * spread(w_scale, y, 1) / scale), zero, zero.dtype)
