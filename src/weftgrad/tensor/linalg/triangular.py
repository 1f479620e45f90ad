"""Solves triangular systems, by substitution."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weftgrad.tensor.linalg.blocks import (
    blocking,
    on_diagonal,
    part,
    with_gradient,
    with_identity,
    with_part,
)
from weftgrad.tensor.loops import repeat

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


def triangle(a: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """With zeros in the other half, and if `unit`, ones on the diagonal."""
    half = a.triu() if upper else a.tril()
    return on_diagonal(a).where(1, half) if unit else half


def substitute(t: Tensor, b: Tensor, upper: bool) -> Tensor:
    """x with t @ x = b, for a small triangle. Rows of x that are not yet known are zeros."""

    def solve_row(j: Tensor, x: Tensor) -> list[Tensor]:
        row = part(t, -2, j)
        return [with_part(x, -2, j, (part(b, -2, j) - row @ x) / part(row, -1, j))]

    return repeat(t._shape[-1], solve_row, b.zeros_like(), reverse=upper)[0]


def _in_blocks(t: Tensor, b: Tensor, upper: bool) -> Tensor:
    count, width = blocking(n := t._shape[-1])
    t, b = with_identity(t, count * width), b.pad((0, 0, 0, count * width - n))

    def solve_block(k: Tensor, x: Tensor) -> list[Tensor]:
        rows = part(t, -2, k, width)
        rest = b if count == 1 else part(b, -2, k, width) - rows @ x
        return [with_part(x, -2, k, substitute(part(rows, -1, k, width), rest, upper))]

    return repeat(count, solve_block, b.zeros_like(), reverse=upper)[0][..., :n, :]


def solve_triangular(t: Tensor, b: Tensor, upper: bool) -> Tensor:
    """x with t @ x = b. The two have the same batch axes, and `t` has zeros in its other half."""

    def rule(t: Tensor, b: Tensor, x: Tensor, g: Tensor) -> list[Tensor]:
        by_b = solve_triangular(t.mH, g, not upper)
        return [-by_b @ x.mH, by_b]

    return with_gradient([_in_blocks(t.detach(), b.detach(), upper)], [t, b], rule)[0]
