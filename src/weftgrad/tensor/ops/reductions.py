"""Reductions. `axis=None` reduces over all axes, and `keepdim` keeps each as size 1."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import DType, bool_, real_of, widened
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.index import prod
from weftgrad.lazy.moments import above_least, mean_of, norm_of, spread_of
from weftgrad.lazy.record import Record, apply, positions
from weftgrad.lazy.sizes import at_least, position_type
from weftgrad.tensor.arguments import Axes, axis_or_dim, to_axes
from weftgrad.tensor.modes import statistic_type
from weftgrad.tensor.promotion import DTypeLike, as_float, concrete, sum_type, to_dtype
from weftgrad.tensor.shortcuts import inline_cached

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class ReductionMixin:
    _indices: Tensor | None = None

    def _reduction_result(
        self: Tensor, value: Record, axes: tuple[int, ...], keepdim: bool
    ) -> Tensor:
        shape = tuple(n for i, n in enumerate(value.shape) if keepdim or i not in axes)
        return self._result(value.reshape(shape))

    def _reduce(self: Tensor, op: Op, axis: Axes, keepdim: bool, dtype: DType) -> Tensor:
        axes = to_axes(axis, self._shape)
        return self._reduction_result(self._value.cast(dtype).reduce(op, axes), axes, keepdim)

    def _widened(self: Tensor) -> tuple[Record, DType]:
        """The values as floats of at least 32 bits, and the dtype that a result returns to."""
        dtype = concrete(as_float(self.dtype))
        return self._value.cast(widened(dtype)), statistic_type(dtype)

    @inline_cached
    @axis_or_dim
    def sum(
        self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        """Bools and small integers give 32 bits, or int64 if there are enough to overflow that."""
        count = prod(self._shape[i] for i in to_axes(axis, self._shape))
        wanted = to_dtype(dtype or sum_type(self._value.dtype, count))
        return self._reduce(Op.MAX if wanted is bool_ else Op.ADD, axis, keepdim, wanted)

    @axis_or_dim
    def prod(
        self: Tensor, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        wanted = to_dtype(dtype or self.dtype)
        return self._reduce(Op.MIN if wanted is bool_ else Op.MUL, axis, keepdim, wanted)

    def _extreme(self: Tensor, op: Op, axis: Axes, keepdim: bool) -> Tensor:
        if not all(at_least(self._shape[i], 1) for i in to_axes(axis, self._shape)):
            raise ShapeError(f"there is no {op} over axis {axis} of the empty shape {self._shape}")
        return self._reduce(op, axis, keepdim, self._value.dtype)

    @inline_cached
    def max(self: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
        """NaN propagates. Equal maxima share the gradient.

        With `dim` it also acts as torch's pair: it has `values` and `indices`, and unpacks so.
        """
        return self._extreme_by_name(Op.MAX, axis, keepdim, dim)

    def min(self: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
        """Like `max`, for the minimum."""
        return self._extreme_by_name(Op.MIN, axis, keepdim, dim)

    def _extreme_by_name(self: Tensor, op: Op, axis: Axes, keepdim: bool, dim: Axes) -> Tensor:
        if axis is not None and dim is not None:
            raise ShapeError(f"{op} takes one of axis and dim, not both")
        result = self._extreme(op, dim if axis is None else axis, keepdim)
        if isinstance(dim, int):  # Or torch's `x.max(dim=1)[0]` would be one element, in silence.
            result._indices = self._arg(op, dim, keepdim)
        return result

    @property
    def indices(self: Tensor) -> Tensor:
        """Of a result of `max(dim=...)` or `min(dim=...)`."""
        if self._indices is None:
            raise AttributeError("only max(dim=...) and min(dim=...) have values and indices")
        return self._indices

    @property
    def values(self: Tensor) -> Tensor:
        """The same result, as a plain tensor."""
        return self.reshape(self.indices._shape)

    @axis_or_dim
    def any(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        return self._reduce(Op.MAX, axis, keepdim, bool_)

    @axis_or_dim
    def all(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        return self._reduce(Op.MIN, axis, keepdim, bool_)

    def allclose(
        self: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Tensor:
        """A bool tensor with no axes, and not a Python bool."""
        return self.isclose(other, rtol, atol, equal_nan).all()

    def _arg(self: Tensor, op: Op, axis: int | None, keepdim: bool) -> Tensor:
        if axis is None or not self.ndim:
            to_axes(axis, self._shape)
            return self.flatten()._arg(op, 0, False).reshape((1,) * self.ndim * keepdim)
        x, axes = self._value, to_axes([axis], self._shape)
        best = self._extreme(op, axis, True)._value.expand(x.shape)
        dtype = position_type(x.shape[axes[0]])
        candidates = (x.eq(best) | x.ne(x)).where(positions(x.shape, axes[0], dtype), dtype.max)
        return self._reduction_result(candidates.reduce(Op.MIN, axes), axes, keepdim)

    @axis_or_dim
    def argmax(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        """The first position of the maximum, or of a NaN."""
        return self._arg(Op.MAX, axis, keepdim)

    @axis_or_dim
    def argmin(self: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
        """Like `argmax`, for the minimum."""
        return self._arg(Op.MIN, axis, keepdim)

    @inline_cached
    @axis_or_dim
    def mean(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        (x, dtype), axes = self._widened(), to_axes(axis, self._shape)
        return self._reduction_result(mean_of(x, axes).cast(dtype), axes, keepdim)

    def _spread(
        self: Tensor, axis: Axes, keepdim: bool, correction: float, root: bool
    ) -> tuple[Tensor, Tensor]:
        (x, dtype), axes = self._widened(), to_axes(axis, self._shape)
        if self._value.dtype.is_int and self._value.dtype.bitsize > x.dtype.mantissa:
            spread, _ = spread_of(above_least(self._value, axes, x.dtype), axes, correction, root)
            mean = mean_of(x, axes)
        else:
            spread, mean = spread_of(x, axes, correction, root)
        results = spread.cast(real_of(dtype)), mean.cast(dtype)
        first, second = (self._reduction_result(y, axes, keepdim) for y in results)
        return first, second

    @axis_or_dim
    def var(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> Tensor:
        """Divides by the count minus `correction`."""
        return self.var_mean(axis, keepdim, correction)[0]

    @axis_or_dim
    def std(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> Tensor:
        """The square root of `var`, even where `var` would overflow."""
        return self.std_mean(axis, keepdim, correction)[0]

    @axis_or_dim
    def var_mean(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Tensor, Tensor]:
        return self._spread(axis, keepdim, correction, root=False)

    @axis_or_dim
    def std_mean(
        self: Tensor, axis: Axes = None, keepdim: bool = False, correction: float = 1
    ) -> tuple[Tensor, Tensor]:
        return self._spread(axis, keepdim, correction, root=True)

    @axis_or_dim
    def norm(self: Tensor, p: float | str = 2, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """The p-norm of the elements along `axis`. "fro" is p=2.

        Where the norm is 0, so is its gradient.
        """
        if isinstance(p, str) and p != "fro":
            raise ShapeError(f"norm's p is a number or 'fro', not {p!r}")
        (x, dtype), axes = self._widened(), to_axes(axis, self._shape)
        order = 2 if p == "fro" else float(p)
        return self._reduction_result(norm_of(x, order, axes).cast(real_of(dtype)), axes, keepdim)

    @axis_or_dim
    def logsumexp(self: Tensor, axis: Axes = None, keepdim: bool = False) -> Tensor:
        """Does not overflow, since the maximum is subtracted first."""
        (x, dtype), axes = self._widened(), to_axes(axis, self._shape)
        maximum = _detached_max(x, axes)
        maximum = (maximum.unary(Op.ABS) < math.inf).where(maximum, 0)
        total = (x - maximum.expand(x.shape)).unary(Op.EXP).reduce(Op.ADD, axes)
        return self._reduction_result((total.unary(Op.LOG) + maximum).cast(dtype), axes, keepdim)

    def _minus_max(
        self: Tensor, axis: Axes, dtype: DTypeLike | None
    ) -> tuple[Record, tuple[int, ...], DType]:
        x, final = (self if dtype is None else self.cast(dtype))._widened()
        axes = to_axes(axis, self._shape)
        return x - _detached_max(x, axes).expand(x.shape), axes, final

    @inline_cached
    @axis_or_dim
    def softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        x, axes, final = self._minus_max(axis, dtype)
        weights = x.unary(Op.EXP)
        scale = x.like(1) / weights.reduce(Op.ADD, axes)
        return self._result((weights * scale.expand(x.shape)).cast(final))

    @inline_cached
    @axis_or_dim
    def log_softmax(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        x, axes, final = self._minus_max(axis, dtype)
        total = x.unary(Op.EXP).reduce(Op.ADD, axes)
        return self._result((x - total.unary(Op.LOG).expand(x.shape)).cast(final))

    @axis_or_dim
    def softmin(self: Tensor, axis: Axes = -1, dtype: DTypeLike | None = None) -> Tensor:
        return (-self.cast(as_float(self.dtype))).softmax(axis, dtype)


def _detached_max(x: Record, axes: tuple[int, ...]) -> Record:
    """Subtracted before exp so that nothing overflows. It cancels, so it needs no gradient."""
    return apply(Detach, [x.reduce(Op.MAX, axes)])
