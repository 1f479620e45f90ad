"""Normalisation, dropout and losses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import Op
from weftgrad.settings import TRAINING
from weftgrad.tensor.arguments import Axes, to_axes
from weftgrad.tensor.products import Products
from weftgrad.tensor.reductions import mean_of


class Layers(Products):
    def sequential(self, layers: Iterable[Callable[[Any], Any]]) -> Any:
        x = self
        for layer in layers:
            x = layer(x)
        return x

    def layernorm(self, axis: Axes = -1, eps: float = 1e-5) -> Self:
        (x, dtype), axes = self._widened(), to_axes(axis, self.shape)
        centered = x - mean_of(x, axes).expand(x.shape)
        scale = x.like(1) / (mean_of(centered * centered, axes) + eps).unary(Op.SQRT)
        return self._result((centered * scale.expand(x.shape)).cast(dtype))

    def batchnorm(
        self,
        weight: Self | None,
        bias: Self | None,
        mean: Self,
        invstd: Self,
        axis: int | Sequence[int] = 1,
    ) -> Self:
        """(x - mean) * invstd * weight + bias, each of those given along `axis`."""
        axes = to_axes(axis, self.shape)
        shape = [n if i in axes else 1 for i, n in enumerate(self.shape)]
        scale = (
            invstd.reshape(shape)
            if weight is None
            else invstd.reshape(shape) * weight.reshape(shape)
        )
        x = (self - mean.reshape(shape)) * scale
        return x if bias is None else x + bias.reshape(shape)

    def dropout(self, p: float = 0.5) -> Self:
        """In training, zeroes each element with probability `p` and scales up the rest."""
        if not 0 <= p <= 1:
            raise ValueError(f"dropout's p must be between 0 and 1, not {p}")
        if not TRAINING or p == 0:
            return self.clone()
        kept = self.rand_like(dtype=float32) >= p
        return kept.where(self * (1 / (1 - p) if p < 1 else 0.0), 0)

    def _reduced(self, reduction: str, count: Any = None) -> Self:
        if reduction == "mean":
            return self.mean() if count is None else self.sum() / count
        if reduction not in ("sum", "none"):
            raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
        return self.sum() if reduction == "sum" else self

    def sparse_categorical_crossentropy(
        self,
        Y: Self,
        ignore_index: int = -1,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Self:
        """Cross-entropy of logits, with the classes last, against class numbers."""
        labels = self._tensor(Y)
        if not labels.dtype.is_int:
            raise DTypeError(f"labels must be integers, not {labels.dtype}")
        if not self.ndim or labels.shape != self.shape[:-1]:
            raise ShapeError(
                f"logits of shape {self.shape} need labels of {self.shape[:-1]}, not {labels.shape}"
            )
        _check_smoothing(label_smoothing)
        x, dtype = self._widened()
        log_p = self._result(x, labels).log_softmax()
        # Masking, unlike a gather, keeps the loss and its gradient within the softmax's row kernel.
        losses = -self._result(labels._is_class(self.shape[-1])).where(log_p, 0).sum(-1)
        if label_smoothing:
            losses = losses * (1 - label_smoothing) - log_p.mean(-1) * label_smoothing
        counted = labels.ne(ignore_index)
        return counted.where(losses, 0)._reduced(reduction, counted.sum()).cast(dtype)

    def cross_entropy(self, Y: Self, reduction: str = "mean", label_smoothing: float = 0.0) -> Self:
        """Cross-entropy of logits, with the classes on axis 1, against numbers or probabilities."""
        target, axis = self._tensor(Y), min(1, self.ndim - 1)
        if target.shape != self.shape:
            logits = self._move_axis(axis, -1)
            return logits.sparse_categorical_crossentropy(target, -100, label_smoothing, reduction)
        _check_smoothing(label_smoothing)
        target = target * (1 - label_smoothing) + label_smoothing / self.shape[axis]
        return -(self.log_softmax(axis) * target).sum(axis)._reduced(reduction)


def _check_smoothing(amount: float) -> None:
    if not 0 <= amount <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {amount}")
