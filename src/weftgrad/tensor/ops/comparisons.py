"""Tensor comparisons, which give bool.

Integers are compared exactly, with each other and with any Python number: nothing wraps or rounds
first. Beside a float tensor, the other operand is promoted as it is in arithmetic.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

from weftgrad.ir.dtype import UNSIGNED, Number, bool_, float32, uint64
from weftgrad.ir.expr import Op
from weftgrad.ir.index import Index
from weftgrad.lazy.record import Record, full
from weftgrad.tensor.arguments import Other
from weftgrad.tensor.base import TensorBase
from weftgrad.tensor.promotion import promote

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

_IN_PYTHON = {Op.LT: operator.lt, Op.LE: operator.le, Op.EQ: operator.eq, Op.NE: operator.ne}


def _answer(op: Op, a: Number, b: Number, reverse: bool) -> bool:
    return bool(_IN_PYTHON[op](b, a) if reverse else _IN_PYTHON[op](a, b))


class ComparisonMixin:
    def _compare(self: Tensor, op: Op, other: Other, reverse: bool = False) -> Tensor:
        other, dtype = self._operand(other), self._value.dtype
        if isinstance(other, Index):
            other = self._tensor(other)
        if dtype.is_complex or (isinstance(other, TensorBase) and other.dtype.is_complex):
            return self._compare_promoted(op, other, reverse)
        if isinstance(other, int | float):
            if not dtype.is_float:
                return self._compare_with_number(op, other, reverse)
            if abs(other) > dtype.max:  # Without infinities, it would become another number.
                return self.cast("float32")._compare_promoted(op, other, reverse)
        elif isinstance(other, TensorBase) and not dtype.is_float and not other.dtype.is_float:
            return self._compare_integers(op, other, reverse)
        return self._compare_promoted(op, other, reverse)

    def _compare_promoted(self: Tensor, op: Op, other: Other, reverse: bool) -> Tensor:
        return self._combine(lambda a, b: a.binary(op, b), *self._pair(other, reverse))

    def _compare_with_number(self: Tensor, op: Op, number: Number, reverse: bool) -> Tensor:
        x = self._value
        in_range = x.dtype.min <= number <= x.dtype.max
        if not in_range or (number % 1 and op in (Op.EQ, Op.NE)):
            return self._result(full(x.shape, _answer(op, 0, number, reverse), bool_))
        if number % 1:  # Both x < 2.5 and x <= 2.5 mean x <= 2.
            op = Op.LT if reverse else Op.LE
        whole = x.like(math.floor(number))
        return self._result(whole.binary(op, x) if reverse else x.binary(op, whole))

    def _compare_integers(self: Tensor, op: Op, other: Other, reverse: bool) -> Tensor:
        mine, theirs = self._value.dtype, other._value.dtype  # As stored: a weak one would wrap.
        if mine is theirs:
            return self._compare_promoted(op, other, reverse)
        if not (common := promote(mine, theirs)).is_float:
            return self.cast(common)._compare_promoted(op, other.cast(common), reverse)
        # No type holds both uint64 and a signed integer, but a negative one settles the matter.
        unsigned, signed = (self, other) if mine is uint64 else (other, self)
        reverse = reverse != (unsigned is other)
        result = unsigned._compare_promoted(op, signed.cast(uint64), reverse)
        return (signed < 0).where(_answer(op, 0, -1, reverse), result)

    def eq(self: Tensor, other: Other) -> Tensor:
        return self._compare(Op.EQ, other)

    def ne(self: Tensor, other: Other) -> Tensor:
        return self._compare(Op.NE, other)

    def __eq__(self: Tensor, other: Other) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.eq(other)

    def __ne__(self: Tensor, other: Other) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else self.ne(other)

    __hash__ = object.__hash__

    def __lt__(self: Tensor, other: Other) -> Tensor:
        return self._compare(Op.LT, other)

    def __le__(self: Tensor, other: Other) -> Tensor:
        return self._compare(Op.LE, other)

    def __gt__(self: Tensor, other: Other) -> Tensor:
        return self._compare(Op.LT, other, reverse=True)

    def __ge__(self: Tensor, other: Other) -> Tensor:
        return self._compare(Op.LE, other, reverse=True)

    def isnan(self: Tensor) -> Tensor:
        return self != self

    def isinf(self: Tensor, detect_positive: bool = True, detect_negative: bool = True) -> Tensor:
        if self.dtype.is_complex:
            return self.view_as_real().isinf(detect_positive, detect_negative).any(-1)
        positive = self.eq(math.inf) & bool(detect_positive)
        return positive | (self.eq(-math.inf) & bool(detect_negative))

    def isfinite(self: Tensor) -> Tensor:
        return (
            self.view_as_real().isfinite().all(-1)
            if self.dtype.is_complex
            else self.abs() < math.inf
        )

    def isclose(
        self: Tensor, other: Other, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Tensor:
        """|self - other| <= `atol` + `rtol` * |other|. An infinity is close only to itself."""

        def build(a: Record, b: Record) -> Record:
            gap = (a - b).magnitude()
            close = a.eq(b) | ((gap < math.inf) & (gap <= b.magnitude() * rtol + atol))
            return close | (a.ne(a) & b.ne(b)) if equal_nan else close

        def of_integers(a: Record, b: Record) -> Record:
            """The gap comes first, since neighbours may round to one float."""
            gap = (a.binary(Op.MAX, b) - a.binary(Op.MIN, b)).cast(UNSIGNED[a.dtype.bitsize])
            return a.eq(b) | (gap.cast(float32) <= b.cast(float32).unary(Op.ABS) * rtol + atol)

        other = self._operand(other)
        if not self.dtype.is_inexact and not isinstance(other, float):
            other = self._tensor(other)
            if (common := promote(self._value.dtype, other._value.dtype)).is_int:
                return self._combine(of_integers, self.cast(common), other.cast(common))
            if common.is_float and not other.dtype.is_float:  # uint64, and a signed integer.
                exact = self._combine(of_integers, self.cast(uint64), other.cast(uint64))
                rounded = self._float(build, other)  # Across zero, nothing cancels.
                is_across = (self < 0) | (other < 0)
                return self._tensor(is_across.where(rounded, exact))
        return self._float(build, other)
