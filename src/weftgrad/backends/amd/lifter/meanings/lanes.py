"""Instructions that move values between lanes, or that choose a register while they run."""

from __future__ import annotations

import re
from dataclasses import replace

from weftgrad.backends.amd.isa.instruction import EXEC, M0, Kind, Operand
from weftgrad.backends.amd.lifter.bits import (
    bit,
    count_ones,
    joined,
    ones,
    reversed_bits,
    trailing_zeros,
    word,
)
from weftgrad.backends.amd.lifter.meanings.table import Meaning, means
from weftgrad.backends.amd.lifter.state import VECTORS
from weftgrad.backends.amd.lifter.step import Step, UnsupportedError
from weftgrad.ir.dtype import uint32
from weftgrad.ir.expr import TRUE, Expr, IndexValue
from weftgrad.ir.index import Lane, Lookup, Size
from weftgrad.ir.kernel.statements import Load

_DESTINATION = 8  # Its bit among the operands that are indexed.


def _whole_register(x: Step, number: Size) -> Size:
    return number * x.wave + Lane(x.wave)


def _copy_aside(x: Step, operand: Operand, shift: Size = 0, spare: int = 0) -> int:
    """To a spare register, where the next run can read any lane while it changes the original."""
    x.settle()
    for i in range(operand.count):
        old = Load(VECTORS, _whole_register(x, x.number_of(operand) + shift + i))
        x.b.store(VECTORS, _whole_register(x, x.lifting.spares + spare + i), old)
    return x.lifting.spares + spare


def _is_on(x: Step, lane: Expr) -> Expr:
    return bit(x.registers.mask(EXEC), lane & x.wave - 1)


def _fetch(x: Step, spare: int, lane: Expr) -> Expr:
    """A lane that is off gives 0."""
    return _is_on(x, lane).where(x.from_lane(spare, lane), 0)


# ---- Between a lane and the scalar unit ----


@means("v_readlane_b32 v_readfirstlane_b32")
def read_lane(x: Step) -> None:
    x.settle()
    lane = trailing_zeros(x.registers.mask(EXEC)) if "first" in x.name else x.raw(x.operands[2])
    x.put(x.operands[0], x.b.local(x.from_lane(x.number_of(x.operands[1]), lane), hint="t"))


@means("v_writelane_b32")
def write_lane(x: Step) -> None:
    x.settle()
    to, value, lane = x.operands
    x.b.store(VECTORS, x.place(x.number_of(to), x.raw(lane)), x.raw(value))


@means("v_mbcnt_{lo,hi}_u32_b32")
def count_lower_lanes(x: Step) -> None:
    (mask, more), lane = x.read("b32", "u32"), x.registers.lane
    lower = ones(lane) if "lo" in x.name else (lane < 32).where(0, ones(lane - 32))
    x.write(count_ones(mask & lower) + more, "u32")


# ---- DPP, which any simple instruction may have on its first source ----


def _dpp_source(control: int, lane: Expr) -> tuple[Expr, Expr]:
    """The lane to read, and whether there is one. A row is 16 lanes."""
    row, place, n = lane & 48, lane & 15, control & 15
    if control < 0x100:
        return lane & 60 | word(control) >> ((lane & 3) << 1) & 3, TRUE
    within_rows = {
        0x100: (lane + n, place + n < 16),
        0x110: (lane - n, place >= n),
        0x120: (row | lane - n & 15, TRUE),
        0x150: (row | n, TRUE),
        0x160: (lane ^ n, TRUE),
    }
    others = {
        0x130: (lane + 1, lane < 63),
        0x134: (lane + 1, TRUE),
        0x138: (lane - 1, lane > 0),
        0x13C: (lane - 1, TRUE),
        0x140: (lane ^ 15, TRUE),
        0x141: (lane ^ 7, TRUE),
        0x142: ((lane < 16).where(lane, row - 1), TRUE),
        0x143: ((lane < 32).where(lane, 31), TRUE),
    }
    if found := within_rows.get(control - n) or others.get(control):
        return found
    raise UnsupportedError(f"there is no DPP pattern {control:#x}")


def apply_dpp(x: Step) -> None:
    modifiers, own = x.instruction.modifiers, x.registers.lane
    exists: Expr
    if "dpp8" in modifiers:
        lane, exists = own & 56 | word(modifiers["dpp8"]) >> (own & 7) * 3 & 7, TRUE
    elif "dpp_ctrl" in modifiers:
        lane, exists = _dpp_source(modifiers["dpp_ctrl"], own)
    else:
        return
    if x.lifting.indexed or "movrel" in x.name:
        raise UnsupportedError("it has both DPP and an index")
    is_compare = x.name.startswith("v_cmp")
    source = next(o for o in x.operands[0 if is_compare else 1 :] if o.kind is Kind.VECTOR)
    spare = _copy_aside(x, source)
    found = exists if x.modifier("fi") else exists & _is_on(x, lane)
    parts = [found.where(x.from_lane(spare + i, lane), 0) for i in range(source.count)]
    x.moved = parts[0] if source.count == 1 else joined(*parts)
    if "dpp_ctrl" in modifiers:
        rows, banks = word(modifiers["row_mask"]), word(modifiers["bank_mask"])
        x.enabled = bit(rows, own >> 4) & bit(banks, own >> 2 & 3)
        if not x.modifier("bound_ctrl"):
            x.enabled &= found


# ---- Permutations ----


@means("v_permlane{,x}16{,_var}_b32")
def permute_rows(x: Step) -> None:
    spare, own = _copy_aside(x, x.operands[1]), x.registers.lane
    if "var" in x.name:
        pick = x.raw(x.operands[2])
    else:
        pick = (own & 8).eq(0).where(x.raw(x.operands[2]), x.raw(x.operands[3])) >> ((own & 7) << 2)
    lane = (own ^ 16 if "x16" in x.name else own) & 48 | pick & 15
    reads_inactive, gives_zero = x.modifier("op_sel") & 1, x.modifier("op_sel") & 2
    if not reads_inactive and not gives_zero:
        x.enabled = _is_on(x, lane)
    x.put(x.operands[0], x.from_lane(spare, lane) if reads_inactive else _fetch(x, spare, lane))


@means("v_permlane64_b32")
def swap_wave_halves(x: Step) -> None:
    if x.wave == 64:
        x.put(x.operands[0], x.from_lane(_copy_aside(x, x.operands[1]), x.registers.lane ^ 32))


def _lane_at(x: Step, address: Expr, own: Expr) -> Expr:
    """On gfx1100, a permutation stays within its half of a wave of 64."""
    lane = address + x.modifier("offset") >> 2
    return lane & 31 | own & 32 if x.architecture == "gfx1100" else lane


@means("ds_bpermute{,_fi}_b32")
def gather(x: Step) -> None:
    to, address, source = x.operands
    spare = _copy_aside(x, source)
    lane = _lane_at(x, x.raw(address), x.registers.lane)
    x.put(to, x.from_lane(spare, lane) if "fi" in x.name else _fetch(x, spare, lane))


@means("ds_permute_b32")
def scatter(x: Step) -> None:
    """A lane that nothing is sent to gets 0. Of several senders, the last one wins."""
    to, address, source = x.operands
    x.settle()
    spare = x.lifting.spares
    x.b.store(VECTORS, _whole_register(x, spare), word(0))
    mask = x.registers.mask(EXEC)
    with x.b.loop(0, x.wave, "lane") as number:
        own = IndexValue.make(number, uint32)
        lane = _lane_at(x, x.from_lane(x.number_of(address), own), own)
        value = x.from_lane(x.number_of(source), own)
        x.b.store(VECTORS, x.place(spare, lane), value, bit(mask, own))
    x.put(to, x.vector(spare))


@means("ds_swizzle_b32")
def swizzle(x: Step) -> None:
    pattern, own = x.modifier("offset"), x.registers.lane
    if pattern >= 0xE000:  # For FFTs.
        lane = reversed_bits(own) >> 27 + (pattern & 31).bit_count() | own & (pattern & 31 | 32)
    elif pattern >= 0xC000:  # A rotation of the bits that the mask leaves.
        step, mask = pattern >> 5 & 31, pattern & 31 | 32
        lane = own & mask | (own - step if pattern & 0x400 else own + step) & ~mask
    elif pattern >= 0x8000:
        lane, _ = _dpp_source(pattern & 0xFF, own)
    else:
        lane = (own & (pattern & 31 | 32) | pattern >> 5 & 31) ^ pattern >> 10 & 31
    x.put(x.operands[0], _fetch(x, _copy_aside(x, x.operands[1]), lane))


# ---- Registers that m0 chooses ----


def _indexed(x: Step, which: int, index: Expr, meaning: Meaning) -> None:
    """Does an instruction on spare copies of the operands whose bits are set in `which`."""
    operands, used = list(x.operands), 0
    first_source = 2 if re.search("_co_|div_scale|_[iu]64_[iu]32", x.name) else 1  # After a mask.
    for position, operand in enumerate(x.operands):
        is_indexed = which & (1 << position >> first_source if position else _DESTINATION)
        if is_indexed and operand.kind is Kind.VECTOR:
            if operand.count > 1:
                raise UnsupportedError("it indexes an operand of several registers")
            spare = _copy_aside(x, operand, Lookup(index, 255 - operand.number), used)
            operands[position], used = replace(operand, value=spare), used + 1
    to, x.operands = x.operands[0], tuple(operands)
    meaning(x)
    if x.operands[0] is not to:
        x.settle()
        result = Load(VECTORS, _whole_register(x, x.operands[0].number))
        x.b.store(VECTORS, _whole_register(x, to.number + Lookup(index, 255 - to.number)), result)


def with_indexing(x: Step, meaning: Meaning) -> None:
    x.settle()
    _indexed(x, x.lifting.indexed, x.registers.scalar(M0) & 255, meaning)


@means("v_movrel{s,d,sd}_b32")
def move_relative(x: Step) -> None:
    x.settle()
    which = {"s": 1, "d": _DESTINATION, "sd": 1 | _DESTINATION}[x.name[8:-4]]
    _indexed(x, which, x.registers.scalar(M0), lambda x: x.write_bits(*x.read("b32")))


@means("s_set_gpr_idx_{on,off,idx,mode}")
def set_indexing(x: Step) -> None:
    """m0 has the index in its low byte, and from bit 12 the operands to which it applies."""
    what, m0 = x.name.split("_")[-1], x.registers.scalar(M0)
    if what in ("on", "idx"):
        m0 = m0 & ~0xFF | x.raw(x.operands[0]) & 0xFF
    if what in ("on", "mode"):
        m0 = m0 & ~0xF000 | (x.operands[-1].number & 15) << 12
    if what == "on" or (what == "mode" and x.lifting.indexed):
        x.lifting.indexed = x.operands[-1].number & 15
    if what == "off":
        x.lifting.indexed = 0
    x.put_scalar(M0, m0)
