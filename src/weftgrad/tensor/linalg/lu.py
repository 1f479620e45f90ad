"""Gaussian elimination with partial pivoting, and the solutions and determinants that it gives.

Rows are not swapped along the way. Each is only marked when it becomes a pivot, and all are put in
order at the end. A panel is stored transposed, so that vectors run down its columns.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from weftgrad.ir.dtype import bool_, int32
from weftgrad.ir.index import Size
from weftgrad.tensor.linalg.blocks import (
    blocking,
    diagonal,
    epsilon,
    identity,
    joined,
    numbers,
    on_diagonal,
    part,
    stages,
    with_gradient,
    with_identity,
    with_part,
)
from weftgrad.tensor.linalg.triangular import solve_triangular, substitute, triangle
from weftgrad.tensor.loops import repeat

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class LU(NamedTuple):
    """a[order] = L @ U. The factors share one matrix, without the ones on L's diagonal."""

    factors: Tensor
    order: Tensor  # A column of row numbers.

    @property
    def place(self) -> Tensor:
        """The inverse permutation."""
        return self.order.mT.eq(numbers(self.order, -2)).argmax(-1, keepdim=True)

    @property
    def is_singular(self) -> Tensor:
        return diagonal(self.factors).eq(0).any(-1)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return x._taken(-2, index.expand(*index._shape[:-1], x._shape[-1]))


def _eliminate(a: Tensor, count: Size, width: int) -> list[Tensor]:
    """Eliminates the first `count` blocks of columns.

    Gives what is left of `a`, which rows are not pivots, the panels, the rows of U and their order.
    """
    row = numbers(a, -1)  # Along a panel.

    def eliminate_block(k: Tensor, rest: Tensor, is_free: Tensor) -> list[Tensor]:
        def eliminate(j: Tensor, panel: Tensor, is_free: Tensor, order: Tensor) -> list[Tensor]:
            column = part(panel, -2, j)
            best = is_free.where(column.abs(), -1).argmax(-1, keepdim=True)
            is_free = is_free & row.ne(best)
            pivots = panel._taken(-1, best.expand(*panel._shape[:-1], 1)).contiguous()
            pivot, own = part(pivots, -2, j), numbers(panel, -2)
            multiples = pivot.eq(0).where(0, column / pivot).contiguous()
            changed = own.eq(j).where(multiples, panel - pivots * multiples)
            panel = (is_free & (own >= j)).where(changed, panel)
            return [panel, is_free, with_part(order, -2, j, best)]

        given, unknown = part(rest, -1, k, width).mT, a.zeros(*a._shape[:-2], width, 1, dtype=int32)
        panel, is_free, order = repeat(width, eliminate, given, is_free, unknown)
        corner = triangle(_rows(panel.mT, order), upper=False, unit=True)
        upper = substitute(corner, _rows(rest, order), upper=False)
        return [rest - is_free.where(panel, 0).mT @ upper, is_free, panel, upper, order]

    rest, is_free, *stacks = repeat(count, eliminate_block, a, a[..., :1, :].ones_like(dtype=bool_))
    return [rest, is_free, *map(joined, stacks)]


def _in_stages(a: Tensor, counts: list[Size], width: int) -> LU:
    rest, is_free, panels, upper, order = _eliminate(a, counts[0], width)
    is_upper = numbers(upper, -1) // width > numbers(upper, -2) // width
    if len(counts) == 1:
        return LU(is_upper.where(upper, _rows(panels.mT, order)), order)
    done, size = upper._shape[-2:]
    rest = rest[..., done:]
    others = (is_free.cumsum(-1) <= numbers(rest.mT, -2)).sum(-1, keepdim=True)
    inner = _in_stages(_rows(rest, others), counts[1:], width)
    others = _rows(others, inner.order)
    top = is_upper.where(upper, _rows(panels.mT, order).pad((0, size - done)))
    bottom = _rows(panels.mT, others).cat(inner.factors, dim=-1)
    return LU(top.cat(bottom, dim=-2), order.cat(others, dim=-2))


def factorize(a: Tensor) -> LU:
    count, width = blocking(n := a._shape[-1])
    factors, order = _in_stages(with_identity(a.detach(), count * width), stages(count), width)
    return LU(factors[..., :n, :n], order[..., :n, :])


def solve(a: Tensor, lu: LU, b: Tensor, adjoint: bool = False) -> Tensor:
    """x with a @ x = b, or a.mH @ x = b, given the factors of `a`. The batch axes are the same."""
    lower, upper = triangle(lu.factors, False, unit=True), triangle(lu.factors, True)
    if adjoint:
        x = solve_triangular(lower.mH, solve_triangular(upper.mH, b.detach(), False), True)
        x = _rows(x, lu.place)
    else:
        x = solve_triangular(lower, _rows(b.detach(), lu.order), False)
        x = solve_triangular(upper, x, True)

    def rule(a: Tensor, b: Tensor, x: Tensor, g: Tensor) -> list[Tensor]:
        by_b = solve(a, lu, g, not adjoint)
        return [-x @ by_b.mH if adjoint else -by_b @ x.mH, by_b]

    return with_gradient([x], [a, b], rule)[0]


def _inverse_adjoint(a: Tensor, lu: LU) -> Tensor:
    return solve(a, lu, identity(a, *a._shape[-2:]), adjoint=True)


def _parity(lu: LU) -> Tensor:
    """-1 if an odd number of pairs of rows are out of order, and otherwise 1."""
    is_swapped = (lu.order > lu.order.mT) & (numbers(lu.order, -2) < numbers(lu.order.mT, -1))
    return is_swapped.sum((-2, -1)).bitwise_and(1).where(-1, 1)


def determinant(a: Tensor, lu: LU) -> Tensor:
    def rule(a: Tensor, _: Tensor, g: Tensor) -> list[Tensor]:
        """det * inverse is finite even if a is singular, so a pivot of 0 is made tiny instead."""
        largest = lu.factors.triu().norm(math.inf, (-2, -1), keepdim=True)
        tiny = largest.eq(0).where(1, largest) * epsilon(a)
        near = lu._replace(factors=(on_diagonal(a) & lu.factors.eq(0)).where(tiny, lu.factors))
        return [(g * determinant(a, near).conj())[..., None, None] * _inverse_adjoint(a, near)]

    return with_gradient([diagonal(lu.factors).prod(-1) * _parity(lu)], [a], rule)[0]


def log_determinant(a: Tensor, lu: LU) -> list[Tensor]:
    """Its sign, and the logarithm of its magnitude."""

    def rule(a: Tensor, sign: Tensor, log: Tensor, *given: Tensor | None) -> list[Tensor]:
        by_sign, by_log = given
        g = log.zeros_like() if by_log is None else by_log
        if by_sign is not None and sign.dtype.is_complex:
            g = g.complex((sign.conj() * by_sign).imag)
        return [g[..., None, None] * _inverse_adjoint(a, lu)]

    pivots = diagonal(lu.factors)
    sign = pivots.isnan().where(pivots, pivots.sgn()).prod(-1) * _parity(lu)
    return with_gradient([sign, pivots.abs().log().sum(-1)], [a], rule)
