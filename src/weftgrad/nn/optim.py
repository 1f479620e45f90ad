"""The optimisers' update rules. What they share is in `optimizer.py`."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from weftgrad.nn.optimizer import (
    NotTrainingError,
    Optimizer,
    OptimizerGroup,
    PerParameter,
    check_not_negative,
)
from weftgrad.tensor import Tensor

__all__ = [
    "LAMB", "LARS", "SGD", "Adam", "AdamW", "Muon", "NotTrainingError", "Optimizer",
    "OptimizerGroup", "RMSprop",
]  # fmt: skip


def _norm(x: Tensor) -> Tensor:
    return (x * x).sum().sqrt()


class LARS(Optimizer):
    """Momentum, with each tensor's step scaled by tcoef * |w| / (|g| + weight_decay * |w|).

    With `classic`, the learning rate scales each gradient before it enters the momentum. Weight
    decay is added to the gradient if `pre_wd`, and else shrinks the weights directly. With
    `ns_coefficients`, the step is made nearly orthogonal. SGD and Muon are special cases.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        ns_steps: int = 0,
        ns_coefficients: Sequence[float] | None = None,
        nesterov: bool = False,
        classic: bool = True,
        pre_wd: bool = True,
        tcoef: float = 0.001,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        check_not_negative(momentum=momentum, weight_decay=weight_decay)
        check_not_negative(ns_steps=ns_steps, tcoef=tcoef)
        if ns_coefficients and classic:
            raise ValueError("ns_coefficients need classic=False, or they would undo the lr")
        super().__init__(params, lr, device, fused)
        self.momentum, self.weight_decay, self.tcoef = momentum, weight_decay, tcoef
        self.ns_steps, self.ns_coefficients = ns_steps, ns_coefficients
        self.nesterov, self.classic, self.pre_wd = nesterov, classic, pre_wd
        self.b = self.new_state() if momentum else []

    def state_tensors(self) -> list[Tensor]:
        return self.b

    def next_value(self, i: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        scale = rate * self._trust_ratio(value, grad) if self.tcoef else rate
        if self.weight_decay and self.pre_wd:
            grad = grad + self.weight_decay * value
        elif self.weight_decay:
            value = value * (1 - rate * self.weight_decay)
        step = grad * scale if self.classic else grad
        if self.b:
            velocity = self.accumulate(self.b[i], self.momentum, step)
            step = step + self.momentum * velocity if self.nesterov else velocity
        elif self.momentum:
            raise ValueError("this optimiser was made without momentum, so it has no state for it")
        if self.ns_coefficients:
            step = _orthogonalized(step, self.ns_steps, self.ns_coefficients)
        return value - (step if self.classic else step * scale)

    def _trust_ratio(self, value: Tensor, grad: Tensor) -> Tensor:
        """The layer's trust ratio."""
        weight_norm, grad_norm = _norm(value), _norm(grad)
        ratio = self.tcoef * weight_norm / (grad_norm + self.weight_decay * weight_norm)
        return ((weight_norm > 0) & (grad_norm > 0)).where(ratio, 1)


def _orthogonalized(step: Tensor, steps: int, coefficients: Sequence[float]) -> Tensor:
    """Treats it as a matrix with a row per output. As in torch, a tall one's rows get norm ~1."""
    if not step.numel():
        return step
    matrix = step.flatten(1) if step.ndim > 1 else step.reshape(1, -1)
    rows, columns = matrix.shape
    result: Tensor = matrix.newton_schulz(steps, coefficients) * math.sqrt(max(1, rows / columns))
    return result.reshape(step.shape)


class SGD(LARS):
    """With `classic`, the learning rate scales each gradient before it enters the momentum."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        classic: bool = False,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        options: dict[str, Any] = {"nesterov": nesterov, "classic": classic, "tcoef": 0.0}
        super().__init__(params, lr, momentum, weight_decay, **options, device=device, fused=fused)


class Muon(LARS):
    """Momentum whose steps are made nearly orthogonal by a Newton-Schulz iteration."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.95,
        weight_decay: float = 0.1,
        ns_steps: int = 5,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        nesterov: bool = True,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        shared = lr, momentum, weight_decay, ns_steps, ns_coefficients, nesterov
        options: dict[str, Any] = {"classic": False, "pre_wd": False, "tcoef": 0.0}
        super().__init__(params, *shared, **options, device=device, fused=fused)


class RMSprop(Optimizer):
    """Divides each gradient by its running root mean square, or if `centered`, its deviation."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        device: str | None = None,
    ) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be in [0, 1], not {alpha}")
        check_not_negative(eps=eps, weight_decay=weight_decay, momentum=momentum)
        super().__init__(params, lr, device)
        self.alpha, self.eps, self.weight_decay, self.momentum = alpha, eps, weight_decay, momentum
        self.v = self.new_state()
        self.m, self.b = self.new_state() if centered else [], self.new_state() if momentum else []

    def state_tensors(self) -> list[Tensor]:
        return [*self.v, *self.m, *self.b]

    def next_value(self, i: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        if self.weight_decay:
            grad = grad + self.weight_decay * value
        v = self.accumulate(self.v[i], self.alpha, grad * grad * (1 - self.alpha))
        if self.m:  # Rounding may take the difference below 0.
            v = (
                v - self.accumulate(self.m[i], self.alpha, grad * (1 - self.alpha)).square()
            ).relu()
        step: Tensor = grad / (v.sqrt() + self.eps)
        if self.b:
            step = self.accumulate(self.b[i], self.momentum, step)
        elif self.momentum:
            raise ValueError("this optimiser was made without momentum, so it has no state for it")
        return value - rate * step


class LAMB(Optimizer):
    """AdamW, with each tensor's step scaled to the norm of its weights, unless `adam` is set."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        adam: bool = False,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        if not (0 <= b1 < 1 and 0 <= b2 < 1):
            raise ValueError(f"b1 and b2 must be in [0, 1), not {b1} and {b2}")
        check_not_negative(eps=eps, weight_decay=weight_decay)
        super().__init__(params, lr, device, fused)
        self.b1, self.b2, self.eps, self.weight_decay, self.adam = b1, b2, eps, weight_decay, adam
        self.m, self.v = self.new_state(), self.new_state()
        # b1 and b2 to the power of the step, for the bias correction.
        self.b1_t, self.b2_t = self.new_scalar(1), self.new_scalar(1)
        # The same two, for each parameter that has missed steps. Those that have missed the same
        # ones share a tensor, so that counting takes a kernel for each such set.
        self.beta_powers = PerParameter([None] * len(self.params))

    def state_tensors(self) -> list[Tensor]:
        own = {id(powers): powers for powers in self.beta_powers if powers is not None}
        return [*self.m, *self.v, self.b1_t, self.b2_t, *own.values()]

    def _fresh_state(self, state: PerParameter, params: Sequence[Tensor]) -> Sequence[Any]:
        if state is not getattr(self, "beta_powers", None):
            return super()._fresh_state(state, params)
        return [self._new_powers([1, 1])] * len(params)

    def _new_powers(self, values: Any) -> Tensor:
        return Tensor(values, self.device, self._dtype, requires_grad=False)

    def _prepare_load(self, saved: Mapping[str, Any], prefix: str, names: Sequence[str]) -> None:
        super()._prepare_load(saved, prefix, names)
        shared: dict[bytes, Tensor] = {}
        for i, name in enumerate(names):
            if (powers := saved.get(f"{prefix}beta_powers.{name}")) is not None:
                powers = shared.setdefault(np.asarray(powers).tobytes(), self._new_powers([1, 1]))
            self.beta_powers[i] = powers

    def _count_step(self, stepping: Collection[int]) -> None:
        super()._count_step(stepping)
        moving = {id(own): own for i in stepping if (own := self.beta_powers[i]) is not None}
        left_behind: dict[int, Tensor] = {}
        for i, own in enumerate(self.beta_powers):
            if i not in stepping and (own is None or id(own) in moving):
                if id(own) not in left_behind:
                    now = self.b1_t.cat(self.b2_t) if own is None else own
                    left_behind[id(own)] = self._new_powers(now)
                self.beta_powers[i] = left_behind[id(own)]
        for own in moving.values():
            own.assign((own[:1] * self.b1).cat(own[1:] * self.b2))

    def begin_step(self) -> None:
        self.b1_t.assign(self.b1_t * self.b1)
        self.b2_t.assign(self.b2_t * self.b2)

    def next_value(self, i: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        m = self.accumulate(self.m[i], self.b1, grad * (1 - self.b1))
        v = self.accumulate(self.v[i], self.b2, grad * grad * (1 - self.b2))
        powers = (self.b1_t, self.b2_t) if self.beta_powers[i] is None else self.beta_powers[i]
        unbias_m, unbias_v = ((1 - t).reciprocal().reshape(()) for t in powers)
        step: Tensor = m * unbias_m / ((v * unbias_v).sqrt() + self.eps)
        if self.weight_decay:
            step = step + self.weight_decay * value
        if not self.adam:
            size, length = _norm(value), _norm(step)
            rate = rate * ((size > 0) & (length > 0)).where(size / length, 1)
        return value - rate * step


class AdamW(LAMB):
    """Adam with decoupled weight decay, which shrinks the weights directly."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, True, device, fused)


class Adam(AdamW):
    """AdamW without weight decay."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, 0.0, device, fused)
