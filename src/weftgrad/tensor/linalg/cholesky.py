"""Cholesky's factorisation a = L @ L.mH, blocked and right-looking."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from weftgrad.ir.index import Size
from weftgrad.tensor.linalg.blocks import (
    blocking,
    joined,
    numbers,
    part,
    stages,
    with_gradient,
    with_identity,
    with_part,
)
from weftgrad.tensor.linalg.triangular import solve_triangular
from weftgrad.tensor.loops import repeat

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


def _first_rows(a: Tensor, count: Size, width: int) -> Tensor:
    """The first `count` blocks of rows of L.mH, which lie along memory."""
    column, height = numbers(a, -1), count * width

    def factor_block(k: Tensor, rest: Tensor) -> list[Tensor]:
        def factor_row(j: Tensor, panel: Tensor) -> list[Tensor]:
            """The panel's rows from j on are still zeros."""
            row = part(given, -2, j) - part(part(panel, -1, k, width), -1, j).mH @ panel
            pivot, here = part(part(row, -1, k, width), -1, j).real, k * width + j
            root = (pivot > 0).where(pivot, math.nan).sqrt()
            row = (column > here).where(row / root, column.eq(here).where(root, 0))
            return [with_part(panel, -2, j, row)]

        given = part(rest, -2, k, width)
        (panel,) = repeat(width, factor_row, given.zeros_like())
        return [rest - panel[..., :height].mH @ panel, panel]

    return joined(repeat(count, factor_block, a[..., :height, :])[1])


def _upper_factor(a: Tensor) -> Tensor:
    """L.mH. Only the upper half of `a` counts."""
    count, width = blocking(n := a._shape[-1])
    a, strips = with_identity(a, size := count * width), []
    for blocks in stages(count):
        rows, done = _first_rows(a, blocks, width), blocks * width
        strips.append(rows.pad((size - a._shape[-1], 0)))
        a = a[..., done:, done:] - rows[..., done:].mH @ rows[..., done:]
    return strips[0].cat(*strips[1:], dim=-2)[..., :n, :n]


def _rule(a: Tensor, lower: Tensor, g: Tensor) -> list[Tensor]:
    """Murray (2016). As in torch, it is the gradient among Hermitian matrices."""
    middle = (lower.mH @ g).tril()
    middle = solve_triangular(lower.mH, (middle + middle.tril(-1).mH) * 0.5, upper=True)
    return [solve_triangular(lower.mH, middle.mH, upper=True).mH]


def cholesky(a: Tensor, reads_upper: bool) -> Tensor:
    """L, from one half of `a`. If that is not positive definite, the diagonal has a NaN."""
    upper = _upper_factor(a.detach() if reads_upper else a.detach().mH)
    return with_gradient([upper.mH], [a], _rule)[0]
