"""Tensor methods that count values, or pick them by rank."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import Number
from weftgrad.ir.graph.views import with_axis
from weftgrad.ir.index import prod
from weftgrad.lazy.record import full, positions
from weftgrad.lazy.sizes import at_least, position_type, same_shape
from weftgrad.lazy.tracing import current, has_values
from weftgrad.tensor.arguments import (
    Selection,
    axis_or_dim,
    check_choice,
    to_axes,
    to_axis,
    to_shape,
)
from weftgrad.tensor.loops import scanned
from weftgrad.tensor.promotion import as_float

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class StatisticsMixin:
    def _ranked_rows(self: Tensor, dim: int | None, name: str) -> Tensor:
        """With the axis to rank along as the last."""
        axis = to_axis(dim or 0, self._shape)
        rows = self.flatten() if dim is None or not self.ndim else self._move_axis(axis, -1)
        if not at_least(rows._shape[-1], 1):
            raise ShapeError(f"there is no {name} over axis {dim} of the empty shape {self._shape}")
        return rows

    @axis_or_dim
    def median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        """The lower of two middle elements, or NaN if there is one. With `dim`, also its index."""
        rows = self._ranked_rows(dim, "median")
        middle = rows.argsort()[..., (rows._shape[-1] - 1) // 2]
        index = rows.isnan().any(-1).where(rows.isnan().argmax(-1), middle)
        value = rows._taken(-1, index.unsqueeze(-1))
        if dim is None:  # Equal elements share the gradient.
            return (rows.eq(value) | rows.isnan()).where(rows, self._value.dtype.min).max()
        results = value.squeeze(-1), index
        return Selection(*(x.unsqueeze(dim) if keepdim and self.ndim else x for x in results))

    @axis_or_dim
    def quantile(
        self: Tensor,
        q: Any,
        dim: int | None = None,
        keepdim: bool = False,
        *,
        interpolation: str = "linear",
    ) -> Tensor:
        """At the fraction `q` of the sorted values. A vector `q` gives a new first axis.

        Between two elements, `interpolation` is linear, lower, higher, midpoint or nearest.
        """
        check_choice(
            "interpolation", interpolation, ("linear", "lower", "higher", "midpoint", "nearest")
        )
        rows = self._result(self._widened()[0])._ranked_rows(dim, "quantile")
        fractions, count = rows._tensor(q), rows._shape[-1]
        if fractions.ndim > 1 or (isinstance(q, int | float) and not 0 <= q <= 1):
            raise ShapeError(f"q is a number or a vector, from 0 to 1, not {q!r:.60}")
        is_inside = (fractions >= 0) & (fractions <= 1)
        rank = fractions._refused_if(~is_inside, "quantile's q must be from 0 to 1").flatten()
        rank = rank.cast("float64" if at_least(count, 1 << 24) else rows.dtype) * (count - 1)
        ordered = rows.sort()[0]

        def at(places: Tensor) -> Tensor:
            index = places.cast(position_type(count)).minimum(count - 1)
            return ordered._taken(-1, index.expand(*rows._shape[:-1], index._shape[0]))

        if whole := {"lower": rank.floor, "higher": rank.ceil, "nearest": rank.round}.get(
            interpolation
        ):
            found = at(whole())
        else:
            share = 0.5 if interpolation == "midpoint" else (rank - rank.floor()).cast(rows.dtype)
            found = at(rank.floor()).lerp(at(rank.ceil()), share)
        found = ordered[..., -1:].isnan().where(math.nan, found)._move_axis(-1, 0)
        axes = to_axes(dim, self._shape)
        shape = [
            1 if i in axes else n for i, n in enumerate(self._shape) if keepdim or i not in axes
        ]
        return found.reshape(*fractions._shape, *shape).cast(as_float(self.dtype))

    def bincount(self: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
        """How often each number from 0 up is in this vector, or the sum of its `weights` there.

        The length depends on the data, so this computes at once. Under the JIT or `vmap` it is
        `minlength`, and a larger number raises.
        """
        if not self.dtype.is_int:
            raise DTypeError(f"bincount counts integers, not {self.dtype}")
        added = self.ones_like(dtype=position_type(self._numel())) if weights is None else weights
        if self.ndim != 1 or not same_shape(added._shape, self._shape):
            raise ShapeError(
                f"bincount takes vectors of one length, not {self._shape}, {added._shape}"
            )
        (length,) = to_shape([minlength])
        if at_least(self._numel(), 1) and (length == 0 or (has_values() and not current.trace)):
            self._refuse_in_trace("bincount", "pass `minlength`")
            length = most if at_least(most := self.max().item() + 1, length) else length
        added = added if weights is None else added.cast(as_float(added.dtype))
        return added._result(full((length,), 0, added._value.dtype)).index_add(0, self, added)

    def _runs(self: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The stable order that sorts its slices along `axis`, and where equal runs then start."""
        rows = self._move_axis(axis, 0)
        rows = rows.reshape(count := rows._shape[0], prod(rows._shape[1:]))

        def by_column(column: Tensor, order: Tensor) -> list[Tensor]:
            return [order._taken(0, column._taken(0, order).argsort())]

        unsorted = rows._result(positions((count,), 0, position_type(count)))
        (order,) = scanned([rows.T], by_column, unsorted, reverse=True)  # The last counts least.
        rows = rows._taken(0, order.unsqueeze(1).expand(rows._shape))
        return order, rows.ne(rows.roll(1, 0)).any(1) | unsorted.eq(0)

    @axis_or_dim
    def unique(
        self: Tensor,
        sorted: bool = True,
        return_inverse: bool = False,
        return_counts: bool = False,
        dim: int | None = None,
        *,
        size: int | None = None,
        fill_value: Number = 0,
    ) -> Any:
        """Its distinct elements, or slices along `dim`, in order whatever `sorted` is.

        It can also give each element's place among those, and their counts. `size` is as in
        `masked_select`.
        """
        x, axis = (self.flatten(), 0) if dim is None else (self, self._axis_to_cut(dim)[0])
        order, is_new = x.detach()._runs(axis)
        starts = is_new._true_positions(size, "unique")
        firsts = order._taken(0, starts).reshape(*starts._shape, *[1] * (x.ndim - axis - 1))
        found = x._taken(axis, firsts.expand(with_axis(x._shape, axis, starts._shape[0])))
        results = [(starts < 0).reshape(firsts._shape).where(fill_value, found)]
        groups = is_new.cumsum(0) - 1
        if return_inverse:
            inverse = groups.scatter(0, order, groups)
            results.append(inverse.reshape(self._shape) if dim is None else inverse)
        if return_counts:
            numbers = starts.arange(starts._shape[0])
            results.append(groups.searchsorted(numbers, right=True) - groups.searchsorted(numbers))
        return tuple(results) if len(results) > 1 else results[0]
