"""Singular values and Hermitian eigenvalues, by the one-sided block Jacobi method.

It rotates pairs of lines until all are orthogonal. In one round, each block of lines meets another,
the rotations within the two are found from their small Gram matrix, and one product applies them.
A sweep is a round-robin tournament of blocks. Sweeps go on until every matrix has converged.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from weftgrad.ir.dtype import float64, int32
from weftgrad.lazy.sizes import at_least, equal
from weftgrad.lazy.transfers import devices_of
from weftgrad.runtime.device import Device
from weftgrad.tensor.arguments import to_int
from weftgrad.tensor.linalg.blocks import (
    diagonal,
    epsilon,
    identity,
    numbers,
    on_diagonal,
    scaled,
    with_gradient,
)
from weftgrad.tensor.linalg.householder import completed, householder, vanishing
from weftgrad.tensor.loops import repeat, repeat_while
from weftgrad.tensor.promotion import promote

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

MOST_SWEEPS = 60
LINES_AT_ONCE = 16  # In the two blocks that meet.
NEGLIGIBLE = 16  # Epsilons of the whole. This much is rounding error.
SMALLEST_GAP = 1e-9  # Values that are relatively closer are taken to be equal.


def widest(x: Tensor) -> Tensor:
    """In float64 if its devices have that, since each element is rotated thousands of times."""
    has_double = all(float64 in Device[name].target.dtypes for name in devices_of(x.device))
    return x.cast(promote(x.dtype, float64)) if has_double else x


def _rotation(gram: Tensor, distance: Tensor) -> Tensor:
    """The unitary matrix that makes each line i orthogonal to the line i ^ `distance`."""
    own, size = numbers(gram, -2), gram._shape[-1]
    other, flat = own ^ distance, gram.flatten(-2).unsqueeze(-1)

    def entries(rows: Tensor, columns: Tensor) -> Tensor:
        return flat._taken(-2, (rows * size + columns).expand(*gram._shape[:-1], 1))

    # Both lines of a pair work from the same numbers, and turn in opposite directions.
    first, second = own.minimum(other), own.maximum(other)
    gap, overlap = (
        (entries(second, second) - entries(first, first)).real,
        entries(first, second) * 2,
    )
    squared = gap.square() + (overlap * overlap.conj()).real
    tangent = (squared < vanishing(gram)).where(0, overlap / (gap + squared.sqrt().copysign(gap)))
    cosine = ((tangent * tangent.conj()).real + 1).rsqrt()
    sine = (own < other).where(-tangent, tangent.conj()) * cosine
    return on_diagonal(gram).where(cosine, numbers(gram, -1).eq(other).where(sine, 0)).contiguous()


def _is_skewed(lines: Tensor, tolerance: float) -> Tensor:
    """For each matrix, whether some lines are not yet orthogonal. NaN counts as converged."""
    gram = lines @ lines.mH
    lengths = diagonal(gram).real.sqrt().unsqueeze(-1)
    allowed = (lengths + lengths.mT) * lengths.max(-2, keepdim=True) * tolerance * epsilon(lines)
    return (gram.triu(1).abs() > allowed).any((-2, -1), keepdim=True)


def _orthogonalized(lines: Tensor) -> Tensor:
    """Rotates n lines until their first n elements are orthogonal. Any more just turn with them."""
    batch, (n, length) = lines._shape[:-2], map(to_int, lines._shape[-2:])
    if n < 2:
        return lines
    size = min(LINES_AT_ONCE, 1 << (n - 1).bit_length())
    pairs = -(-n // size)
    seat = lines.arange(2 * pairs, dtype=int32).unsqueeze(1)
    # The first block stays, and the others move up the even seats and back down the odd ones.
    source = (seat % 2).eq(0).where(seat.eq(2).where(1, (seat - 2).maximum(0)), seat + 2)
    source = seat.eq(2 * pairs - 1).where(seat - 1, source)

    def rotate(i: Tensor, gram: Tensor, total: Tensor) -> list[Tensor]:
        rotation = _rotation(gram, i + 1)
        return [rotation @ gram @ rotation.mH, rotation @ total]

    def meet(_: Tensor, lines: Tensor) -> list[Tensor]:
        met = lines.reshape(*batch, pairs, size, length)
        gram = met[..., :n] @ met[..., :n].mH
        met = repeat(size - 1, rotate, gram, identity(gram, size, size))[1] @ met
        if pairs > 1:
            blocks = met.reshape(*batch, 2 * pairs, size // 2 * length)
            met = blocks._taken(-2, source.expand(blocks._shape))
        return [met.reshape(lines._shape)]

    def sweep(lines: Tensor, count: Tensor) -> list[Tensor]:
        return [*repeat(2 * pairs - 1, meet, lines), count + 1]

    def goes_on(lines: Tensor, count: Tensor) -> Tensor:
        return _is_skewed(lines[..., :n], NEGLIGIBLE).any() & (count < MOST_SWEEPS)

    padded = lines.reshape(*batch, n, length).pad((0, 0, 0, pairs * size - n))
    lines = repeat_while(goes_on, sweep, padded, lines.zeros((), dtype=int32))[0][..., :n, :]
    return _is_skewed(lines[..., :n], 100 * NEGLIGIBLE).where(math.nan, lines)


def _in_order(values: Tensor, lines: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    values, order = values.sort(descending=descending)
    return values, lines._taken(-2, order.unsqueeze(-1).expand(lines._shape))


def _are_equal(a: Tensor, b: Tensor, values: Tensor) -> Tensor:
    largest = values.norm(math.inf, -1, keepdim=True).unsqueeze(-1)
    return (a - b).abs() <= largest * max(SMALLEST_GAP, NEGLIGIBLE * epsilon(values))


def _turning(vectors: Tensor, g: Tensor | None, is_free: Tensor) -> tuple[Tensor, Tensor]:
    """The vectors' gradient, NaN where it enters one that is not unique, and its skew part."""
    g = vectors.zeros_like() if g is None else (is_free & g.ne(0)).where(math.nan, g)
    overlaps = vectors.mH @ g
    return g, overlaps - overlaps.mH


def _over(x: Tensor, divisor: Tensor, is_zero: Tensor) -> Tensor:
    return x * is_zero.where(0, 1 / is_zero.where(1, divisor))


# ---- Eigenvalues ----


def _eigh_rule(
    a: Tensor, values: Tensor, v: Tensor, by_values: Tensor | None, by_v: Tensor | None
) -> list[Tensor]:
    row = values.unsqueeze(-2)
    by_row = row.zeros_like() if by_values is None else by_values.unsqueeze(-2)
    if by_v is None:
        return [v * by_row @ v.mH]
    are_equal = _are_equal(row, row.mT, values)
    _, turn = _turning(v, by_v, are_equal.sum(-2, keepdim=True) > 1)
    return [v @ on_diagonal(v).where(by_row, _over(turn / 2, row - row.mT, are_equal)) @ v.mH]


def hermitian(a: Tensor) -> Tensor:
    """From its lower half."""
    return on_diagonal(a).where(a.real, a.tril(-1) + a.tril(-1).mH)


def eigh(a: Tensor) -> list[Tensor]:
    """Ascending values, and the vectors as columns. Only the lower half of `a` counts.

    Shifted to be positive definite, a matrix has its eigenvectors as its singular vectors.
    """
    x, scale = scaled(hermitian(a.detach()))
    shift = x.norm(axis=(-2, -1), keepdim=True).maximum(1) * 1.5
    lines = _orthogonalized(on_diagonal(x).where(x + shift, x))
    lines = lines / lines.norm(axis=-1, keepdim=True)
    values, lines = _in_order((lines @ x * lines.conj()).real.sum(-1), lines, descending=False)
    return with_gradient([values * scale.squeeze(-1), lines.mH], [a], _eigh_rule)


# ---- Singular values ----


def _svd_rule(a: Tensor, u: Tensor, s: Tensor, v: Tensor, *given: Tensor | None) -> list[Tensor]:
    """Townsend (2016), with the term for a complex vector's phase."""
    (by_u, by_s, by_v), row = given, s.unsqueeze(-2)
    is_null = row <= row[..., :1] * (NEGLIGIBLE * epsilon(s))
    by_row = row.zeros_like() if by_s is None else is_null.where(0, by_s.unsqueeze(-2))
    if by_u is None and by_v is None:
        return [u * by_row @ v.mH]
    are_equal, is_tall = _are_equal(row, row.mT, s), u._shape[-2] != u._shape[-1]
    is_repeated = are_equal.sum(-2, keepdim=True) > 1
    by_u, turn_u = _turning(u, by_u, is_repeated | (is_null & is_tall))
    _, turn_v = _turning(v, by_v, is_repeated)
    middle = _over(turn_u * row + row.mT * turn_v, (row - row.mT) * (row + row.mT), are_equal)
    total = u @ on_diagonal(v).where(by_row + _over(turn_u / 2, row, is_null), middle)
    if is_tall:
        total = total + _over(by_u - u @ (u.mH @ by_u), row, is_null)
    return [total @ v.mH]


def svd(a: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor]:
    """U, the descending values, and V.mH."""
    m, n = a._shape[-2:]
    if not at_least(m, n):
        v, s, uh = svd(a.mH, full)
        return uh.mH, s, v.mH
    x, scale = scaled(a.detach())
    # QR preconditioning: two factorisations leave a square whose lines are far closer to
    # orthogonal. Without it, an ill-conditioned matrix takes several times as many sweeps.
    start, upper = householder(householder(x, n)[1].mH, n)
    lines = _orthogonalized(upper.cat(start.mH, dim=-1))
    s, vh = _in_order(lines[..., :n].norm(axis=-1), lines[..., n:], descending=True)
    # Dividing the columns by their lengths would fail for those of length 0.
    q, r = householder(x @ vh.mH, m if full else n)
    signs = (diagonal(r).real < 0).where(-1, 1).unsqueeze(-2)
    u, s, v = with_gradient([q[..., :n] * signs, s * scale.squeeze(-1), vh.mH], [a], _svd_rule)
    if full and not equal(m, n):
        u = u.cat(completed(u * signs, q[..., n:])[..., n:], dim=-1)
    return u, s, v.mH
