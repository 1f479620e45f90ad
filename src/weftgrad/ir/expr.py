"""Pure, typed, elementwise expressions.

The tensor graph and kernel IR share these nodes, and so share their simplifier. `shape` is a
tensor's shape in the graph, and () or (lanes,) in a kernel. An operand of shape () goes with
operands of any shape; nothing else is broadcast or converted implicitly.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Any, Self

from weftgrad.errors import CompilerError, DTypeError, ShapeError
from weftgrad.ir.dtype import TAKE_A_PART, DType, Number, bool_
from weftgrad.ir.index import Shape, Size, high, low
from weftgrad.ir.node import Node, ir_node, lazy, map_nested


class Op(StrEnum):
    """The elementwise operations."""

    NEG = auto()
    ABS = auto()
    NOT = auto()
    RELU = auto()
    SQRT = auto()
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    SIGMOID = auto()
    ERF = auto()
    ERFINV = auto()
    LGAMMA = auto()
    DIGAMMA = auto()
    NORMAL_CDF = auto()  # For GELU. Its error is small beside 1, and not beside the result.
    FLOOR = auto()
    TRUNC = auto()
    ROUND = auto()  # Ties go to the even neighbour.

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # Integers round towards zero, and x / 0 is 0.
    REM = auto()  # Takes the dividend's sign. For integers, x rem 0 is 0.
    POW = auto()
    ATAN2 = auto()
    HYPOT = auto()
    LOGADDEXP = auto()
    MAX = auto()  # A NaN wins.
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # A count outside [0, bits) shifts everything out.
    SHR = auto()
    THREEFRY = auto()  # 64 random bits from a counter and a key.
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
TRANSCENDENTAL = frozenset(
    {Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P, Op.SIGMOID, Op.ERF}
    | {Op.NORMAL_CDF, Op.ERFINV, Op.LGAMMA, Op.DIGAMMA}
    | {Op.SIN, Op.COS, Op.ASIN, Op.ACOS, Op.ATAN}
    | {Op.SINH, Op.COSH, Op.TANH, Op.ASINH, Op.ACOSH, Op.ATANH}
)
UNARY = TRANSCENDENTAL | {Op.NEG, Op.ABS, Op.NOT, Op.RELU, Op.SQRT, Op.FLOOR, Op.TRUNC, Op.ROUND}
_FLOAT_ONLY = TRANSCENDENTAL | {Op.SQRT, Op.FLOOR, Op.TRUNC, Op.ROUND}
_FLOAT_ONLY |= {Op.ATAN2, Op.HYPOT, Op.LOGADDEXP}
_NEVER_FLOAT = {Op.NOT, Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR, Op.THREEFRY}
_TAKE_BOOL = COMPARISONS | {Op.NOT, Op.AND, Op.OR, Op.XOR, Op.MAX, Op.MIN}
_TAKE_COMPLEX = {Op.NEG, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW, Op.EQ, Op.NE, Op.SQRT, Op.EXP}
_TAKE_COMPLEX |= {Op.LOG, Op.SIN, Op.COS, Op.SINH, Op.COSH, Op.TANH, Op.SIGMOID}


class Expr(Node):
    """A value. Operators build nodes, and give a Python number the other operand's dtype."""

    dtype: DType
    shape: Shape

    @lazy
    def inputs(self) -> tuple[Expr, ...]:
        """The children that are values, not sizes or buffers."""
        return tuple([child for child in self.children if isinstance(child, Expr)])

    def with_inputs(self, inputs: Iterable[Expr]) -> Expr:
        new = iter(inputs)
        fields = map_nested(self.fields, lambda c: next(new) if isinstance(c, Expr) else c)
        return type(self)(*fields)

    def like(self, value: Expr | Number) -> Expr:
        return value if isinstance(value, Expr) else const(value, self.dtype)

    def apply(self, op: Op, other: Expr | Number | None = None) -> Expr:
        return Unary(op, self) if other is None else Binary(op, self, self.like(other))

    def cast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Cast(self, dtype)

    def bitcast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Bitcast(self, dtype)

    def where(self, yes: Expr | Number, no: Expr | Number) -> Expr:
        model = yes if isinstance(yes, Expr) else no
        assert isinstance(model, Expr), "one branch must have a dtype"
        return Where(self, model.like(yes), model.like(no))

    def fma(self, factor: Expr | Number, addend: Expr | Number) -> Expr:
        return Fma(self, self.like(factor), self.like(addend))

    def __neg__(self) -> Expr:
        return Unary(Op.NEG, self)

    def __abs__(self) -> Expr:
        return Unary(Op.ABS, self)

    def __invert__(self) -> Expr:
        return Unary(Op.NOT, self)

    def __add__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.ADD, other)

    def __sub__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.SUB, other)

    def __rsub__(self, other: Number) -> Expr:
        return self.like(other) - self

    def __mul__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.MUL, other)

    def __truediv__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.DIV, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return self.like(other) / self

    def __and__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.AND, other)

    def __or__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.XOR, other)

    def __lshift__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.SHL, other)

    def __rshift__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.SHR, other)

    def __lt__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.LT, other)

    def __le__(self, other: Expr | Number) -> Expr:
        return self.apply(Op.LE, other)

    def __gt__(self, other: Expr | Number) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Expr | Number) -> Expr:
        return self.like(other) <= self

    __radd__ = __add__
    __rmul__ = __mul__

    def eq(self, other: Expr | Number) -> Expr:  # `==` compares nodes, not their values.
        return self.apply(Op.EQ, other)

    def ne(self, other: Expr | Number) -> Expr:
        return self.apply(Op.NE, other)


def common_shape(*operands: Any) -> Shape:
    """The one shape among the operands that is not (). Ints and None count as ()."""
    shape: Shape = ()
    for operand in operands:
        if other := getattr(operand, "shape", ()):
            if shape and other != shape:
                raise ShapeError(f"operands have different shapes: {shape} and {other}")
            shape = other
    return shape


def common_dtype(first: Expr, *others: Expr) -> DType:
    for other in others:
        if other.dtype is not first.dtype:
            raise DTypeError(f"operands have different dtypes: {first.dtype} and {other.dtype}")
    return first.dtype


def require_real(dtype: DType, action: object) -> None:
    if dtype.is_complex:
        raise DTypeError(f"{action} takes real numbers, not {dtype}: {TAKE_A_PART}")


def _check_dtype(op: Op, dtype: DType) -> None:
    if op not in _TAKE_COMPLEX:
        require_real(dtype, op)
    if op in _FLOAT_ONLY and not dtype.is_inexact:
        raise DTypeError(f"{op} takes floats, not {dtype}")
    if op in _NEVER_FLOAT and dtype.is_float:
        raise DTypeError(f"{op} takes integers, not {dtype}")
    if dtype is bool_ and op not in _TAKE_BOOL:
        raise DTypeError(f"{op} takes numbers, not {dtype}")


@ir_node
class Const(Expr):
    """Build with `const`, which rounds the value to the dtype."""

    value: Number
    dtype: DType

    def __new__(cls, value: Number, dtype: DType) -> Self:
        # As keys, 0.0 and -0.0 would be equal, and a NaN would not equal itself.
        key = value if value and value == value else str(value)
        return cls.intern((cls, key, dtype), (value, dtype))

    def infer(self) -> None:
        self.derive(shape=())


def const(value: Number, dtype: DType) -> Const:
    return Const(dtype.convert(value), dtype)


TRUE, FALSE = const(True, bool_), const(False, bool_)


class Elementwise(Expr):
    """Each element depends only on the same element of the inputs."""


@ir_node
class Unary(Elementwise):
    op: Op
    x: Expr

    def infer(self) -> None:
        _check_dtype(self.op, self.x.dtype)
        self.derive(dtype=self.x.dtype, shape=self.x.shape)


@ir_node
class Binary(Elementwise):
    op: Op
    a: Expr
    b: Expr

    def infer(self) -> None:
        _check_dtype(self.op, dtype := common_dtype(self.a, self.b))
        dtype = bool_ if self.op in COMPARISONS else dtype
        self.derive(dtype=dtype, shape=common_shape(self.a, self.b))


@ir_node
class Fma(Elementwise):
    """a * b + c, rounded once where the hardware can. Only sums and polynomials use it."""

    a: Expr
    b: Expr
    c: Expr

    def infer(self) -> None:
        self.derive(dtype=common_dtype(*self.inputs), shape=common_shape(*self.inputs))


@ir_node
class Where(Elementwise):
    condition: Expr
    yes: Expr
    no: Expr
    rare: bool = False  # A hint: compute `yes` only when some lane needs it.

    def infer(self) -> None:
        common_dtype(self.condition, TRUE)
        self.derive(dtype=common_dtype(self.yes, self.no), shape=common_shape(*self.inputs))


@ir_node
class Cast(Elementwise):
    x: Expr
    dtype: DType

    def infer(self) -> None:
        if not self.dtype.is_complex:
            require_real(self.x.dtype, f"a conversion to {self.dtype}")
        self.derive(shape=self.x.shape)


@ir_node
class Bitcast(Elementwise):
    x: Expr
    dtype: DType

    def infer(self) -> None:
        require_real(self.x.dtype, "this")
        if self.x.dtype.bitsize != self.dtype.bitsize:
            raise DTypeError(f"cannot bitcast {self.x.dtype} to {self.dtype}: their sizes differ")
        self.derive(shape=self.x.shape)


@ir_node
class IndexValue(Expr):
    """An index as an ordinary number."""

    index: Size
    dtype: DType

    def infer(self) -> None:
        self.derive(shape=common_shape(self.index))

    @classmethod
    def make(cls, index: Size, dtype: DType) -> Expr:
        return const(index, dtype) if isinstance(index, int) else cls(index, dtype)


@ir_node
class Negative(Expr):
    """index < 0: the normal form of every comparison between indices."""

    index: Size

    def infer(self) -> None:
        self.derive(dtype=bool_, shape=common_shape(self.index))

    @classmethod
    def make(cls, index: Size) -> Expr:
        return TRUE if high(index) < 0 else FALSE if low(index) >= 0 else cls(index)


def less(a: Size, b: Size) -> Expr:
    return Negative.make(a - b)


def within(x: Size, start: Size, stop: Size) -> Expr:
    return all_of(less(start - 1, x), less(x, stop))


def all_of(*conditions: Expr) -> Expr:
    result: Expr = TRUE
    for condition in dict.fromkeys(conditions):
        if condition is FALSE:
            return FALSE
        if condition is not TRUE:
            result = condition if result is TRUE else result & condition
    return result


def conjuncts(condition: Expr) -> set[Expr]:
    """The conditions that `all_of` joined."""
    if isinstance(condition, Binary) and condition.op is Op.AND:
        return conjuncts(condition.inputs[0]) | conjuncts(condition.inputs[1])
    return {condition}


def identity_of(combiner: Op, dtype: DType) -> Const:
    """The result of folding no elements."""
    return const({Op.ADD: 0, Op.MUL: 1, Op.MAX: dtype.min, Op.MIN: dtype.max}[combiner], dtype)


def is_const(x: Node, value: Number) -> bool:
    """Whether `x` is exactly this constant. The two zeros differ."""
    return (
        isinstance(x, Const)
        and x.value == value
        and (not x.dtype.is_float or math.copysign(1, x.value) == math.copysign(1, value))
    )


_EFFORTS = dict.fromkeys(TRANSCENDENTAL, 20) | {Op.SQRT: 6, Op.DIV: 6, Op.REM: 6}
_EFFORTS |= {Op.HYPOT: 20, Op.ERFINV: 60, Op.LGAMMA: 120, Op.DIGAMMA: 120}
_EFFORTS |= {Op.ATAN2: 40, Op.LOGADDEXP: 40, Op.POW: 80, Op.THREEFRY: 80}


def effort(node: Node) -> int:
    """Roughly how many instructions one element of this operation takes."""
    if type(node) is Unary or type(node) is Binary:
        return _EFFORTS.get(node.op, 1)
    return int(isinstance(node, Elementwise))


def not_expanded(op: Op, dtype: object) -> CompilerError:
    """For a back end that meets an operation which it has no instruction for."""
    return CompilerError(f"{op} of {dtype} should have been expanded by a rule in codegen/math.py")
