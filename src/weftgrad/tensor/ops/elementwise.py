"""Tensor arithmetic and logic, with broadcasting and dtype promotion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np

from weftgrad.errors import DTypeError
from weftgrad.ir.dtype import SIGNED, DType, Number, bool_, weakint, widened
from weftgrad.ir.expr import Bitcast, Op
from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.index import Index
from weftgrad.lazy.record import Record, apply, scalar
from weftgrad.lazy.sizes import SymInt, pin, range_within, value_of
from weftgrad.tensor.arguments import Other, broadcast, to_size
from weftgrad.tensor.base import TensorBase
from weftgrad.tensor.host import fitting_integer
from weftgrad.tensor.promotion import as_float, concrete, promote, weak_type_of
from weftgrad.tensor.shortcuts import inline_cached

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

Item = TensorBase | Number | Index


class OnOverflow(Enum):
    """What an integer operation does with a Python integer that overflows its dtype."""

    WRAP = auto()  # For sums, products and logic, whose result would wrap to the same value.
    WIDEN = auto()  # Computes in a type that holds it, and wraps only the result.
    REFUSE = auto()  # Where the number itself may be the result.
    REFUSE_UNLESS_BITS = auto()  # But as in torch, -1 may stand for all ones in an unsigned type.


_NOT_MODULAR = {Op.REM, Op.POW, Op.SHL, Op.SHR}


def _dtype_of(x: Item) -> DType:
    return (
        x.dtype
        if isinstance(x, TensorBase)
        else weakint
        if isinstance(x, Index)
        else weak_type_of(x)
    )


def _float_type(dtype: DType, items: Sequence[Item]) -> DType:
    """An integer tensor gives the default float, and only weak operands give a weak one."""
    is_weak = all(x._weak for x in items if isinstance(x, TensorBase))
    return as_float(dtype) if is_weak else concrete(as_float(dtype))


def _integer_types(
    dtype: DType, items: Sequence[Item], on_overflow: OnOverflow
) -> tuple[DType, DType]:
    """The result's dtype and the one to compute in, given the Python integers among `items`."""
    final = concrete(dtype)
    least = most = 0
    for x in items:
        if not isinstance(x, TensorBase | float):
            smallest, largest = range_within(x, final) if isinstance(x, Index) else (x, x)
            least, most = min(least, smallest), max(most, largest)
    if final.min <= least and most <= final.max:
        return dtype, final
    if dtype is weakint:  # No tensor fixes the dtype, so it widens, as in Tensor(2**40).
        return (fitting_integer(least, most),) * 2
    as_bits = (
        on_overflow is OnOverflow.REFUSE_UNLESS_BITS and -final.max <= least and most <= final.max
    )
    if on_overflow is OnOverflow.WRAP or as_bits:
        return final, final
    holder = fitting_integer(min(least, int(final.min)), max(most, int(final.max)))
    if on_overflow is not OnOverflow.WIDEN or holder.is_float:
        raise OverflowError(f"{most if most > final.max else least} does not fit {final}")
    return final, holder


def _reflected_and_in_place(
    method: Callable[..., Any],
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    @inline_cached
    def reflected(self: Tensor, other: Other) -> Any:
        return method(self, other, True)

    def in_place(self: Tensor, other: Other) -> Any:
        return self._update(method, other)

    return reflected, in_place


class ElementwiseMixin:
    def _operand(self: Tensor, x: Other, beside: Sequence[Other] = ()) -> Item:
        """Normalises an operand to a tensor, a Python number or a symbolic size."""
        if isinstance(x, np.generic):
            return x.item()  # type: ignore[no-any-return]
        if isinstance(x, list | tuple | np.ndarray):
            return self._tensor(x, beside)
        return to_size(x) if isinstance(x, Index | SymInt) else x

    def _combine(
        self: Tensor,
        build: Callable[..., Record],
        *operands: Other,
        floating: bool = False,
        wide: bool = False,
        on_overflow: OnOverflow = OnOverflow.REFUSE,
    ) -> Tensor:
        """Promotes and broadcasts the operands, and gives `build` of their records.

        `floating` makes integers floats. `wide` does all of `build` in at least float32, so that a
        composite, or a Python number, is not rounded to a narrow float on the way.
        """
        items = [
            x if isinstance(x, TensorBase | float) else self._operand(x, operands) for x in operands
        ]
        common = promote(*map(_dtype_of, items))
        dtype = _float_type(common, items) if floating else common
        if dtype.is_complex:
            dtype = working = concrete(dtype)
        elif dtype.is_int:
            dtype, working = _integer_types(dtype, items, on_overflow)
        else:
            working = widened(concrete(dtype)) if wide else concrete(dtype)
        final = concrete(dtype)
        shape = broadcast(*[x._shape for x in items if isinstance(x, TensorBase)], ())
        records = []
        for x in items:
            if not isinstance(x, TensorBase):
                records.append(scalar(x, working))
                continue
            # An integer tensor beside a narrow float is rounded to it first, as in torch.
            record = x._value.cast(final) if common is final and not x._weak else x._value
            record = record.cast(working)
            records.append(record.expand(shape) if record.shape else record)
        value = build(*records)
        result = self._result(value.cast(final) if value.dtype is working else value, *items)
        if dtype is not final and value.dtype is working:
            result._weak = True
        return result

    def _pair(self: Tensor, other: Other, reverse: bool) -> tuple[Other, Other]:
        return (other, self) if reverse else (self, other)

    def _arithmetic(
        self: Tensor, op: Op, other: Other, reverse: bool, on_bool: Op | None = None
    ) -> Tensor:
        def build(a: Record, b: Record) -> Record:
            return a.binary(on_bool if on_bool and a.dtype is bool_ else op, b)

        on_overflow = OnOverflow.WIDEN if op in _NOT_MODULAR else OnOverflow.WRAP
        return self._combine(build, *self._pair(other, reverse), wide=True, on_overflow=on_overflow)

    def _unary(self: Tensor, op: Op) -> Tensor:
        return self._combine(lambda x: x.unary(op), self)

    def _float(self: Tensor, build: Callable[..., Record], *others: Other) -> Tensor:
        """Applies `build` as a float function: in at least float32, and rounded once at the end."""
        return self._combine(build, self, *others, floating=True, wide=True)

    # ---- Arithmetic ----

    @inline_cached
    def add(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        """`self + other`. Here and in the other binary methods, `reverse` swaps the operands."""
        return self._arithmetic(Op.ADD, other, reverse, on_bool=Op.OR)

    @inline_cached
    def sub(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        return self._arithmetic(Op.SUB, other, reverse)

    @inline_cached
    def mul(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        return self._arithmetic(Op.MUL, other, reverse, on_bool=Op.AND)

    @inline_cached
    def div(
        self: Tensor, other: Other, reverse: bool = False, rounding_mode: str | None = None
    ) -> Tensor:
        """True division, or with "trunc" or "floor" a whole quotient. An integer x / 0 is 0."""
        modes = {None: Record.__truediv__, "trunc": _truncated_quotient, "floor": _floor_quotient}
        if rounding_mode not in modes:
            raise DTypeError(f"rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}")
        build, operands, exact = modes[rounding_mode], self._pair(other, reverse), not rounding_mode
        return self._combine(
            build, *operands, floating=exact, wide=True, on_overflow=OnOverflow.WIDEN
        )

    def idiv(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        """The quotient rounded towards zero."""
        return self.div(other, reverse, "trunc")

    def mod(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        """The remainder that has the divisor's sign, as with Python's %."""
        operands = self._pair(other, reverse)
        return self._combine(_floor_remainder, *operands, wide=True, on_overflow=OnOverflow.WIDEN)

    def fmod(self: Tensor, other: Other) -> Tensor:
        """The remainder that has the dividend's sign."""
        return self._arithmetic(Op.REM, other, False)

    @inline_cached
    def pow(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        """An integer to a tensor's negative power is 0, unless it is 1 or -1."""
        other = self._operand(other)
        if not reverse and isinstance(other, int | float):
            if isinstance(other, int) and other < 0 and not self.dtype.is_inexact:
                raise DTypeError(f"cannot raise {self.dtype} to the negative power {other}")
            if simple := _SIMPLE_POWERS.get(other):
                return self._combine(lambda x, _: simple(x), self, other, wide=True)
        return self._arithmetic(Op.POW, other, reverse)

    def _clamp_bound(self: Tensor, bound: Other, side: Op) -> Other:
        """Clamps a Python integer bound that no element can reach into the dtype's range."""
        bound, dtype = self._operand(bound), self.dtype
        if (
            isinstance(bound, Index)
            and dtype.is_int
            and not dtype.min <= value_of(bound) <= dtype.max
        ):
            bound = pin(bound)
        if not isinstance(bound, int) or not dtype.is_int or dtype is weakint:
            return bound
        return max(bound, dtype.min) if side is Op.MAX else min(bound, dtype.max)

    def _extreme_of_two(self: Tensor, op: Op, other: Other) -> Tensor:
        return self._combine(lambda a, b: a.binary(op, b), self, self._clamp_bound(other, op))

    def maximum(self: Tensor, other: Other) -> Tensor:
        """NaN propagates. Equal elements share the gradient."""
        return self._extreme_of_two(Op.MAX, other)

    def minimum(self: Tensor, other: Other) -> Tensor:
        """NaN propagates. Equal elements share the gradient."""
        return self._extreme_of_two(Op.MIN, other)

    def clamp(self: Tensor, min_: Other = None, max_: Other = None) -> Tensor:
        """An element that equals a bound keeps its whole gradient."""
        if min_ is None and max_ is None:
            raise DTypeError("clamp needs at least one of min_ and max_")
        if min_ is not None:
            self = self._combine(_at_least, self, self._clamp_bound(min_, Op.MAX))
        if max_ is not None:
            self = self._combine(_at_most, self, self._clamp_bound(max_, Op.MIN))
        return self

    clip = clamp

    def where(self: Tensor, x: Other, y: Other) -> Tensor:
        """`x` where this tensor is true, and `y` elsewhere."""

        def build(yes: Record, no: Record) -> Record:
            shape = broadcast(self._shape, yes.shape, no.shape)
            operands = (self._value.cast(bool_), yes, no)
            condition, yes, no = (r.expand(shape) if r.shape else r for r in operands)
            return condition.where(yes, no)

        return self._combine(build, x, y, on_overflow=OnOverflow.REFUSE_UNLESS_BITS)

    def masked_fill(self: Tensor, mask: Other, value: Other) -> Tensor:
        """`value` where `mask` is true, and this tensor elsewhere."""
        return self._tensor(mask).where(value, self)

    def lerp(self: Tensor, end: Other, weight: Other) -> Tensor:
        """The point that is the fraction `weight` of the way to `end`."""

        def build(a: Record, b: Record, w: Record) -> Record:
            near_start = w.magnitude() < 0.5  # Going from the nearer end makes both ends exact.
            return near_start.where(a, b) + (b - a) * near_start.where(w, w - 1)

        return self._float(build, end, weight)

    def copysign(self: Tensor, other: Other) -> Tensor:
        """This tensor's magnitudes with the signs of `other`, whose zeros have signs too."""

        def build(x: Record, sign: Record) -> Record:
            negative = apply(Bitcast, [sign], SIGNED[sign.dtype.bitsize]) < 0
            return x.unary(Op.ABS) * _with_zero_gradient(negative.where(-1, x.like(1)), sign)

        return self._float(build, other)

    @inline_cached
    def neg(self: Tensor) -> Tensor:
        """For bool, the logical opposite."""
        return self._unary(Op.NOT if self.dtype is bool_ else Op.NEG)

    @inline_cached
    def abs(self: Tensor) -> Tensor:
        return self.clone() if self.dtype is bool_ else self._combine(Record.magnitude, self)

    def sign(self: Tensor) -> Tensor:
        """-1, 0 or 1. A NaN gives 0."""

        def build(x: Record) -> Record:
            return _with_zero_gradient((x > 0).where(1, (x < 0).where(-1, x.like(0))), x)

        return self._combine(build, self)

    def square(self: Tensor) -> Tensor:
        return self * self

    def _rounded(self: Tensor, op: Op) -> Tensor:
        return self._unary(op) if self.dtype.is_inexact else self.clone()

    def floor(self: Tensor) -> Tensor:
        return self._rounded(Op.FLOOR)

    def ceil(self: Tensor) -> Tensor:
        return -(-self).floor()

    def trunc(self: Tensor) -> Tensor:
        return self._rounded(Op.TRUNC)

    def round(self: Tensor) -> Tensor:
        """Halves go to the even neighbour."""
        return self._rounded(Op.ROUND)

    # ---- Logic ----

    def logical_not(self: Tensor) -> Tensor:
        return self.cast(bool_).bitwise_not()

    def bitwise_not(self: Tensor) -> Tensor:
        return self._unary(Op.NOT)

    def bitwise_and(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        return self._arithmetic(Op.AND, other, reverse)

    def bitwise_or(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        return self._arithmetic(Op.OR, other, reverse)

    def bitwise_xor(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        return self._arithmetic(Op.XOR, other, reverse)

    def lshift(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        return self._arithmetic(Op.SHL, other, reverse)

    def rshift(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        return self._arithmetic(Op.SHR, other, reverse)

    # ---- Operators ----

    def __floordiv__(self: Tensor, other: Other, reverse: bool = False) -> Tensor:
        return self.div(other, reverse, "floor")

    def _update(self: Tensor, method: Callable[[Tensor, Other], Tensor], other: Other) -> Tensor:
        """For `+=` and the like: the result may be rounded to this dtype, but not change kind."""
        want = self._value.dtype
        # A weakly typed total would take a narrow operand's dtype, and round or wrap each step.
        result = method(self.cast(want) if self._weak else self, other)
        have = result.dtype
        if (
            have.is_inexact > want.is_inexact
            or have.is_complex > want.is_complex
            or (want is bool_ and have is not bool_)
        ):
            raise DTypeError(f"cannot update a tensor of {want} in place with {have}")
        return self.assign(result.cast(want))

    def __pos__(self: Tensor) -> Tensor:
        return self

    __neg__, __abs__, __invert__ = neg, abs, bitwise_not
    __add__, __sub__, __mul__, __truediv__, __mod__, __pow__ = add, sub, mul, div, mod, pow
    __and__, __or__, __xor__ = bitwise_and, bitwise_or, bitwise_xor
    __lshift__, __rshift__ = lshift, rshift

    __radd__, __iadd__ = _reflected_and_in_place(add)
    __rsub__, __isub__ = _reflected_and_in_place(sub)
    __rmul__, __imul__ = _reflected_and_in_place(mul)
    __rtruediv__, __itruediv__ = _reflected_and_in_place(div)
    __rfloordiv__, __ifloordiv__ = _reflected_and_in_place(__floordiv__)
    __rmod__, __imod__ = _reflected_and_in_place(mod)
    __rpow__, __ipow__ = _reflected_and_in_place(pow)
    __rand__, __iand__ = _reflected_and_in_place(bitwise_and)
    __ror__, __ior__ = _reflected_and_in_place(bitwise_or)
    __rxor__, __ixor__ = _reflected_and_in_place(bitwise_xor)
    __rlshift__, __ilshift__ = _reflected_and_in_place(lshift)
    __rrshift__, __irshift__ = _reflected_and_in_place(rshift)


def _with_zero_gradient(value: Record, *operands: Record) -> Record:
    """`value`, whose gradient for each operand is zero, however it was computed from them."""
    if not value.dtype.is_float:
        return value
    value, never = apply(Detach, [value]), scalar(False, bool_)
    for operand in operands:
        value = never.where(operand, value)
    return value


def _at_least(x: Record, bound: Record) -> Record:
    return ((x < bound) | bound.ne(bound)).where(bound, x)


def _at_most(x: Record, bound: Record) -> Record:
    return ((x > bound) | bound.ne(bound)).where(bound, x)


def _truncated_quotient(a: Record, b: Record) -> Record:
    return _with_zero_gradient((a / b).unary(Op.TRUNC), a, b) if a.dtype.is_inexact else a / b


def _rounds_wrong_way(remainder: Record, divisor: Record) -> Record:
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


def _floor_quotient(a: Record, b: Record) -> Record:
    remainder = a.binary(Op.REM, b)
    too_high = _rounds_wrong_way(remainder, b).cast(a.dtype)
    if not a.dtype.is_float:
        return a / b - too_high
    # floor(a / b) would be off by one where the division rounds up to a whole number.
    nearly = (a - remainder) / b - too_high
    below = nearly.unary(Op.FLOOR)
    whole = (nearly - below > 0.5).where(below + 1, below)
    return _with_zero_gradient((b.eq(0) | whole.eq(0)).where((a / b).unary(Op.TRUNC), whole), a, b)


def _floor_remainder(a: Record, b: Record) -> Record:
    remainder = a.binary(Op.REM, b)
    return _rounds_wrong_way(remainder, b).where(remainder + b, remainder)


def _inverse_square(x: Record) -> Record:
    inverse = x.like(1) / x  # First, since x * x overflows while the result is still above 0.
    return inverse * inverse


# As in torch, a square root keeps its own results at -0 and -inf, which are not those of C's pow.
_SIMPLE_POWERS: dict[float, Callable[[Record], Record]] = {
    1: Record.new_variable,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.unary(Op.SQRT),
    -0.5: lambda x: x.like(1) / x.unary(Op.SQRT),
    -1: lambda x: x.like(1) / x,
    -2: _inverse_square,
}
