"""TensorBase: the state of a Tensor, its attributes, and how a method wraps its result.

Every method in `ops/` works the same way. It takes the operands' records (`_value`), builds new
records from them, and wraps the last in a Tensor with `_result`, or with `_view` if it aliases:

    def contiguous(self: Tensor) -> Tensor:
        return self._result(apply(Contiguous, [self._value]))
"""

from __future__ import annotations

import weakref
from typing import Any, Self

from weftgrad.errors import DeviceError, DTypeError
from weftgrad.ir.dtype import DType
from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.index import Size, prod
from weftgrad.lazy.backlog import backlog
from weftgrad.lazy.record import Record, apply
from weftgrad.lazy.sizes import pin, public
from weftgrad.lazy.snapshots import isolated
from weftgrad.lazy.storage import Cell, Storage, ViewCell, shared
from weftgrad.lazy.tracing import active_traces, current
from weftgrad.lazy.transfers import Place
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import Device
from weftgrad.support.settings import NO_GRAD
from weftgrad.tensor.arguments import to_axis
from weftgrad.tensor.promotion import (
    weakfloat,
    weakint,
)


class TensorBase:
    """A handle on a cell (`lazy/storage.py`), which holds the current record, device and `grad`.

    Its only direct subclass is Tensor. Modules that Tensor imports test `isinstance` against this.
    """

    __array_ufunc__ = None  # Makes `array * tensor` come to us, not loop over the tensor.

    _cell: Cell
    _weak = False  # Weakly typed, as in JAX: made from Python numbers alone. See `promotion.py`.
    _empty_serial = (
        -1
    )  # The serial of the record that `empty` gave it, whose values are unspecified.
    _key = ""  # The longest name that `get_state_dict` has given it, for error messages.
    is_param = True  # An optimiser skips the tensors for which this is False.

    def _attach(self, cell: Cell) -> Self:
        """Makes this tensor the handle of `cell`."""
        self._cell, cell.tensor = cell, weakref.ref(self)
        if active_traces and (trace := current.trace):
            trace.made.append(cell.tensor)
        return self

    def _keep_private(self) -> Self:
        """Promises that no user will see this computed tensor, and that nothing writes to it."""
        if isinstance(buffer := self._value.buffer, DeviceBuffer):
            buffer.is_private = True
        return self

    @classmethod
    def _of(cls, value: Record, device: Place | None) -> Self:
        """A new tensor with a Storage of its own. It is detached under `no_grad`."""
        if shared:
            value = isolated(value)
        if NO_GRAD.value and value.inputs:
            value = apply(Detach, [value])
        elif value.owner is not None:
            value = value.new_variable()  # A record is the value of at most one cell.
        return cls.__new__(cls)._attach(Storage(value, device))

    def _result(self, value: Record, *operands: Any) -> Self:
        """Wraps an operation's result, on the device that this tensor and the other operands share.

        It also lets `lazy/backlog.py` compute operands that retain too much memory.
        """
        device = self._cell.device
        for other in operands:
            if (
                isinstance(other, TensorBase)
                and (theirs := other._cell.device)
                and theirs != device
            ):
                if device is not None:
                    raise DeviceError(
                        f"tensors are on different devices, {device} and {theirs}: use .to()"
                    )
                device = theirs
        if GlobalCounters.bytes_ever_allocated > backlog.next_poll:
            backlog.poll()
        for x in (self, *operands) if backlog.epoch_start else ():
            if isinstance(x, TensorBase) and x._cell.storage.value.serial < backlog.epoch_start:
                backlog.examine(x._cell)
        result = self._of(value, device)
        if not value.shape:
            backlog.watch(result._cell.storage)
        return result

    def _view(self, value: Record) -> Self:
        """Wraps a view, which shares this Storage. `value` is one view op on `self._value`."""
        if value.owner is not None:
            value = value.new_variable()
        cell = ViewCell(self._cell, value)
        if cell.storage.value.serial < backlog.epoch_start:
            backlog.examine(cell)
        if NO_GRAD.value:
            cell = ViewCell(cell, apply(Detach, [value]))
        view = type(self).__new__(type(self))._attach(cell)
        if self._weak:
            view._weak = True
        return view

    @property
    def _value(self) -> Record:
        return self._cell.value

    # ---- Attributes ----

    @property
    def shape(self) -> tuple[Any, ...]:
        """Whole numbers. One that is symbolic acts as an int too."""
        value = self._cell.value
        return tuple(map(public, value.shape)) if value.placeholder.free else value.shape

    @property
    def _shape(self) -> tuple[Any, ...]:
        """With index expressions for symbolic sizes, as records have it. See `lazy/sizes.py`."""
        return self._cell.value.shape

    @property
    def dtype(self) -> DType:
        dtype = self._cell.value.dtype
        return (weakfloat if dtype.is_float else weakint) if self._weak else dtype

    @property
    def device(self) -> Any:
        """A name, or a tuple of them if the tensor is sharded."""
        return self._cell.device or Device.DEFAULT

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def requires_grad(self) -> bool | None:
        """True keeps the autograd history that leads here. With False, it gets no `grad`."""
        return self._cell.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        if wanted and not self.dtype.is_inexact:
            raise DTypeError(
                f"only a float or complex tensor can require a gradient, not {self.dtype}"
            )
        self._cell.requires_grad = None if wanted is None else bool(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def is_param_(self, is_param: bool = True) -> Self:
        """Optimisers skip a tensor for which this was set to False."""
        self.is_param = is_param
        return self

    def numel(self) -> Any:
        return public(self._numel())

    def _numel(self) -> Size:
        return prod(self._shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[to_axis(dim, self._shape)]

    def element_size(self) -> int:
        return self._value.dtype.itemsize

    def nbytes(self) -> Any:
        return public(self._numel() * self.element_size())

    def is_floating_point(self) -> bool:
        return self.dtype.is_float

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a tensor of shape () has no length")
        return pin(self._shape[0])

    def __bool__(self) -> bool:
        raise TypeError("a tensor is lazy and has no truth value: read it with .item()")

    def __repr__(self) -> str:
        return f"<Tensor {self.shape} {self.dtype.name} on {self.device}>"
