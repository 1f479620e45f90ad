"""Tensor arithmetic, comparisons and logic, with broadcasting and dtype promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from weftgrad.errors import DTypeError
from weftgrad.ir.dtype import SIGNED, DType, Number, bool_, int64, widened
from weftgrad.ir.expr import Bitcast, Op
from weftgrad.ir.index import Index
from weftgrad.tensor.arguments import broadcast, to_size
from weftgrad.tensor.core import Core
from weftgrad.tensor.movement import Movement
from weftgrad.tensor.promotion import (
    DTypeLike,
    as_float,
    concrete,
    promote,
    to_dtype,
    weak_type_of,
    weakfloat,
    weakint,
)
from weftgrad.tensor.record import Record, apply, scalar

Other = Any  # A Tensor, a number, a bound Variable, or what a Tensor can be made from.


def _dtype_of(x: Core | Number | Index) -> DType:
    return x.dtype if isinstance(x, Core) else weakint if isinstance(x, Index) else weak_type_of(x)


def _reflected_and_in_place(
    method: Callable[..., Any],
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def reflected(self: Elementwise, other: Other) -> Any:
        return method(self, other, True)

    def in_place(self: Elementwise, other: Other) -> Any:
        return self._update(method(self, other))

    return reflected, in_place


class Elementwise(Movement):
    def _operand(self, x: Other) -> Core | Number | Index:
        if isinstance(x, np.generic):
            return x.item()  # type: ignore[no-any-return]
        if isinstance(x, list | tuple | np.ndarray):
            return self._tensor(x)
        return to_size(x) if isinstance(x, Index) else x

    def _combine(
        self,
        build: Callable[..., Record],
        *operands: Other,
        floating: bool = False,
        wide: bool = False,
        at_least: DType = bool_,
    ) -> Self:
        """Promotes and broadcasts the operands, and gives `build` of their records.

        `floating` makes integers floats. `wide` does all of `build` in at least float32, so that a
        composite, or a Python number, is not rounded to a narrow float on the way.
        """
        items = [x if isinstance(x, Core | float) else self._operand(x) for x in operands]
        dtype = promote(at_least, *map(_dtype_of, items))
        dtype = as_float(dtype) if floating else dtype
        final = concrete(dtype)
        working = widened(final) if wide else final
        shape = broadcast(*[x.shape for x in items if isinstance(x, Core)], ())
        records = []
        for x in items:
            record = x._value.cast(working) if isinstance(x, Core) else scalar(x, working)
            records.append(record.expand(shape) if record.shape else record)
        value = build(*records)
        result = self._result(value.cast(final) if value.dtype is working else value, *items)
        if dtype is not final and value.dtype is working:
            result._weak = True
        return result

    def _arithmetic(self, op: Op, other: Other, reverse: bool, on_bool: Op | None = None) -> Self:
        def build(a: Record, b: Record) -> Record:
            return a.binary(on_bool if on_bool and a.dtype is bool_ else op, b)

        return self._combine(build, *((other, self) if reverse else (self, other)), wide=True)

    def _unary(self, op: Op) -> Self:
        return self._combine(lambda x: x.unary(op), self)

    def _float(self, build: Callable[..., Record], *others: Other) -> Self:
        """A function of floats, rounded once at the end."""
        return self._combine(build, self, *others, floating=True, wide=True)

    def bitcast(self, dtype: DTypeLike) -> Self:
        return self._result(apply(Bitcast, [self._value], to_dtype(dtype)))

    # ---- Arithmetic ----

    def add(self, other: Other, reverse: bool = False) -> Self:
        return self._arithmetic(Op.ADD, other, reverse, on_bool=Op.OR)

    def sub(self, other: Other, reverse: bool = False) -> Self:
        return self._arithmetic(Op.SUB, other, reverse)

    def mul(self, other: Other, reverse: bool = False) -> Self:
        return self._arithmetic(Op.MUL, other, reverse, on_bool=Op.AND)

    def div(self, other: Other, reverse: bool = False, rounding_mode: str | None = None) -> Self:
        """True division, or with "trunc" or "floor" a whole quotient. An integer x / 0 is 0."""
        modes = {None: Record.__truediv__, "trunc": _truncated_quotient, "floor": _floor_quotient}
        if rounding_mode not in modes:
            raise DTypeError(f"rounding_mode is None, 'trunc' or 'floor', not {rounding_mode!r}")
        operands = (other, self) if reverse else (self, other)
        return self._combine(modes[rounding_mode], *operands, floating=not rounding_mode, wide=True)

    def mod(self, other: Other, reverse: bool = False) -> Self:
        """The remainder that has the divisor's sign, as with Python's %."""
        return self._combine(
            _floor_remainder, *((other, self) if reverse else (self, other)), wide=True
        )

    def fmod(self, other: Other) -> Self:
        """The remainder that has the dividend's sign."""
        return self._arithmetic(Op.REM, other, False)

    def pow(self, other: Other, reverse: bool = False) -> Self:
        exponent = None if reverse else self._operand(other)
        if isinstance(exponent, int) and exponent < 0 and not self.dtype.is_float:
            raise DTypeError(f"cannot raise {self.dtype} to the negative power {exponent}")
        if isinstance(exponent, int | float) and exponent in _SIMPLE_POWERS:
            return self._combine(
                lambda x, _: _SIMPLE_POWERS[exponent](x), self, exponent, wide=True
            )
        return self._arithmetic(Op.POW, other, reverse)

    def maximum(self, other: Other) -> Self:
        return self._combine(lambda a, b: a.binary(Op.MAX, b), self, other)

    def minimum(self, other: Other) -> Self:
        return self._combine(lambda a, b: a.binary(Op.MIN, b), self, other)

    def clamp(self, min_: Other = None, max_: Other = None) -> Self:
        """An element that equals a bound keeps its whole gradient."""
        if min_ is None and max_ is None:
            raise DTypeError("clamp needs at least one of min_ and max_")
        if min_ is not None:
            self = self._combine(lambda x, b: ((x < b) | b.ne(b)).where(b, x), self, min_)
        if max_ is not None:
            self = self._combine(lambda x, b: ((x > b) | b.ne(b)).where(b, x), self, max_)
        return self

    clip = clamp

    def where(self, x: Other, y: Other) -> Self:
        """`x` where this tensor is true, and `y` elsewhere."""

        def build(yes: Record, no: Record) -> Record:
            shape = broadcast(self.shape, yes.shape, no.shape)
            operands = (self._value.cast(bool_), yes, no)
            condition, yes, no = (r.expand(shape) if r.shape else r for r in operands)
            return condition.where(yes, no)

        return self._combine(build, x, y)

    def masked_fill(self, mask: Self, value: Other) -> Self:
        return mask.where(value, self)

    def lerp(self, end: Other, weight: Other) -> Self:
        return self._combine(
            lambda a, b, w: a + (b - a) * w, self, end, weight, floating=True, wide=True
        )

    def copysign(self, other: Other) -> Self:
        def build(x: Record, sign: Record) -> Record:
            negative = apply(Bitcast, [sign], SIGNED[sign.dtype.bitsize]) < 0
            return negative.where(-x.unary(Op.ABS), x.unary(Op.ABS))

        return self._combine(build, self, other, floating=True)

    def neg(self) -> Self:
        return self._unary(Op.NOT if self.dtype is bool_ else Op.NEG)

    def abs(self) -> Self:
        return self.clone() if self.dtype is bool_ else self._unary(Op.ABS)

    def sign(self) -> Self:
        return self._combine(lambda x: (x > 0).where(1, (x < 0).where(-1, x.like(0))), self)

    def square(self) -> Self:
        return self * self

    def _rounded(self, op: Op) -> Self:
        return self._unary(op) if self.dtype.is_float else self.clone()

    def floor(self) -> Self:
        return self._rounded(Op.FLOOR)

    def ceil(self) -> Self:
        return -(-self).floor()

    def trunc(self) -> Self:
        return self._rounded(Op.TRUNC)

    def round(self) -> Self:
        """Halves go to the even neighbour."""
        return self._rounded(Op.ROUND)

    # ---- Comparisons and logic ----

    def _compare(self, op: Op, other: Other, reverse: bool = False) -> Self:
        other, dtype = self._operand(other), self._value.dtype
        at_least = bool_
        if type(other) is int and dtype.is_int and not dtype.min <= other <= dtype.max:
            at_least = (
                int64 if dtype.bitsize < 64 and abs(other) < 2**63 else weakfloat
            )  # It must not wrap.
        operands = (other, self) if reverse else (self, other)
        return self._combine(lambda a, b: a.binary(op, b), *operands, at_least=at_least)

    def eq(self, other: Other) -> Self:
        return self._compare(Op.EQ, other)

    def ne(self, other: Other) -> Self:
        return self._compare(Op.NE, other)

    def __eq__(self, other: Other) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self, other: Other) -> Self:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    __hash__ = object.__hash__

    def __lt__(self, other: Other) -> Self:
        return self._compare(Op.LT, other)

    def __le__(self, other: Other) -> Self:
        return self._compare(Op.LE, other)

    def __gt__(self, other: Other) -> Self:
        return self._compare(Op.LT, other, reverse=True)

    def __ge__(self, other: Other) -> Self:
        return self._compare(Op.LE, other, reverse=True)

    def isnan(self) -> Self:
        return self != self

    def isinf(self, detect_positive: bool = True, detect_negative: bool = True) -> Self:
        is_float = self.dtype.is_float
        positive = self.eq(math.inf) & (detect_positive and is_float)
        return positive | (self.eq(-math.inf) & (detect_negative and is_float))

    def isfinite(self) -> Self:
        return ~(self.isinf() | self.isnan())

    def isclose(
        self, other: Other, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Self:
        def build(a: Record, b: Record) -> Record:
            gap = (a - b).unary(Op.ABS)
            close = a.eq(b) | ((gap < math.inf) & (gap <= b.unary(Op.ABS) * rtol + atol))
            return close | (a.ne(a) & b.ne(b)) if equal_nan else close

        return self._combine(build, self, other, floating=True, wide=True)

    def logical_not(self) -> Self:
        return self.cast(bool_).bitwise_not()

    def bitwise_not(self) -> Self:
        return self._unary(Op.NOT)

    def bitwise_and(self, other: Other, reverse: bool = False) -> Self:
        return self._arithmetic(Op.AND, other, reverse)

    def bitwise_or(self, other: Other, reverse: bool = False) -> Self:
        return self._arithmetic(Op.OR, other, reverse)

    def bitwise_xor(self, other: Other, reverse: bool = False) -> Self:
        return self._arithmetic(Op.XOR, other, reverse)

    def lshift(self, other: Other, reverse: bool = False) -> Self:
        return self._arithmetic(Op.SHL, other, reverse)

    def rshift(self, other: Other, reverse: bool = False) -> Self:
        return self._arithmetic(Op.SHR, other, reverse)

    # ---- Operators ----

    def __floordiv__(self, other: Other, reverse: bool = False) -> Self:
        return self.div(other, reverse, "floor")

    def _update(self, result: Self) -> Self:
        """For `+=` and the like: the result may be rounded to this dtype, but not change kind."""
        have, want = result.dtype, self._value.dtype
        if have.is_float > want.is_float or (want is bool_ and have is not bool_):
            raise DTypeError(f"cannot update a tensor of {want} in place with {have}")
        return self.assign(result.cast(want))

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


def _truncated_quotient(a: Record, b: Record) -> Record:
    return (a / b).unary(Op.TRUNC) if a.dtype.is_float else a / b


def _rounds_wrong_way(remainder: Record, divisor: Record) -> Record:
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


def _floor_quotient(a: Record, b: Record) -> Record:
    remainder = a.binary(Op.REM, b)
    # floor(a / b) would be off by one where the division rounds up to a whole number.
    whole = ((a - remainder) / b).unary(Op.ROUND) if a.dtype.is_float else a / b
    whole = _rounds_wrong_way(remainder, b).where(whole - 1, whole)
    return b.eq(0).where(_truncated_quotient(a, b), whole) if a.dtype.is_float else whole


def _floor_remainder(a: Record, b: Record) -> Record:
    remainder = a.binary(Op.REM, b)
    return _rounds_wrong_way(remainder, b).where(remainder + b, remainder)


_SIMPLE_POWERS: dict[float, Callable[[Record], Record]] = {
    1: Record.again,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.unary(Op.SQRT),
    -0.5: lambda x: x.like(1) / x.unary(Op.SQRT),
    -1: lambda x: x.like(1) / x,
    -2: lambda x: x.like(1) / (x * x),
}
