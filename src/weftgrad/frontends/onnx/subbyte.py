"""ONNX's element types of 2 and 4 bits, for which tensors have no dtype.

A weight stays as the file's bytes. Each use of it is an expression of views, shifts and masks,
which fuses into its reader. Any other value of such a type is held in the type's `carrier`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weftgrad.ir.dtype import DType, float32, int8, int32, int64, uint8
from weftgrad.tensor import Tensor


def bit_fields(packed: Tensor, bits: int) -> Tensor:
    """Splits each byte along the last axis into unsigned int32s, its lowest bits first."""
    if bits == 8:
        return packed.cast(int32)
    shifts = Tensor.arange(8 // bits, dtype=int32) * bits
    return ((packed.cast(int32).unsqueeze(-1) >> shifts) & (1 << bits) - 1).flatten(-2)


def looked_up(codes: Tensor, table: Sequence[float]) -> Tensor:
    """table[codes] in float32, as a tree of selects on the codes' bits, which needs no gather."""
    level: list[Any] = list(table)
    for bit in range(len(table).bit_length() - 1):
        is_set = (codes & 1 << bit).ne(0)
        pairs = zip(level[::2], level[1::2], strict=True)
        level = [is_set.where(odd, even).cast(float32) for even, odd in pairs]
    result: Tensor = level[0]
    return result


@dataclass(frozen=True)
class SubByteType:
    """An element type, several of whose values a file packs into each byte."""

    name: str
    carrier: DType  # It holds each of the values exactly.
    values: tuple[float, ...]  # By their bits.

    @property
    def bits(self) -> int:
        return len(self.values).bit_length() - 1

    @property
    def numpy_name(self) -> str:
        """Of its dtype in ml_dtypes, which the onnx package uses."""
        return "float4_e2m1fn" if self.carrier.is_float else self.name

    def decoded(self, codes: Tensor) -> Tensor:
        if self.carrier.is_float:
            return looked_up(codes, self.values)
        sign = -min(self.values)
        return ((codes ^ sign) - sign if sign else codes).cast(self.carrier)

    def cast(self, x: Tensor) -> Tensor:
        """To integers, other integers wrap around, and floats are truncated or else become 0.

        To float4e2m1, it saturates and rounds to even, and a NaN becomes 0.
        """
        if not self.carrier.is_float:
            if x.dtype.is_float:
                x = ((x > min(self.values) - 1) & (x < max(self.values) + 1)).where(x, 0)
            return self.decoded(x.cast(int64) & len(self.values) - 1)
        x = x if x.dtype.is_float else x.cast(float32)
        size, rounded = x.abs(), x.zeros_like(dtype=float32)
        for i, (below, above) in enumerate(itertools.pairwise(self.values[: 1 << self.bits - 1])):
            middle = (below + above) / 2
            rounded = (size >= middle if i % 2 else size > middle).where(above, rounded)
        return rounded.copysign(x.cast(float32))

    def unpacked(self, data: np.ndarray[Any, Any], shape: Sequence[int]) -> np.ndarray[Any, Any]:
        """For a small constant, which stays on the host."""
        codes = data[:, None] >> np.arange(0, 8, self.bits) & len(self.values) - 1
        table = np.array(self.values, self.carrier.name)
        return np.asarray(table[codes.ravel()[: math.prod(shape)]]).reshape(shape)


_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
SUB_BYTE_TYPES = {  # By TensorProto.DataType.
    21: SubByteType("uint4", uint8, tuple(range(16))),
    22: SubByteType("int4", int8, (*range(8), *range(-8, 0))),
    23: SubByteType("float4e2m1", float32, (*_E2M1, *(-x for x in _E2M1))),
    25: SubByteType("uint2", uint8, (0, 1, 2, 3)),
    26: SubByteType("int2", int8, (0, 1, -2, -1)),
}


class Packed:
    """A weight of such a type. It holds only the bytes: elements would stay once computed."""

    def __init__(self, data: Tensor, type_: SubByteType, shape: tuple[int, ...]) -> None:
        self.data, self.type, self.shape = data, type_, shape

    def unpacked(self) -> Tensor:
        per_byte = 8 // self.type.bits
        if self.shape[-1] % per_byte == 0:  # Rows start at whole bytes, so indices stay simple.
            codes = bit_fields(self.data.reshape(*self.shape[:-1], -1), self.type.bits)
        else:
            codes = bit_fields(self.data, self.type.bits)[: math.prod(self.shape)]
        return self.type.decoded(codes.reshape(self.shape))


class ReducedRange:
    """An int8 weight that uses only 7 bits, as quantisers leave it for processors without VNNI.

    Clipping changes no element, but proves to the compiler that `pmaddubsw` cannot saturate.
    """

    MOST = 64

    def __init__(self, data: Tensor) -> None:
        self.data, self.shape = data, data.shape

    def unpacked(self) -> Tensor:
        return self.data.maximum(-self.MOST).minimum(self.MOST)
