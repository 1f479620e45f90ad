"""Tensor itself: the end of the chain of classes that starts in `core.py`, with gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, TypeVar

from weftgrad.errors import DTypeError, GradientError, ShapeError
from weftgrad.ir.dtype import DType
from weftgrad.ir.graph.primitives import Detach
from weftgrad.lazy.autograd.backward import Backward
from weftgrad.lazy.realize import compute_soon
from weftgrad.lazy.record import Record, Unavailable, full
from weftgrad.lazy.storage import Cell, Storage, ViewCell
from weftgrad.lazy.tracing import current
from weftgrad.lazy.transfers import split_like
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.support.settings import NO_GRAD, TRAINING, Context
from weftgrad.tensor import modes
from weftgrad.tensor.ops.custom_kernels import CustomKernels
from weftgrad.tensor.promotion import dtypes

T = TypeVar("T", bound="Tensor")

# Gradients that nobody asked for, and that keep piling up unread, are given up after this many.
MOST_UNREAD_GRADIENTS = 4


class _NoGrad(int):
    """Older programs set `Tensor.no_grad` as a flag, and torch's users call it."""

    __call__ = staticmethod(modes.no_grad)


class _TensorType(type):
    @property
    def no_grad(cls) -> Any:
        return _NoGrad(NO_GRAD.value)

    @no_grad.setter
    def no_grad(cls, on: bool) -> None:
        NO_GRAD.value = int(on)

    @property
    def training(cls) -> bool:
        return bool(TRAINING)

    @training.setter
    def training(cls, on: bool) -> None:
        TRAINING.value = on


class _DataProperty(property):
    def __call__(self, tensor: Tensor) -> Any:
        """For `Tensor.data(x)`, as a method may be called."""
        return tensor.data()


class Tensor(CustomKernels, metaclass=_TensorType):
    """A lazy array. Operations only record what to do, until `realize` or a read needs values."""

    @staticmethod
    def train(mode: bool = True) -> Context:
        """The same as `Context(TRAINING=1)`."""
        return Context(TRAINING=mode)

    @staticmethod
    def test(mode: bool = True) -> Context:
        """The same as `no_grad()`."""
        return Context(NO_GRAD=mode)

    @property
    def grad(self) -> Self | None:
        """What `backward` has added up, or None. It can be set."""
        grad: Self | None = read_grad(self._cell)
        if grad is not None and isinstance(op := grad._value.op, Unavailable):
            raise GradientError(op.reason)
        return grad

    @grad.setter
    def grad(self, grad: Self | None) -> None:
        if grad is not None and grad.shape != self.shape:
            raise ShapeError(
                f"a gradient of shape {grad.shape} does not fit a tensor of {self.shape}"
            )
        write_grad(self._cell, grad)

    def _get_data(self) -> Any:
        """As in torch, the tensor detached. As in tinygrad, `data()` gives a memoryview."""
        data = _Data.__new__(_Data)._attach(self.detach()._cell)
        data._weak = self._weak
        return data

    def _set_data(self, new: Tensor) -> None:
        """Like `replace` under `no_grad`. So a `data` that was kept can be put back later."""
        if not isinstance(new, Tensor):
            raise TypeError(f"a tensor's data must be a Tensor, not {type(new).__name__}")
        if self.requires_grad and not new.dtype.is_float:
            raise DTypeError(f"this tensor requires a gradient, and cannot become {new.dtype}")
        cell = new._cell
        while isinstance(cell, ViewCell) and type(cell.op) is Detach and cell is not self._cell:
            cell = cell.parent
        if cell is self._cell:  # `w.data -= step` has written through the view already.
            return
        with modes.no_grad():
            self.replace(new.clone())
        grad = self._cell.grad
        if grad is not None and (grad.dtype, grad.device) != (self._value.dtype, self.device):
            self.grad = grad.cast(self._value.dtype).to(self.device)

    data = _DataProperty(_get_data, _set_data)

    def _backward(self, gradient: Self | None, targets: Sequence[Self] | None = None) -> Backward:
        """Without `targets`, it is for every tensor that wants a gradient."""
        backward = Backward(seed := (self._value, self._seed(gradient)))
        if (trace := current.trace) and trace.prepare_gradient:
            cells = (
                filter(_wants_grad, backward.cells)
                if targets is None
                else [t._cell for t in targets]
            )
            if trace.prepare_gradient(backward.latest, cells):
                return Backward(seed)
        return backward

    def _seed(self, gradient: Self | None) -> Record:
        dtype = _float_type(self, "differentiate")
        if gradient is None:
            if self.numel() != 1:
                raise GradientError(
                    f"a tensor of shape {self.shape} is not a scalar: sum it, or pass `gradient`"
                )
            return full(self.shape, 1, dtype)
        gradient = self._tensor(gradient)
        if gradient.shape not in (self.shape, (), (1,)):
            raise ShapeError(
                f"a gradient of shape {gradient.shape} does not fit a tensor of {self.shape}"
            )
        seed = gradient if gradient.shape == self.shape else gradient.reshape(())
        return seed._value.cast(dtype).expand(self.shape)

    def gradient(
        self, *targets: Self, gradient: Self | None = None, materialize_grads: bool = True
    ) -> list[Self]:
        """The gradient of this tensor for each target. They can be differentiated again.

        An unrelated target gets zeros, whatever `materialize_grads` is.
        """
        with deferred_if_needed(), LOCK:
            return gradients_for(self._backward(gradient, targets), targets)

    def backward(self, gradient: Self | None = None) -> Self:
        """Lazily adds to `grad` of every live float tensor that this one was computed from."""
        with deferred_if_needed(), LOCK:  # Threads that share a model add to the same gradients.
            self._accumulate(self._backward(gradient))
        if gradient is None and isinstance(self._cell, Storage):
            compute_soon(self._cell)
        return self

    def _accumulate(self, backward: Backward) -> None:
        cells = [cell for cell in backward.cells if _wants_grad(cell)]
        any_tracked = any(cell.requires_grad for cell in cells)
        earlier = []
        for cell, value in backward.run(cells).items():
            old = read_grad(cell)
            if old is not None and isinstance(old._value.op, Unavailable):
                continue
            if old is None or isinstance(value.op, Unavailable):
                # A record of its own tells a use of this `grad` from a use of the other gradients.
                if not isinstance(value.op, Unavailable):
                    value = split_like(value, cell.value, cell.device).new_variable()
                write_grad(cell, self._of(value, cell.device))
            elif old._value.buffer is None and any_tracked and not cell.requires_grad:
                self._accumulate_unread(cell, old, value)
            else:
                earlier.append((old, value))
        if earlier:  # Computing the sum so far lets go of the graphs that it came from.
            Tensor.realize(*(old for old, _ in earlier))
        for old, value in earlier:
            old.assign(self._of(old._value + value.cast(old._value.dtype), None))
        backward.release()

    def _accumulate_unread(self, cell: Cell, old: Tensor, value: Record) -> None:
        """For a data set, say, that a training loop reads. Its gradient would hold every step."""
        if old._cell.storage.version + 1 < MOST_UNREAD_GRADIENTS:
            old.assign(self._of(old._value + value, None))
        else:
            reason = (
                f"the gradient of this tensor went unread for {MOST_UNREAD_GRADIENTS} calls of "
                "backward() and was dropped. Set requires_grad=True on the tensor to keep it."
            )
            write_grad(cell, self._of(Record(Unavailable(value.dtype, value.shape, reason)), None))

    # These come last, since their names hide the built-in types from the rest of the class.

    def float(self) -> Self:
        return self.cast(dtypes.float32)

    def double(self) -> Self:
        return self.cast(dtypes.float64)

    def half(self) -> Self:
        return self.cast(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.cast(dtypes.bfloat16)

    def short(self) -> Self:
        return self.cast(dtypes.int16)

    def int(self) -> Self:
        return self.cast(dtypes.int32)

    def long(self) -> Self:
        return self.cast(dtypes.int64)

    def bool(self) -> Self:
        return self.cast(dtypes.bool)


class _Data(Tensor):
    def __call__(self) -> memoryview:
        return self.numpy().data

    def __getattr__(self, name: str) -> Any:
        hint = ": write with `x.data.assign(value)`, `+=` and the like" * name.endswith("_")
        raise AttributeError(f"a tensor has no attribute {name!r}{hint}")


def _float_type(tensor: Tensor, action: str) -> DType:
    if not tensor.dtype.is_float:
        raise DTypeError(f"cannot {action} a tensor of {tensor.dtype}: it must be a float")
    return tensor._value.dtype


def gradients_for(backward: Backward, targets: Sequence[T]) -> list[T]:
    types = [_float_type(target, "take a gradient for") for target in targets]
    found, results = backward.run([target._cell for target in targets]), []
    for target, dtype in zip(targets, types, strict=True):
        value = found.get(target._cell) or backward.lost(target._cell)
        value = value or full(target.shape, 0, dtype)
        if isinstance(value.op, Unavailable):
            raise GradientError(value.op.reason)
        results.append(target._result(split_like(value, target._value, target._cell.device)))
    return results


def _wants_grad(cell: Cell) -> bool:
    return cell.requires_grad is not False and cell.tensor is not None and cell.tensor() is not None


def read_grad(cell: Cell) -> Any:
    if (trace := current.trace) and cell.serial < trace.start and cell not in trace.grads_set:
        trace.grads_read.setdefault(cell, cell.grad)
    return cell.grad


def write_grad(cell: Cell, grad: Any) -> None:
    if (trace := current.trace) and cell.serial < trace.start:
        trace.grads_set.setdefault(cell, cell.grad)
    cell.grad = grad
