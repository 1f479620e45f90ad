"""GGUF's blocks of quantised weights, as expressions over their bytes.

Each function takes bytes of shape (blocks, size), and gives a block's values along the other axes.
They use only views and elementwise operations, so they fuse into the product that reads them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from weftgrad.tensor import Tensor, dtypes


def _half(block: Tensor, at: int, ndim: int = 2) -> Tensor:
    return block[:, at : at + 2].bitcast(dtypes.float16).float().reshape(-1, *[1] * (ndim - 1))


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """(blocks, runs, fields, run): the lowest bits of a run of bytes, then their next bits, ..."""
    words = packed.reshape(len(packed), -1, 1, run).cast(dtypes.int32)
    shifts = Tensor.arange(8 // bits, dtype=dtypes.int32).reshape(-1, 1) * bits
    return (words >> shifts) & (1 << bits) - 1


def _q8_0(block: Tensor) -> Tensor:
    return block[:, 2:].bitcast(dtypes.int8).float() * _half(block, 0)


def _small(block: Tensor, bits: int, has_minimum: bool) -> Tensor:
    """A scale, perhaps a minimum, perhaps a word of fifth bits, and 32 nibbles."""
    q = _fields(block[:, -16:], 4, 16).reshape(-1, 32)
    if bits == 5:
        fifth = block[:, -20:-16].bitcast(dtypes.int32) >> Tensor.arange(32, dtype=dtypes.int32)
        q = q | (fifth & 1) << 4
    if has_minimum:
        return q.float() * _half(block, 0) + _half(block, 2)
    return (q - (1 << bits - 1)).float() * _half(block, 0)


def _k(block: Tensor, bits: int) -> Tensor:
    """Eight runs of 32. Each has a scale and a minimum of 6 bits, scaled by two float16s."""
    q = _fields(block[:, -128:], 4, 32).reshape(-1, 2, 4, 32)
    if bits == 5:
        q = q | _fields(block[:, 16:48], 1, 32).reshape(q.shape) << 4
    own = block[:, 4:12].reshape(-1, 2, 1, 4, 1).cast(dtypes.int32)
    # The last four runs have their low bits in the third word, and the rest above the first four's.
    later = _fields(block[:, 12:16], 4, 4).reshape(own.shape) | own >> 6 << 4
    both = Tensor.arange(2).reshape(2, 1, 1).eq(0).where(own & 63, later).float()
    return q.float() * (both[:, 0] * _half(block, 0, 4)) - both[:, 1] * _half(block, 2, 4)


def _q6_k(block: Tensor) -> Tensor:
    """Sixteen runs of 16, each with a scale of 8 bits."""
    low, high = _fields(block[:, :128], 4, 64), _fields(block[:, 128:192], 2, 32)
    q = low.reshape(-1, 16, 16) | high.reshape(-1, 16, 16) << 4
    scales = block[:, 192:208].bitcast(dtypes.int8).float().reshape(-1, 16, 1)
    return (q - 32).float() * (scales * _half(block, 208, 3))


class Scheme(NamedTuple):
    """One of ggml's block formats."""

    name: str
    elements: int  # In a block.
    nbytes: int
    unpack: Callable[[Tensor], Tensor]


SCHEMES = {  # By ggml's number for them.
    2: Scheme("Q4_0", 32, 18, partial(_small, bits=4, has_minimum=False)),
    3: Scheme("Q4_1", 32, 20, partial(_small, bits=4, has_minimum=True)),
    6: Scheme("Q5_0", 32, 22, partial(_small, bits=5, has_minimum=False)),
    7: Scheme("Q5_1", 32, 24, partial(_small, bits=5, has_minimum=True)),
    8: Scheme("Q8_0", 32, 34, _q8_0),
    12: Scheme("Q4_K", 256, 144, partial(_k, bits=4)),
    13: Scheme("Q5_K", 256, 176, partial(_k, bits=5)),
    14: Scheme("Q6_K", 256, 210, _q6_k),
}


@dataclass(frozen=True)
class Quantized:
    """A quantised weight. It holds only the bytes: dequantised values would stay once computed."""

    blocks: Tensor
    scheme: Scheme
    shape: tuple[int, ...]

    def float(self) -> Tensor:
        return self.scheme.unpack(self.blocks).reshape(self.shape)
