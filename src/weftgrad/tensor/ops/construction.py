"""`Tensor(data)`, and the tensors that `copy` and `pickle` make."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from weftgrad.errors import DTypeError
from weftgrad.ir.dtype import DType, real_of, weakcomplex
from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.index import Index
from weftgrad.lazy.record import Record, apply, scalar
from weftgrad.lazy.sizes import range_within, unwrapped
from weftgrad.lazy.snapshots import isolated
from weftgrad.lazy.storage import Cell, Storage
from weftgrad.lazy.transfers import Place, PlaceLike, moved, place_of, to_placement
from weftgrad.runtime.device import Device
from weftgrad.tensor import host
from weftgrad.tensor.arguments import to_size
from weftgrad.tensor.base import TensorBase
from weftgrad.tensor.promotion import (
    DTypeLike,
    concrete,
    dtypes,
    promote,
    to_dtype,
    weak_type_of,
    weakint,
)

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class ConstructionMixin:
    def __init__(
        self: Tensor,
        data: Any,
        device: PlaceLike = None,
        dtype: DTypeLike | None = None,
        requires_grad: bool | None = None,
    ) -> None:
        """Copies a number, nested lists, bytes, a file's bytes, a NumPy array or a Tensor."""
        wanted = None if dtype is None else to_dtype(dtype)
        placement = to_placement(device)
        place: Place | None = placement.devices[0]
        if isinstance(data, TensorBase):
            copy = cast("Tensor", data).clone(device)
            value, place = copy._value.new_variable(), copy._cell.device
        elif isinstance(data, np.ndarray | np.generic):
            value = host.from_array(np.asanyarray(data), Device[placement.devices[0]])
        elif isinstance(data, int | float | complex | Index):
            value, self._weak = _from_number(unwrapped(data), wanted)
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

    def _tensor(self: Tensor, other: Any, beside: Sequence[Any] = ()) -> Tensor:
        """Converts an operand to a tensor on this device.

        Python floats keep as many bits as the widest of this tensor and the operands `beside`.
        """
        if isinstance(other, TensorBase):
            return other  # type: ignore[return-value]
        made = type(self)(other, self._cell.device)
        if isinstance(other, float | complex | list | tuple) and made.dtype.is_inexact:
            widest = promote(
                *[x._value.dtype for x in (made, self, *beside) if isinstance(x, TensorBase)]
            )
            widest = widest if made.dtype.is_complex else real_of(widest)
            if widest is not made._value.dtype:
                return type(self)(other, self._cell.device, widest)
        return made

    def __copy__(self: Tensor) -> Tensor:
        return self._with_cell(self.detach().clone()._cell)

    def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
        return self._with_cell(_isolated_copy(self._cell, memo))

    def _with_cell(self: Tensor, cell: Cell) -> Tensor:
        """A tensor for a new cell, with this one's flags."""
        copy = type(self).__new__(type(self))._attach(cell)
        copy._weak, copy.is_param, cell.requires_grad = (
            self._weak,
            self.is_param,
            self.requires_grad,
        )
        return copy

    def __reduce__(self: Tensor) -> tuple[Any, ...]:
        """For pickle, which multiprocessing uses. The values travel, and no history."""
        arguments = self.numpy(), self._placement(), self._value.dtype.name, self.requires_grad
        return type(self), arguments, {"is_param": self.is_param}


def _isolated_copy(cell: Cell, memo: dict[int, Any]) -> Cell:
    if (storage := cell.storage).is_shared and id(storage) not in memo:
        memo[id(storage)] = Storage(apply(Detach, [isolated(storage.value)]), storage.device)
    return deepcopy(cell, memo)


def _from_number(number: complex | Index, dtype: DType | None) -> tuple[Record, bool]:
    """Its record, and whether it is weak."""
    if isinstance(number, Index):
        fitting = host.fitting_integer(*range_within(to_size(number), dtypes.default_int))
        return scalar(to_size(number), dtype or fitting), not dtype
    if dtype is not None or isinstance(number, complex):
        return scalar(number, dtype or concrete(weakcomplex)), False
    kind = weak_type_of(number)
    stored_as = (
        host.fitting_integer(int(number), int(number)) if kind is weakint else concrete(kind)
    )
    return scalar(number, stored_as), stored_as is concrete(kind) and kind is not dtypes.bool
