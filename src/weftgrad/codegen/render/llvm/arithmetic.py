"""Elementwise operations as LLVM instructions.

LLVM leaves some results undefined, and integer division can trap. Here every input has a result.
"""

from __future__ import annotations

from weftgrad.codegen.render.llvm.text import Function, Value, element_of, integer, literal
from weftgrad.ir.dtype import DType, bool_, float16, float32, truncated_in, uint64
from weftgrad.ir.expr import Op, not_expanded

_FLOAT_BINARY = {
    Op.ADD: "fadd",
    Op.SUB: "fsub",
    Op.MUL: "fmul",
    Op.DIV: "fdiv",
    Op.REM: "frem",
    Op.LT: "fcmp olt",
    Op.LE: "fcmp ole",
    Op.EQ: "fcmp oeq",
    Op.NE: "fcmp une",
}
_FLOAT_INTRINSICS = {
    Op.ABS: "fabs",
    Op.SQRT: "sqrt",
    Op.FLOOR: "floor",
    Op.TRUNC: "trunc",
    Op.ROUND: "rint",
    # Only float64 gets here with these, and LLVM calls the C maths library for each lane.
    Op.SIN: "sin",
    Op.COS: "cos",
    Op.TANH: "tanh",
    Op.ATAN2: "atan2",
    Op.POW: "pow",
}


def float_op(f: Function, op: Op, *operands: Value) -> Value:
    x = operands[0]
    if op in _FLOAT_BINARY:
        return f.binary(_FLOAT_BINARY[op], *operands)
    if op in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[op], *operands)
    if op is Op.NEG:
        return f.define(x.element, x.lanes, f"fneg {x}")
    if op in (Op.MAX, Op.MIN):
        a, b = f.alike(*operands)
        picked = f.select(f.binary("fcmp ogt" if op is Op.MAX else "fcmp olt", a, b), a, b)
        return f.select(f.binary("fcmp uno", a, a), a, picked)
    if op is Op.ERF and x.element == "double":
        return _call_per_lane(f, "erf", x)
    raise not_expanded(op, x.element)


def _call_per_lane(f: Function, name: str, x: Value) -> Value:
    if not x.lanes:
        return f.define(x.element, 0, f"call {x.element} @{name}({x})")
    result = x
    for lane in range(x.lanes):
        one = _call_per_lane(f, name, f.shuffle(x, x, (lane,)))
        result = f.define(x.element, x.lanes, f"insertelement {result}, {one}, i32 {lane}")
    return result


def integer_op(f: Function, op: Op, dtype: DType, x: Value, y: Value | None = None) -> Value:
    sign = "s" if dtype.kind == "int" else "u"
    if y is None:
        if op is Op.ABS:
            return f.intrinsic("abs", x, flag=", i1 false") if sign == "s" else x
        return f.binary("xor", x, -1) if op is Op.NOT else f.binary("sub", integer(0, x.element), x)
    match op:
        case Op.ADD | Op.SUB | Op.MUL | Op.AND | Op.OR | Op.XOR:
            return f.binary(op, x, y)
        case Op.EQ | Op.NE:
            return f.binary(f"icmp {op}", x, y)
        case Op.LT | Op.LE:
            return f.binary(f"icmp {sign}{op}", x, y)
        case Op.MAX | Op.MIN:
            return f.intrinsic(f"{sign}{op}", x, y)
        case Op.DIV | Op.REM:
            return _divide(f, op, sign, x, y)
        case Op.SHL | Op.SHR:
            return _shift(f, "shl" if op is Op.SHL else "ashr" if sign == "s" else "lshr", x, y)
    raise not_expanded(op, dtype)


def _known(x: Value) -> int | None:
    return int(x.name) if x.name.lstrip("-").isdigit() else None


def _divide(f: Function, op: Op, sign: str, x: Value, y: Value) -> Value:
    """Divides by 1 where the divisor is 0, or -1, which traps on the smallest integer."""
    if _known(y) not in (None, 0, -1):
        return f.binary(f"{sign}{op}", x, y)
    zero = integer(0, x.element)
    by_zero = trapping = f.binary("icmp eq", y, 0)
    if sign == "s":
        by_minus_one = f.binary("icmp eq", y, -1)
        trapping = f.binary("or", by_zero, by_minus_one)
        x = f.select(by_minus_one, f.binary("sub", zero, x), x)
    result = f.binary(f"{sign}{op}", x, f.select(trapping, integer(1, y.element), y))
    return f.select(by_zero, zero, result)


def _shift(f: Function, instruction: str, x: Value, count: Value) -> Value:
    bits = int(x.element[1:])
    if _known(count) in range(bits):
        return f.binary(instruction, x, count)
    beyond = f.binary("ashr", x, bits - 1) if instruction == "ashr" else integer(0, x.element)
    return f.select(f.binary("icmp ult", count, bits), f.binary(instruction, x, count), beyond)


def cast(f: Function, x: Value, source: DType, target: DType) -> Value:
    element = element_of(target)
    if source is float16 and not x.lanes:
        # On x86, LLVM would insert it into any register, and so wait for that one's last value.
        words = f.define(
            "i32", 4, f"insertelement <4 x i32> zeroinitializer, {f.resize(x, 'i32', False)}, i32 0"
        )
        halves = f.define("i16", 8, f"bitcast {words} to <8 x i16>")
        return f.shuffle(wide := cast(f, halves, source, target), wide, (0,))
    if source is float16:
        return f.convert("fpext", f.convert("bitcast", x, "half"), element)
    if target is float16:
        return f.convert("bitcast", f.convert("fptrunc", x, "half"), element)
    if target is bool_:
        return f.binary("fcmp une" if source.is_float else "icmp ne", x, literal(0, source))
    if source.is_float and target.is_float:
        return f.convert("fpext" if source is float32 else "fptrunc", x, element)
    if source.is_float:
        return _float_to_integer(f, x, source, target)
    if target.is_float:
        return f.convert("sitofp" if source.kind == "int" else "uitofp", x, element)
    return f.resize(x, element, signed=source.kind == "int")


def _float_to_integer(f: Function, x: Value, source: DType, target: DType) -> Value:
    """Truncates and wraps. NaN and huge values act as the smallest integer, as torch's on x86."""
    via = truncated_in(target)
    size = f.intrinsic("fabs", x)
    fits = f.binary("fcmp olt", size, literal(2.0 ** (via.bitsize - 1), source))
    result = f.select(fits, f.convert("fptosi", x, element_of(via)), literal(via.min, via))
    if target is uint64:
        large = f.binary("fcmp oge", x, literal(2.0**63, source))
        large = f.binary("and", large, f.binary("fcmp olt", x, literal(2.0**64, source)))
        result = f.select(large, f.convert("fptoui", x, "i64"), result)
    return f.resize(result, element_of(target))
