"""Square brackets, and selecting by a mask.

Basic indexing (ints, slices, None and Ellipsis) gives views. Advanced indexing (lists and tensors,
called *picks* here) is a gather, and gives a copy. In a pick, a negative integer counts from the
end, and one that is out of range raises: from a list at the call, and from a tensor when it is
computed. With CHECK=0 it reads 0 and writes nothing. A bool mask stands for the positions where it
is true.
"""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from weftgrad.errors import DTypeError, JitError, ShapeError
from weftgrad.ir.dtype import Number, bool_, int32, int64, uint64
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.primitives import Gather, Iota, Scatter
from weftgrad.ir.graph.views import with_axis
from weftgrad.ir.index import Index, Shape, Size, ceil_div, prod
from weftgrad.lazy.checks import OUT_OF_BOUNDS
from weftgrad.lazy.record import Record, apply, full, scalar
from weftgrad.lazy.sizes import at_least, equal, position_type, same_shape, value_of
from weftgrad.lazy.tracing import current
from weftgrad.support.settings import CHECK
from weftgrad.tensor.arguments import broadcast, broadcasts_to, to_int, to_shape, to_size
from weftgrad.tensor.base import TensorBase

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

_PICKS = (TensorBase, list, tuple, range, np.ndarray, bool, np.bool_)


class IndexingMixin:
    # The minimum and maximum of an index made from a list or an array, to check it at the call.
    _index_range: tuple[int, int] | None = None

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        if self._indices is not None:
            return iter((self.values, self._indices))
        return (self[i] for i in range(len(self)))

    def __getitem__(self: Tensor, key: Any) -> Tensor:
        if self._indices is not None and type(key) is int:
            return tuple(self)[key]
        view, picks = self._basic_index(self._items(key))
        return view._pick(view._as_positions(picks)) if picks else self._own_view(view)

    def __setitem__(self: Tensor, key: Any, value: Any) -> None:
        """Of several writes to one element, the last stays."""
        items, dtype = self._items(key), self._value.dtype
        view, picks = self._basic_index(items)
        is_tensor = isinstance(value, TensorBase)
        new = value.cast(dtype) if is_tensor else type(self)(value, self._cell.device, dtype)
        if not picks:
            view.assign(new._fitted(view._shape))
            return
        if len(picks) == 1 and view._fill_by_mask(*next(iter(picks.items())), new):
            return
        picks = view._as_positions(picks)
        if view._numel() == self._numel() and _are_adjacent(list(picks)):
            flat, axis, index, shape = view._flat_index(picks)
        else:
            # Scattering into a strided view would copy all of it out and back. Instead, index the
            # elements' own numbers to find where each value goes. They start at 1, as 0 is a miss.
            numbers = self._result(Record(Iota(self._numel(), int64)) + 1).reshape(self._shape)
            places = numbers._basic_index(items)[0]._pick(picks)
            flat, axis, shape = self.flatten(), 0, places._shape
            index = places.flatten()._value - 1
        values = new._fitted(shape)._value.expand(shape).reshape(index.shape)
        written = apply(Scatter, [flat._value, index, values], axis, None)
        flat.assign(self._result(written, new, *picks.values()))

    # ---- Reading the key ----

    def _items(self: Tensor, key: Any) -> list[Any]:
        """The parts of the key, with tensors for lists and whole slices for the ellipsis."""
        # A list of anything but numbers is a tuple, as in tinygrad and torch.
        is_mixed = isinstance(key, list) and any(map(_belongs_in_a_tuple, key))
        parts = key if isinstance(key, tuple) or is_mixed else [key]
        items = [self._index_tensor(item) if isinstance(item, _PICKS) else item for item in parts]
        ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
        if len(ellipses) > 1:
            raise ShapeError("an index can only have a single ellipsis")
        given = sum(map(_axes_taken, items))
        if given > self.ndim:
            raise ShapeError(f"too many indices for shape {self._shape}: {given}")
        at = ellipses[0] if ellipses else len(items)
        items[at : at + 1] = [slice(None)] * (self.ndim - given)
        return items

    def _index_tensor(self: Tensor, item: Any) -> Tensor:
        index = self._tensor(item)
        if isinstance(item, list | tuple | range) and index._numel() == 0:
            return index.cast(int32)
        if index.dtype.is_inexact:
            raise ShapeError(f"an index must hold integers or booleans, not {index.dtype}")
        if index is not item and index.dtype.is_int and index._numel():
            index._index_range = int(np.min(item)), int(np.max(item))
        return index

    def _checked_pick(self: Tensor, index: Any, size: Size) -> Tensor:
        if index._index_range is None or not CHECK:
            return index._checked(size, wraps=True)  # type: ignore[no-any-return]
        for i in index._index_range:
            if at_least(i, size) or not at_least(i, -size):
                raise ShapeError(OUT_OF_BOUNDS.format(index=i, size=value_of(size)))
        return index  # type: ignore[no-any-return]

    def _basic_index(self: Tensor, items: list[Any]) -> tuple[Tensor, dict[int, Tensor]]:
        """The view that ints and slices select, and the tensors that pick along its axes.

        The axes that a mask covers are merged into one, and the mask is flattened to match.
        """
        view, shape, picks, axis = self, list[Size](), {}, 0
        for item in items:
            if item is None:
                shape.append(1)
                continue
            if isinstance(item, slice):
                view = view._slice(axis, *_slice_of(item, self._shape[axis]))
                shape.append(view._shape[axis])
            elif not isinstance(item, TensorBase):
                view = view._slice(axis, _position_of(item, axis, self._shape), 1)
            elif item.dtype is bool_:
                if not same_shape(item._shape, self._shape[axis : axis + item.ndim]):
                    where = f"shape {self._shape} from axis {axis} on"
                    raise ShapeError(f"a mask of shape {item._shape} does not fit {where}")
                picks[len(shape)] = self._tensor(item).flatten()
                shape.append(item._numel())
            else:
                picks[len(shape)] = self._checked_pick(item, self._shape[axis])
                shape.append(self._shape[axis])
            axis += _axes_taken(item)
        return view.reshape(shape) if tuple(shape) != view._shape else view, picks

    # ---- Picking elements ----

    def _as_positions(self: Tensor, picks: dict[int, Tensor]) -> dict[int, Tensor]:
        """With integers in place of masks."""
        found = {}
        for axis, index in picks.items():
            if index.dtype is bool_:
                found[axis] = index._true_positions(None, "indexing with a mask", "use `where`")
            else:
                found[axis] = index
        return found

    def _pick(self: Tensor, picks: dict[int, Tensor]) -> Tensor:
        flat, axis, index, shape = self._flat_index(picks)
        picked = apply(Gather, [flat._value, index], axis)
        return self._result(picked.reshape(shape), *picks.values())

    def _flat_index(self: Tensor, picks: dict[int, Tensor]) -> tuple[Tensor, int, Record, Shape]:
        """Merges the picked axes into one.

        Gives that view, the axis, the index along it for every element, and the result's shape.
        """
        axes = list(picks)
        picked = broadcast(*(index._shape for index in picks.values()))
        position, inside = scalar(0, int64), scalar(True, bool_)
        for axis, index in picks.items():
            i, size = _signed(index._value).expand(picked), self._shape[axis]
            i = (i < 0).where(i + size, i)
            position, inside = position * size + i, inside & (i >= 0) & (i < size)
        position = inside.where(position, -1) if len(axes) > 1 else i

        # As in NumPy, the new axes stay in place only if the picked ones are adjacent.
        rest = [axis for axis in range(self.ndim) if axis not in picks]
        at = axes[0] if _are_adjacent(axes) else 0
        before, after = (tuple(self._shape[i] for i in part) for part in (rest[:at], rest[at:]))
        flat = self.permute(*rest[:at], *axes, *rest[at:])
        flat = flat.reshape(*before, prod(self._shape[i] for i in axes), *after)
        line = position.reshape((prod(picked),) + (1,) * len(after))
        return flat, at, line.expand((*before, prod(picked), *after)), (*before, *picked, *after)

    def _fitted(self: Tensor, shape: Shape) -> Tensor:
        """Drops leading axes of size 1 that the destination lacks, and checks that the rest fit."""
        x = self
        while x.ndim > len(shape) and equal(x._shape[0], 1):
            x = x.squeeze(0)
        if not broadcasts_to(x._shape, shape):
            raise ShapeError(f"cannot write values of shape {self._shape} to elements of {shape}")
        return x

    # ---- Masks ----

    def _fill_by_mask(self: Tensor, axis: int, mask: Tensor, value: Tensor) -> bool:
        """Writes by `where` if every selected place gets the same value. Gives whether it did.

        That needs no count of the mask's true elements, so it works under the JIT.
        """
        trailing = self.ndim - axis - 1
        is_varied = value.ndim > trailing and not equal(value._shape[-trailing - 1], 1)
        if mask.dtype is not bool_ or is_varied:
            return False
        fill = value._fitted(with_axis(self._shape, axis, 1))
        self.assign(mask.reshape(mask._shape + (1,) * trailing).where(fill, self))
        return True

    def _refuse_in_trace(self: Tensor, action: str, remedy: str) -> None:
        if current.trace:
            raise JitError(
                f"{action} gives a size that depends on the data, which a jitted function "
                f"cannot read: {remedy} instead"
            )

    def _true_positions(
        self: Tensor, size: int | None, action: str, remedy: str = "pass `size`"
    ) -> Tensor:
        """The first `size` positions at which this flat mask is true, and then -1s."""
        dtype = position_type(self._numel())
        ones = self.cast(dtype)
        if size is None:
            self._refuse_in_trace(action, remedy)
            size = ones.sum().item()
        slots = self._value.where(ones.cumsum(0)._value - 1, -1)
        unfilled = full(to_shape([size]), -1, dtype)
        found = apply(Scatter, [unfilled, slots, Record(Iota(self._numel(), dtype))], 0, None)
        return self._result(found)

    def masked_select(
        self: Tensor, mask: Tensor, size: int | None = None, fill_value: Number = 0
    ) -> Tensor:
        """The elements where `mask` is true, as a vector.

        With `size`, that is cut or filled to this length, and nothing is computed at the call.
        """
        mask = self._tensor(mask)
        if mask.dtype is not bool_:
            raise DTypeError(f"masked_select takes a mask of {bool_}, not {mask.dtype}")
        shape = broadcast(self._shape, mask._shape)
        places = mask.expand(shape).flatten()._true_positions(size, "masked_select")
        picked = self.expand(shape).flatten()._taken(0, places)
        return picked._result((places._value < 0).where(fill_value, picked._value))

    def nonzero(self: Tensor, size: int | None = None, fill_value: int = 0) -> Tensor:
        """A row of coordinates for each element that is not 0. `size` is as in `masked_select`."""
        places = self.cast(bool_).flatten()._true_positions(size, "nonzero")
        if not self.ndim:
            return places.unsqueeze(1)[:, :0].clone()
        rest = places._value
        coordinates: list[Tensor] = []
        for length in reversed(self._shape):
            coordinate = (places._value < 0).where(fill_value, rest.binary(Op.REM, length))
            coordinates.insert(0, self._result(coordinate))
            rest = rest / length
        return coordinates[0].stack(*coordinates[1:], dim=1)


def _belongs_in_a_tuple(item: Any) -> bool:
    return (
        item is None
        or item is Ellipsis
        or isinstance(item, TensorBase | slice | list | tuple | range)
        or np.ndim(item) > 0
    )


def _axes_taken(item: Any) -> int:
    if isinstance(item, TensorBase) and item.dtype is bool_:
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def _are_adjacent(axes: list[int]) -> bool:
    return axes[-1] - axes[0] < len(axes)


def _signed(index: Record) -> Record:
    """As int64, without letting a huge unsigned index pass for a negative one."""
    return (index.binary(Op.MIN, int64.max) if index.dtype is uint64 else index).cast(int64)


def _position_of(item: Any, axis: int, shape: Shape) -> Size:
    i = to_size(item)
    position = i if at_least(i, 0) else i + shape[axis]
    if not at_least(position, 0) or at_least(position, shape[axis]):
        raise ShapeError(f"index {item} is out of bounds for axis {axis} of shape {shape}")
    return position


def _slice_of(item: slice, size: Size) -> tuple[Size, Size, int]:
    """Start, count and step, by Python's rules for negative and overlong ends."""
    for part in (item.start, item.stop, item.step):
        if part is not None and not isinstance(part, int | Index | Integral):
            raise DTypeError(f"a slice takes integers and bound Variables, not {part!r:.60}")
    step = 1 if item.step is None else to_int(item.step)
    if step == 0:
        raise ShapeError("a slice's step cannot be zero")
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def end(given: Any, default: Size) -> Size:
        if given is None:
            return default
        i = to_size(given)
        i = i if at_least(i, 0) else i + size
        return first if not at_least(i, first) else i if at_least(last, i) else last

    start = end(item.start, first if step > 0 else last)
    stop = end(item.stop, last if step > 0 else first)
    span = stop - start if step > 0 else start - stop
    return (start, ceil_div(span, abs(step)), step) if at_least(span, 0) else (0, 0, 1)
