"""The negative log-likelihood, whose decomposed gradient would store a one-hot tensor."""

from __future__ import annotations

from typing import Any

from weftgrad.frontends.torch.operators.table import Type, lowers, tensor, to, wide
from weftgrad.ir.dtype import int64
from weftgrad.ir.index import Size
from weftgrad.lazy.checks import BAD_CLASS
from weftgrad.lazy.record import positions
from weftgrad.tensor import Tensor

NONE, MEAN, SUM = range(3)


def _weights(x: Tensor, target: Tensor, weight: Tensor | None, ignored: Size) -> tuple[Any, ...]:
    """The axis of the classes, the targets with a unit axis there, and the weight of each."""
    axis = min(x.ndim - 1, 1)
    target = to(int64, target).reshape(*x._shape[:axis], 1, *x._shape[axis + 1 :])
    counts, dtype = target.ne(ignored), wide(x).dtype
    own = (
        to(dtype, 1)
        if weight is None
        else wide(weight)._taken(0, target.flatten()).reshape(target._shape)
    )
    return axis, target, counts, counts.where(own, 0)


@lowers("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    outs: list[Type], x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    target = target._checked(x._shape[min(x.ndim - 1, 1)], ignored=ignored, message=BAD_CLASS)
    axis, target, counts, weights = _weights(x, target, weight, ignored)
    losses, total = counts.where(-wide(x._taken(axis, target)) * weights, 0), weights.sum()
    if reduction == NONE:
        return losses, total if x.ndim == 1 else to(total.dtype, 0)
    return losses.sum() / total if reduction == MEAN else losses.sum(), total


@lowers("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    out: Type,
    g: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    axis, target, counts, weights = _weights(x, target, weight, ignored)
    g = wide(g).reshape(target._shape) if reduction == NONE else wide(g)
    g = -weights * (g / wide(total) if reduction == MEAN else g)
    return tensor(positions(out.shape, axis)).eq(counts.where(target, -1)).where(g, 0)
