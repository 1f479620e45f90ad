"""Scalar operations as C expressions, with the results that they have on the CPU.

C leaves signed overflow, long shifts, division by zero and large casts undefined. Here every input
has a result. Operands are names or literals, so they may be repeated and need no brackets.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import (
    DType,
    Number,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    truncated_in,
    uint32,
    uint64,
)
from weftgrad.ir.expr import Op, not_expanded

_COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_ARITHMETIC = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*"}
_BITWISE = {Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_EXACT_FUNCTIONS = {
    Op.ABS: "fabs",
    Op.SQRT: "sqrt",
    Op.FLOOR: "floor",
    Op.TRUNC: "trunc",
    Op.ROUND: "rint",
    Op.REM: "fmod",
}
_FLOAT64_FUNCTIONS = (Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.ATAN2, Op.POW)


def type_of(dtype: DType) -> str:
    """Narrow floats are held as their bits."""
    if dtype is bool_:
        return "bool"
    letter = "f" if dtype in (float32, float64) else "i" if dtype.kind == "int" else "u"
    return f"{letter}{dtype.bitsize}"


def stored_as(dtype: DType) -> str:
    return "u8" if dtype is bool_ else type_of(dtype)


def literal(value: Number, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if value else "false"
    if dtype.is_float:
        if dtype.bitsize < 32 or not math.isfinite(value):
            return from_bits(f"{dtype.bits_of(value):#x}u", dtype)
        text = repr(float(value)) + "f" * (dtype is float32)  # These digits read back exactly.
    elif dtype is uint32:
        text = f"{value}u"
    elif abs(value) < 2**31:
        text = str(value) if dtype is int32 else f"({type_of(dtype)}){value}"
    else:  # -2147483648 would be the negation of a number that does not fit.
        text = f"({type_of(dtype)}){int(value) % 2**dtype.bitsize:#x}u"
    return f"({text})" if "-" in text else text


def operation(op: Op, dtype: DType, x: str, y: str = "") -> str:
    """`dtype` is that of the operands."""
    if op in _COMPARISONS:
        return f"{x} {_COMPARISONS[op]} {y}"
    if op in (Op.MAX, Op.MIN):
        is_nan = f"{x} != {x} || " if dtype.is_float else ""
        return f"{is_nan}{x} {'>' if op is Op.MAX else '<'} {y} ? {x} : {y}"
    text = _float_operation(op, dtype, x, y) if dtype.is_float else _integer(op, dtype, x, y)
    if text is None:
        raise not_expanded(op, dtype)
    return text


def _float_operation(op: Op, dtype: DType, x: str, y: str) -> str | None:
    if dtype.bitsize < 32:
        return None
    if op in _ARITHMETIC or op is Op.DIV:
        return f"{x} {_ARITHMETIC.get(op, '/')} {y}"
    if op in _EXACT_FUNCTIONS or (dtype is float64 and op in _FLOAT64_FUNCTIONS):
        return f"{_EXACT_FUNCTIONS.get(op, op)}({x}{', ' * bool(y)}{y})"
    return f"-{x}" if op is Op.NEG else None


def _integer(op: Op, dtype: DType, x: str, y: str) -> str | None:
    # Unsigned arithmetic wraps, provided that it is too wide to be promoted to int.
    own, wrapping = type_of(dtype), f"u{max(dtype.bitsize, 32)}"
    is_signed, negated = dtype.kind == "int", f"({own})(0 - ({wrapping}){x})"
    in_range = f"(u{dtype.bitsize}){y} < {dtype.bitsize}"
    match op:
        case Op.ADD | Op.SUB | Op.MUL if own == wrapping:
            return f"{x} {_ARITHMETIC[op]} {y}"
        case Op.ADD | Op.SUB | Op.MUL:
            return f"({own})(({wrapping}){x} {_ARITHMETIC[op]} ({wrapping}){y})"
        case Op.AND | Op.OR | Op.XOR:
            return f"{x} {_BITWISE[op]} {y}"
        case Op.NOT:
            return f"!{x}" if dtype is bool_ else f"({own})~{x}"
        case Op.NEG:
            return negated
        case Op.ABS:
            return f"{x} < 0 ? {negated} : {x}" if is_signed else x
        case Op.DIV:
            return f"{y} == 0 ? 0 : " + f"{y} == -1 ? {negated} : " * is_signed + f"{x} / {y}"
        case Op.REM:
            return f"{y} == 0" + f" || {y} == -1" * is_signed + f" ? 0 : {x} % {y}"
        case Op.SHL:
            return f"{in_range} ? ({own})(({wrapping}){x} << {y}) : 0"
        case Op.SHR if is_signed:
            return f"{x} >> ({in_range} ? {y} : {dtype.bitsize - 1})"
        case Op.SHR:
            return f"{in_range} ? {x} >> {y} : 0"
    return None


def cast(x: str, source: DType, target: DType) -> str:
    if (source, target) == (float16, float32):
        return f"from_half({x})"
    if (source, target) == (float32, float16):
        return f"to_half({x})"
    if (source, target) == (float32, bfloat16):
        return f"(u16)to_bfloat16_pair({x}, {x})"
    if any(dtype.is_float and dtype.bitsize < 32 for dtype in (source, target)):
        raise CompilerError(f"a cast of {source} to {target} should have been expanded by a pass")
    if target is bool_:
        return f"{x} != 0"
    if source.is_float and target.is_int:
        return _float_to_integer(x, source, target)
    return f"({type_of(target)}){x}"


def _float_to_integer(x: str, source: DType, target: DType) -> str:
    """Truncates and wraps. NaN and huge values act as the smallest integer."""
    via = truncated_in(target)
    limit = literal(2.0 ** (via.bitsize - 1), source)
    text = f"fabs({x}) < {limit} ? ({type_of(via)}){x} : {literal(via.min, via)}"
    if target is not via:
        text = f"({type_of(target)})({text})"
    if target is uint64:
        return f"{x} >= {limit} && {x} < {literal(2.0**64, source)} ? (u64){x} : {text}"
    return text


# ---- Values as bits. Wide accesses, shuffles and matrix instructions work on 32-bit words. ----


def to_bits(x: str, dtype: DType) -> str:
    bits = f"u{8 * dtype.itemsize}"
    if type_of(dtype) == bits:
        return x
    return f"as_{bits}({x})" if dtype.is_float else f"({bits}){x}"


def from_bits(bits: str, dtype: DType) -> str:
    """Takes the low bits of an unsigned integer."""
    if dtype is bool_:
        return f"(u8){bits} != 0"
    own = type_of(dtype)
    return f"as_{own}({bits})" if dtype in (float32, float64) else f"({own}){bits}"


def to_words(values: Sequence[str], dtype: DType) -> list[str]:
    """The first value takes the lowest bits."""
    bits, width = [to_bits(x, dtype) for x in values], 8 * dtype.itemsize
    if width >= 32:
        halves = ["{}"] if width == 32 else ["(u32){}", "(u32)({} >> 32)"]
        return [half.format(x) for x in bits for half in halves]
    parts = [f"(u32){x} << {i * width % 32}".removesuffix(" << 0") for i, x in enumerate(bits)]
    return [" | ".join(parts[i : i + 32 // width]) for i in range(0, len(parts), 32 // width)]


def from_words(words: Sequence[str], dtype: DType) -> list[str]:
    width = 8 * dtype.itemsize
    if width == 64:
        pairs = zip(words[::2], words[1::2], strict=True)
        bits = [f"({low} | (u64){high} << 32)" for low, high in pairs]
    else:
        bits = [f"({w} >> {shift})" if shift else w for w in words for shift in range(0, 32, width)]
    return [from_bits(x, dtype) for x in bits]
