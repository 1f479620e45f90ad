"""Matrix instructions, as data: D = A @ B + C, with A as m x k and B as k x n.

The lanes of a warp each hold some elements of each matrix. A layout takes a lane and an element's
number, and gives its row and column. It is plain arithmetic, so it works on numbers, on arrays and
on indices alike.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from weftgrad.ir.dtype import DType, bfloat16, float16, float32

Layout = Callable[[Any, Any], tuple[Any, Any]]


@dataclass(frozen=True)
class Fragment:
    """The part of a matrix that each lane holds in registers."""

    elements: int  # In each lane.
    layout: Layout

    def transposed(self) -> Fragment:
        return Fragment(self.elements, lambda lane, e: self.layout(lane, e)[::-1])


@dataclass(frozen=True, eq=False, repr=False)
class MatrixInstruction:
    """One tensor-core or matrix-unit instruction: its shape, dtype and fragment layouts."""

    name: str
    m: int
    n: int
    k: int
    dtype: DType  # Of A and B. C and D are float32.
    lanes: int
    a: Fragment
    b: Fragment
    c: Fragment  # And D.
    ignored_bits: int = 0  # The low bits of A and B that it drops.

    def __repr__(self) -> str:
        return f"{self.name}_{self.m}x{self.n}x{self.k}_{self.dtype.name}"


def _for_halves(
    name: str, shape: tuple[int, int, int], lanes: int, *parts: Fragment
) -> tuple[MatrixInstruction, ...]:
    a, b, c = parts
    return tuple(MatrixInstruction(name, *shape, t, lanes, a, b, c) for t in (float16, bfloat16))


# ---- NVIDIA: mma.sync. Four lanes share a row of A or C, or a column of B. ----

_CUDA_PAIRS = Fragment(4, lambda i, e: (i // 4 + 8 * (e // 2), 2 * (i % 4) + e % 2))
CUDA_16_8_16 = _for_halves(
    "mma",
    (16, 8, 16),
    32,
    Fragment(8, lambda i, e: (i // 4 + 8 * (e // 2 % 2), 2 * (i % 4) + e % 2 + 8 * (e // 4))),
    Fragment(4, lambda i, e: (2 * (i % 4) + e % 2 + 8 * (e // 2), i // 4)),
    _CUDA_PAIRS,
)
CUDA_16_8_8 = _for_halves(
    "mma",
    (16, 8, 8),
    32,
    _CUDA_PAIRS,
    Fragment(2, lambda i, e: (2 * (i % 4) + e, i // 4)),
    _CUDA_PAIRS,
)
CUDA_TF32 = MatrixInstruction(
    "mma",
    *(16, 8, 8),
    float32,
    32,
    Fragment(4, lambda i, e: (i // 4 + 8 * (e % 2), i % 4 + 4 * (e // 2))),
    Fragment(2, lambda i, e: (i % 4 + 4 * e, i // 4)),
    _CUDA_PAIRS,
    ignored_bits=13,
)

# ---- AMD: WMMA and MFMA. A lane has a row of A, or a column of B or C. ----


def _amd(
    name: str, shape: tuple[int, int, int], lanes: int, a: Fragment, c: Fragment
) -> tuple[MatrixInstruction, ...]:
    return _for_halves(name, shape, lanes, a, a.transposed(), c)


# Lanes 16 to 31 must repeat what lanes 0 to 15 hold of A and B.
RDNA3 = _amd(
    "wmma",
    (16, 16, 16),
    32,
    Fragment(16, lambda i, e: (i % 16, e)),
    Fragment(8, lambda i, e: (2 * e + i // 16, i % 16)),
)
RDNA4 = _amd(
    "wmma",
    (16, 16, 16),
    32,
    Fragment(8, lambda i, e: (i % 16, 8 * (e // 4) + 4 * (i // 16) + e % 4)),
    Fragment(8, lambda i, e: (8 * (i // 16) + e, i % 16)),
)
_CDNA_QUADS = Fragment(4, lambda i, e: (i % 16, 4 * (i // 16) + e))
_CDNA_SINGLES = Fragment(1, lambda i, e: (i % 16, i // 16))
CDNA3 = (
    *_amd("mfma", (16, 16, 16), 64, _CDNA_QUADS, _CDNA_QUADS.transposed()),
    *_amd(
        "mfma",
        (32, 32, 8),
        64,
        Fragment(4, lambda i, e: (i % 32, 4 * (i // 32) + e)),
        Fragment(16, lambda i, e: (8 * (e // 4) + 4 * (i // 32) + e % 4, i % 32)),
    ),
    MatrixInstruction(
        "mfma",
        16,
        16,
        4,
        float32,
        64,
        _CDNA_SINGLES,
        _CDNA_SINGLES.transposed(),
        _CDNA_QUADS.transposed(),
    ),
)

# ---- Apple and Intel ----

_METAL = Fragment(2, lambda i, e: (4 * (i // 16) + i // 2 % 4, 4 * (i // 8 % 2) + 2 * (i % 2) + e))
METAL = tuple(
    MatrixInstruction("simdgroup", 8, 8, 8, dtype, 32, _METAL, _METAL, _METAL)
    for dtype in (float16, bfloat16, float32)
)

INTEL = _for_halves(
    "dpas",
    (8, 8, 16),
    8,
    Fragment(16, lambda i, e: (e // 2, 2 * i + e % 2)),
    Fragment(16, lambda i, e: (e, i)),
    Fragment(8, lambda i, e: (e, i)),
)

# An outer product on a CPU core, so one "lane" holds everything.
_AMX_COLUMN = Fragment(16, lambda i, e: (e, 0))
AMX = MatrixInstruction(
    "amx",
    16,
    16,
    1,
    float32,
    1,
    _AMX_COLUMN,
    _AMX_COLUMN.transposed(),
    Fragment(256, lambda i, e: (e // 16, e % 16)),
)
