"""GGUF's blocks of quantised weights, as expressions over their bytes.

Each function takes bytes of shape (blocks, size), and gives the codes and scales in them.
They use only views and elementwise operations, so they fuse into the product that reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from weftgrad.tensor import Tensor, dtypes

_IQ4_VALUES = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_IQ4_LEVELS = tuple(value + 128 for value in _IQ4_VALUES)


class Blocks(NamedTuple):
    """A value is (code - offset) * scales * scale + minimums * minimum, where those are given.

    Each has the axes (block, run, element of the run), with size 1 where it is shared.
    """

    codes: Tensor  # From 0 up, as int32.
    offset: int
    scale: Tensor  # A float16 for each block.
    minimum: Tensor | None = None
    scales: Tensor | None = None  # A byte for each run.
    minimums: Tensor | None = None
    levels: tuple[int, ...] = ()  # If given, a code stands for the byte at that place in these.

    def with_factors(self, change: Callable[[Tensor], Tensor]) -> Blocks:
        minimum, scales, minimums = (
            x if x is None else change(x) for x in (self.minimum, self.scales, self.minimums)
        )
        return self._replace(
            scale=change(self.scale), minimum=minimum, scales=scales, minimums=minimums
        )

    def float(self) -> Tensor:
        codes = looked_up(self.codes, self.levels).int() if self.levels else self.codes
        values = (codes - self.offset).float() * _product(self.scales, self.scale)
        return values if self.minimum is None else values + _product(self.minimums, self.minimum)


def looked_up(codes: Tensor, levels: Sequence[int]) -> Tensor:
    """Bytes, by a tree of selects. Unlike a gather, the compiler can make that one shuffle."""
    codes = codes.cast(dtypes.uint8)
    entries = [Tensor.full((), level, dtypes.uint8) for level in levels]
    for bit in range(len(levels).bit_length() - 1):
        is_set = (codes & 1 << bit).ne(0)
        entries = [*map(is_set.where, entries[1::2], entries[::2])]
    return entries[0]


def _product(small: Tensor | None, half: Tensor) -> Tensor:
    return half.float() if small is None else small.float() * half.float()


def _half(block: Tensor, at: int) -> Tensor:
    return block[:, at : at + 2].bitcast(dtypes.float16).reshape(-1, 1, 1)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """(blocks, runs, fields, run): the lowest bits of a run of bytes, then their next bits, ..."""
    words = packed.reshape(len(packed), -1, 1, run).cast(dtypes.int32)
    shifts = Tensor.arange(8 // bits, dtype=dtypes.int32).reshape(-1, 1) * bits
    return (words >> shifts) & (1 << bits) - 1


def _q8_0(block: Tensor) -> Blocks:
    codes = block[:, 2:].bitcast(dtypes.int8).cast(dtypes.int32) + 128
    return Blocks(codes.unsqueeze(1), 128, _half(block, 0))


def _small(block: Tensor, bits: int, has_minimum: bool) -> Blocks:
    """A scale, perhaps a minimum, perhaps a word of fifth bits, and 32 nibbles."""
    q = _fields(block[:, -16:], 4, 16).reshape(-1, 32)
    if bits == 5:
        fifth = block[:, -20:-16].bitcast(dtypes.int32) >> Tensor.arange(32, dtype=dtypes.int32)
        q = q | (fifth & 1) << 4
    if has_minimum:
        return Blocks(q.unsqueeze(1), 0, _half(block, 0), _half(block, 2))
    return Blocks(q.unsqueeze(1), 1 << bits - 1, _half(block, 0))


def _k(block: Tensor, bits: int) -> Blocks:
    """Eight runs of 32. Each has a scale and a minimum of 6 bits, scaled by two float16s."""
    q = _fields(block[:, -128:], 4, 32).reshape(-1, 8, 32)
    if bits == 5:
        q = q | _fields(block[:, 16:48], 1, 32).reshape(q.shape) << 4
    own = block[:, 4:12].reshape(-1, 2, 1, 4).cast(dtypes.int32)
    # The last four runs have their low bits in the third word, and the rest above the first four's.
    later = _fields(block[:, 12:16], 4, 4).reshape(own.shape) | own >> 6 << 4
    both = Tensor.arange(2).reshape(2, 1).eq(0).where(own & 63, later).reshape(-1, 2, 8, 1)
    return Blocks(q, 0, _half(block, 0), _half(block, 2), both[:, 0], -both[:, 1])


def _q2_k(block: Tensor) -> Blocks:
    """Sixteen runs of 16. Each has a scale and a minimum of 4 bits, scaled by two float16s."""
    q, both = _fields(block[:, 16:80], 2, 32), block[:, :16].cast(dtypes.int32).unsqueeze(2)
    halves = _half(block, 80), _half(block, 82)
    return Blocks(q.reshape(-1, 16, 16), 0, *halves, both & 15, -(both >> 4))


def _q3_k(block: Tensor) -> Blocks:
    """Sixteen runs of 16, each with a scale of 6 bits. The high bits of both are kept apart."""
    high, low = _fields(block[:, :32], 1, 32), _fields(block[:, 32:96], 2, 32)
    q = low.reshape(-1, 16, 16) | high.reshape(-1, 16, 16) << 2
    low, high = _fields(block[:, 96:104], 4, 8), _fields(block[:, 104:108], 2, 4)
    scales = low.reshape(-1, 16, 1) | high.reshape(-1, 16, 1) << 4
    return Blocks(q, 4, _half(block, 108), scales=scales - 32)


def _iq4_nl(block: Tensor) -> Blocks:
    """Like Q4_0, but its 16 levels are not evenly spaced."""
    q = _fields(block[:, 2:], 4, 16).reshape(-1, 1, 32)
    return Blocks(q, 128, _half(block, 0), levels=_IQ4_LEVELS)


def _iq4_xs(block: Tensor) -> Blocks:
    """Eight runs of 32 with those levels, each with a scale of 6 bits."""
    q = _fields(block[:, 8:], 4, 16).reshape(-1, 8, 32)
    high, low = _fields(block[:, 2:4], 2, 1), _fields(block[:, 4:8], 4, 1)
    scales = low.reshape(-1, 8, 1) | high.reshape(-1, 8, 1) << 4
    return Blocks(q, 128, _half(block, 0), scales=scales - 32, levels=_IQ4_LEVELS)


def _q6_k(block: Tensor) -> Blocks:
    """Sixteen runs of 16, each with a scale of 8 bits."""
    low, high = _fields(block[:, :128], 4, 64), _fields(block[:, 128:192], 2, 32)
    q = low.reshape(-1, 16, 16) | high.reshape(-1, 16, 16) << 4
    scales = block[:, 192:208].bitcast(dtypes.int8).reshape(-1, 16, 1)
    return Blocks(q, 32, _half(block, 208), scales=scales)


class Scheme(NamedTuple):
    """One of ggml's block formats."""

    name: str
    elements: int  # In a block.
    nbytes: int
    bits: int  # Of a code.
    unpack: Callable[[Tensor], Blocks]


SCHEMES = {  # By ggml's number for them.
    2: Scheme("Q4_0", 32, 18, 4, partial(_small, bits=4, has_minimum=False)),
    3: Scheme("Q4_1", 32, 20, 4, partial(_small, bits=4, has_minimum=True)),
    6: Scheme("Q5_0", 32, 22, 5, partial(_small, bits=5, has_minimum=False)),
    7: Scheme("Q5_1", 32, 24, 5, partial(_small, bits=5, has_minimum=True)),
    8: Scheme("Q8_0", 32, 34, 8, _q8_0),
    10: Scheme("Q2_K", 256, 84, 2, _q2_k),
    11: Scheme("Q3_K", 256, 110, 3, _q3_k),
    12: Scheme("Q4_K", 256, 144, 4, partial(_k, bits=4)),
    13: Scheme("Q5_K", 256, 176, 5, partial(_k, bits=5)),
    14: Scheme("Q6_K", 256, 210, 6, _q6_k),
    20: Scheme("IQ4_NL", 32, 18, 4, _iq4_nl),
    23: Scheme("IQ4_XS", 256, 136, 4, _iq4_xs),
}


@dataclass(frozen=True)
class Quantized:
    """A quantised weight. It holds only the bytes: dequantised values would stay once computed."""

    blocks: Tensor
    scheme: Scheme
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice) -> Quantized:
        (start, stop, _), each = rows.indices(self.shape[0]), len(self.blocks) // self.shape[0]
        blocks = self.blocks[start * each : stop * each]
        return Quantized(blocks, self.scheme, (stop - start, *self.shape[1:]))

    def float(self) -> Tensor:
        return self.scheme.unpack(self.blocks).float().reshape(self.shape)
