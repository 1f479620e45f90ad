"""Tensor methods that take gradients. `lazy/autograd/` has the backward pass that they run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, GradientError, ShapeError
from weftgrad.ir.dtype import TAKE_A_PART, DType
from weftgrad.ir.graph.primitives import Contiguous, Detach
from weftgrad.lazy.autograd.backward import Backward
from weftgrad.lazy.realize import compute_soon
from weftgrad.lazy.record import Record, Unavailable, apply, full, with_custom_vjp
from weftgrad.lazy.sizes import equal, same_shape
from weftgrad.lazy.storage import Cell, Storage
from weftgrad.lazy.tracing import current, refuse_in_body
from weftgrad.lazy.transfers import split_like
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.interrupts import deferred_if_needed

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


# An unread `grad` of a tensor without requires_grad=True is dropped after this many passes.
MOST_UNREAD_GRADIENTS = 4


class GradientMixin:
    @property
    def grad(self: Tensor) -> Tensor | None:
        """The gradient that `backward` has accumulated, or None. It can be set."""
        grad: Tensor | None = read_grad(self._cell)
        if grad is not None and isinstance(op := grad._value.op, Unavailable):
            raise GradientError(op.reason)
        return grad

    @grad.setter
    def grad(self: Tensor, grad: Tensor | None) -> None:
        if grad is not None and not same_shape(grad._shape, self._shape):
            raise ShapeError(
                f"a gradient of shape {grad._shape} does not fit a tensor of {self._shape}"
            )
        write_grad(self._cell, grad)

    def _backward(
        self: Tensor, gradient: Tensor | None, targets: Sequence[Tensor] | None = None
    ) -> Backward:
        """Prepares a backward pass, for `targets` or else every tensor that wants a gradient."""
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

    def _seed(self: Tensor, gradient: Tensor | None) -> Record:
        """The cotangent that the pass starts from: `gradient`, or 1 for a scalar."""
        dtype = _float_type(self, "differentiate")
        if gradient is None:
            if dtype.is_complex:
                raise GradientError(f"a loss must be real, not {dtype}: {TAKE_A_PART}")
            if not equal(self._numel(), 1):
                raise GradientError(
                    f"a tensor of shape {self._shape} is not a scalar: sum it, or pass `gradient`"
                )
            return full(self._shape, 1, dtype)
        gradient = self._tensor(gradient)
        is_whole = same_shape(gradient._shape, self._shape)
        if not is_whole and gradient._shape not in ((), (1,)):
            raise ShapeError(
                f"a gradient of shape {gradient._shape} does not fit a tensor of {self._shape}"
            )
        seed = gradient if is_whole else gradient.reshape(())
        return seed._value.cast(dtype).expand(self._shape)

    def gradient(
        self: Tensor,
        *targets: Tensor,
        gradient: Tensor | None = None,
        materialize_grads: bool = True,
    ) -> list[Tensor]:
        """The gradient of this tensor for each target. They can be differentiated again.

        An unrelated target gets zeros, whatever `materialize_grads` is.
        """
        with deferred_if_needed(), LOCK:
            return gradients_for(self._backward(gradient, targets), targets)

    def backward(self: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Lazily adds to `grad` of every live float tensor that this one was computed from."""
        with deferred_if_needed(), LOCK:  # Threads that share a model add to the same gradients.
            self._accumulate(self._backward(gradient))
        if gradient is None and isinstance(self._cell, Storage):
            compute_soon(self._cell)
        return self

    def _accumulate(self: Tensor, backward: Backward) -> None:
        cells = [cell for cell in backward.cells if _wants_grad(cell)]
        any_tracked = any(cell.requires_grad for cell in cells)
        earlier = []
        for cell, value in backward.run(cells).items():
            old = read_grad(cell)
            if old is not None and isinstance(old._value.op, Unavailable):
                continue
            if old is None or isinstance(value.op, Unavailable):
                # Its own record lets `writes.py` tell a read of this `grad` from that of another.
                if not isinstance(value.op, Unavailable):
                    value = split_like(value, cell.value, cell.device).new_variable()
                write_grad(cell, self._of(value, cell.device))
            elif old._value.buffer is None and any_tracked and not cell.requires_grad:
                self._accumulate_unread(cell, old, value)
            else:
                earlier.append((old, value))
        if earlier:  # Computing the sum so far lets go of the graphs that it came from.
            first, *rest = (old for old, _ in earlier)
            first.realize(*rest)
        for old, value in earlier:
            old.assign(self._of(old._value + value.cast(old._value.dtype).fitted(old._shape), None))
        backward.release()

    def _accumulate_unread(self: Tensor, cell: Cell, old: Tensor, value: Record) -> None:
        """Accumulates lazily up to a limit, or a data set's `grad` would retain every step."""
        if old._cell.storage.version + 1 < MOST_UNREAD_GRADIENTS:
            old.assign(self._of(old._value + value.fitted(old._shape), None))
        else:
            reason = (
                f"the gradient of this tensor went unread for {MOST_UNREAD_GRADIENTS} calls of "
                "backward() and was dropped. Set requires_grad=True on the tensor to keep it."
            )
            write_grad(cell, self._of(Record(Unavailable(value.dtype, value.shape, reason)), None))

    def detach(self: Tensor) -> Tensor:
        """The same elements, with no gradient flowing back through them."""
        return self._view(apply(Detach, [self._value]))

    def contiguous_backward(self: Tensor) -> Tensor:
        """The same values, whose gradient is stored when computed."""
        x = [self._value]
        (value,) = with_custom_vjp(x, x, lambda gs: [g and apply(Contiguous, [g]) for g in gs])
        return self._result(value)


def _float_type(tensor: Tensor, action: str) -> DType:
    if not tensor.dtype.is_inexact:
        raise DTypeError(f"cannot {action} a tensor of {tensor.dtype}: it must be float or complex")
    return tensor._value.dtype


def gradients_for(backward: Backward, targets: Sequence[Tensor]) -> list[Tensor]:
    """Runs the pass. A target that it does not reach gets zeros, and one that is cut off raises."""
    types = [_float_type(target, "take a gradient for") for target in targets]
    found, results = backward.run([target._cell for target in targets]), []
    for target, dtype in zip(targets, types, strict=True):
        value = found.get(target._cell) or backward.lost(target._cell)
        value = value or full(target._shape, 0, dtype)
        if isinstance(value.op, Unavailable):
            raise GradientError(value.op.reason)
        results.append(target._result(split_like(value, target._value, target._cell.device)))
    return results


def _wants_grad(cell: Cell) -> bool:
    return cell.requires_grad is not False and cell.tensor is not None and cell.tensor() is not None


def read_grad(cell: Cell) -> Any:
    """`cell.grad`. A trace notes the read, since its replays depend on that gradient."""
    if (trace := current.trace) and cell.serial < trace.start and cell not in trace.grads_set:
        trace.grads_read.setdefault(cell, cell.grad)
    return cell.grad


def write_grad(cell: Cell, grad: Any) -> None:
    """Sets `cell.grad`. A trace notes the write, since its replays must repeat it."""
    if current.scopes:
        refuse_in_body("set the `grad` of a tensor from outside, as `backward` does", cell.serial)
    if (trace := current.trace) and cell.serial < trace.start:
        trace.grads_set.setdefault(cell, cell.grad)
    cell.grad = grad
