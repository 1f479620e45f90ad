"""Scalar operations as WGSL expressions, with the results that they have on the CPU.

Every number is held as its bits, with zeros above them, in a `u32` or a `Wide`. A float is one only
for the moment of an instruction: see `library.py`, which has the functions called here.
Operands are names, so they may be repeated and need no brackets.
"""

from __future__ import annotations

from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import DType, Number, bool_, float32, float64, int32, truncated_in, uint64
from weftgrad.ir.expr import COMPARISONS, Op, not_expanded

_SIGNS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.REM: "%"}
_BITWISE = {Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_OF_BOOLS = {
    Op.NOT: "!{0}",
    Op.AND: "{0} & {1}",
    Op.MIN: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.MAX: "{0} | {1}",
    Op.XOR: "{0} != {1}",
    Op.NE: "{0} != {1}",
    Op.EQ: "{0} == {1}",
    Op.LT: "!{0} & {1}",
    Op.LE: "!{0} | {1}",
}
_OF_FLOATS = {*_SIGNS, *COMPARISONS, Op.MAX, Op.MIN, Op.NEG, Op.ABS, Op.SQRT}
_OF_FLOATS |= {Op.FLOOR, Op.TRUNC, Op.ROUND}


def type_of(dtype: DType) -> str:
    return "bool" if dtype is bool_ else "Wide" if dtype.bitsize == 64 else "u32"


def literal(value: Number, dtype: DType) -> str:
    if dtype is bool_:
        return "true" if value else "false"
    bits = dtype.bits_of(value) if dtype.is_float else int(value) % 2**dtype.bitsize
    text = f"{bits:#x}u" if dtype.is_float or value < 0 else f"{bits}u"
    if dtype.bitsize == 64:
        text = f"wide({bits % 2**32:#x}u, {bits >> 32:#x}u)"
    return f"hide_f{dtype.bitsize}({text})" if dtype in (float32, float64) else text


def operation(op: Op, dtype: DType, x: str, y: str = "") -> str:
    """`dtype` is that of the operands."""
    operands, text = f"{x}, {y}" if y else x, None
    if dtype is bool_:
        text = _OF_BOOLS[op].format(x, y)
    elif dtype in (float32, float64):
        text = f"{op}_f{dtype.bitsize}({operands})" if op in _OF_FLOATS else None
    elif op in _BITWISE:
        text = f"{x} {_BITWISE[op]} {y}"
    elif dtype.is_int:
        text = _wide(op, dtype, x, y) if dtype.bitsize == 64 else _word(op, dtype, x, y)
    if text is None:
        raise not_expanded(op, dtype)
    return text


def _as_number(x: str, dtype: DType) -> str:
    """An integer of at most 32 bits, as the `i32` or `u32` of the same value."""
    if dtype.kind != "int":
        return x
    return f"i32({x})" if dtype is int32 else f"extractBits(i32({x}), 0u, {dtype.bitsize}u)"


def _wrapped(text: str, dtype: DType) -> str:
    return text if dtype.bitsize == 32 else f"({text}) & {2**dtype.bitsize - 1:#x}u"


def _word(op: Op, dtype: DType, x: str, y: str) -> str | None:
    a, b, bits = _as_number(x, dtype), _as_number(y, dtype), dtype.bitsize
    match op:
        case Op.ADD | Op.SUB | Op.MUL:
            return _wrapped(f"{x} {_SIGNS[op]} {y}", dtype)
        case Op.DIV | Op.REM:  # WGSL's x / 0 is x. The smallest integer over -1 wraps, as ours.
            return _wrapped(f"select(u32({a} {_SIGNS[op]} {b}), 0u, {y} == 0u)", dtype)
        case Op.NOT:
            return _wrapped(f"~{x}", dtype)
        case Op.NEG:
            return _wrapped(f"0u - {x}", dtype)
        case Op.ABS:
            return _wrapped(f"u32(abs({a}))", dtype)
        case Op.MAX | Op.MIN:
            return _wrapped(f"u32({op}({a}, {b}))", dtype)
        case Op.SHR if dtype.kind == "int":
            return _wrapped(f"u32({a} >> min({y}, 31u))", dtype)
        case Op.SHL | Op.SHR:  # WGSL would take the count modulo 32.
            shifted = f"{x} {'<<' if op is Op.SHL else '>>'} {y}"
            return _wrapped(f"select({shifted}, 0u, {y} >= {bits}u)", dtype)
        case Op.LT | Op.LE:
            return f"{a} {'<' if op is Op.LT else '<='} {b}"
        case Op.EQ | Op.NE:
            return f"{x} {'==' if op is Op.EQ else '!='} {y}"
    return None


def _wide(op: Op, dtype: DType, x: str, y: str) -> str | None:
    kind = "u64" if dtype is uint64 else "i64"
    match op:
        case Op.ADD | Op.SUB | Op.MUL | Op.SHL | Op.EQ:
            return f"{op}_u64({x}, {y})"
        case Op.DIV | Op.REM | Op.SHR | Op.LT:
            return f"{op}_{kind}({x}, {y})"
        case Op.NOT:
            return f"~{x}"
        case Op.NEG:
            return f"neg_u64({x})"
        case Op.ABS:
            return x if dtype is uint64 else f"abs_i64({x})"
        case Op.MAX:
            return f"select({x}, {y}, lt_{kind}({x}, {y}))"
        case Op.MIN:
            return f"select({y}, {x}, lt_{kind}({x}, {y}))"
        case Op.LE:
            return f"!lt_{kind}({y}, {x})"
        case Op.NE:
            return f"!eq_u64({x}, {y})"
    return None


def cast(x: str, source: DType, target: DType) -> str:
    if source is target:
        return x
    if any(dtype.is_float and dtype.bitsize < 32 for dtype in (source, target)):
        raise CompilerError(f"a cast of {source} to {target} should have been expanded by a pass")
    if target is bool_:
        return operation(Op.NE, source, x, literal(0, source))
    if source is bool_:
        return f"select({literal(0, target)}, {literal(1, target)}, {x})"
    if source.is_float and target.is_int:
        via = uint64 if target is uint64 else truncated_in(target)
        return cast(f"{_short(via)}_of_{_short(source)}({x})", via, target)
    if target.is_float and (source.is_float or source.bitsize == 64):
        return f"{_short(target)}_of_{_short(source)}({x})"
    if target.is_float:
        return f"bits_{_short(target)}({_short(target)}({_as_number(x, source)}))"
    if source.bitsize == 64:
        return x if target.bitsize == 64 else _wrapped(f"low({x})", target)
    if target.bitsize == 64:
        return f"i64_of_i32({_as_number(x, source)})" if source.kind == "int" else f"wide({x}, 0u)"
    return _wrapped(f"u32({_as_number(x, source)})", target)


def _short(dtype: DType) -> str:
    return f"{dtype.kind[0]}{dtype.bitsize}"


# ---- Values as words, which is how memory and warp shuffles have them ----


def to_words(x: str, dtype: DType) -> list[str]:
    if dtype.bitsize == 64:
        return [f"low({x})", f"high({x})"]
    return [f"u32({x})" if dtype is bool_ else x]


def from_words(words: list[str], dtype: DType) -> str:
    if dtype.bitsize == 64:
        return f"wide({', '.join(words)})"
    return f"{words[0]} != 0u" if dtype is bool_ else words[0]
