"""Symbolic sizes as Python sees them: each has a value, and what Python learns of it is guarded.

    n = x.shape[0]     # A SymInt, whose value in this call is 5.
    x.reshape(n * 2)   # Arithmetic stays symbolic.
    if n > 3: ...      # True, and the trace holds only for n > 3.
    range(n)           # Needs the number itself, so the trace holds only for n == 5.

Records and Tensor methods hold plain index expressions, on which `==` compares structure. Wherever
the answer decides what a method means, it asks with `equal` or `at_least`, which record the guard.
"""

from __future__ import annotations

import numbers
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from weftgrad.ir.dtype import DType, int32, int64
from weftgrad.ir.index import (
    UNBOUNDED,
    Bound,
    Index,
    Shape,
    Size,
    Var,
    evaluate,
    high,
    low,
    prod,
    symbols_of,
)
from weftgrad.ir.node import substitute
from weftgrad.lazy.record import next_serial
from weftgrad.lazy.tracing import current

FEW_VALUES = 8  # Pinning what has fewer, such as a remainder, is only a branch.


class _Dynamic(Var):
    """A size that a trace made symbolic by itself. Once that trace is over, it is a number."""


def new_symbol(value: int) -> Size:
    """A size of the open trace, which may be any positive number in a later call."""
    assert current.guards is not None
    if not 0 < value <= UNBOUNDED:  # An empty tensor is another program, and a trivial one.
        return value
    symbol = Bound(_Dynamic(f"size{next_serial()}", 1, UNBOUNDED), value)
    current.guards.symbols[symbol] = None
    return symbol


def value_of(size: Size) -> int:
    """Its value in this call. That records no guard, so no result may depend on it."""
    return evaluate(size, {})


# ---- Questions, whose answers are guarded ----


def _assume(gap: Size) -> None:
    if low(gap) < 0 and current.guards is not None:
        current.guards.gaps[gap] = None


def at_least(a: Size, b: Size) -> bool:
    if type(a) is int and type(b) is int:
        return a >= b
    holds = value_of(gap := a - b) >= 0
    _assume(gap if holds else -gap - 1)
    return holds


def equal(a: Size, b: Size) -> bool:
    if a == b or isinstance(gap := a - b, int):
        return a == b
    if value_of(gap):
        if gap.low <= 0 <= gap.high:
            _assume(gap * gap - 1)
        return False
    _assume(gap)
    _assume(-gap)
    return True


def same_shape(a: Shape, b: Shape) -> bool:
    if a == b or len(a) != len(b):
        return a == b
    pairs = list(zip(a, b, strict=True))
    unequal = [pair for pair in pairs if value_of(pair[0]) != value_of(pair[1])]
    return all(equal(*pair) for pair in unequal[:1] or pairs)


def pin(size: Size) -> int:
    """Its value, to which the trace is specialised."""
    value = value_of(size)
    if isinstance(size, Index):
        _assume(size - value)
        _assume(value - size)
        if (guards := current.guards) and not size.symbols.isdisjoint(guards.symbols):
            guards.is_pinned |= size.high - size.low >= FEW_VALUES
    return value


def pin_unbounded(size: Size) -> Size:
    """For what cannot do without an upper bound."""
    unbounded = [s for s in symbols_of(size) if isinstance(s, Bound) and s.high == UNBOUNDED]
    return substitute(size, {s: pin(s) for s in unbounded}) if unbounded else size


def range_within(size: Size, dtype: DType) -> tuple[int, int]:
    """Bounds on it, which are within the dtype's range if its value is."""
    least, most = int(dtype.min), int(dtype.max)
    if not least <= value_of(size) <= most:
        return (pin(size),) * 2
    _assume(size - least)
    _assume(most - size)
    return max(low(size), least), min(high(size), most)


def position_type(length: Size) -> DType:
    return int64 if at_least(length, 2**31) else int32


# ---- What the user holds ----

_interned: weakref.WeakValueDictionary[Index, SymInt] = weakref.WeakValueDictionary()


def public(size: Size) -> Any:
    """An int, or a SymInt."""
    if isinstance(size, int) or isinstance(size := _without_expired(size), int):
        return size
    return _interned.setdefault(size, SymInt(size))  # So that the JIT can compare them by identity.


def _without_expired(size: Index) -> Size:
    live = current.guards.symbols if current.guards else ()
    bounds = [s for s in size.symbols if isinstance(s, Bound)]
    expired = {s: s.value for s in bounds if isinstance(s.var, _Dynamic) and s not in live}
    return substitute(size, expired) if expired else size


def unwrapped(x: Any) -> Any:
    """A SymInt's expression. Anything else stays as it is."""
    return _without_expired(x.expression) if type(x) is SymInt else x


def _binary(plain: Callable[..., Any], symbolic: Callable[..., Any] | None = None) -> Any:
    """An operator and its reflection. With any number but an int, it takes the plain number."""

    def apply(a: Any, b: Any, other: Any) -> Any:
        a, b = unwrapped(a), unwrapped(b)
        if symbolic and type(other) in (int, SymInt):
            result = symbolic(a, b) if isinstance(a, Index) or isinstance(b, Index) else plain(a, b)
            return public(result) if isinstance(result, Index) else result
        # A Tensor takes it as it is, and so does the `*` of a list, through `__index__`.
        if not isinstance(other, numbers.Number | np.generic | np.ndarray):
            return NotImplemented
        return plain(*(pin(x) if isinstance(x, Index) else x for x in (a, b)))

    def forward(self: SymInt, other: Any) -> Any:
        return apply(self, other, other)

    def reflected(self: SymInt, other: Any) -> Any:
        return apply(other, self, other)

    return forward, reflected


def _division(plain: Callable[[Any, Any], Any]) -> Any:
    def symbolic(a: Size, b: Size) -> Any:
        return plain(a, b) if at_least(b, 1) else plain(pin(a), pin(b))

    return _binary(plain, symbolic)


def _power(a: Size, b: Size) -> Any:
    return prod([a] * b) if isinstance(b, int) and 0 <= b <= 4 else pin(a) ** pin(b)


def _through_int(function: Callable[..., Any]) -> Any:
    return lambda self, *rest: function(int(self), *rest)


class SymInt:
    """A symbolic size that acts as an int, and gives the answers that its value would.

    It is no subclass of int, or code written in C would read its value and leave no guard.
    """

    __slots__ = ("__weakref__", "expression")

    def __init__(self, expression: Index) -> None:
        self.expression = expression

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # For `isinstance`.

    def __index__(self) -> int:
        return pin(unwrapped(self))

    def __bool__(self) -> bool:
        return not equal(unwrapped(self), 0)

    def __neg__(self) -> Any:
        return public(-self.expression)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __pos__(self) -> Any:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None else round(int(self), digits)

    def __getattr__(self, name: str) -> Any:
        return getattr(int(self) if hasattr(0, name) else 0, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    __int__, __floor__, __ceil__, __trunc__ = __index__, __pos__, __pos__, __pos__
    __float__, __hash__, __repr__ = _through_int(float), _through_int(hash), _through_int(repr)
    __format__, __invert__ = _through_int(format), _through_int(operator.invert)

    __eq__, _ = _binary(operator.eq, equal)
    __ne__, _ = _binary(operator.ne, lambda a, b: not equal(a, b))
    __ge__, __le__ = _binary(operator.ge, at_least)
    __lt__, __gt__ = _binary(operator.lt, lambda a, b: not at_least(a, b))
    __add__, __radd__ = _binary(operator.add, operator.add)
    __sub__, __rsub__ = _binary(operator.sub, operator.sub)
    __mul__, __rmul__ = _binary(operator.mul, operator.mul)
    __floordiv__, __rfloordiv__ = _division(operator.floordiv)
    __mod__, __rmod__ = _division(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow, _power)
    __divmod__, __rdivmod__ = _binary(
        divmod, lambda a, b: (public(a) // public(b), public(a) % public(b))
    )
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    del _
