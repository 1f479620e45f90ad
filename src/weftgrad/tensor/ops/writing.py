"""Tensor methods that overwrite or copy a tensor. `lazy/storage.py` has the mechanism."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.graph.primitives import Contiguous
from weftgrad.lazy import writes
from weftgrad.lazy.record import Record, apply
from weftgrad.lazy.sizes import same_shape
from weftgrad.lazy.snapshots import isolated
from weftgrad.lazy.transfers import Place, PlaceLike, place_of, to_placement
from weftgrad.runtime.device import LOCK
from weftgrad.tensor.arguments import broadcast
from weftgrad.tensor.base import TensorBase

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class WritingMixin:
    def assign(self: Tensor, x: Any) -> Tensor:
        """Lazily overwrites the elements in place, so views see it too. `x` is broadcast."""
        dtype = self._value.dtype
        new = x if isinstance(x, TensorBase) else type(self)(x, self._cell.device, dtype)
        is_convertible = new._weak and new.dtype.is_float <= dtype.is_inexact
        if new._value.dtype is not dtype and not is_convertible:
            raise DTypeError(f"cannot assign {new.dtype} to a tensor of {dtype}: cast it first")
        if not same_shape(broadcast(self._shape, new._shape), self._shape):
            raise ShapeError(f"cannot assign shape {new._shape} to a tensor of shape {self._shape}")
        if new is not self:
            fitted = self._result(new._value.cast(dtype).expand(self._shape), new)
            with LOCK:
                for cell in (self._cell, self._cell.storage):  # A constant takes on a device.
                    cell.device = cell.device or fitted._cell.device
                writes.write(self._cell, fitted._value)
        return self

    def replace(self: Tensor, x: Tensor) -> Tensor:
        """Rebinds this tensor to another value of the same shape, in any dtype.

        Unlike `assign`, it leaves views of the old value as they are.
        """
        if not same_shape(x._shape, self._shape):
            raise ShapeError(f"cannot replace a tensor of shape {self._shape} with {x._shape}")
        with LOCK:
            new = writes.replacement(self._cell, isolated(x._value), x._cell.device)
            self._cell.tensor, self._weak = None, x._weak
            return self._attach(new)

    def clone(self: Tensor, device: PlaceLike = None) -> Tensor:
        """A copy that shares no writes with this tensor. Gradients flow through it."""
        if device is None or place_of(placement := to_placement(device)) == self._cell.device:
            return self._copy(self._value.new_variable(), self._cell.device)
        return self._moved(placement)

    def _copy(self: Tensor, value: Record, place: Place | None) -> Tensor:
        copy = self._of(value, place)
        copy._weak = self._weak
        return copy

    def contiguous(self: Tensor) -> Tensor:
        """A copy that is stored when computed, rather than fused into its readers."""
        return self._result(apply(Contiguous, [self._value]))
