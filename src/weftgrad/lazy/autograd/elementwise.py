"""The VJP of each elementwise operation, in the form that `rules.py` describes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import float32, widened
from weftgrad.ir.expr import Binary, Op, Unary, Where
from weftgrad.ir.graph.primitives import Detach
from weftgrad.lazy.record import Record, apply, full

BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6  # B2, B4, ...
# From x, y = f(x) and g. Where it can, a rule uses y, so that x need not be stored as well.
_UNARY: dict[Op, Callable[[Record, Record, Record], Record]] = {
    Op.NEG: lambda x, y, g: -g,
    Op.ABS: lambda x, y, g: (x > 0).where(g, (x < 0).where(-g, 0)),
    Op.RELU: lambda x, y, g: (y <= 0).where(0, g),
    Op.SQRT: lambda x, y, g: g / (y * 2),
    Op.EXP: lambda x, y, g: g * y,
    Op.EXP2: lambda x, y, g: g * y * math.log(2),
    Op.EXPM1: lambda x, y, g: g * x.unary(Op.EXP),  # y + 1 would cancel for a negative x.
    Op.LOG: lambda x, y, g: g / x,
    Op.LOG2: lambda x, y, g: g / x * math.log2(math.e),
    Op.LOG10: lambda x, y, g: g * math.log10(math.e) / x,
    Op.LOG1P: lambda x, y, g: g / (x + 1),
    Op.SIN: lambda x, y, g: g * x.unary(Op.COS),
    Op.COS: lambda x, y, g: -g * x.unary(Op.SIN),
    Op.ASIN: lambda x, y, g: g / (1 - x * x).unary(Op.SQRT),
    Op.ACOS: lambda x, y, g: -g / (1 - x * x).unary(Op.SQRT),
    Op.ATAN: lambda x, y, g: g / (x * x + 1),
    Op.SINH: lambda x, y, g: g * x.unary(Op.COSH),
    Op.COSH: lambda x, y, g: g * x.unary(Op.SINH),
    Op.TANH: lambda x, y, g: g * (1 - y * y),
    Op.ASINH: lambda x, y, g: g / (x * x + 1).unary(Op.SQRT),
    Op.ACOSH: lambda x, y, g: g / (x * x - 1).unary(Op.SQRT),
    Op.ATANH: lambda x, y, g: g / (1 - x * x),
    Op.SIGMOID: lambda x, y, g: g * (1 - y) * y,
    Op.NORMAL_CDF: lambda x, y, g: g * (x * x * -0.5).unary(Op.EXP) * (2 * math.pi) ** -0.5,
    Op.ERF: lambda x, y, g: g * (-x * x).unary(Op.EXP) * (2 / math.sqrt(math.pi)),
    Op.ERFINV: lambda x, y, g: g * (y * y).unary(Op.EXP) * (math.sqrt(math.pi) / 2),
    Op.LGAMMA: lambda x, y, g: g * x.unary(Op.DIGAMMA),
    Op.DIGAMMA: lambda x, y, g: g * _trigamma(x),
    Op.FLOOR: lambda x, y, g: full(x.shape, 0, x.dtype),
    Op.TRUNC: lambda x, y, g: full(x.shape, 0, x.dtype),
    Op.ROUND: lambda x, y, g: full(x.shape, 0, x.dtype),
}


def unary_gradient(op: Unary, y: Record, g: Record) -> Sequence[Record | None]:
    if op.op not in _UNARY:
        raise _no_rule(op.op)
    return [_UNARY[op.op](y.inputs[0], y, g)]


def binary_gradient(op: Binary, y: Record, g: Record) -> Sequence[Record | None]:
    a, b = y.inputs
    match op.op:
        case Op.ADD:
            return g, g
        case Op.SUB:
            return g, -g
        case Op.MUL:
            return g * b, g * a
        case Op.DIV:  # Reusing the quotient avoids b * b, which overflows long before b does.
            return g / b, -g * (y / b)
        case Op.REM:  # trunc(a / b) would be off by one where the division rounds up.
            whole = ((a - y.ne(y).where(0, y)) / b).unary(Op.ROUND)
            return g, -g * apply(Detach, [whole])
        case Op.POW:  # The limits at a zero base are 0, where the formulas would give NaN.
            lowered = b.eq(0).where(0, b - 1)
            by_base = b.eq(0).where(0, b * a.binary(Op.POW, lowered))
            by_exponent = (a.eq(0) & (b.real >= 0)).where(0, y * a.unary(Op.LOG))
            return g * by_base, g * by_exponent
        case Op.ATAN2:
            return _atan2_gradient(a, b, g)
        case Op.HYPOT:  # At the origin it is 0, as that of `abs` is.
            length = y.eq(0).where(1, y)
            return g * (a / length), g * (b / length)
        case Op.LOGADDEXP:  # Equal infinities share the gradient, as equal numbers do.
            gap = (a.eq(b) & y.unary(Op.ABS).eq(math.inf)).where(0, a - b)
            return g * gap.unary(Op.SIGMOID), g * (-gap).unary(Op.SIGMOID)
        case Op.MAX | Op.MIN:
            shared = a.eq(b).where(g * 0.5, g)
            a_loses, b_loses = (a < b, b < a) if op.op is Op.MAX else (b < a, a < b)
            return a_loses.where(0, shared), b_loses.where(0, shared)
    raise _no_rule(op.op)


def _no_rule(op: Op) -> CompilerError:
    return CompilerError(f"{op} has no gradient: add its VJP to lazy/autograd/elementwise.py")


def _atan2_gradient(rise: Record, run: Record, g: Record) -> Sequence[Record]:
    """(run, -rise) / (rise**2 + run**2), scaled so that the squares stay in range.

    It is 0 at the origin and at infinity.
    """
    scale = apply(Detach, [rise.unary(Op.ABS).binary(Op.MAX, run.unary(Op.ABS))])
    flat = scale.eq(0) | scale.eq(math.inf)
    scale = flat.where(1, scale)
    rise, run = flat.where(0, rise) / scale, flat.where(0, run) / scale
    squares = flat.where(1, rise * rise + run * run)
    return g * (run / squares / scale), -g * (rise / squares / scale)


def _trigamma(x: Record) -> Record:
    """Reflected from the left, moved up by its recurrence, and then an asymptotic series."""
    narrow, x = x.dtype, x.cast(widened(x.dtype))
    is_left, steps = x < 0.5, 5 if x.dtype is float32 else 12
    right = is_left.where(1 - x, x)
    *near, far = (x.like(1) / (right + i) for i in range(steps + 1))
    series = x.like(0)
    for bernoulli in reversed(BERNOULLI):
        series = (series + bernoulli) * (far * far)
    total = sum((term * term for term in near), far * (far * 0.5 + 1 + series))
    sine = (is_left.where(x - apply(Detach, [x.unary(Op.ROUND)]), 0.5) * math.pi).unary(Op.SIN)
    return is_left.where(x.like(math.pi**2) / (sine * sine) - total, total).cast(narrow)


def where_gradient(op: Where, y: Record, g: Record) -> Sequence[Record | None]:
    condition = y.inputs[0]
    return None, condition.where(g, 0), condition.where(0, g)
