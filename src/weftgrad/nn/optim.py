"""Optimisers. A step only assigns, so that it fuses with the backward pass and can be jitted."""

from __future__ import annotations

from collections.abc import Iterable

from weftgrad.errors import GradientError, WeftgradError
from weftgrad.settings import TRAINING
from weftgrad.tensor import Tensor, dtypes


class NotTrainingError(WeftgradError, RuntimeError):
    """A step was asked for outside training mode."""


class Optimizer:
    """A subclass gives `_update`, and `_state` if it has any."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        """`fused` is accepted for tinygrad's sake: the compiler decides what to fuse."""
        params = [None] if isinstance(params, Tensor) else list(params)  # type: ignore[list-item]
        if not all(isinstance(t, Tensor) for t in params):
            raise TypeError("an optimiser takes a list of tensors, as get_parameters(model) gives")
        if not lr >= 0:
            raise ValueError(f"the learning rate must not be negative, but is {lr}")
        tensors = {id(t): t for t in params}.values()  # A tied weight is updated once.
        self.params = [t for t in tensors if _is_trained(t)]
        self.buffers = [t for t in tensors if not _is_trained(t)]
        if not self.params:
            raise ValueError("an optimiser needs at least one float tensor to train")
        Tensor.realize(*self.params)  # Before they are tracked, so that each is a leaf.
        for param in self.params:
            param.requires_grad = True
        self.device = device or self.params[0].device
        is_double = any(p.dtype is dtypes.float64 for p in self.params)
        self._dtype = dtypes.float64 if is_double else dtypes.float32
        self.lr = self._scalar(lr)

    def _scalar(self, value: float) -> Tensor:
        return Tensor([value], self.device, self._dtype, requires_grad=False)

    def _zeros(self) -> list[Tensor]:
        """State for each parameter, in at least float32."""
        options = {"dtype": self._dtype, "requires_grad": False}
        zeros = [p.zeros_like(**options) for p in self.params]
        Tensor.realize(*zeros)
        return zeros

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def step(self) -> None:
        Tensor.realize(*self.schedule_step())

    def schedule_step(self) -> list[Tensor]:
        """Assigns the new values, and gives the tensors to realize."""
        if not TRAINING:
            raise NotTrainingError(
                "an optimiser only steps in training mode: use Context(TRAINING=1)"
            )
        active = [(i, p, p.grad) for i, p in enumerate(self.params) if p.requires_grad]
        for i, param, grad in active:
            if grad is None:
                raise GradientError(
                    f"parameter {i}, of shape {param.shape}, has no gradient: call backward() on a "
                    "loss that depends on it, or set its requires_grad to False"
                )
        self._begin_step()
        rate = Tensor(self.lr, self.device, self._dtype).reshape(())
        grads = [grad for _, _, grad in active if grad is not None]
        for (i, param, _), grad in zip(active, grads, strict=True):
            value = param.detach().cast(self._dtype)
            param.assign(
                self._update(i, value, grad.detach().cast(self._dtype), rate).cast(param.dtype)
            )
        # A gradient that stayed lazy would hold on to the old weights, and force a copy of them.
        return [*self.params, *self._state(), *self.buffers, *grads]

    def _begin_step(self) -> None:
        pass

    def _update(self, i: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        """The next value of parameter `i`."""
        raise NotImplementedError

    def _state(self) -> list[Tensor]:
        return []


def _is_trained(tensor: Tensor) -> bool:
    return tensor.is_param and tensor.requires_grad is not False and tensor.dtype.is_float


class SGD(Optimizer):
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
        super().__init__(params, lr, device, fused)
        self.momentum, self.weight_decay = momentum, weight_decay
        self.nesterov, self.classic = nesterov, classic
        self.b = self._zeros() if momentum else []

    def _state(self) -> list[Tensor]:
        return self.b

    def _update(self, i: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        if self.weight_decay:
            grad = grad + self.weight_decay * value
        if self.classic:
            grad = grad * rate
        if self.b:
            velocity = self.b[i].assign(self.momentum * self.b[i] + grad)
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return value - (grad if self.classic else grad * rate)


class AdamW(Optimizer):
    """Adam, with weight decay applied to the weights directly."""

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
        if not (0 <= b1 < 1 and 0 <= b2 < 1):
            raise ValueError(f"b1 and b2 must be in [0, 1), not {b1} and {b2}")
        super().__init__(params, lr, device, fused)
        self.b1, self.b2, self.eps, self.weight_decay = b1, b2, eps, weight_decay
        self.m, self.v = self._zeros(), self._zeros()
        self.b1_t, self.b2_t = (
            self._scalar(1),
            self._scalar(1),
        )  # b1 and b2 to the power of the step.

    def _state(self) -> list[Tensor]:
        return [*self.m, *self.v, self.b1_t, self.b2_t]

    def _begin_step(self) -> None:
        self.b1_t.assign(self.b1_t * self.b1)
        self.b2_t.assign(self.b2_t * self.b2)

    def _direction(self, i: int, grad: Tensor) -> Tensor:
        m = self.m[i].assign(self.m[i] * self.b1 + grad * (1 - self.b1))
        v = self.v[i].assign(self.v[i] * self.b2 + grad * grad * (1 - self.b2))
        unbias_m, unbias_v = ((-t + 1).reciprocal().reshape(()) for t in (self.b1_t, self.b2_t))
        return m * unbias_m / ((v * unbias_v).sqrt() + self.eps)

    def _update(self, i: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        direction = self._direction(i, grad)
        if self.weight_decay:
            direction = direction + self.weight_decay * value
        return value - rate * direction


class Adam(AdamW):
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
