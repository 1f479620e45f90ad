"""Tensor methods that run along an axis: cumulative operations, sorting and searching."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import UNSIGNED, DType, bool_, uint8, widened
from weftgrad.ir.expr import Bitcast, Op
from weftgrad.ir.graph.primitives import Argsort, Detach, Gather, Recurrence, Scan
from weftgrad.ir.index import Size, prod
from weftgrad.lazy.record import Record, apply, full, positions
from weftgrad.lazy.sizes import at_least, position_type, same_shape
from weftgrad.tensor.arguments import axis_or_dim, to_axis, to_size
from weftgrad.tensor.promotion import DTypeLike, as_float, concrete, promote, sum_type, to_dtype

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class ScanMixin:
    def _along(self: Tensor, axis: int) -> tuple[Record, int]:
        """The values and the axis. A scalar gets one axis, which `_scan_result` removes."""
        return self._value.reshape(self._shape or (1,)), to_axis(axis, self._shape)

    def _scan_result(self: Tensor, value: Record) -> Tensor:
        return self._result(value if self.ndim or value.shape != (1,) else value.reshape(()))

    def _scan(self: Tensor, combiner: Op, axis: int, dtype: DType) -> Tensor:
        x, axis = self._along(axis)
        if dtype is bool_:
            combiner = Op.MAX if combiner is Op.ADD else Op.MIN
        wide = x.cast(dtype).cast(widened(dtype))
        return self._scan_result(apply(Scan, [wide], combiner, axis).cast(dtype))

    @axis_or_dim
    def cumsum(self: Tensor, axis: int = 0, dtype: DTypeLike | None = None) -> Tensor:
        """Running sums, with the dtype that `sum` would give."""
        x, along = self._along(axis)
        return self._scan(Op.ADD, axis, to_dtype(dtype or sum_type(x.dtype, x.shape[along])))

    @axis_or_dim
    def cumprod(self: Tensor, axis: int = 0, dtype: DTypeLike | None = None) -> Tensor:
        return self._scan(Op.MUL, axis, to_dtype(dtype or self.dtype))

    def _running_extreme(self: Tensor, combiner: Op, axis: int) -> tuple[Tensor, Tensor]:
        x, axis = self._along(axis)
        wide = x.cast(widened(x.dtype))
        is_best = wide.eq(apply(Scan, [wide], combiner, axis)) | wide.ne(wide)
        position = positions(x.shape, axis, position_type(x.shape[axis]))
        return self._picked(x, apply(Scan, [is_best.where(position, 0)], Op.MAX, axis), axis)

    def _picked(self: Tensor, x: Record, index: Record, axis: int) -> tuple[Tensor, Tensor]:
        return self._scan_result(apply(Gather, [x, index], axis)), self._scan_result(index)

    @axis_or_dim
    def cummax(self: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
        """The largest element so far, and its last position. NaN propagates from there on."""
        return self._running_extreme(Op.MAX, axis)

    @axis_or_dim
    def cummin(self: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
        """Running minima, and where each was found."""
        return self._running_extreme(Op.MIN, axis)

    @axis_or_dim
    def logcumsumexp(self: Tensor, axis: int = 0) -> Tensor:
        """Sums relative to the largest element so far, so that nothing overflows or vanishes."""
        (x, axis), dtype = self._along(axis), concrete(as_float(self.dtype))
        x = x.cast(widened(dtype))
        running_max = apply(Scan, [apply(Detach, [x])], Op.MAX, axis)
        running_max = (running_max.unary(Op.ABS) < math.inf).where(running_max, 0)
        decay = (running_max.shifted(axis, 1, 0) - running_max).binary(Op.MIN, 0).unary(Op.EXP)
        total = apply(Recurrence, [(x - running_max).unary(Op.EXP), decay], axis)
        return self._scan_result((total.unary(Op.LOG) + running_max).cast(dtype))

    # ---- Sorting ----

    def _sorted(
        self: Tensor, dim: int, descending: bool, count: Size | None = None
    ) -> tuple[Tensor, Tensor]:
        x, axis = self._along(dim)
        keys = _sort_keys(x).unary(Op.NOT) if descending else _sort_keys(x)
        count = x.shape[axis] if count is None else count
        order = apply(Argsort, [keys], axis, count, position_type(x.shape[axis]))
        return self._picked(x, order, axis)

    def sort(self: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
        """The sorted values and their indices. The sort is stable, and NaN is the largest."""
        return self._sorted(dim, descending)

    def argsort(self: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
        """The positions that `sort` gives."""
        return self._sorted(dim, descending)[1]

    def topk(
        self: Tensor, k: int, dim: int = -1, largest: bool = True, sorted_: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The first `k` of `sort`. They are in order whatever `sorted_` is."""
        (x, axis), count = self._along(dim), to_size(k)
        if not (at_least(count, 0) and at_least(x.shape[axis], count)):
            raise ShapeError(f"cannot take the top {k} along axis {dim} of shape {self._shape}")
        return self._sorted(dim, largest, count)

    def searchsorted(
        self: Tensor, values: Any, right: bool = False, side: str | None = None
    ) -> Tensor:
        """Where each of `values` would go in this tensor's ascending last axis.

        That is before its equals, or with `right` after them. Other axes must match.
        """
        if side not in (None, "left", "right") or (right and side == "left"):
            raise ValueError(f"side is 'left' or 'right', not {side!r} with right={right}")
        values, rows = self._tensor(values), self._shape[:-1]
        if not self.ndim or (rows and not same_shape(values._shape[:-1], rows)):
            raise ShapeError(f"cannot search rows of shape {self._shape} for {values._shape}")
        dtype = concrete(promote(self.dtype, values._value.dtype))
        keys, wanted = (_sort_keys(x._value.cast(dtype)) for x in (self, values))
        wanted = wanted.fitted(rows) if rows else wanted.reshape((prod(wanted.shape),))

        # A binary search, which settles one bit of each answer at a time.
        length, before = self._shape[-1], Op.LE if right or side == "right" else Op.LT
        found = full(wanted.shape, 0, position_type(2 * length))
        for bit in reversed(range(min(_bits_for(length), found.dtype.bitsize - 2))):
            trial = found + (1 << bit)
            passed = apply(Gather, [keys, trial - 1], len(rows)).binary(before, wanted)
            found = ((trial <= length) & passed).where(trial, found)
        return self._result(found.reshape(values._shape), values)


def _bits_for(length: Size) -> int:
    """Enough for any position. A symbolic length gets some to spare."""
    if isinstance(length, int):
        return length.bit_length()
    return min(
        length.high.bit_length(), next(n for n in (16, 32, 64) if not at_least(length, 1 << n))
    )


def _sort_keys(x: Record) -> Record:
    """Unsigned integers that are in the same order as the values."""
    x.dtype.require_order()
    if x.dtype.kind in ("bool", "uint"):
        return x.cast(uint8) if x.dtype is bool_ else x
    unsigned, sign = UNSIGNED[x.dtype.bitsize], 1 << x.dtype.bitsize - 1
    if x.dtype.is_int:
        return x.cast(unsigned).binary(Op.XOR, sign)
    bits = apply(Bitcast, [x], unsigned)
    keys = (bits > sign).where(bits.unary(Op.NOT), bits | sign)  # The two zeros get one key.
    return x.ne(x).where(unsigned.max, keys)
