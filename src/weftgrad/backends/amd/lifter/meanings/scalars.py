"""What only the scalar unit has: the condition code, the exec mask, and short constants."""

from __future__ import annotations

import re

from weftgrad.backends.amd.isa.instruction import EXEC, M0, Kind
from weftgrad.backends.amd.lifter.bits import bit, halves, joined, signed, word
from weftgrad.backends.amd.lifter.meanings.integers import LOGIC, add_with_carry, left, packed
from weftgrad.backends.amd.lifter.meanings.table import Function, computes, means
from weftgrad.backends.amd.lifter.state import SCALARS
from weftgrad.backends.amd.lifter.step import Step, UnsupportedError
from weftgrad.ir.dtype import uint64
from weftgrad.ir.expr import Expr
from weftgrad.ir.index import Lookup
from weftgrad.ir.kernel.statements import Load

_LAST_SGPR = 105


def short_constant(x: Step, is_signed: bool = True) -> Expr:
    number = x.operands[1].number
    return word(number - (number >> 15 << 16) * is_signed)


@means("s_{add,sub}{,_co,_co_ci}_u32 s_{addc,subb}_u32")
def carrying(x: Step) -> None:
    carry = x.registers.scc if re.search("_ci|addc|subb", x.name) else None
    a, b = x.read("u32", "u32")
    result, out = add_with_carry(a, b, carry, subtract="sub" in x.name)
    x.write(result, "u32")
    x.set_scc(out)


@means("s_{add,sub,addk}{,_co}_i32")
def overflowing(x: Step) -> None:
    if "addk" in x.name:
        a, b = signed(x.raw(x.operands[0])), signed(short_constant(x))
    else:
        a, b = x.read("i32", "i32")
    result = a - b if "sub" in x.name else a + b
    x.write(result, "i32")
    x.set_scc((a ^ result) & ((a ^ b) if "sub" in x.name else (b ^ result)) < 0)


@means("s_lshl{1,2,3,4}_add_u32")
def shift_and_add(x: Step) -> None:
    a, b = (value.cast(uint64) for value in x.read("u32", "u32"))
    low, high = halves((a << int(x.name[6])) + b)
    x.write(low, "u32")
    x.set_scc(high.ne(0))


@means("s_{min,max}_{i32,u32}")
def extreme(x: Step) -> None:
    """SCC says that the first was taken. The manuals differ on the larger of two equals."""
    a, b = x.read(kind := x.name[-3:], kind)
    takes_first = a < b if "min" in x.name else a > b if x.architecture == "gfx1100" else a >= b
    x.write(takes_first.where(a, b), kind)
    x.set_scc(takes_first)


@means("s_cselect_b{32,64} s_cmov_b{32,64}")
def select(x: Step) -> None:
    x.write(x.registers.scc.where(*x.read(kind := x.name[-3:], kind)), kind)


@means("s_{movk,cmovk,mulk}_i32")
def with_short_constant(x: Step) -> None:
    new = short_constant(x)
    if x.name != "s_movk_i32":
        old = x.raw(x.operands[0])
        new = old * new if "mulk" in x.name else x.registers.scc.where(new, old)
    x.write(new, "b32")


@means("s_pack_{ll,lh,hl,hh}_b32_b16")
def pack(x: Step) -> None:
    picks = zip(x.read("b32", "b32"), x.name[7:9], strict=True)
    x.write(joined(*(halves(source)[side == "h"] for source, side in picks)), "b32")


computes("s_bitset0_b{32,64}", "u32 *")(lambda place, x: x & ~left(x.like(1), place))
computes("s_bitset1_b{32,64}", "u32 *")(lambda place, x: x | left(x.like(1), place))


@computes("s_bitreplicate_b64_b32")
def replicate(x: Expr) -> Expr:
    return packed([bit(x, place).cast(uint64) * 3 for place in range(32)], 2)


def _any_of_each_four(x: Expr) -> Expr:
    return (x | x >> 1 | x >> 2 | x >> 3) & 0x1111_1111_1111_1111


computes("s_wqm_b{32,64}", sets_scc=True)(lambda x: _any_of_each_four(x) * 15)
computes("s_quadmask_b{32,64}", sets_scc=True)(
    lambda x: packed([_any_of_each_four(x) >> at & 1 for at in range(0, x.dtype.bitsize, 4)], 1)
)


def _define_exec_logic(name: str, function: Function) -> None:
    @means(f"s_{name}_{{saveexec,wrexec}}_b{{32,64}}")
    def change_exec(x: Step) -> None:
        (source,) = x.read(kind := x.name[-3:])
        old = x.registers.scalar(EXEC, source.dtype.bitsize // 32)
        new = function(source, old)
        x.write(old if "save" in x.name else new, kind)
        x.put_scalar(EXEC, new)
        x.set_scc(new.ne(0))


for _name, _function in LOGIC.items():
    _define_exec_logic(_name, _function)


@means("s_movrel{s,d}_b{32,64}")
def move_relative(x: Step) -> None:
    """m0 is added to the number of the source, or of the destination."""
    x.settle()
    to, source = x.operands
    if (source if "rels" in x.name else to).kind is not Kind.SCALAR:
        raise UnsupportedError("it counts from something that is not a register")
    shift = x.registers.scalar(M0)
    values = [] if "rels" in x.name else x.read(x.name[-3:])
    x.registers.write_back()
    for i in range(to.count):
        if values:
            part = halves(values[0])[i] if to.count == 2 else values[0]
            x.b.store(SCALARS, Lookup(shift + (to.number + i), _LAST_SGPR), part)
        else:
            found = Load(SCALARS, Lookup(shift + (source.number + i), _LAST_SGPR))
            x.put_scalar(to.number + i, x.b.local(found, hint="t"))
