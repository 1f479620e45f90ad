"""The base of Tensor: making one, reading it, realizing it and writing to it.

Tensor's methods are spread over a chain of classes, a topic to a file, each building on those
before it. The chain starts here and ends in `tensor.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import numpy as np

from weftgrad.errors import DeviceError, DTypeError, JitError, ShapeError
from weftgrad.ir.dtype import DType, Number, float32
from weftgrad.ir.graph.primitives import Contiguous, Detach, Returned
from weftgrad.ir.index import Index, Size, high, prod
from weftgrad.ir.plan import Placement
from weftgrad.lazy import writes
from weftgrad.lazy.backlog import backlog
from weftgrad.lazy.realize import compute, placement_of
from weftgrad.lazy.record import CustomVJP, Record, apply, scalar
from weftgrad.lazy.snapshots import isolated
from weftgrad.lazy.storage import Cell, Storage, ViewCell, shared
from weftgrad.lazy.tracing import active_traces, current
from weftgrad.lazy.transfers import Place, PlaceLike, moved, place_of, to_placement
from weftgrad.runtime.checks import raise_failed_check
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import LOCK, Device
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.support.settings import NO_GRAD
from weftgrad.tensor import host
from weftgrad.tensor.arguments import broadcast, to_axis, to_size
from weftgrad.tensor.promotion import (
    DTypeLike,
    concrete,
    dtypes,
    promote,
    to_dtype,
    weak_type_of,
    weakfloat,
    weakint,
)


class Core:
    __array_ufunc__ = None  # Makes `array * tensor` come to us, not loop over the tensor.

    _cell: Cell
    _weak = False  # Made from Python numbers alone, so it yields to any real dtype.
    _blank = -1  # The serial of the record that `empty` gave it, whose values nobody may count on.
    is_param = True  # An optimiser skips the tensors for which this is False.

    def __init__(
        self,
        data: Any,
        device: PlaceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        """Copies a number, nested lists, bytes, a file's bytes, a NumPy array or a Tensor."""
        wanted = None if dtype is None else to_dtype(dtype)
        placement = to_placement(device)
        place: Place | None = placement.devices[0]
        if isinstance(data, Core):
            copy = data.clone(device)
            value, place = copy._value.new_variable(), copy._cell.device
        elif isinstance(data, np.ndarray | np.generic):
            value = host.from_array(np.asanyarray(data), Device[placement.devices[0]])
        elif isinstance(data, int | float | Index):
            value, self._weak = _from_number(data, wanted)
            place = place_of(placement) if device else None
        elif isinstance(data, bytes | bytearray):
            value = host.from_bytes(data, wanted or dtypes.uint8, Device[placement.devices[0]])
        elif isinstance(data, Path):
            value = host.from_file(data, wanted or dtypes.uint8, Device[placement.devices[0]])
        elif isinstance(data, list | tuple | range):
            value = host.from_lists(data, wanted, Device[placement.devices[0]])
        else:
            raise DTypeError(f"cannot make a tensor from {type(data).__name__} {data!r:.60}")
        value = value.cast(wanted or value.dtype)
        if len(placement.devices) > 1 and place != placement.devices:
            value, place = moved(value, place, placement), placement.devices
        self._attach(Storage(value, place))
        self.requires_grad = requires_grad

    def _attach(self, cell: Cell) -> Self:
        self._cell, cell.tensor = cell, weakref.ref(self)
        if active_traces and (trace := current.trace):
            trace.made.append(cell.tensor)
        return self

    @classmethod
    def _of(cls, value: Record, device: Place | None) -> Self:
        """A new tensor with this value, and a Storage of its own."""
        if shared:
            value = isolated(value)
        if NO_GRAD.value and value.inputs:
            value = apply(Detach, [value])
        elif value.owner is not None:
            value = value.new_variable()
        return cls.__new__(cls)._attach(Storage(value, device))

    def _result(self, value: Record, *operands: Any) -> Self:
        """A new tensor on the device that this one and the other operands share."""
        device = self._cell.device
        for other in operands:
            if isinstance(other, Core) and (theirs := other._cell.device) and theirs != device:
                if device is not None:
                    raise DeviceError(
                        f"tensors are on different devices, {device} and {theirs}: use .to()"
                    )
                device = theirs
        if GlobalCounters.bytes_ever_allocated > backlog.next_poll:
            backlog.poll()
        for x in (self, *operands) if backlog.epoch_start else ():
            if isinstance(x, Core) and x._cell.storage.value.serial < backlog.epoch_start:
                backlog.examine(x._cell)
        result = self._of(value, device)
        if not value.shape:
            backlog.watch(result._cell.storage)
        return result

    def _view(self, value: Record) -> Self:
        """A tensor that shares this one's Storage. `value` is one view of this one's value."""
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

    def _tensor(self, other: Any, beside: Sequence[Any] = ()) -> Self:
        """Python floats keep as many bits as this tensor has, or one of the operands `beside`."""
        if isinstance(other, Core):
            return other  # type: ignore[return-value]
        made = type(self)(other, self._cell.device)
        if isinstance(other, float | list | tuple) and made.dtype.is_float:
            widest = promote(
                *[x._value.dtype for x in (made, self, *beside) if isinstance(x, Core)]
            )
            if widest is not made._value.dtype:
                return type(self)(other, self._cell.device, widest)
        return made

    # ---- Attributes ----

    @property
    def shape(self) -> tuple[Any, ...]:
        """Whole numbers, or expressions where a size depends on a Variable."""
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
        return len(self.shape)

    @property
    def requires_grad(self) -> bool | None:
        """True keeps the history that leads here. False leaves this tensor without a `grad`."""
        return self._cell.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        if wanted and not self.dtype.is_float:
            raise DTypeError(f"only a float tensor can require a gradient, not {self.dtype}")
        self._cell.requires_grad = None if wanted is None else bool(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def is_param_(self, is_param: bool = True) -> Self:
        """Optimisers skip a tensor for which this was set to False."""
        self.is_param = is_param
        return self

    def numel(self) -> Size:
        return prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[to_axis(dim, self.shape)]

    def element_size(self) -> int:
        return self._value.dtype.itemsize

    def nbytes(self) -> Size:
        return self.numel() * self.element_size()

    def is_floating_point(self) -> bool:
        return self.dtype.is_float

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError(f"a tensor of shape {self.shape} has no fixed length")
        return self.shape[0]

    def __bool__(self) -> bool:
        raise TypeError("a tensor is lazy and has no truth value: read it with .item()")

    def __repr__(self) -> str:
        return f"<Tensor {self.shape} {self.dtype.name} on {self.device}>"

    def __copy__(self) -> Self:
        return self._twin(self.detach().clone()._cell)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._twin(_isolated_copy(self._cell, memo))

    def _twin(self, cell: Cell) -> Self:
        """A tensor for a new cell, with this one's flags."""
        copy = type(self).__new__(type(self))._attach(cell)
        copy._weak, copy.is_param, cell.requires_grad = (
            self._weak,
            self.is_param,
            self.requires_grad,
        )
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        """For pickle, which multiprocessing uses. The values travel, and no history."""
        arguments = self.numpy(), self._placement(), self._value.dtype.name, self.requires_grad
        return type(self), arguments, {"is_param": self.is_param}

    # ---- Computing and reading ----

    def realize(self, *others: Core) -> Self:
        """Computes this tensor and the others now, in one plan."""
        tensors: list[Core] = [self, *others]
        roots = {tensor._to_realize(): tensor.device for tensor in tensors}
        if current.trace:
            current.trace.realized.update(roots)
        elif not current.scopes:
            compute(roots, realize=True)
        return self

    def _to_realize(self) -> Record:
        whole = self._cell.storage.value
        if type(self._value.op) is Returned:  # Even as a view, it has a history of its own.
            return self._value
        is_part = high(self.numel()) < high(prod(whole.shape))
        # A small part of a large expression does not need the rest, unless that has been written.
        if whole.buffer is None and is_part and not self._cell.storage.version:
            return self._value
        return whole

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy of the values. bfloat16 and fp8, which NumPy lacks, come as float32."""
        if current.trace:
            raise JitError(
                "a jitted function cannot read a tensor's values (item, numpy, tolist), since "
                "later calls do not run Python. Return the tensor and read it outside."
            )
        with deferred_if_needed(), LOCK:
            value = self._value if self._value.dtype.fmt else self._value.cast(float32)
            compute({value: self.device}, realize=False)
            array = host.to_array(value)
            raise_failed_check(wait=True)
            return array

    def tolist(self) -> Any:
        """Computes it, and gives nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """Computes it, and gives its one element as a Python number."""
        if self.numel() != 1:
            raise ShapeError(f"item() needs exactly one element, but the shape is {self.shape}")
        return self.numpy().item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("a tensor is always copied when it becomes an array")
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    # ---- Writing and copying ----

    def assign(self, x: Any) -> Self:
        """Lazily overwrites the elements, also as other views see them. `x` is broadcast."""
        dtype = self._value.dtype
        new = x if isinstance(x, Core) else type(self)(x, self._cell.device, dtype)
        yields = new._weak and new.dtype.is_float <= dtype.is_float
        if new._value.dtype is not dtype and not yields:
            raise DTypeError(f"cannot assign {new.dtype} to a tensor of {dtype}: cast it first")
        if broadcast(self.shape, new.shape) != self.shape:
            raise ShapeError(f"cannot assign shape {new.shape} to a tensor of shape {self.shape}")
        if new is not self:
            fitted = self._result(new._value.cast(dtype).expand(self.shape), new)
            with LOCK:
                for cell in (self._cell, self._cell.storage):  # A constant takes on a device.
                    cell.device = cell.device or fitted._cell.device
                writes.write(self._cell, fitted._value)
        return self

    def replace(self, x: Core) -> Self:
        """Makes this tensor stand for another value of the same shape, in any dtype.

        Unlike `assign`, it leaves other views of the old value as they are.
        """
        if x.shape != self.shape:
            raise ShapeError(f"cannot replace a tensor of shape {self.shape} with {x.shape}")
        with LOCK:
            new = writes.replacement(self._cell, isolated(x._value), x._cell.device)
            self._cell.tensor, self._weak = None, x._weak
            return self._attach(new)

    def clone(self, device: PlaceLike = None) -> Self:
        """The same values in a tensor of their own. Gradients pass."""
        if device is None or place_of(placement := to_placement(device)) == self._cell.device:
            return self._copy(self._value.new_variable(), self._cell.device)
        return self._moved(placement)

    def _moved(self, placement: Placement) -> Self:
        return self._copy(moved(self._value, self._cell.device, placement), place_of(placement))

    def _copy(self, value: Record, place: Place | None) -> Self:
        copy = self._of(value, place)
        copy._weak = self._weak
        return copy

    def _placement(self) -> Placement:
        with LOCK:
            return placement_of(self._value, self.device)

    def to(self, device: PlaceLike) -> Self:
        """Itself if it is there already. To several devices, each gets all of it."""
        placement = to_placement(device)
        return self if place_of(placement) == self._cell.device else self._moved(placement)

    def to_(self, device: PlaceLike) -> Self:
        """Like `to`, but this tensor itself moves."""
        moved = self.to(device)
        return self if moved is self else self.replace(moved)

    def shard(self, devices: Sequence[str], axis: int | None = None) -> Self:
        """A copy that lies on several devices: in equal parts along `axis`, or else whole on each.

        It is used like any tensor, with others that are on the same devices in the same order.
        """
        names = to_placement(devices).devices
        axis = None if axis is None else to_axis(axis, self.shape)
        return self._moved(Placement(names, axis if len(names) > 1 and self.shape else None))

    def shard_(self, devices: Sequence[str], axis: int | None = None) -> Self:
        """Shards this very tensor, so that a model or an optimiser that holds it follows."""
        return self.replace(self.shard(devices, axis))

    def shard_like(self, other: Core) -> Self:
        """Places it on the devices of `other`, split along the same axis."""
        return self.shard(*other._placement())

    @property
    def shard_axis(self) -> int | None:
        """The axis along which it is split over its devices, or will be. None if it is whole."""
        return self._placement().axis

    def detach(self) -> Self:
        """The same elements, with no gradient flowing back through them."""
        return self._view(apply(Detach, [self._value]))

    def contiguous(self) -> Self:
        """A copy that is stored when computed, rather than fused into its readers."""
        return self._result(apply(Contiguous, [self._value]))

    def kernelize(self, *others: Core) -> Self:
        """Does nothing: the compiler decides where kernels end. Older tinygrad programs call it."""
        return self

    fuse = kernelize

    def contiguous_backward(self) -> Self:
        """The same values, whose gradient is stored when computed."""
        call = CustomVJP([self._value], 1, lambda gs: [g and apply(Contiguous, [g]) for g in gs])
        return self._result(call.returned(0, self._value))

    # ---- Casts ----

    def cast(self, dtype: DTypeLike) -> Self:
        """A float becomes an integer by dropping its fraction."""
        return self._result(self._value.cast(to_dtype(dtype)))


def _isolated_copy(cell: Cell, memo: dict[int, Any]) -> Cell:
    if (storage := cell.storage).is_shared and id(storage) not in memo:
        memo[id(storage)] = Storage(apply(Detach, [isolated(storage.value)]), storage.device)
    return deepcopy(cell, memo)


def _from_number(number: Number | Index, dtype: DType | None) -> tuple[Record, bool]:
    """Its record, and whether it is weak."""
    if isinstance(number, Index):
        fitting = host.fitting_integer(number.low, number.high)
        return scalar(to_size(number), dtype or fitting), not dtype
    if dtype is not None:
        return scalar(number, dtype), False
    kind = weak_type_of(number)
    stored_as = (
        host.fitting_integer(int(number), int(number)) if kind is weakint else concrete(kind)
    )
    return scalar(number, stored_as), stored_as is concrete(kind) and kind is not dtypes.bool
