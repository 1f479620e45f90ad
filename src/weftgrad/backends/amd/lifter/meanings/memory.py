"""Loads, stores and atomics. Here their operands are sorted out, and routines do the rest."""

from __future__ import annotations

import re
from dataclasses import dataclass

from weftgrad.backends.amd.isa.instruction import EXEC, M0, Kind, Operand
from weftgrad.backends.amd.lifter.bits import field, halves, long, word
from weftgrad.backends.amd.lifter.meanings.integers import packed
from weftgrad.backends.amd.lifter.meanings.table import means
from weftgrad.backends.amd.lifter.routines.memory import Access, atomic, load_scalars, transfer
from weftgrad.backends.amd.lifter.state import VECTORS
from weftgrad.backends.amd.lifter.step import Step, UnsupportedError
from weftgrad.ir.dtype import uint32, uint64
from weftgrad.ir.expr import TRUE, Expr
from weftgrad.ir.index import Lookup
from weftgrad.ir.kernel.statements import Load

LOADED = (
    "{b32,b64,b96,b128,u8,i8,u16,i16,dword,dwordx2,dwordx3,dwordx4,ubyte,sbyte,ushort,sshort,"
    "d16_{,hi_}{u8,i8,b16},{u8,i8,u16,ubyte,sbyte,short}_d16{,_hi}}"
)
STORED = (
    "{b8,b16,b32,b64,b96,b128,byte,short,dword,dwordx2,dwordx3,dwordx4,"
    "d16_hi_{b8,b16},{b8,b16,byte,short}_d16_hi}"
)
SCALARS_LOADED = "{b32,b64,b96,b128,b256,b512,u8,i8,u16,i16,dword,dwordx{2,4,8,16}}"
ATOMIC = (
    "{{swap,cmpswap,add,sub,smin,umin,smax,umax,and,or,xor,inc,dec}{,_x2},"
    "{swap,cmpswap,and,or,xor}_b{32,64},{add,sub,inc,dec}_u{32,64},{min,max}_{i,u}{32,64},"
    "{add,min,max,min_num,max_num,cmpswap}_f{32,64},pk_add_{f16,bf16},{csub,sub_clamp,cond_sub}_u32}"
)
_SYNONYMS = {"csub": "sub_clamp", "cmpst": "cmpswap", "cmpstore": "cmpswap"} | dict.fromkeys(
    ("wrxchg", "storexchg"), "swap"
)
# The spare registers, by their use. Each of the first three may take two.
_ADDRESS, DATA, KEPT, _STAGING = 0, 2, 4, 6


@dataclass(frozen=True)
class Place:
    """Where the lanes of an access go: what each has in a register, plus `base`."""

    space: str
    register: int
    is_wide: bool
    base: Expr
    mask: Expr | None = None  # In place of exec. It is known once the run has ended.

    def access(self, x: Step, nbytes: int) -> Access:
        return Access(x.wave, self.space, self.is_wide, nbytes)

    def arguments(self, x: Step) -> tuple[Expr, int, Expr]:
        return x.registers.mask(EXEC) if self.mask is None else self.mask, self.register, self.base


def aside(x: Step, value: Expr, spare: int = _ADDRESS) -> int:
    first = x.lifting.spares + spare
    for number, part in enumerate(halves(value) if value.dtype.bitsize == 64 else (value,), first):
        x.registers.set_vector(number, part, TRUE)
    return first


def bytes_moved(x: Step, data: Operand) -> int:
    narrow = re.search(r"_([biu]8|[us]?byte)|_([biu]16|[us]?short)", x.name)
    return 4 * data.count if narrow is None else 1 if narrow[1] else 2


def extended(x: Step, value: Expr, nbytes: int) -> Expr:
    return (
        field(value, 0, 8 * nbytes, True) if re.search(r"_(i8|i16|sbyte|sshort)", x.name) else value
    )


def load(x: Step, place: Place, to: int, nbytes: int) -> None:
    needs_care = nbytes < 4 and re.search(r"d16|_(i8|i16|sbyte|sshort)", x.name)
    spare = x.lifting.spares + DATA
    if place.mask is not None:  # Lanes that it leaves out get 0.
        aside(x, word(0), DATA)
    x.settle()
    is_direct = place.mask is None and not needs_care
    x.call(
        transfer(place.access(x, nbytes), False), *place.arguments(x), to if is_direct else spare
    )
    if not is_direct:
        value = extended(x, x.vector(spare), nbytes)
        if "d16" in x.name and x.is_cdna:  # Its registers have ECC, and are only written whole.
            value = value << 16 if "hi" in x.name else value & 0xFFFF
        elif "d16" in x.name:
            value = x.with_half(x.operands[0], halves(value)[0], "hi" in x.name)
        x.put_vector(to, value)


def store(x: Step, place: Place, source: int, nbytes: int) -> None:
    if "d16_hi" in x.name:
        source = aside(x, x.vector(source) >> 16, DATA)
    x.settle()
    x.call(transfer(place.access(x, nbytes), True), *place.arguments(x), source)


def operation_of(name: str) -> tuple[str, int]:
    """An atomic's name in the table of those, and its size in bytes."""
    name = re.sub(r"^(ds|\w+_atomic)_|_rtn|_num", "", name)
    if name.startswith("pk_"):
        return name, 4
    match = re.fullmatch(r"(\w+?)(?:_([biuf])(32|64))?(_x2)?", name)
    assert match is not None
    operation, kind = _SYNONYMS.get(match[1], match[1]), match[2]
    if kind == "f" or (kind and operation in ("min", "max")):
        operation = ("s" if kind == "i" else kind) + operation
    return operation, 8 if match[4] or match[3] == "64" else 4


def update(x: Step, place: Place, to: int | None, data: int, second: int | None = None) -> None:
    operation, nbytes = operation_of(x.name)
    second = data + nbytes // 4 * ("cmp" in operation) if second is None else second
    x.settle()
    result = x.lifting.spares + DATA if to is None else to
    x.call(atomic(place.access(x, nbytes), operation), *place.arguments(x), data, second, result)


# ---- Global, scratch and flat ----


def _flat_place(x: Step, own: Operand, shared: list[Operand]) -> Place:
    """Either part of the address may be `off`."""
    space, base = x.name.split("_")[0], long(x.modifier("offset"))
    x.settle()
    has_base = bool(shared) and shared[0].kind is not Kind.NULL
    if has_base:
        base = x.raw(shared[0], uint32 if space == "scratch" else uint64).cast(uint64) + base
    register = aside(x, word(0)) if own.kind is Kind.NULL else x.number_of(own)
    return Place(space, register, space != "scratch" and not has_base, base)


@means(f"{{global,scratch,flat}}_load_{LOADED}")
def flat_load(x: Step) -> None:
    to, own, *shared = x.operands
    load(x, _flat_place(x, own, shared), x.number_of(to), bytes_moved(x, to))


@means(f"{{global,scratch,flat}}_store_{STORED}")
def flat_store(x: Step) -> None:
    own, data, *shared = x.operands
    store(x, _flat_place(x, own, shared), x.number_of(data), bytes_moved(x, data))


@means(f"{{global,flat}}_atomic_{ATOMIC}")
def flat_atomic(x: Step) -> None:
    returns = x.modifier("returns")
    own, data, *shared = x.operands[returns:]
    to = x.number_of(x.operands[0]) if returns else None
    update(x, _flat_place(x, own, shared), to, x.number_of(data))


@means("global_load_tr_b{64,128}")
def transposing_load(x: Step) -> None:
    """32 lanes load 8 elements each, and each 8 lanes transpose theirs.

    In a wave of 64, the upper 32 lanes take the last 4 elements of each result.
    """
    to, own, *shared = x.operands
    place, width = _flat_place(x, own, shared), int(x.name.rpartition("b")[2]) // 8
    mask, register, base = place.arguments(x)
    spare, lane, each = x.lifting.spares + DATA, x.registers.lane, 32 // width
    x.call(transfer(place.access(x, width), False), mask & 0xFFFF_FFFF, register, base, spare)
    first, start = lane & 24 | lane >> 3 & 4, (lane & 7) * width
    holder = spare + Lookup(start >> 5, 3)
    for i in range(to.count):
        words = [x.from_lane(holder, first + (i * each + n)) for n in range(each)]
        elements = [field(loaded >> (start & 31), 0, width) for loaded in words]
        x.put_vector(x.number_of(to) + i, packed(elements, width))
    x.settle()  # Before the spares are used again.


def into_lds(x: Step, place: Place) -> None:
    """On CDNA3, a load can go straight to consecutive words of LDS."""
    spare = x.lifting.spares + DATA
    load(x, place, spare, 4 if "dword" in x.name else bytes_moved(x, x.operands[0]))
    x.settle()
    base = (x.registers.scalar(M0) & 0xFFFF).cast(uint64) + x.modifier("offset")
    store(x, Place("lds", aside(x, x.registers.lane << 2), False, base), spare, 4)


@means("{global,scratch}_load_lds_{dword,ubyte,sbyte,ushort,sshort}")
def flat_load_into_lds(x: Step) -> None:
    own, *shared = x.operands
    into_lds(x, _flat_place(x, own, shared))


@means("global_{load,store}_addtid_b32 ds_{load,store,read,write}_addtid_b32")
def by_lane(x: Step) -> None:
    x.settle()
    space = "lds" if x.name.startswith("ds") else "global"
    start = x.registers.scalar(M0) & 0xFFFF if space == "lds" else x.raw(x.operands[1], uint64)
    base = start.cast(uint64) + x.modifier("offset")
    place = Place(space, aside(x, x.registers.lane << 2), False, base)
    (load if re.search("load|read", x.name) else store)(x, place, x.number_of(x.operands[0]), 4)


# ---- LDS ----


def _lds_place(x: Step, register: int, offset: int) -> Place:
    if x.modifier("gds"):
        raise UnsupportedError("it uses the global data share")
    return Place("lds", register, False, long(offset))


@means(f"ds_{{load,read}}_{LOADED}")
def lds_load(x: Step) -> None:
    to, address = x.operands
    place = _lds_place(x, x.number_of(address), x.modifier("offset"))
    load(x, place, x.number_of(to), bytes_moved(x, to))


@means(f"ds_{{store,write}}_{STORED}")
def lds_store(x: Step) -> None:
    address, data = x.operands
    place = _lds_place(x, x.number_of(address), x.modifier("offset"))
    store(x, place, x.number_of(data), bytes_moved(x, data))


@means("ds_{{load,store}_2addr{,_stride64},{read,write}2{,st64}}_b{32,64}")
def lds_pair(x: Step) -> None:
    nbytes, loads = int(x.name[-2:]) // 8, bool(re.search("load|read", x.name))
    unit = nbytes * (64 if re.search("st(ride)?64", x.name) else 1)
    numbers = [x.number_of(operand) for operand in x.operands]
    address, data = (
        (numbers[1], [numbers[0], numbers[0] + nbytes // 4]) if loads else (numbers[0], numbers[1:])
    )
    # A load that overwrites the address comes last. So does the store that wins at one address.
    for i in (1, 0) if (address < data[1] if loads else x.is_cdna) else (0, 1):
        place = _lds_place(x, address, unit * x.modifier(f"offset{i}"))
        (load if loads else store)(x, place, data[i], nbytes)


@means(
    "ds_{add,sub,rsub,inc,dec,min,max,cond_sub,sub_clamp}{,_rtn}_u{32,64} "
    "ds_{min,max}{,_rtn}_i{32,64} ds_{add,min,max,min_num,max_num,cmpst,cmpstore}{,_rtn}_f{32,64} "
    "ds_{and,or,xor,mskor,cmpst,cmpstore,wrxchg,storexchg,wrap}{,_rtn}_b{32,64} "
    "ds_pk_add{,_rtn}_{f16,bf16}"
)
def lds_atomic(x: Step) -> None:
    numbers = [x.number_of(operand) for operand in x.operands]
    to = numbers.pop(0) if "rtn" in x.name else None
    address, *data = numbers
    if "cmpst_" in x.name:  # CDNA has what is expected first.
        data.reverse()
    update(x, _lds_place(x, address, x.modifier("offset")), to, *data)


# ---- Scalar ----


def loaded_scalars(x: Step, address: Expr, nbytes: int) -> list[Expr]:
    staging = x.lifting.spares + _STAGING
    x.call(load_scalars(nbytes, x.wave), address & -min(nbytes, 4), staging)
    words = (Load(VECTORS, staging * x.wave + i) for i in range(-(-nbytes // 4)))
    return [x.b.local(extended(x, value, nbytes), hint="t") for value in words]


@means(f"s_load_{SCALARS_LOADED}")
def scalar_load(x: Step) -> None:
    to, base, more = x.operands
    address = x.raw(base, uint64) + x.modifier("offset")
    if more.kind is not Kind.NULL:
        address += x.raw(more).cast(uint64)
    values = loaded_scalars(x, x.registers.settled(address), bytes_moved(x, to))
    for i, value in enumerate(values if to.kind is Kind.SCALAR else ()):
        x.put_scalar(to.number + i, value)
