"""Layers without weights of their own: normalisation and dropout."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import float32, widened
from weftgrad.ir.expr import Op
from weftgrad.ir.index import prod
from weftgrad.lazy.moments import moments_of, norm_of
from weftgrad.lazy.sizes import equal
from weftgrad.support.settings import TRAINING
from weftgrad.tensor.arguments import Axes, Ints, axis_or_dim, broadcasts_to, to_axes
from weftgrad.tensor.promotion import as_float, concrete, promote
from weftgrad.tensor.shortcuts import inline_cached

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class LayerMixin:
    def sequential(self: Tensor, callables: Iterable[Callable[[Any], Any]]) -> Any:
        """Passes this tensor through each in turn."""
        x = self
        for layer in callables:
            x = layer(x)
        return x

    def normalize(self: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
        """Divides by the p-norm along `dim`, or by `eps` if that is more."""
        (x, dtype), axes = self._widened(), to_axes(dim, self._shape)
        length = norm_of(x, p, axes)
        length = (length < eps).where(eps, length).cast(x.dtype)
        return self._result((x / length.expand(x.shape)).cast(dtype))

    @inline_cached
    @axis_or_dim
    def layernorm(self: Tensor, axis: Axes = -1, eps: float = 1e-5) -> Tensor:
        """Shifts and scales to a mean of 0 and a variance of 1 along `axis`."""
        (x, dtype), axes = self._widened(), to_axes(axis, self._shape)
        shifted, _, rest, variance = moments_of(x, axes)
        centered, scale = (
            shifted - rest.expand(x.shape),
            x.like(1) / (variance + eps).unary(Op.SQRT),
        )
        return self._result((centered * scale.expand(x.shape)).cast(dtype))

    @axis_or_dim
    def batchnorm(
        self: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        axis: Ints = 1,
    ) -> Tensor:
        """(x - mean) * invstd * weight + bias, each of those given along `axis`."""
        axes = to_axes(axis, self._shape)
        shape = tuple(n if i in axes else 1 for i, n in enumerate(self._shape))
        given = [x for x in (self, weight, bias, mean, invstd) if x is not None]
        dtype = concrete(as_float(promote(*(x.dtype for x in given))))

        def lined_up(x: Tensor) -> Tensor:
            if equal(x._numel(), prod(shape)):
                x = x.reshape(shape)
            elif x.ndim != self.ndim or not broadcasts_to(x._shape, self._shape):
                raise ShapeError(f"shape {x._shape} does not fit axis {axis} of {self._shape}")
            return x.cast(widened(dtype))

        scale = lined_up(invstd) if weight is None else lined_up(invstd) * lined_up(weight)
        y = (self.cast(widened(dtype)) - lined_up(mean)) * scale
        return (y if bias is None else y + lined_up(bias)).cast(dtype)

    def dropout(self: Tensor, p: float = 0.5) -> Tensor:
        """In training, zeroes each element with probability `p` and scales up the rest."""
        if not 0 <= p <= 1:
            raise ValueError(f"dropout's p must be between 0 and 1, not {p}")
        if not TRAINING or p == 0:
            return self.clone()
        kept = self.rand_like(dtype=float32) >= p
        return kept.where(self * (1 / (1 - p) if p < 1 else 0.0), 0)
