"""Gaussian elimination with partial pivoting, and the solutions and determinants that it gives.

Rows are not swapped along the way. Each is only marked when it becomes a pivot, and all are put in
order at the end. A panel is stored transposed, so that vectors run down its columns.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from weftgrad.ir.dtype import int32
from weftgrad.tensor.linalg.blocks import (
    blocking,
    diagonal,
    epsilon,
    identity,
    joined,
    numbers,
    on_diagonal,
    part,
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
    order: Tensor  # A column of row numbers,
    place: Tensor  # and the inverse permutation.

    @property
    def is_singular(self) -> Tensor:
        return diagonal(self.factors).eq(0).any(-1)


def _rows(x: Tensor, index: Tensor) -> Tensor:
    return x._taken(-2, index.expand(*index._shape[:-1], x._shape[-1]))


def factorize(a: Tensor) -> LU:
    count, width = blocking(n := a._shape[-1])
    a = with_identity(a.detach(), size := count * width)
    row = numbers(a, -1)  # Along a panel.

    def eliminate_block(k: Tensor, rest: Tensor, place: Tensor) -> list[Tensor]:
        def eliminate(j: Tensor, panel: Tensor, place: Tensor, order: Tensor) -> list[Tensor]:
            column = part(panel, -2, j)
            best = (place < 0).where(column.abs(), -1).argmax(-1, keepdim=True)
            place = row.eq(best).where(k * width + j, place)
            pivots = panel._taken(-1, best.expand(*panel._shape[:-1], 1)).contiguous()
            pivot, own = part(pivots, -2, j), numbers(panel, -2)
            multiples = pivot.eq(0).where(0, column / pivot).contiguous()
            changed = own.eq(j).where(multiples, panel - pivots * multiples)
            panel = ((place < 0) & (own >= j)).where(changed, panel)
            return [panel, place, with_part(order, -2, j, best)]

        unknown = a.zeros(*a._shape[:-2], width, 1, dtype=int32)
        panel, place, order = repeat(width, eliminate, part(rest, -1, k, width).mT, place, unknown)
        corner = triangle(_rows(panel.mT, order), upper=False, unit=True)
        upper = substitute(corner, _rows(rest, order), upper=False)
        return [rest - (place < 0).where(panel, 0).mT @ upper, place, panel, upper, order]

    unplaced = a.full((*a._shape[:-2], 1, size), -1, int32)
    _, place, *stacks = repeat(count, eliminate_block, a, unplaced)
    panels, upper, order = map(joined, stacks)
    factors = _rows(panels.mT, order)
    if count != 1:
        factors = (numbers(a, -1) // width > numbers(a, -2) // width).where(upper, factors)
    return LU(factors[..., :n, :n], order[..., :n, :], place.mT[..., :n, :])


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
