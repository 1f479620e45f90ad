"""Weights of a few bits, with a scale for each block. They are unpacked where they are read."""

from __future__ import annotations

import math

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.quantization import spread
from weftgrad.frontends.onnx.operators.table import (
    Evaluation,
    axis_of,
    choose,
    contrib,
    take,
    wide,
)
from weftgrad.frontends.onnx.subbyte import Packed, bit_fields, looked_up
from weftgrad.frontends.onnx.values import Value
from weftgrad.ir.dtype import int32, uint8
from weftgrad.tensor import Tensor

_PER_BYTE = {2: 4, 4: 2, 8: 1}
_FP4 = 0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 0.5, 1 / 6, 0.25
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_CODEBOOKS = {0: (*_FP4, *(-x for x in _FP4)), 1: _NF4}  # Of bitsandbytes, by `quant_type`.


def _shaped(x: Tensor, what: str, *shape: int) -> Tensor:
    """Older files have these flat."""
    if x.numel() != math.prod(shape):
        raise ShapeError(f"{what} must have the shape {shape} for its attributes, not {x.shape}")
    return x.reshape(shape)


def _block_count(length: int, block_size: int) -> int:
    if block_size < 16 or block_size.bit_count() != 1:
        raise ShapeError(f"block_size must be a power of 2 from 16 on, not {block_size}")
    return -(-length // block_size)


def _bytes(x: Tensor, what: str) -> Tensor:
    if x.dtype is not uint8:
        raise DTypeError(f"{what} must be packed into uint8, not {x.dtype.name}")
    return x


@contrib("MatMulNBits", only={"weight_prepacked": 0})
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that `a` may have, so all of its own will do."""
    per_byte, blocks = choose("bits", bits, _PER_BYTE), _block_count(K, block_size)
    codes = bit_fields(_shaped(_bytes(b, "B"), "B", N, blocks, block_size // per_byte), bits)
    scales = wide(_shaped(scales, "scales", N, blocks))
    if zeros is None:
        zeros = scales.full_like(1 << bits - 1, dtype=int32)
    elif zeros.dtype.is_float:
        zeros = wide(_shaped(zeros, "zero_points", N, blocks))
    else:
        zeros = _shaped(_bytes(zeros, "zero_points"), "zero_points", N, -(-blocks // per_byte))
        zeros = bit_fields(zeros, bits)[:, :blocks]
    if groups is None:
        weight = ((codes - zeros.unsqueeze(2)) * scales.unsqueeze(2)).flatten(1)[:, :K]
    else:  # Each of the K rows names its block.
        groups = groups[:K]._checked(blocks)
        weight = (codes.flatten(1)[:, :K] - zeros[:, groups]) * scales[:, groups]
    y = wide(a) @ weight.T
    return (y if bias is None else y + bias).cast(a.dtype)


@contrib("MatMulBnb4")
def matmul_bitsandbytes(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    *,
    K: int,  # noqa: N803
    N: int,  # noqa: N803
    block_size: int,
    quant_type: int,
    transB: int = 1,  # noqa: N803
    training_mode: int = 0,
) -> Tensor:
    """Blocks run on across the rows, and a byte's high half comes first."""
    pairs = bit_fields(_shaped(_bytes(b, "B"), "B", (N * K + 1) // 2, 1), 4).flip(1)
    values = looked_up(pairs.flatten()[: N * K], choose("quant_type", quant_type, _CODEBOOKS))
    scales = wide(_shaped(scales, "absmax", _block_count(N * K, block_size)))
    weight = (values * spread(scales, values, 0, block_size)).reshape(N, K)
    return (wide(a) @ (weight.T if transB else weight)).cast(a.dtype)


@contrib("GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Tensor,
    scales: Tensor,
    zeros: Value | None = None,
    *,
    run: Evaluation,
    node: OnnxNode,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Gathers first, so that only the chosen rows are unpacked."""
    whole = run.tensor(data)
    axis, blocked = axis_of(gather_axis, whole.ndim), axis_of(quantize_axis, whole.ndim)
    is_bytes = whole.dtype is uint8 and 0 not in node.sub_byte_inputs
    if is_bytes and choose("bits", bits, _PER_BYTE) > 1 and axis in (blocked, whole.ndim - 1):
        raise ShapeError(f"it cannot gather along axis {axis}, which is packed or quantised")
    shape = bit_fields(whole, bits).shape if is_bytes else whole.shape
    block_size = block_size or shape[blocked]
    blocks = [-(-n // block_size) if i == blocked else n for i, n in enumerate(shape)]
    if scales.ndim != len(shape) or scales.shape[blocked] != blocks[blocked]:
        raise ShapeError(f"scales of {scales.shape} do not fit {shape} in blocks of {block_size}")
    indices = indices._checked(shape[axis], wraps=True)
    indices = (indices < 0).where(indices + shape[axis], indices)

    def gathered(x: Value, places: Tensor) -> Tensor:
        if isinstance(x, Packed) and axis < len(x.shape) - 1 and x.shape[-1] * x.type.bits % 8 == 0:
            rows = take(x.data.reshape(*x.shape[:-1], -1), axis, places)
            return x.type.decoded(bit_fields(rows, x.type.bits))
        rows = take(run.tensor(x), axis, places)
        return bit_fields(rows, bits) if is_bytes and rows.dtype is uint8 else rows

    codes = gathered(data, flat := indices.flatten())

    def for_each_code(x: Value) -> Tensor:
        if axis == blocked:
            return gathered(x, flat // block_size)
        rows = gathered(x, flat)[..., : blocks[-1] if axis < len(shape) - 1 else None]
        return spread(rows, codes, blocked, block_size)  # Without the padding of a last byte.

    zero = (1 << bits - 1 if is_bytes else 0) if zeros is None else for_each_code(zeros)
    factors = wide(for_each_code(scales.expand(blocks)))
    y = (codes.cast(factors.dtype) - zero) * factors
    return y.cast(scales.dtype).reshape(*shape[:axis], *indices.shape, *shape[axis + 1 :])
