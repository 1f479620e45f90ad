"""Tensor methods that move a tensor to a device, or shard it over several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from weftgrad.ir.plan import Placement
from weftgrad.lazy.realize import placement_of
from weftgrad.lazy.transfers import PlaceLike, moved, place_of, to_placement
from weftgrad.runtime.device import LOCK
from weftgrad.tensor.arguments import axis_or_dim, to_axis

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class DeviceMixin:
    def _moved(self: Tensor, placement: Placement) -> Tensor:
        return self._copy(moved(self._value, self._cell.device, placement), place_of(placement))

    def _placement(self: Tensor) -> Placement:
        with LOCK:
            return placement_of(self._value, self.device)

    def to(self: Tensor, device: PlaceLike) -> Tensor:
        """A copy on `device`, or itself if it is there already. Several devices replicate it."""
        placement = to_placement(device)
        return self if place_of(placement) == self._cell.device else self._moved(placement)

    def to_(self: Tensor, device: PlaceLike) -> Tensor:
        """Like `to`, but this tensor itself moves."""
        moved = self.to(device)
        return self if moved is self else self.replace(moved)

    @axis_or_dim
    def shard(self: Tensor, devices: Sequence[str], axis: int | None = None) -> Tensor:
        """A copy on several devices: split evenly along `axis`, or else replicated on each.

        It is used like any tensor, with others that are on the same devices in the same order.
        """
        names = to_placement(devices).devices
        axis = None if axis is None else to_axis(axis, self._shape)
        return self._moved(Placement(names, axis if len(names) > 1 and self._shape else None))

    @axis_or_dim
    def shard_(self: Tensor, devices: Sequence[str], axis: int | None = None) -> Tensor:
        """Like `shard`, in place, so that a model or an optimiser that holds it follows."""
        return self.replace(self.shard(devices, axis))

    def shard_like(self: Tensor, other: Tensor) -> Tensor:
        """Places it on the devices of `other`, split along the same axis."""
        return self.shard(*other._placement())

    @property
    def shard_axis(self: Tensor) -> int | None:
        """The axis along which it is sharded, or will be once computed. None if it is not split."""
        return self._placement().axis
