"""Gather and scatter: reading and writing along one axis, at places that a tensor names.

An index outside [0, size) raises when it is computed, as negative ones do in torch. With CHECK=0 it
reads 0 and writes nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import DType, Number, bool_, int32, int64, widened
from weftgrad.ir.expr import Op, identity_of
from weftgrad.ir.graph.primitives import Gather, Scatter
from weftgrad.ir.graph.views import with_axis
from weftgrad.ir.index import Size
from weftgrad.lazy.checks import BAD_CLASS, checked, none_of
from weftgrad.lazy.control.checks import with_checks
from weftgrad.lazy.record import Record, apply, full, positions
from weftgrad.lazy.sizes import at_least, position_type, same_shape
from weftgrad.tensor.arguments import check_choice, to_axis, to_size
from weftgrad.tensor.base import TensorBase

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

_COMBINERS = {"sum": Op.ADD, "prod": Op.MUL, "mean": Op.ADD, "amax": Op.MAX, "amin": Op.MIN}
_ON_BOOL = {Op.ADD: Op.MAX, Op.MUL: Op.MIN}


class ScatterMixin:
    def _checked(self: Tensor, size: Size, **options: Any) -> Tensor:
        """The same indices. Computing anything from them raises if one is out of range."""
        return self._result(checked(self._value, to_size(size), **options))

    def _refused_if(
        self: Tensor, faults: Tensor, message: str, error: type[Exception] = ShapeError
    ) -> Tensor:
        """The same values. Computing them, or their gradient, raises if any of `faults` is true."""
        return self._result(
            with_checks(self._value, none_of(faults._value, message, error)), faults
        )

    def _gather_source(self: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int]:
        """The part of this tensor that `index` covers, and the axis. A scalar gets an axis."""
        axis = to_axis(dim, self._shape)
        if not index.dtype.is_int:
            raise DTypeError(f"an index must hold integers, not {index.dtype}")
        x = self if self.ndim else self.reshape(1)
        covered = with_axis(index._shape, axis, x._shape[axis])
        if max(index.ndim, 1) != x.ndim or not all(map(at_least, x._shape, covered)):
            given = f"indices of shape {index._shape}"
            raise ShapeError(f"{given} do not fit {self._shape} along axis {dim}")
        return x if covered == x._shape else x.shrink_to(covered), axis

    def _taken(self: Tensor, axis: int, index: Tensor) -> Tensor:
        """`gather`, for indices that fit and need no checking."""
        axis %= self.ndim
        places = index._value.fitted(with_axis(self._shape, axis, index._shape[axis]))
        return self._result(apply(Gather, [self._value, places], axis), index)

    def gather(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """out[i, j] = self[index[i, j], j] for dim 0, and so on."""
        index = self._tensor(index)
        source, axis = self._gather_source(dim, index)
        index = index._checked(source._shape[axis])
        if not index.ndim:
            return source._taken(axis, index.reshape(1)).reshape(())
        return source._taken(axis, index)

    def scatter(
        self: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None = None
    ) -> Tensor:
        """A copy with out[index[i, j], j] = src[i, j] for dim 0, and so on. The last write stays.

        `src` may be a number. With `reduce` as "add" or "multiply", it is += or *= instead.
        """
        names = {None: None, "add": "sum", "multiply": "prod"}
        if reduce not in names:
            raise DTypeError(f"scatter's reduce is None, 'add' or 'multiply', not {reduce!r}")
        return self._scatter(dim, index, src, names[reduce], include_self=True)

    def scatter_reduce(
        self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
    ) -> Tensor:
        """Like `scatter`, reducing what lands on one element by sum, prod, mean, amax or amin.

        Without `include_self`, an element's old value counts only if nothing lands on it.
        """
        check_choice("scatter_reduce's reduce", reduce, _COMBINERS)
        return self._scatter(dim, index, src, reduce, include_self)

    def _scatter(
        self: Tensor, dim: int, index: Tensor, src: Any, reduce: str | None, include_self: bool
    ) -> Tensor:
        index, dtype = self._tensor(index), self._value.dtype
        if not isinstance(src, TensorBase):
            src = self.full(index._shape, src, dtype)
        if src._value.dtype is not dtype:
            raise DTypeError(f"cannot scatter {src.dtype} into {dtype}")
        result = self.clone()
        target, axis = result._gather_source(dim, index)
        shape = index._shape or (1,)
        values = src if src.ndim else src.reshape(1)
        if values.ndim != len(shape) or not all(map(at_least, values._shape, shape)):
            raise ShapeError(
                f"cannot scatter values of shape {src.shape} by indices {index._shape}"
            )
        old, new = target._value, values.shrink_to(shape)._value
        places = checked(index._value, target._shape[axis]).reshape(shape)
        if reduce is None:
            written = apply(Scatter, [old, places, new], axis, None)
        else:
            written = _scatter_reduced(old, places, new, axis, reduce, include_self)
        part = self._result(written, index, src)
        if target is result:
            return part
        target.assign(part)
        return result.clone()

    def _spread_index(self: Tensor, dim: int, index: Tensor, name: str) -> tuple[int, Tensor]:
        """The axis, and a vector of indices along it, repeated over this tensor's other axes."""
        axis, index = self._axis_to_cut(dim)[0], self._tensor(index)
        if index.ndim > 1:
            raise ShapeError(f"{name} takes a vector of indices, not the shape {index._shape}")
        line = index.reshape(count := index._numel(), *[1] * (self.ndim - axis - 1))
        return axis, line.expand(with_axis(self._shape, axis, count))

    def index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
        """The slices along `dim` that a vector of indices names."""
        return self.gather(*self._spread_index(dim, index, "index_select"))

    def index_add(
        self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
    ) -> Tensor:
        """A copy with `alpha` times slice i of `source` added to slice index[i], along `dim`."""
        axis, places = self._spread_index(dim, index, "index_add")
        if not same_shape(source._shape, places._shape):
            raise ShapeError(
                f"index_add needs a source of shape {places._shape}, not {source._shape}"
            )
        return self.scatter_reduce(axis, places, source if alpha == 1 else source * alpha, "sum")

    def index_add_(
        self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
    ) -> Tensor:
        return self.assign(self.index_add(dim, index, source, alpha=alpha))

    def one_hot(self: Tensor, num_classes: int) -> Tensor:
        """Along a new last axis: 1 at each element's class, and 0 elsewhere."""
        if not self.dtype.is_int:
            raise DTypeError(f"one_hot takes integers, not {self.dtype}")
        classes = to_size(num_classes)
        if not at_least(classes, 0):
            raise ShapeError(f"one_hot needs the number of classes, not {num_classes}")
        labels = self._checked(classes, message=BAD_CLASS)
        return self._result(labels._is_class(classes).cast(int32))

    def _is_class(self: Tensor, classes: Size) -> Record:
        """Along a new last axis: whether each element is that class."""
        shape = (*self._shape, classes)
        fits = self._value.dtype.max <= int32.max and position_type(classes) is int32
        labels = self._value.cast(int32 if fits else int64).reshape((*self._shape, 1))
        return labels.expand(shape).eq(positions(shape, self.ndim, labels.dtype))


def _scatter_reduced(
    old: Record, index: Record, new: Record, axis: int, reduce: str, include_self: bool
) -> Record:
    def scatter(into: Record, values: Record, combiner: Op | None) -> Record:
        return apply(Scatter, [into, index, values.expand(index.shape)], axis, combiner)

    combiner, dtype = _COMBINERS[reduce], old.dtype
    if dtype is bool_:
        if reduce == "mean":
            raise DTypeError(f"scatter_reduce cannot take a mean of {dtype}")
        combiner = _ON_BOOL.get(combiner, combiner)
    working = int64 if reduce == "mean" and dtype.is_int and dtype.bitsize < 64 else widened(dtype)
    total = old.cast(working)
    if not include_self:
        total = scatter(total, total.like(_identity_of(combiner, working)), None)
    total = scatter(total, new.cast(working), combiner)
    if reduce == "mean":
        counts = full(old.shape, int(include_self), position_type(index.shape[axis] + 1))
        counts = scatter(counts, counts.like(1), Op.ADD).binary(Op.MAX, 1).cast(working)
        mean = total / counts
        total = mean if dtype.is_inexact else (mean * counts > total).where(mean - 1, mean)
    return total.cast(dtype)


def _identity_of(combiner: Op, dtype: DType) -> Number:
    return 0 if combiner is Op.ADD else identity_of(combiner, dtype).value
