"""The QR factorisation, by Householder reflections.

Matrices are stored transposed, so a column is a *line* along memory. A block of reflections is
I - W.T @ conj(V), where V has their vectors as its lines: the WY form of Bischof and Van Loan.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from weftgrad.ir.dtype import real_of
from weftgrad.ir.index import Size
from weftgrad.lazy.autograd.backward import pull_back
from weftgrad.lazy.sizes import at_least, equal
from weftgrad.tensor.linalg import lu
from weftgrad.tensor.linalg.blocks import (
    blocking,
    identity,
    numbers,
    on_diagonal,
    part,
    scaled,
    with_gradient,
    with_part,
)
from weftgrad.tensor.linalg.triangular import solve_triangular
from weftgrad.tensor.loops import repeat

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


def vanishing(x: Tensor) -> float:
    """A square below this is taken for 0, well before it would underflow."""
    return float(2.0 ** (30 - real_of(x.dtype).bias))


def _reflection(line: Tensor, here: Tensor) -> tuple[Tensor, Tensor]:
    """v and tau, such that I - conj(tau) v v.mH clears the line after `here`, as LAPACK's does."""
    row = numbers(line, -1)
    tail, head = (row >= here).where(line, 0), row.eq(here).where(line, 0).sum(-1, keepdim=True)
    squared = (tail * tail.conj()).real.sum(-1, keepdim=True)
    is_zero = squared < vanishing(line)
    beta = (head.real < 0).where(squared.sqrt(), -squared.sqrt())  # Then nothing cancels.
    v = row.eq(here).where(1, is_zero.where(0, tail / (head - beta)))
    return v.contiguous(), is_zero.where(2, (beta - head) / beta)


def householder(a: Tensor, kept: Size) -> tuple[Tensor, Tensor]:
    """The first `kept` columns of Q, and the square R, of a tall matrix with entries near 1."""
    m, n = a._shape[-2:]
    count, width = blocking(n)
    last = m if a.dtype.is_complex else m - 1  # A single real element needs no reflection.

    def reflect_block(k: Tensor, lines: Tensor) -> list[Tensor]:
        def reflect(j: Tensor, vs: Tensor, ws: Tensor) -> list[Tensor]:
            line, here = part(panel, -2, j), k * width + j
            v, tau = _reflection(line - line @ ws.mH @ vs, here)
            w = ((here < n) & (here < last)).where(tau, 0) * (v - v @ vs.mH @ ws)
            return [with_part(vs, -2, j, v), with_part(ws, -2, j, w)]

        panel = part(lines, -2, k, width)
        vs, ws = repeat(width, reflect, panel.zeros_like(), panel.zeros_like())
        return [lines - lines @ ws.mH @ vs, vs, ws]

    def apply_block(k: Tensor, lines: Tensor) -> list[Tensor]:
        return [lines - lines @ part(vs, 0, k)[0].mH @ part(ws, 0, k)[0]]

    lines, vs, ws = repeat(count, reflect_block, a.mT.pad((0, 0, 0, count * width - n)))
    (q,) = repeat(count, apply_block, identity(a, kept, m), reverse=True)
    r = lines[..., :n, :n].mT.triu()
    return q.mT, on_diagonal(r).where(r.real, r) if r.dtype.is_complex else r


def completed(q: Tensor, rest: Tensor) -> Tensor:
    """Joins the first columns of a product of reflections to the rest, which they determine."""
    n, m = q._shape[-1], q._shape[-2]

    def rule(q: Tensor, _: Tensor, g: Tensor) -> list[Tensor]:
        """The rest is a constant plus y @ inverse(y[:n].mH) @ y[n:].mH, with y = q - I."""
        y = q - identity(q, m, n)
        top = y[..., :n, :]
        moving = y @ lu.solve(top, lu.factorize(top), y[..., n:, :].mH, adjoint=True)
        (pulled,) = pull_back([(moving._value, g._value.fitted(moving._shape))], [y._value])
        assert pulled is not None
        return [q._result(pulled)]

    return q.cat(with_gradient([rest], [q], rule)[0], dim=-1)


def _rule(
    a: Tensor, q: Tensor, r: Tensor, by_q: Tensor | None, by_r: Tensor | None
) -> list[Tensor]:
    by_q = q.zeros_like() if by_q is None else by_q
    half = (-q.mH @ by_q if by_r is None else by_r @ r.mH - q.mH @ by_q).triu()
    middle = on_diagonal(half).where(half.real, half + half.mH)
    return [solve_triangular(r, (q @ middle + by_q).mH, upper=True).mH]


def qr(a: Tensor, complete: bool) -> tuple[Tensor, Tensor]:
    m, n = a._shape[-2:]
    if not at_least(m, n):
        q, r = qr(a[..., :m], False)
        return q, r.cat(q.mH @ a[..., m:], dim=-1)
    x, scale = scaled(a.detach())
    whole, r = householder(x, m if complete else n)
    q, r = with_gradient([whole[..., :n], r * scale], [a], _rule)
    if not complete or equal(m, n):
        return q, r
    return completed(q, whole[..., n:]), r.pad((0, 0, 0, m - n))
