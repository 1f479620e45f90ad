"""Matrix factorisations as methods. `tensor/linalg/` has the algorithms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import DType, real_of, widened
from weftgrad.tensor.arguments import check_choice, to_int
from weftgrad.tensor.linalg import householder, jacobi
from weftgrad.tensor.linalg.blocks import full_precision
from weftgrad.tensor.promotion import as_float, concrete

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class LinalgMixin:
    def newton_schulz(
        self: Tensor, steps: int, params: Sequence[float], eps: float = 1e-7
    ) -> Tensor:
        """Pushes the singular values towards 1, as the Muon optimiser does.

        After dividing by the Frobenius norm, each step is x = sum(params[i] * (x @ x.T)^i @ x).
        """
        rows, columns = self._as_matrices("newton_schulz")[0].shape[-2:]
        if not params or to_int(steps) < 0:
            raise ShapeError(f"newton_schulz needs steps >= 0 and params, not {steps} and {params}")
        if rows > columns:  # This makes x @ x.T the smaller of the two products.
            return self.mT.newton_schulz(steps, params, eps).mT
        wide, dtype = self._widened()
        x = self._result(wide)
        x = (x / (x.norm(axis=(-2, -1), keepdim=True) + eps)).cast(dtype)
        for _ in range(steps):
            powers = [x @ x.mH]
            while len(powers) < len(params) - 1:
                powers.append(powers[-1] @ powers[0])
            terms = [power * factor for power, factor in zip(powers, params[1:], strict=False)]
            x = x * params[0] + sum(terms[1:], terms[0]) @ x if terms else x * params[0]
        return x

    def qr(self: Tensor, mode: str = "complete") -> tuple[Tensor, Tensor]:
        """Orthogonal Q and upper triangular R with Q @ R = self. Q is square unless "reduced"."""
        check_choice("qr's mode", mode, ("complete", "reduced"))
        x, dtype = self._as_matrices("qr")
        with full_precision:
            q, r = householder.qr(x, mode == "complete")
        return q.cast(dtype), r.cast(dtype)

    def svd(self: Tensor, full_matrices: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """U, S and Vh with U @ diag(S) @ Vh = self. The singular values S are descending.

        The vectors of a repeated singular value have no derivative, so a gradient through them is
        NaN, as in torch.
        """
        x, dtype = self._as_matrices("svd")
        with full_precision:
            u, s, vh = jacobi.svd(jacobi.widest(x), full_matrices)
        return u.cast(dtype), s.cast(real_of(dtype)), vh.cast(dtype)

    def _as_matrices(self: Tensor, name: str) -> tuple[Tensor, DType]:
        """In floats of at least 32 bits, and the dtype that a result returns to."""
        if self.ndim < 2:
            raise ShapeError(f"{name} needs at least two axes, but the shape is {self._shape}")
        dtype = concrete(as_float(self.dtype))
        return self.cast(widened(dtype)), dtype
