"""Loss functions. Each works in at least float32, and `reduction` is "mean", "sum" or "none".

A class number that is out of range raises when it is computed. With CHECK=0 it adds nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import DType, widened
from weftgrad.lazy.checks import BAD_CLASS
from weftgrad.lazy.sizes import same_shape
from weftgrad.tensor.arguments import broadcasts_to, check_choice
from weftgrad.tensor.modes import statistic_type
from weftgrad.tensor.promotion import as_float, concrete, promote

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

LOWEST_LOG = -100.0  # As in torch, so that a confident mistake costs much, but not infinity.


class LossMixin:
    def _reduced(self: Tensor, reduction: str, dtype: DType, count: Any = None) -> Tensor:
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        if reduction == "mean":
            return (self.mean() if count is None else self.sum() / count).cast(dtype)
        return (self.sum() if reduction == "sum" else self).cast(dtype)

    def _with_wide(self: Tensor, other: Tensor | None = None) -> tuple[Tensor, DType]:
        """This tensor in the dtype to work in, and the dtype of the loss."""
        dtype = concrete(as_float(promote(self.dtype, (self if other is None else other).dtype)))
        return self.cast(widened(dtype)), statistic_type(dtype)

    # ---- Multi-class ----

    def _labels(self: Tensor, given: Tensor, axis: int, ignored: int | None) -> Tensor:
        """Checks class numbers against these scores, which have the classes along `axis`."""
        labels = self._tensor(given)
        expected = self._shape[:axis] + self._shape[axis + 1 :]
        if not self.ndim or not same_shape(labels._shape, expected):
            scores = f"scores of shape {self._shape}"
            raise ShapeError(f"{scores} need labels of shape {expected}, not {labels._shape}")
        if not labels.dtype.is_int:
            raise DTypeError(f"labels must be integers, not {labels.dtype}")
        message = BAD_CLASS + f" (ignore_index is {ignored})"
        return labels._checked(self._shape[axis], ignored=ignored, message=message)

    def sparse_categorical_crossentropy(
        self: Tensor,
        Y: Tensor,
        ignore_index: int = -1,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        """Cross-entropy of logits, with the classes last, against class numbers."""
        labels = self._labels(Y, self.ndim - 1, ignore_index)
        return self._against_labels(labels, ignore_index, label_smoothing, reduction)

    def cross_entropy(
        self: Tensor,
        Y: Tensor,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
    ) -> Tensor:
        """Cross-entropy of logits, with the classes on axis 1, against numbers or probabilities."""
        target, axis = self._tensor(Y), min(1, self.ndim - 1)
        if not same_shape(target._shape, self._shape) or not self.ndim:
            labels = self._labels(target, axis, ignore_index)
            logits = self._move_axis(axis, -1)
            return logits._against_labels(labels, ignore_index, label_smoothing, reduction)
        _check_smoothing(label_smoothing)
        x, dtype = self._with_wide(target)
        target = target.cast(x.dtype)
        if label_smoothing:
            target = target * (1 - label_smoothing) + x.const_like(label_smoothing) / x._shape[axis]
        return (-(x.log_softmax(axis) * target).sum(axis))._reduced(reduction, dtype)

    def _against_labels(
        self: Tensor, labels: Tensor, ignored: int, smoothing: float, reduction: str
    ) -> Tensor:
        _check_smoothing(smoothing)
        x, dtype = self._with_wide()
        log_p = x.log_softmax()
        # Masking, unlike a gather, keeps the loss and its gradient within the softmax's row kernel.
        losses = -self._result(labels._is_class(self._shape[-1]), labels).where(log_p, 0).sum(-1)
        if smoothing:
            in_range = (labels >= 0) & (labels < self._shape[-1])
            losses = losses * (1 - smoothing) - in_range.where(log_p.mean(-1), 0) * smoothing
        counted = labels.ne(ignored)
        return counted.where(losses, 0)._reduced(reduction, dtype, counted.sum())

    def nll_loss(
        self: Tensor,
        Y: Tensor,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
    ) -> Tensor:
        """Of log-probabilities, with the classes on axis 1. A mean is weighted by class."""
        axis = min(1, self.ndim - 1)
        labels = self._labels(Y, axis, ignore_index)
        x, dtype = self._with_wide(weight)
        losses = -x._taken(axis, labels.unsqueeze(axis)).squeeze(axis)
        if weight is None:
            shares = losses.ones_like()
        elif same_shape(weight._shape, (self._shape[axis],)):
            shares = weight.cast(x.dtype)._taken(0, labels.flatten()).reshape(labels._shape)
        else:
            raise ShapeError(
                f"weights of shape {weight._shape} do not fit {x._shape[axis]} classes"
            )
        if ignore_index is not None:
            counted = labels.ne(ignore_index)
            losses, shares = counted.where(losses, 0), counted.where(shares, 0)
        return (losses * shares)._reduced(reduction, dtype, shares.sum())

    # ---- Binary ----

    def _per_element(self: Tensor, given: Tensor, name: str) -> Tensor:
        """Broadcasting (n, 1) with (n,) would give a loss over n * n pairs, which nobody means."""
        other = self._tensor(given)
        if not broadcasts_to(other._shape, self._shape):
            raise ShapeError(f"{name} of shape {other._shape} do not fit inputs of {self._shape}")
        return other

    def binary_crossentropy(self: Tensor, Y: Tensor, reduction: str = "mean") -> Tensor:
        """Of probabilities. Logarithms are clamped at -100."""
        target = self._per_element(Y, "targets")
        p, dtype = self._with_wide(target)
        target = target.cast(p.dtype)
        # The `where` before the logarithm keeps its infinite slope at 0 out of the gradient.
        log_yes = p.eq(0).where(0, p).log().clamp(LOWEST_LOG)
        log_no = (-p.eq(1).where(1, p)).log1p().clamp(LOWEST_LOG)
        losses: Tensor = -(target * log_yes + (1 - target) * log_no)
        return losses._reduced(reduction, dtype)

    def binary_crossentropy_logits(
        self: Tensor, Y: Tensor, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> Tensor:
        """Of logits. `pos_weight` scales the loss on positive targets."""
        target = self._per_element(Y, "targets")
        x, dtype = self._with_wide(target)
        yes = target.cast(x.dtype)
        no = 1 - yes
        if pos_weight is not None:
            yes = yes * self._per_element(pos_weight, "weights").cast(x.dtype)
        losses: Tensor = -(yes * x.logsigmoid() + no * (-x).logsigmoid())
        return losses._reduced(reduction, dtype)


def _check_smoothing(amount: float) -> None:
    if not 0 <= amount <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {amount}")
