"""The grouped matrix product, with which a mixture of experts pays only for the chosen experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.expr import Op, require_real
from weftgrad.ir.graph.primitives import GroupedProduct, Scan
from weftgrad.ir.index import Size
from weftgrad.lazy.record import apply
from weftgrad.lazy.sizes import at_least, equal, position_type, same_shape
from weftgrad.tensor.modes import product_type
from weftgrad.tensor.promotion import DTypeLike, concrete, promote, to_dtype

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

_BAD_OFFSETS = "grouped_mm's offs must not fall, and must lie between 0 and the size that they cut"


class GroupedMixin:
    def grouped_mm(
        self: Tensor,
        mat_b: Tensor,
        *,
        offs: Tensor | None = None,
        bias: Tensor | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> Tensor:
        """A product for each of G groups, where `offs[g]` is the end of group g along one axis.

        (N, K) by (G, K, M) cuts the rows, and gives (N, M). (G, N, K) by (K, M) cuts the columns.
        (N, K) by (K, M) cuts the sum, and gives (G, N, M). What lies beyond the last end counts as
        0. `bias` is (M,), or (G, M) with a row for each group.
        """
        a, b, ranks = self, self._tensor(mat_b), (self.ndim, self._tensor(mat_b).ndim)
        if not {*ranks} <= {2, 3} or not equal(a._shape[-1], b._shape[-2]):
            raise ShapeError(f"grouped_mm cannot multiply {a._shape} by {b._shape}")
        if (offs is None) != (ranks == (3, 3)):
            raise ShapeError("grouped_mm takes offs unless both operands have 3 axes")
        if offs is None:
            return a.dot(b, out_dtype)._plus_bias(bias, None)
        ends = self._tensor(offs)
        if not ends.dtype.is_int:
            raise DTypeError(f"offs must be integers, not {ends.dtype}")
        stacked = [x._shape[0] for x in (a, b) if x.ndim == 3]
        if ends.ndim != 1 or not all(equal(n, ends._shape[0]) for n in stacked):
            raise ShapeError(f"offs of shape {ends._shape} do not fit {a._shape} by {b._shape}")
        if not at_least(ends._shape[0], 1):
            raise ShapeError("grouped_mm needs at least one group")
        if ranks == (3, 2):
            if bias is not None:
                raise ShapeError("grouped_mm takes no bias where it cuts the columns")
            return b.T.grouped_mm(a.mT, offs=ends, out_dtype=out_dtype).T.clone()

        common = concrete(promote(a.dtype, b.dtype))
        final = to_dtype(out_dtype) if out_dtype else product_type(common)
        require_real(common, "grouped_mm")
        a, b = (x.cast(promote(common, final) if out_dtype else final) for x in (a, b))
        length = a._shape[0] if b.ndim == 3 else b._shape[0]
        ends = ends._as_ends(length)
        # The last group takes in the rest, masked, so that the groups always cover the axis.
        is_used = (self.arange(length) < ends[-1]).unsqueeze(1)
        bounds = ends[:-1].pad((1, 1))
        bounds = (self.arange(bounds._shape[0]) < ends._shape[0]).where(bounds, length)
        if b.ndim == 2:
            y = is_used.T.where(a, 0)._grouped(is_used.where(b, 0), bounds)
            return y.cast(final)._plus_bias(bias, None)
        y = is_used.where(a, 0)._grouped(b, bounds).cast(final)
        return is_used.where(y._plus_bias(bias, bounds), 0)

    def _as_ends(self: Tensor, length: Size) -> Tensor:
        """Checks offsets. Bad ones are made good, since a kernel will index memory by them."""
        ends = self.long().clamp(0).minimum(length).cast(position_type(length))
        ends = ends._result(apply(Scan, [ends._value], Op.MAX, 0))
        return ends._refused_if(ends.ne(self), _BAD_OFFSETS)

    def _grouped(self: Tensor, right: Tensor, bounds: Tensor) -> Tensor:
        if bounds._shape[0] == 2:  # There is one group.
            return self @ right[0] if right.ndim == 3 else (self @ right).unsqueeze(0)
        # The compiler drops an axis of size 1, and this kernel needs all of its axes.
        rows, columns = self._shape[0], right._shape[-1]
        left, right = (
            x.pad([(0, int(n == 1)) for n in x._shape]) if 1 in x._shape else x
            for x in (self, right)
        )
        if (rows if right.ndim == 3 else self._shape[1]) == 1:
            bounds = bounds * 2  # The padding goes with the one row that there is.
        depth, groups = left._shape[1], bounds._shape[0] - 1
        other = right._value.fitted((groups, depth) if right.ndim == 3 else (depth,))
        y = self._result(apply(GroupedProduct, [left._value, other, bounds._value]), right, bounds)
        return y[..., :rows, :columns]

    def _plus_bias(self: Tensor, bias: Tensor | None, bounds: Tensor | None) -> Tensor:
        """With `bounds`, this tensor's rows are in groups. Without, its first axis counts them."""
        if bias is None:
            return self
        bias = self._tensor(bias).cast(self.dtype)
        groups = self._shape[0] if bounds is None else bounds._shape[0] - 1
        if not any(same_shape(bias._shape, (*x, self._shape[-1])) for x in ((), (groups,))):
            raise ShapeError(
                f"a bias of {bias._shape} does not fit {groups} groups of {self._shape}"
            )
        if bias.ndim == 1 or bounds is None:
            return self + bias.unsqueeze(-2)
        return self + bias[bounds[1:-1].searchsorted(self.arange(self._shape[0]), right=True)]
