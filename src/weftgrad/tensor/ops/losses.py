"""Loss functions. Each works in at least float32, and `reduction` is "mean", "sum" or "none".

A class number that is out of range raises when it is computed. With CHECK=0 it adds nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import DType, real_of, widened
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
        weight: Tensor | None = None,
    ) -> Tensor:
        """Cross-entropy of logits, with the classes last, against class numbers."""
        labels = self._labels(Y, self.ndim - 1, ignore_index)
        return self._against_labels(labels, ignore_index, label_smoothing, reduction, weight)

    def cross_entropy(
        self: Tensor,
        Y: Tensor,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        weight: Tensor | None = None,
    ) -> Tensor:
        """Cross-entropy of logits, with the classes on axis 1, against numbers or probabilities.

        `weight` has one for each class. Against numbers, a mean is then weighted too.
        """
        target, axis = self._tensor(Y), min(1, self.ndim - 1)
        if not same_shape(target._shape, self._shape) or not self.ndim:
            labels = self._labels(target, axis, ignore_index)
            logits = self._move_axis(axis, -1)
            return logits._against_labels(labels, ignore_index, label_smoothing, reduction, weight)
        _check_smoothing(label_smoothing)
        x, dtype = self._with_wide(target)
        target = target.cast(x.dtype)
        if label_smoothing:
            target = target * (1 - label_smoothing) + x.const_like(label_smoothing) / x._shape[axis]
        if weight is not None:
            target = target * x._class_weights(weight, axis).reshape(-1, *[1] * (x.ndim - axis - 1))
        return (-(x.log_softmax(axis) * target).sum(axis))._reduced(reduction, dtype)

    def _class_weights(self: Tensor, given: Tensor, axis: int) -> Tensor:
        weight, classes = self._tensor(given), self._shape[axis]
        if not same_shape(weight._shape, (classes,)):
            raise ShapeError(f"weights of shape {weight._shape} do not fit {classes} classes")
        return weight.cast(self.dtype)

    def _against_labels(
        self: Tensor,
        labels: Tensor,
        ignored: int,
        smoothing: float,
        reduction: str,
        weight: Tensor | None,
    ) -> Tensor:
        _check_smoothing(smoothing)
        x, dtype = self._with_wide()
        log_p, counted = x.log_softmax(), labels.ne(ignored)
        shares = counted
        if weight is not None:
            log_p = log_p * (weight := x._class_weights(weight, -1))
            shares = counted.where(weight._taken(0, labels.flatten()).reshape(labels._shape), 0)
        # Masking, unlike a gather, keeps the loss and its gradient within the softmax's row kernel.
        losses = -self._result(labels._is_class(self._shape[-1]), labels).where(log_p, 0).sum(-1)
        if smoothing:
            in_range = (labels >= 0) & (labels < self._shape[-1])
            losses = losses * (1 - smoothing) - in_range.where(log_p.mean(-1), 0) * smoothing
        return counted.where(losses, 0)._reduced(reduction, dtype, shares.sum())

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
        else:
            shares = (
                x._class_weights(weight, axis)._taken(0, labels.flatten()).reshape(labels._shape)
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

    def _weighted(self: Tensor, weight: Tensor | None) -> Tensor:
        return (
            self
            if weight is None
            else self.mul(self._per_element(weight, "weights").cast(self.dtype))
        )

    def binary_crossentropy(
        self: Tensor, Y: Tensor, reduction: str = "mean", weight: Tensor | None = None
    ) -> Tensor:
        """Of probabilities. Logarithms are clamped at -100."""
        target = self._per_element(Y, "targets")
        p, dtype = self._with_wide(target)
        target = target.cast(p.dtype)
        # The `where` before the logarithm keeps its infinite slope at 0 out of the gradient.
        log_yes = p.eq(0).where(0, p).log().clamp(LOWEST_LOG)
        log_no = (-p.eq(1).where(1, p)).log1p().clamp(LOWEST_LOG)
        losses: Tensor = -(target * log_yes + (1 - target) * log_no)
        return losses._weighted(weight)._reduced(reduction, dtype)

    def binary_crossentropy_logits(
        self: Tensor,
        Y: Tensor,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        """Of logits. `pos_weight` scales the loss on positive targets."""
        target = self._per_element(Y, "targets")
        x, dtype = self._with_wide(target)
        yes = target.cast(x.dtype)
        no = 1 - yes
        if pos_weight is not None:
            yes = yes * self._per_element(pos_weight, "weights").cast(x.dtype)
        losses: Tensor = -(yes * x.logsigmoid() + no * (-x).logsigmoid())
        return losses._weighted(weight)._reduced(reduction, dtype)

    # ---- Regression ----

    def _errors(self: Tensor, given: Tensor) -> tuple[Tensor, DType]:
        target = self._per_element(given, "targets")
        x, dtype = self._with_wide(target)
        return x.sub(target.cast(x.dtype)), real_of(dtype)

    def mse_loss(self: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        """The squared error."""
        errors, dtype = self._errors(target)
        return (errors * errors.conj()).real._reduced(reduction, dtype)

    def l1_loss(self: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        """The absolute error."""
        errors, dtype = self._errors(target)
        return errors.abs()._reduced(reduction, dtype)

    def huber_loss(
        self: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
    ) -> Tensor:
        """Half the squared error up to `delta`, and a straight line from there."""
        if not delta > 0:
            raise ValueError(f"delta must be above 0, not {delta}")
        errors, dtype = self._errors(target)
        return _huber(errors, delta)._reduced(reduction, dtype)

    def smooth_l1_loss(
        self: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0
    ) -> Tensor:
        """Huber's loss divided by its delta, which is `beta` here. At 0 it is `l1_loss`."""
        if not beta >= 0:
            raise ValueError(f"beta must be 0 or more, not {beta}")
        errors, dtype = self._errors(target)
        return (_huber(errors, beta).div(beta) if beta else errors.abs())._reduced(reduction, dtype)

    def kl_div(
        self: Tensor, target: Tensor, reduction: str = "mean", log_target: bool = False
    ) -> Tensor:
        """Of log-probabilities from `target`. "batchmean" divides the sum by the first size."""
        check_choice("reduction", reduction, ("mean", "batchmean", "sum", "none"))
        x, dtype = self._with_wide(target := self._per_element(target, "targets"))
        target = target.cast(x.dtype)
        p = target.exp() if log_target else target
        losses: Tensor = p * ((target if log_target else p.eq(0).where(1, p).log()) - x)
        losses = (p.eq(0) & x.isinf()).where(0, losses)  # A masked class, where torch gives NaN.
        if reduction == "batchmean":
            return losses._reduced("mean", dtype, self._shape[0] if self.ndim else 1)
        return losses._reduced(reduction, dtype)


def _huber(errors: Tensor, delta: float) -> Tensor:
    size = errors.abs()
    near = (size < delta).where(errors, 0)  # Its square cannot overflow.
    return (size < delta).where(near * near / 2, (size - delta / 2) * delta)


def _check_smoothing(amount: float) -> None:
    if not 0 <= amount <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {amount}")
