"""Linear algebra on the last two axes, with the names and arguments of `torch.linalg`.

A matrix that is singular, or not positive definite, raises `LinAlgError` when the result is
computed. With `check_errors=False` its result is NaN instead. `tensor/linalg/` has the algorithms.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from weftgrad.errors import LinAlgError, ShapeError
from weftgrad.ir.dtype import DType, int32, real_of, widened
from weftgrad.ir.index import prod
from weftgrad.lazy.sizes import at_least, equal, same_shape
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import broadcast, check_choice
from weftgrad.tensor.linalg import cholesky as positive
from weftgrad.tensor.linalg import householder, jacobi, lu, triangular
from weftgrad.tensor.linalg.blocks import diagonal, full_precision, identity, with_gradient
from weftgrad.tensor.promotion import promote

__all__ = [
    "LinAlgError", "cholesky", "det", "eigh", "eigvalsh", "inv", "lstsq", "matrix_rank", "pinv",
    "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals",
]  # fmt: skip

Tolerance = float | Tensor | None


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Lstsq(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _square(a: Tensor, name: str) -> tuple[Tensor, DType]:
    a, dtype = a._as_matrices(name)
    if not equal(*a._shape[-2:]):
        raise ShapeError(f"{name} needs square matrices, but the shape is {a._shape}")
    return a.reshape(*a._shape[:-1], a._shape[-2]), dtype


def _unless(failed: Tensor, x: Tensor, name: str, fault: str, check_errors: bool) -> Tensor:
    """`x`, but NaN for the matrices that have failed, which also raise if that is wanted."""
    if check_errors:
        which = "the matrix" if not failed.ndim else "batch element {index}"
        x = x._refused_if(failed, f"{name}: {which} is {fault}", LinAlgError)
    return failed[..., None, None].where(math.nan, x)


def _system(a: Tensor, b: Tensor, name: str, solver: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Checks, promotes and broadcasts the two sides of a @ x = b."""
    (a, left), (b, right) = _square(a, name), b._as_matrices(name)
    if not equal(a._shape[-1], b._shape[-2]):
        raise ShapeError(f"{name} cannot solve {a._shape} for {b._shape}: their sizes differ")
    a, b = (x.cast(promote(a.dtype, b.dtype)) for x in (a, b))
    batch, n, count = broadcast(a._shape[:-2], b._shape[:-2]), a._shape[-1], b._shape[-1]
    if a.ndim == 2 and batch:  # All the right-hand sides share one factorisation.
        x = solver(a, b._move_axis(-2, 0).reshape(n, prod(batch) * count))
        x = x.reshape(n, *batch, count)._move_axis(0, -2)
    else:
        x = solver(a.expand(*batch, n, n), b.expand(*batch, n, count))
    return x.cast(promote(left, right))


def _is_vectors(a: Tensor, b: Tensor) -> bool:
    return b.ndim == 1 or same_shape(b._shape, a._shape[:-1])


def _solve(a: Tensor, b: Tensor, name: str, check_errors: bool) -> Tensor:
    def solver(a: Tensor, b: Tensor) -> Tensor:
        factors = lu.factorize(a)
        return _unless(factors.is_singular, lu.solve(a, factors, b), name, "singular", check_errors)

    return _system(a, b, name, solver)


@full_precision
def solve(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = True) -> Tensor:
    """X with A @ X = B, or if not `left`, X @ A = B. With the shape A.shape[:-1], B is vectors."""
    if not left:
        return _solve(A.mT, B.mT, "solve", check_errors).mT
    if _is_vectors(A, B):
        return _solve(A, B.unsqueeze(-1), "solve", check_errors).squeeze(-1)
    return _solve(A, B, "solve", check_errors)


@full_precision
def inv(A: Tensor, *, check_errors: bool = True) -> Tensor:
    a, dtype = _square(A, "inv")
    return _solve(a, identity(a, *a._shape[-2:]), "inv", check_errors).cast(dtype)


@full_precision
def solve_triangular(
    A: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    check_errors: bool = True,
) -> Tensor:
    """It reads only that half of A. With `unitriangular`, it takes the diagonal for ones."""

    def solver(a: Tensor, b: Tensor) -> Tensor:
        t = triangular.triangle(a, upper == left, unitriangular)
        x, failed = triangular.solve_triangular(t, b, upper == left), diagonal(t).eq(0).any(-1)
        return _unless(failed, x, "solve_triangular", "singular", check_errors)

    name = "solve_triangular"
    return _system(A, B, name, solver) if left else _system(A.mT, B.mT, name, solver).mT


@full_precision
def cholesky(A: Tensor, *, upper: bool = False, check_errors: bool = True) -> Tensor:
    """The lower triangle L with L @ L.mH = A, or with `upper`, L.mH. It reads that half of A."""
    a, dtype = _square(A, "cholesky")
    lower = positive.cholesky(a, upper)
    failed = diagonal(lower.detach()).isnan().any(-1)
    lower = _unless(failed, lower, "cholesky", "not positive definite", check_errors)
    return (lower.mH if upper else lower).cast(dtype)


@full_precision
def det(A: Tensor) -> Tensor:
    a, dtype = _square(A, "det")
    return lu.determinant(a, lu.factorize(a)).cast(dtype)


@full_precision
def slogdet(A: Tensor) -> Slogdet:
    """The determinant's sign, and the logarithm of its magnitude, which does not overflow."""
    a, dtype = _square(A, "slogdet")
    sign, log = lu.log_determinant(a, lu.factorize(a))
    return Slogdet(sign.cast(dtype), log.cast(real_of(dtype)))


@full_precision
def eigh(A: Tensor, UPLO: str = "L") -> Eigh:
    """Of a Hermitian matrix, given its lower ("L") or upper ("U") half. The values ascend."""
    check_choice("UPLO", UPLO, ("L", "U"))
    a, dtype = _square(A, "eigh")
    values, vectors = jacobi.eigh(jacobi.widest(a if UPLO == "L" else a.mH))
    return Eigh(values.cast(real_of(dtype)), vectors.cast(dtype))


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    return eigh(A, UPLO).eigenvalues


def qr(A: Tensor, mode: str = "reduced") -> QR:
    """`mode` may also be "complete", or "r", for which Q is empty."""
    check_choice("qr's mode", mode, ("reduced", "complete", "r"))
    q, r = A.qr("complete" if mode == "complete" else "reduced")
    return QR(_nothing(q) if mode == "r" else q, r)


def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    return SVD(*A.svd(full_matrices))


def svdvals(A: Tensor) -> Tensor:
    return A.svd(full_matrices=False)[1]


def _nothing(like: Tensor) -> Tensor:
    return Tensor.zeros(0, dtype=like.dtype, device=like.device)


def _counts(s: Tensor, a: Tensor, dtype: DType, atol: Tolerance, rtol: Tolerance) -> Tensor:
    """Which singular values are above the tolerances. By default, above the rounding errors."""
    if rtol is None:
        size = a._shape[-1] if at_least(a._shape[-1], a._shape[-2]) else a._shape[-2]
        rtol = Tensor(size).cast(s.dtype) * 2.0 ** -widened(real_of(dtype)).mantissa
        rtol = rtol if atol is None else (s._tensor(atol) > 0).where(0, rtol)
    least = s[..., :1] * s._tensor(rtol).unsqueeze(-1)
    return ~(s <= (least if atol is None else least.maximum(s._tensor(atol).unsqueeze(-1))))


@full_precision
def matrix_rank(
    A: Tensor, *, atol: Tolerance = None, rtol: Tolerance = None, hermitian: bool = False
) -> Tensor:
    a, dtype = A._as_matrices("matrix_rank")
    s = jacobi.svd(jacobi.widest(jacobi.hermitian(a) if hermitian else a).detach(), False)[1]
    return _counts(s, a, dtype, atol, rtol).sum(-1)


def _pseudoinverse_rule(a: Tensor, p: Tensor, g: Tensor) -> list[Tensor]:
    """Golub and Pereyra (1973). It holds while the rank stays, even if singular values repeat."""
    if not at_least(*a._shape[-2:]):  # So that each square product is the smaller one.
        return [_pseudoinverse_rule(a.mH, p.mH, g.mH)[0].mH]
    outside, inside = g.mH @ (p @ p.mH), p @ g.mH
    return [outside - a @ (p @ outside) + p.mH @ (inside - inside @ (p @ a) - g @ p.mH)]


def _pseudoinverse(a: Tensor, dtype: DType, atol: Tolerance, rtol: Tolerance) -> list[Tensor]:
    """And the singular values, and which of them count."""
    u, s, vh = jacobi.svd(a := jacobi.widest(a), False)
    counts = _counts(s, a, dtype, atol, rtol)
    inverse = vh.mH * counts.where(1 / s, 0).unsqueeze(-2) @ u.mH
    return [*with_gradient([inverse], [a], _pseudoinverse_rule), s, counts]


@full_precision
def pinv(
    A: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """Singular values up to `atol`, or `rtol` times the largest, count as 0. `rcond` is `rtol`."""
    a, dtype = _square(A, "pinv") if hermitian else A._as_matrices("pinv")
    a, rtol = jacobi.hermitian(a) if hermitian else a, rcond if rtol is None else rtol
    return _pseudoinverse(a, dtype, atol, rtol)[0].cast(dtype)


@full_precision
def lstsq(
    A: Tensor,
    B: Tensor,
    rcond: float | None = None,
    *,
    driver: str | None = None,
    check_errors: bool = True,
) -> Lstsq:
    """The X of least norm among those that bring A @ X nearest to B.

    The driver "gels" is a QR factorisation, which is quicker and needs full rank. The others are
    an SVD. As in torch, the driver also decides which of the other results are not empty.
    """
    check_choice("lstsq's driver", driver, (None, "gels", "gelsy", "gelsd", "gelss"))
    if _is_vectors(A, B):
        solution, *rest = lstsq(A, B.unsqueeze(-1), rcond, driver=driver, check_errors=check_errors)
        return Lstsq(solution.squeeze(-1), *rest)
    (a, left), (b, right) = A._as_matrices("lstsq"), B._as_matrices("lstsq")
    (m, n), dtype = a._shape[-2:], promote(left, right)
    if not equal(m, b._shape[-2]):
        raise ShapeError(f"lstsq cannot solve {a._shape} for {b._shape}: their rows differ")
    residuals = values = _nothing(a.real).cast(real_of(dtype))
    if driver != "gels":
        inverse, s, counts = _pseudoinverse(a, left, None, rcond)
        x, rank = inverse @ b, counts.sum(-1)
        values = s.cast(real_of(dtype)) if driver in ("gelsd", "gelss") else values
    elif at_least(m, n):
        (q, r), rank = householder.qr(a, False), values.cast(int32)
        x = solve_triangular(r, q.mH @ b, upper=True, check_errors=check_errors)
    else:
        (q, r), rank = householder.qr(a.mH, False), values.cast(int32)
        x = q @ solve_triangular(r.mH, b, upper=False, check_errors=check_errors)
    if driver not in (None, "gelsy") and at_least(m, n + 1):
        residuals = (a @ x - b).abs().square().sum(-2).cast(real_of(dtype))
    return Lstsq(x.cast(dtype), residuals, rank, values)
