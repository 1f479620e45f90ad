"""Gradient clipping, for between `backward` and `step`. It is lazy, and can be jitted."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from weftgrad.ir.dtype import widened
from weftgrad.nn.optimizer import check_not_negative, trainable
from weftgrad.tensor import Tensor


def _gradients(params: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each tensor that an optimiser would train and that has a gradient, with that gradient."""
    trained = trainable([params] if isinstance(params, Tensor) else params)
    return [(param, grad.detach()) for param in trained if (grad := param.grad) is not None]


def clip_grad_norm_(
    params: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scales the gradients so that their total norm is at most `max_norm`. Gives the old norm."""
    check_not_negative(max_norm=max_norm)
    if not (order := float(norm_type)) > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type}")
    pairs = [(param, grad) for param, grad in _gradients(params) if grad.numel()]
    if not pairs:
        return Tensor.zeros(())
    device = pairs[0][1].device
    sizes = [grad.cast(widened(grad.dtype)).abs().to(device) for _, grad in pairs]
    if order == math.inf:
        norm = functools.reduce(Tensor.maximum, [size.max() for size in sizes])
    else:
        norm = functools.reduce(Tensor.add, [(size**order).sum() for size in sizes]) ** (1 / order)
    scale = (max_norm / (norm + 1e-6)).minimum(1)
    for param, grad in pairs:
        param.grad = (grad * scale.to(grad.device)).cast(grad.dtype)
    return norm


def clip_grad_value_(params: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamps each element of the gradients to [-clip_value, clip_value]."""
    check_not_negative(clip_value=clip_value)
    for param, grad in _gradients(params):
        param.grad = grad.clamp(-clip_value, clip_value)
