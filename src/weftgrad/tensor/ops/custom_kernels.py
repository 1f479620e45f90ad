"""`Tensor.custom_kernel`: records a kernel that the user writes, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weftgrad.errors import DeviceError, DTypeError, GradientError, KernelError, ShapeError
from weftgrad.ir.graph.custom import CustomKernel
from weftgrad.ir.graph.primitives import Empty
from weftgrad.ir.kernel.statements import Sealed
from weftgrad.lazy.record import Record, full, results_of, with_custom_vjp
from weftgrad.lazy.sizes import SymInt, pin_unbounded, same_shape, unwrapped
from weftgrad.lazy.transfers import Place, devices_of
from weftgrad.runtime.device import Device
from weftgrad.tensor.base import TensorBase

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


@dataclass(frozen=True)
class FunctionCall:
    """What a `grad_fxn` is told of the call that it differentiates."""

    inputs: tuple[Any, ...]  # The tensors among the positional arguments.
    output: Any


def gradients_given(given: Any, count: int) -> list[Any]:
    gradients = list(given) if isinstance(given, tuple | list) else [given]
    if len(gradients) != count:
        raise GradientError(f"grad_fxn gave {len(gradients)} gradients for {count} inputs")
    return gradients


class CustomKernelMixin:
    def custom_kernel(
        self: Tensor,
        *others: Tensor,
        fxn: Callable[..., None],
        grad_fxn: Callable[..., Any] | None = None,
    ) -> list[Tensor]:
        """Runs a kernel of your own, and gives what each argument holds afterwards.

        `fxn(b, *arrays)` writes it, with a `kernel.Builder` and a `kernel.Array` for each tensor.
        The tensors themselves do not change. `grad_fxn(*gradients, call)` is given a gradient for
        each float argument that the kernel writes, and gives a gradient or None for every argument.
        `call.inputs` has the arguments before the kernel, and `call.output` has them after it.
        """
        from weftgrad.kernel.builder import write_kernel  # It is slow to import.

        tensors = [self, *others]
        if strays := [type(x).__name__ for x in others if not isinstance(x, TensorBase)]:
            raise DTypeError(f"a kernel's arguments are tensors, not {strays[0]}: use a closure")
        place: Place = self._result(self._value.new_variable(), *others).device
        names = devices_of(place)
        # The user's code may want a size as a number, and may size its scratch by the bound.
        values = [x._value.fitted(tuple(map(pin_unbounded, x._shape))) for x in tensors]
        if len({Device[name].target for name in names}) > 1:
            raise DeviceError(f"a custom kernel needs devices of one kind, not {place}")
        types = [(x.dtype, x.shape) for x in values]
        is_emulated = all(name.partition(":")[0] == "EMU" for name in names)
        kernel, used, bound = write_kernel(
            fxn, types, Device[names[0]].target, is_emulated, _as_size
        )
        written = [i for i, b in zip(used, kernel.arguments, strict=True) if b in kernel.writes]
        if not written and all(0 not in x.shape for x in values):
            raise KernelError(f"{kernel.name} writes to none of its arguments")

        # What `Tensor.empty` holds need not be filled in first.
        blank = [i for i in written if tensors[i]._empty_serial == values[i].serial]
        operands = tuple(Record(Empty(*types[i])) if i in blank else values[i] for i in used)
        op = CustomKernel(tuple(x.placeholder for x in operands), tuple(bound), Sealed(kernel))
        after = list(values)
        for i, result in zip(written, results_of(Record(op, operands)), strict=True):
            after[i] = result

        launch = _KernelCall(type(self), place, kernel.name, values, after, written, grad_fxn)
        results = enumerate(launch.results())
        return [self._of(x, place) if i in written else tensors[i] for i, x in results]


def _as_size(x: Any) -> Any:
    return pin_unbounded(unwrapped(x)) if type(x) is SymInt else x


@dataclass
class _KernelCall:
    kind: type[Tensor]
    place: Place
    name: str
    before: Sequence[Record]
    after: Sequence[Record]
    written: Sequence[int]
    grad_fxn: Callable[..., Any] | None

    def results(self) -> list[Record]:
        """The arguments afterwards, whose gradients go to `pullback`."""
        results, values = list(self.after), [self.after[i] for i in self.written]
        redirected = with_custom_vjp(values, self.before, self.pullback)
        for i, result in zip(self.written, redirected, strict=True):
            results[i] = result
        return results

    def pullback(self, gradients: Sequence[Record | None]) -> list[Record | None]:
        if self.grad_fxn is None:
            raise GradientError(
                f"{self.name} has no gradient: give custom_kernel a grad_fxn, or detach its result"
            )
        outputs = zip((self.after[i] for i in self.written), gradients, strict=True)
        upstream = [g or full(x.shape, 0, x.dtype) for x, g in outputs if x.dtype.is_float]
        call = FunctionCall(self._tensors(self.before), self._tensors(self.results()))
        given = gradients_given(self.grad_fxn(*self._tensors(upstream), call), len(self.before))
        return list(map(_checked, given, self.before))

    def _tensors(self, values: Sequence[Record]) -> tuple[Tensor, ...]:
        return tuple(self.kind._of(x.new_variable(), self.place) for x in values)


def _checked(g: Any, x: Record) -> Record | None:
    if g is not None and not (isinstance(g, TensorBase) and same_shape(g._shape, x.shape)):
        raise ShapeError(f"grad_fxn gave {g!r:.60} for an argument of shape {x.shape}")
    return None if g is None else g._value.cast(x.dtype).fitted(x.shape)
