"""The numbers of a user's kernel. Each wraps an index or an expression of kernel IR."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import horizontal_reduce
from weftgrad.errors import DTypeError, KernelError, ShapeError
from weftgrad.ir.dtype import DType, Number, bool_, float32, int32, int64
from weftgrad.ir.expr import Expr, IndexValue, Op, const, less
from weftgrad.ir.index import Index, Shape, Size, high, low, maximum, minimum
from weftgrad.ir.kernel.statements import Local as LocalNode

Raw = Expr | Index | Number
COMBINERS = {"sum": Op.ADD, "prod": Op.MUL, "max": Op.MAX, "min": Op.MIN}


class Writer:
    """What the values of one kernel share: its builder, and the `with` blocks that are open."""

    def __init__(self, b: Builder, checks: bool, as_size: Callable[[Any], Any]) -> None:
        """`as_size` gives the expression of a symbolic size, and anything else as it is."""
        self.b, self.checks, self.as_size = b, checks, as_size
        self.blocks = [object()]

    @contextmanager
    def block(self) -> Iterator[None]:
        self.blocks.append(object())
        try:
            yield
        finally:
            self.blocks.pop()

    def fixed(self, value: Expr, *operands: Any) -> Value:
        """A snapshot: what `value` is now, whatever is later written to the memory it reads."""
        return Value(self, self.b.local(value), *operands)

    def require_alive(self, x: Value) -> None:
        if x._block not in self.blocks:
            raise KernelError(
                "this value was made in a `with` block that has ended, or in another kernel. "
                "Make a local with b.local before the block, and set that."
            )

    def raw(self, x: Any) -> Raw:
        if isinstance(x, Value):
            self.require_alive(x)
            return self.b.local(x._raw) if isinstance(x, Local) else x._raw
        if isinstance(x := self.as_size(x), bool | Index):
            return x
        if isinstance(x, numbers.Real):
            return int(x) if isinstance(x, numbers.Integral) else float(x)
        raise DTypeError(
            f"a kernel computes with its own values and with numbers, not {type(x).__name__}"
        )

    def expression(self, x: Any, dtype: DType | None = None) -> Expr:
        """A number or an index takes on `dtype`. Any other value must have it."""
        return _typed(self.raw(x), dtype)


def lanes_of(*operands: Any) -> Shape:
    """() or (lanes,), as the user sees them. The IR has a scalar wherever all lanes must agree."""
    shapes = [x._lanes if isinstance(x, Value) else getattr(x, "shape", ()) for x in operands]
    if len(distinct := {*shapes} - {()}) > 1:
        raise ShapeError(f"operands have different lanes: {sorted(high(n) for (n,) in distinct)}")
    return next(iter(distinct), ())


def _own_dtype(x: Raw) -> DType:
    if isinstance(x, Expr):
        return x.dtype
    if isinstance(x, bool | float):
        return bool_ if isinstance(x, bool) else float32
    return int32 if int32.min <= low(x) and high(x) <= int32.max else int64


def _typed(x: Raw, dtype: DType | None) -> Expr:
    dtype = dtype or _own_dtype(x)
    if isinstance(x, Expr):
        if x.dtype is not dtype:
            raise DTypeError(f"expected {dtype.name}, not {x.dtype.name}: use .cast")
        return x
    if not dtype.is_float and not isinstance(x, Index) and dtype.convert(x) != x:
        raise DTypeError(f"{dtype.name} cannot hold {x}")
    return IndexValue(x, dtype) if isinstance(x, Index) else const(x, dtype)


def _holds(dtype: DType, index: Index) -> bool:
    """A narrow type never does, lest a kernel work only for small tensors."""
    return dtype.bitsize >= 32 and dtype.min <= index.low and index.high <= dtype.max


def _together(*operands: Raw) -> list[Expr]:
    """Numbers and indices yield to a typed operand, but a float makes integers float32."""
    typed = [x.dtype for x in operands if isinstance(x, Expr)]
    dtype = typed[0] if typed else max(map(_own_dtype, operands), key=lambda dtype: dtype.bitsize)
    if not dtype.is_float and any(isinstance(x, float) for x in operands):
        whole = [x for x in operands if isinstance(x, Expr) and not x.dtype.is_float]
        return [x.cast(float32) if x in whole else _typed(x, float32) for x in operands]
    for x in operands:
        if isinstance(x, Index) and not (dtype.is_float or _holds(dtype, x)):
            raise DTypeError(f"an index may not fit {dtype.name}: cast one of them")
    return [_typed(x, dtype) for x in operands]


def _floor_division(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Python's quotient and remainder, from those that round towards zero."""
    rest = a.apply(Op.REM, b)
    is_short = rest.ne(0) & (rest < 0).ne(b < 0)
    whole = ((a - rest) / b).apply(Op.ROUND) if a.dtype.is_float else a / b
    return is_short.where(whole - 1, whole), is_short.where(rest + b, rest)


def _divide(a: Expr, b: Expr) -> Expr:
    return a / b if a.dtype.is_float else a.cast(float32) / b.cast(float32)


def _binary(
    on_values: Op | Callable[[Expr, Expr], Expr],
    on_indices: Callable[[Size, Size], Size | Expr | None] | None = None,
    swap: bool = False,
) -> Callable[[Value, Any], Value]:
    """Indices stay indices where they can: their bounds prove accesses safe and contiguous."""

    def method(self: Value, other: Any) -> Value:
        a, b = map(self._writer.raw, (other, self) if swap else (self, other))
        if on_indices and all(isinstance(x, Index) or type(x) is int for x in (a, b)):
            result = on_indices(a, b)  # type: ignore[arg-type]
            if result is not None:
                return self._made(result, other)
        x, y = _together(a, b)
        is_op = isinstance(on_values, Op)
        return self._made(x.apply(on_values, y) if is_op else on_values(x, y), other)  # type: ignore[arg-type, operator]

    return method


def _both_ways(*forms: Any) -> tuple[Callable[[Value, Any], Value], ...]:
    return _binary(*forms), _binary(*forms, swap=True)  # type: ignore[misc]


def _unary(op: Op) -> Callable[[Value], Value]:
    return lambda self: self._made(self._writer.expression(self).apply(op))


class Value:
    """A scalar, or a vector of lanes, that will be known when the kernel runs.

    It has Python's arithmetic, bit and comparison operators, and `abs`. Conditions combine with
    `&`, `|` and `~`. A Python number or an index takes the other operand's dtype; two other values
    must have the same one. Its functions are `sqrt`, `exp`, `exp2`, `log`, `log2`, `sin`, `cos`,
    `tanh`, `sigmoid`, `erf`, `floor`, `round`, `maximum` and `minimum`.
    """

    __array_ufunc__ = None  # Makes `np.float32(2) * value` come to us.
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, writer: Writer, raw: Raw, *operands: Any) -> None:
        self._writer, self._raw, self._block = writer, raw, writer.blocks[-1]
        self._lanes: Shape = lanes_of(raw, *operands)

    def _made(self, raw: Raw, *others: Any) -> Value:
        return Value(self._writer, raw, self, *others)

    @property
    def dtype(self) -> DType:
        """An index counts as int32, or as int64 if it may be too large for that."""
        return _own_dtype(self._raw)

    def __repr__(self) -> str:
        lanes = "".join(f" x {n}" for n in self._lanes)
        return f"<{type(self).__name__} {self.dtype.name}{lanes}>"

    def __bool__(self) -> bool:
        raise KernelError(
            "Python cannot branch on a kernel's value, which is not known yet: use b.if_ or "
            ".where, and &, | and ~ in place of and, or and not"
        )

    def __index__(self) -> int:
        raise KernelError("a kernel's value is not known yet: use b.loop in place of range")

    def cast(self, dtype: DType) -> Value:
        """A float becomes an integer by dropping its fraction."""
        return self._made(self._writer.expression(self).cast(dtype))

    def bitcast(self, dtype: DType) -> Value:
        """The same bits, as another dtype of the same size."""
        return self._made(self._writer.expression(self).bitcast(dtype))

    def where(self, yes: Value | Number, no: Value | Number) -> Value:
        """`yes` where this condition holds, and otherwise `no`."""
        writer = self._writer
        branches = _together(writer.raw(yes), writer.raw(no))
        return self._made(writer.expression(self, bool_).where(*branches), yes, no)

    def fma(self, factor: Value | Number, addend: Value | Number) -> Value:
        """self * factor + addend, rounded once where the hardware can."""
        x, *others = _together(*map(self._writer.raw, (self, factor, addend)))
        result = x.fma(*others) if x.dtype.is_float else x * others[0] + others[1]
        return self._made(result, factor, addend)

    def reduce(self, how: str) -> Value:
        """The "sum", "prod", "max" or "min" of the lanes."""
        vector = self._writer.b.local(self._writer.expression(self), self._lanes)
        return Value(self._writer, horizontal_reduce(combiner_named(how), vector))

    def _update(self, result: Value) -> Value:
        if self._block is not self._writer.blocks[-1]:
            raise KernelError(
                "an operator like += would not change this value outside the `with` block, or on "
                "a loop's next trip: make it with b.local"
            )
        return result

    __add__, __radd__ = _both_ways(Op.ADD, operator.add)
    __sub__, __rsub__ = _both_ways(Op.SUB, operator.sub)
    __mul__, __rmul__ = _both_ways(Op.MUL, operator.mul)
    __truediv__, __rtruediv__ = _both_ways(_divide)
    __floordiv__, __rfloordiv__ = _both_ways(
        lambda a, b: _floor_division(a, b)[0], lambda a, b: a // b if low(b) > 0 else None
    )
    __mod__, __rmod__ = _both_ways(
        lambda a, b: _floor_division(a, b)[1], lambda a, b: a % b if low(b) > 0 else None
    )
    __pow__, __rpow__ = _both_ways(Op.POW)
    __and__, __rand__ = _both_ways(Op.AND)
    __or__, __ror__ = _both_ways(Op.OR)
    __xor__, __rxor__ = _both_ways(Op.XOR)
    __lshift__, __rlshift__ = _both_ways(Op.SHL)
    __rshift__, __rrshift__ = _both_ways(Op.SHR)
    __lt__, __gt__ = _both_ways(Op.LT, less)
    __le__, __ge__ = _both_ways(Op.LE, lambda a, b: less(a, b + 1))
    __eq__, __ne__ = _binary(Op.EQ), _binary(Op.NE)  # type: ignore[assignment]
    maximum, minimum = _binary(Op.MAX, maximum), _binary(Op.MIN, minimum)

    def __neg__(self) -> Value:
        return self._made(-self._writer.raw(self))

    __abs__, __invert__, floor, round = map(_unary, (Op.ABS, Op.NOT, Op.FLOOR, Op.ROUND))
    sqrt, exp, exp2, log, log2 = map(_unary, (Op.SQRT, Op.EXP, Op.EXP2, Op.LOG, Op.LOG2))
    sin, cos, tanh, sigmoid, erf = map(_unary, (Op.SIN, Op.COS, Op.TANH, Op.SIGMOID, Op.ERF))


def _in_place(name: str) -> Callable[[Value, Any], Value]:
    return lambda self, other: self._update(getattr(self, f"__{name}__")(other))


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Value, f"__i{_name}__", _in_place(_name))


class Local(Value):
    """A value that changes, by `set` or by an operator such as `+=`.

    A plain `=` only rebinds the Python name, so a loop's next trip would not see it.
    """

    _raw: LocalNode

    def set(self, value: Value | Number) -> None:
        """The value must have this dtype, and be a scalar or have these lanes."""
        self._writer.require_alive(self)
        new = self._writer.expression(value, self.dtype)
        if (lanes := lanes_of(value)) not in ((), self._lanes):
            raise KernelError(f"{self} cannot hold {lanes[0]} lanes: see `lanes` of b.local")
        self._writer.b.assign(self._raw, new)

    def _update(self, result: Value) -> Self:
        self.set(result)
        return self


def combiner_named(how: str) -> Op:
    if how not in COMBINERS:
        raise KernelError(f"cannot combine by {how!r}: choose from {', '.join(COMBINERS)}")
    return COMBINERS[how]
