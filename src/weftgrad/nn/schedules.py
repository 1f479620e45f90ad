"""Learning-rate schedules, with torch's names and arguments.

A schedule counts its steps in a tensor, computes the rate from that, and assigns `optimizer.lr`.
So a jitted step follows it without being traced again, it can itself be stepped inside one, and
`save_training` saves its step count along with the optimiser.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from weftgrad.errors import JitError
from weftgrad.nn.optimizer import Optimizer, check_not_negative, members_of
from weftgrad.runtime.interrupts import Uninterrupted
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.arguments import check_choice

__all__ = [
    "CosineAnnealingLR", "ExponentialLR", "LambdaLR", "LinearLR", "MultiStepLR", "OneCycleLR",
    "ReduceLROnPlateau", "Schedule", "StepLR",
]  # fmt: skip


def _check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number > 0:
            raise ValueError(f"{name} must be above 0, not {number}")


def _cosine(start: Tensor | float, end: float, progress: Tensor) -> Tensor:
    return ((progress * math.pi).cos() + 1) / 2 * (start - end) + end


def _linear(start: float, end: float, progress: Tensor) -> Tensor:
    return progress * (end - start) + start


def _carried_on(lr: Tensor, old: Tensor, new: Tensor, floor: Tensor | float) -> Tensor:
    """The next rate, as the schedule goes from `old` to `new`. A manual rate scales with it."""
    wide, height = lr.double(), old - floor
    scaled = (wide - floor) * (new - floor) / height + floor
    return (lr == old.cast(lr.dtype)).where(new, (height == 0).where(wide + new - old, scaled))


class Schedule:
    """Sets the rate for step 0 now, and the next on each `step()`. Subclasses define `rate`.

    With `warmup`, that many steps first rise linearly to the schedule's first rate, and the
    schedule starts after them. An optimiser follows only the schedule that was made for it last.
    """

    keeps_manual_rate = True  # A rate that was set by hand is where the next step starts from.
    _is_proportional = False  # Whether every rate is a multiple of the first.

    def __init__(self, optimizer: Optimizer, warmup: int = 0) -> None:
        check_not_negative(warmup=warmup)
        self.optimizers, self.warmup = members_of(optimizer), warmup
        given = [o.lr.double().requires_grad_(False) for o in self.optimizers]
        # A rate of 0 counts as set by hand, so that one which is set later still has a plan.
        self.initial = (
            [(lr + (lr == 0)).requires_grad_(False) for lr in given]
            if self._is_proportional
            else given
        )
        self.steps = Tensor([0], dtype=dtypes.int64)
        self.planned: list[Tensor] = []  # This step's rates, had none been set by hand.
        self._move_to(self.steps)
        for member, lr in zip(self.optimizers, given, strict=True) if self._is_proportional else ():
            member.lr.assign(member.lr * (lr != 0)).realize()
        for member in self.optimizers:
            member.schedules_made += 1
        self._numbers = [member.schedules_made for member in self.optimizers]

    def rate(self, step: Tensor, initial: Tensor) -> Tensor:
        """The rate after `step` steps, for an optimiser that had the rate `initial`."""
        raise NotImplementedError(f"{type(self).__name__} must define rate")

    def step(self) -> None:
        if self._numbers != [member.schedules_made for member in self.optimizers]:
            raise RuntimeError(
                "a newer schedule has taken over this optimiser. Schedules do not chain: to warm "
                "up, pass warmup=steps, and for anything else use LambdaLR."
            )
        self._move_to(self.steps + 1)

    def _floor(self) -> float:
        """Of a rate that was set by hand, only the part above this follows the schedule."""
        return 0.0

    def _move_to(self, steps: Tensor) -> None:
        rates, plans = [], []
        for i, (member, initial) in enumerate(zip(self.optimizers, self.initial, strict=True)):
            count = steps.double().to(member.lr.device)
            rate = self.rate((count - self.warmup).maximum(0), initial)
            if self.warmup:
                rate = rate * ((count + 1) / (self.warmup + 1)).minimum(1)
            plans.append(rate := rate.double().reshape(1))
            if self.keeps_manual_rate and self.planned:
                floor = (count > self.warmup).double() * self._floor() if self._floor() else 0.0
                rate = _carried_on(member.lr.detach(), self.planned[i], rate, floor)
            rates.append(rate.cast(member.lr.dtype).reshape(member.lr.shape))
        with Uninterrupted():  # The rates and the count must agree.
            assigned = [o.lr.assign(rate) for o, rate in zip(self.optimizers, rates, strict=True)]
            self.steps.assign(steps)
            for old, new in zip(self.planned, plans, strict=False):
                old.assign(new)
            if not self.planned:
                self.planned += [plan.clone().requires_grad_(False) for plan in plans]
        self.steps.realize(*assigned, *self.initial, *self.planned)

    def _prepare_load(self, saved: Mapping[str, Any], prefix: str) -> None:
        """Matches `planned` to `saved`. If it was not saved, the saved rates count as planned."""
        if f"{prefix}planned.0" not in saved:
            self.planned = []
        elif not self.planned:
            self.planned = [rate.reshape(1).clone().requires_grad_(False) for rate in self.initial]

    def get_last_lr(self) -> list[float]:
        """Each optimiser's present rate."""
        return [member.lr.item() for member in self.optimizers]


class StepLR(Schedule):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    _is_proportional = True

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, *, warmup: int = 0
    ) -> None:
        _check_positive(step_size=step_size)
        check_not_negative(gamma=gamma)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, warmup)

    def rate(self, step: Tensor, initial: Tensor) -> Tensor:
        return initial * (step / self.step_size).floor().pow(self.gamma, reverse=True)


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` on every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, *, warmup: int = 0) -> None:
        super().__init__(optimizer, 1, gamma, warmup=warmup)


class MultiStepLR(Schedule):
    """Multiplies the rate by `gamma` at each of the steps in `milestones`."""

    _is_proportional = True

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        *,
        warmup: int = 0,
    ) -> None:
        check_not_negative(gamma=gamma)
        self.milestones: Sequence[int] = tuple(milestones)
        self.gamma = gamma
        super().__init__(optimizer, warmup)

    def rate(self, step: Tensor, initial: Tensor) -> Tensor:
        rate = initial
        for milestone in self.milestones:
            rate = (step >= milestone).where(rate * self.gamma, rate)
        return rate


class LinearLR(Schedule):
    """Scales the rate by a factor that changes linearly for `total_iters` steps, and then stays."""

    _is_proportional = True

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        *,
        warmup: int = 0,
    ) -> None:
        _check_positive(total_iters=total_iters)
        check_not_negative(start_factor=start_factor, end_factor=end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, warmup)

    def rate(self, step: Tensor, initial: Tensor) -> Tensor:
        progress = (step / self.total_iters).minimum(1)
        return initial * _linear(self.start_factor, self.end_factor, progress)


class CosineAnnealingLR(Schedule):
    """Falls to `eta_min` along half a cosine of `T_max` steps. After that it rises again."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,  # noqa: N803
        eta_min: float = 0.0,
        *,
        warmup: int = 0,
    ) -> None:
        _check_positive(T_max=T_max)
        check_not_negative(eta_min=eta_min)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, warmup)

    def _floor(self) -> float:
        return self.eta_min

    def rate(self, step: Tensor, initial: Tensor) -> Tensor:
        return _cosine(initial, self.eta_min, step / self.T_max)


class OneCycleLR(Schedule):
    """Rises from max_lr / div_factor to `max_lr`, then falls to final_div_factor below its start.

    It stays there after `total_steps`. Unlike torch's, it leaves the momentum alone.
    """

    keeps_manual_rate = False

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float,
        total_steps: int,
        *,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        _check_positive(max_lr=max_lr, total_steps=total_steps)
        _check_positive(div_factor=div_factor, final_div_factor=final_div_factor)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be between 0 and 1, not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        self.first_lr, self.max_lr = max_lr / div_factor, max_lr
        self.last_lr = self.first_lr / final_div_factor
        self.peak, self.end = pct_start * total_steps - 1, total_steps - 1
        self.anneal_strategy = anneal_strategy
        super().__init__(optimizer)

    def rate(self, step: Tensor, initial: Tensor) -> Tensor:
        curve = _cosine if self.anneal_strategy == "cos" else _linear
        rising = curve(self.first_lr, self.max_lr, step / self.peak)
        fallen = (step > self.peak).where((step - self.peak) / (self.end - self.peak), 0)
        falling = curve(self.max_lr, self.last_lr, fallen.minimum(1))
        return (step < self.peak).where(rising, falling)


class LambdaLR(Schedule):
    """Scales the rate by `lr_lambda(step)`. That is Python, so step it outside any JIT."""

    keeps_manual_rate = False

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Callable[[int], float], *, warmup: int = 0
    ) -> None:
        self.lr_lambda = lr_lambda
        super().__init__(optimizer, warmup)

    def rate(self, step: Tensor, initial: Tensor) -> Tensor:
        try:
            count = int(step.item())
        except JitError:
            raise JitError(
                "a LambdaLR cannot step inside a jitted function, since later calls do not run "
                "Python. Step it outside, or subclass Schedule and write `rate` with tensors."
            ) from None
        check_not_negative(lr_lambda=(factor := float(self.lr_lambda(count))))
        return initial * factor


class ReduceLROnPlateau(Schedule):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` steps.

    It changes the rate as a hand would, so it can go with another schedule.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        check_choice("mode", mode, ("min", "max"))
        check_choice("threshold_mode", threshold_mode, ("rel", "abs"))
        check_not_negative(patience=patience, cooldown=cooldown)
        if not 0 <= factor < 1:
            raise ValueError(f"factor must be in [0, 1), not {factor}")
        self.optimizers, self.planned = members_of(optimizer), []
        self.min_lrs = min_lr if isinstance(min_lr, Sequence) else [min_lr] * len(self.optimizers)
        if len(self.min_lrs) != len(self.optimizers):
            raise ValueError(f"min_lr needs a rate for each of {len(self.optimizers)} groups")
        self.sign, self.factor, self.patience = 1 if mode == "max" else -1, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps = cooldown, eps
        self.best = self.optimizers[0].new_scalar(-self.sign * math.inf)
        self.bad_steps, self.cooling = (Tensor([0], self.best.device) for _ in range(2))
        for member in self.optimizers:
            member.watches_plateau = True

    def step(self, metrics: Tensor | float) -> None:  # type: ignore[override]
        """`metrics` is one number, such as a validation loss."""
        best, margin = self.best, self.sign * self.threshold
        given = metrics if isinstance(metrics, Tensor) else best._tensor([float(metrics)])
        now = given.detach().reshape(1).cast(best.dtype).to(best.device)
        goal = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        is_better = now * self.sign > goal * self.sign
        bad_steps = (is_better | (self.cooling > 0)).where(0, self.bad_steps + 1)
        is_stuck = bad_steps > self.patience
        rates = []
        for member, least in zip(self.optimizers, self.min_lrs, strict=True):
            lower = (member.lr * self.factor).maximum(least)
            is_cut = is_stuck.to(member.lr.device) & (member.lr - lower > self.eps)
            rates.append(is_cut.where(lower, member.lr).reshape(member.lr.shape))
        with Uninterrupted():
            assigned = [o.lr.assign(rate) for o, rate in zip(self.optimizers, rates, strict=True)]
            best.assign(is_better.where(now, best))
            self.bad_steps.assign(is_stuck.where(0, bad_steps))
            self.cooling.assign(is_stuck.where(self.cooldown, (self.cooling - 1).maximum(0)))
        best.realize(self.bad_steps, self.cooling, *assigned)
