"""Matrix factorisations, over the last two axes.

`qr` and `svd` work in float64 on a matrix scaled to about 1, so that no square overflows and the
many small roundings stay below float32's. Their loops keep the step number in a tensor and the
shapes fixed, so that every step runs the same few kernels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from weftgrad.errors import JitError, ShapeError, TransformError
from weftgrad.ir.dtype import DType, float64
from weftgrad.lazy.record import Record, with_custom_vjp
from weftgrad.tensor.arguments import check_choice, to_int
from weftgrad.tensor.promotion import as_float, concrete

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

VANISHING = 1e-200  # A squared length below this is taken for 0, well before it would underflow.
NEGLIGIBLE = 1e-14  # Relative to the whole, this much is rounding error.
SMALLEST_GAP = 1e-9  # Singular values that are relatively closer are taken to be equal.
MOST_SWEEPS = 60
# Where convergence cannot be watched: sweeps for each doubling of the columns. Tight clusters of
# singular values are the slowest case known, and take about 3.
SWEEPS_PER_DOUBLING = 4


class LinalgMixin:
    def newton_schulz(
        self: Tensor, steps: int, params: Sequence[float], eps: float = 1e-7
    ) -> Tensor:
        """Pushes the singular values towards 1, as the Muon optimiser does.

        After dividing by the Frobenius norm, each step is x = sum(params[i] * (x @ x.T)^i @ x).
        """
        rows, columns = self._matrix_shape("newton_schulz")
        if not params or to_int(steps) < 0:
            raise ShapeError(f"newton_schulz needs steps >= 0 and params, not {steps} and {params}")
        if rows > columns:  # This makes x @ x.T the smaller of the two products.
            return self._transposed().newton_schulz(steps, params, eps)._transposed()
        wide, dtype = self._widened()
        x = self._result(wide)
        x = (x / (x.norm(axis=(-2, -1), keepdim=True) + eps)).cast(dtype)
        for _ in range(steps):
            powers = [x @ x._transposed()]
            while len(powers) < len(params) - 1:
                powers.append(powers[-1] @ powers[0])
            terms = [power * factor for power, factor in zip(powers, params[1:], strict=False)]
            x = x * params[0] + sum(terms[1:], terms[0]) @ x if terms else x * params[0]
        return x

    def qr(self: Tensor, mode: str = "complete") -> tuple[Tensor, Tensor]:
        """Orthogonal Q and upper triangular R with Q @ R = self. Q is square unless "reduced"."""
        check_choice("qr's mode", mode, ("complete", "reduced"))
        rows, columns = self._matrix_shape("qr")
        x, scale, dtype = self._scaled()
        q, r = x._householder(rows if mode == "complete" else min(rows, columns))
        return q.cast(dtype), (r * scale).cast(dtype)

    def svd(self: Tensor, full_matrices: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """U, S and Vh with U @ diag(S) @ Vh = self. The singular values S are descending.

        Where it can, this computes at the call, so as to stop once it has converged. Under TinyJit
        or vmap it takes as many steps as the slowest matrices need. The vectors of a repeated
        singular value have no derivative, so a gradient through them is NaN, as in torch.
        """
        rows, columns = self._matrix_shape("svd")
        if rows < columns:
            v, values, uh = self._transposed().svd(full_matrices)
            return uh._transposed(), values, v._transposed()
        x, scale, dtype = self._scaled()
        v, values = x.detach()._jacobi()
        repeated = (~values._are_distinct()).sum(-2, keepdim=True) > 1
        # No gradient passes through the iteration. Each refinement makes the error in v, as a
        # function of x, quadratically smaller, so after two its first three derivatives are right.
        v = x._refined(x._refined(v, values), values)
        stretched = x @ v
        lengths = (values > NEGLIGIBLE).where(stretched.norm(axis=-2), 0)
        values = values + (lengths - lengths.detach())

        # Dividing the columns by their lengths would fail for those of length 0.
        u, r = stretched._householder(rows if full_matrices else columns)
        backwards = (r.diagonal(0, -2, -1) < 0).pad((0, u._shape[-1] - columns)).unsqueeze(-2)
        u, values = backwards.where(-u, u), values * scale.squeeze(-1)
        u, v = (vectors._without_derivative(repeated) for vectors in (u, v))
        return u.cast(dtype), values.cast(dtype), v._transposed().cast(dtype)

    def _matrix_shape(self: Tensor, name: str) -> tuple[int, int]:
        if self.ndim < 2:
            raise ShapeError(f"{name} needs at least two axes, but the shape is {self._shape}")
        return to_int(self._shape[-2]), to_int(self._shape[-1])

    def _transposed(self: Tensor) -> Tensor:
        return self.transpose(-2, -1)

    def _identity(self: Tensor, rows: int, columns: int) -> Tensor:
        """An identity matrix for each matrix of this tensor."""
        return self.eye(rows, columns, self.dtype).expand(*self._shape[:-2], rows, columns)

    def _scaled(self: Tensor) -> tuple[Tensor, Tensor, DType]:
        """Each matrix in float64 divided by its largest element, that divisor, the final dtype."""
        x = self.cast(float64).reshape(*self._shape[:-2], *map(to_int, self._shape[-2:]))
        largest = x.detach().norm(math.inf, (-2, -1), keepdim=True)
        scale = largest.eq(0).where(1, largest)
        return x / scale, scale, concrete(as_float(self.dtype))

    def _householder(self: Tensor, kept: int) -> tuple[Tensor, Tensor]:
        """The first `kept` columns of Q and rows of R, by one reflection for each column."""
        rows, columns = self._shape[-2:]
        row = self.arange(rows).unsqueeze(1)
        r, k, reflectors = self, self.const(0, row.dtype), []
        for _ in range(min(rows - 1, columns)):
            k = k.contiguous()
            column = (row >= k).where(r._taken(-1, k.expand(*self._shape[:-1], 1)), 0)
            reflectors.append(column._reflector_onto(row.eq(k)))
            r, k = r._reflected(reflectors[-1]), k + 1
        q = self._identity(rows, kept)
        for reflector in reversed(reflectors):
            q = q._reflected(reflector)
        return q, r[..., :kept, :].triu()

    def _reflector_onto(self: Tensor, axis: Tensor) -> Tensor:
        """The Householder vector, of length sqrt(2), that reflects this column onto `axis`."""
        squared = self.square().sum(-2, keepdim=True)
        along = axis.where(self, 0).sum(-2, keepdim=True)
        vanishes = squared < VANISHING
        length = vanishes.where(1, squared).sqrt()
        length = (along < 0).where(-length, length)  # The sign that avoids cancellation.
        normal = axis.where(self + length, self) * (length * (length + along)).rsqrt()
        return vanishes.where(0, normal).contiguous()

    def _reflected(self: Tensor, reflector: Tensor) -> Tensor:
        return (self - reflector * (reflector._transposed() @ self)).contiguous()

    def _jacobi(self: Tensor) -> tuple[Tensor, Tensor]:
        """V and S of a tall matrix, by one-sided Jacobi: rotating column pairs until orthogonal.

        The pairs follow a round-robin ordering, so that each round is one batched rotation.
        """
        *batch, _, size = self._shape
        if size < 2:
            return self._identity(size, size), self.norm(axis=-2)
        # QR preconditioning: two factorisations leave a square whose columns are far closer to
        # orthogonal. Without it, an ill-conditioned matrix takes several times as many sweeps.
        start, upper = self._householder(size)[1]._transposed()._householder(size)
        # Each line is a column of that square, and then the column of V that turns with it.
        count = size + size % 2
        lines = upper.cat(start._transposed(), dim=-1).pad((0, 0, 0, count - size))
        seats = self._tensor([0, count - 1, *range(1, count - 1)])
        is_eager = lines._is_readable()
        enough = SWEEPS_PER_DOUBLING * (count - 1).bit_length() + 3
        for _ in range(MOST_SWEEPS if is_eager else enough):
            for _ in range(count - 1):
                lines = lines._rotated(size)[..., seats, :].contiguous()
                if is_eager:
                    lines.realize()
            if is_eager and not lines[..., :size]._is_skewed(NEGLIGIBLE).any().item():
                break
        square, vh = lines[..., :size, :].split(size, -1)
        failed = square._is_skewed(NEGLIGIBLE * 100)
        values, order = failed.where(math.nan, square).norm(axis=-1).sort(descending=True)
        order = order.unsqueeze(-1).expand(*batch, size, size)
        return failed.where(math.nan, vh)._taken(-2, order)._transposed(), values

    def _is_readable(self: Tensor) -> bool:
        """False in a jitted or a mapped function, where there are no values yet."""
        try:
            self.numpy()
        except (JitError, TransformError):
            return False
        return True

    def _rotated(self: Tensor, width: int) -> Tensor:
        """Rotates rows i and n - 1 - i, so that their first `width` elements become orthogonal."""
        own, other = self[..., :width], self.flip(-2)[..., :width]
        squared, overlap = ((own * x).sum(-1, keepdim=True) for x in (own, other))
        # Both lines of a pair use the first one's numbers, and turn in opposite directions.
        half = self._shape[-2] // 2
        gap, overlap = (squared.flip(-2) - squared)[..., :half, :], overlap[..., :half, :] * 2
        radius = (gap.square() + overlap.square()).sqrt()
        tangent: Tensor = (radius < VANISHING**0.5).where(0, overlap / (gap + radius.copysign(gap)))
        tangent = tangent.cat(-tangent.flip(-2), dim=-2)
        return (self - self.flip(-2) * tangent) * (tangent.square() + 1).rsqrt()

    def _is_skewed(self: Tensor, tolerance: float) -> Tensor:
        """For each matrix, whether some rows are not yet orthogonal. NaN counts as converged."""
        lengths = self.norm(axis=-1, keepdim=True)
        allowed = (lengths + lengths._transposed()) * lengths.max(-2, keepdim=True) * tolerance
        return ((self @ self._transposed()).triu(1).abs() > allowed).any((-2, -1), keepdim=True)

    def _are_distinct(self: Tensor) -> Tensor:
        """For each pair of these singular values, whether they differ by more than SMALLEST_GAP."""
        gaps = self.unsqueeze(-1) - self.unsqueeze(-2)
        return gaps.abs() > self[..., None, :1] * SMALLEST_GAP

    def _without_derivative(self: Tensor, columns: Tensor) -> Tensor:
        """The same values. A gradient that enters these columns becomes NaN, unless it is 0."""
        flags = columns.pad((0, self._shape[-1] - columns._shape[-1]))._value.expand(self._shape)

        def pullback(gradients: Sequence[Record | None]) -> list[Record | None]:
            return [g and (flags & g.ne(0)).where(math.nan, g) for g in gradients]

        return self._result(with_custom_vjp([self._value], [self._value], pullback)[0])

    def _refined(self: Tensor, v: Tensor, values: Tensor) -> Tensor:
        """A step of Newton's method towards the v that gives self @ v orthogonal columns."""
        stretched = self @ v
        overlaps = stretched._transposed() @ stretched
        squared = overlaps.diagonal(0, -2, -1).unsqueeze(-2)
        gaps = squared - squared._transposed()
        distinct = values._are_distinct()
        turn = distinct.where(overlaps / distinct.where(gaps, 1), 0)
        return v + v @ (turn + turn @ turn / 2)
