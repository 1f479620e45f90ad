"""Branches, calls, barriers and modes, and the instructions that only matter to real hardware."""

from __future__ import annotations

from weftgrad.backends.amd.isa.instruction import EXEC, VCC, Kind
from weftgrad.backends.amd.isa.symbols import hardware_field
from weftgrad.backends.amd.lifter.bits import long, resized, word
from weftgrad.backends.amd.lifter.flow import is_trap, target_of
from weftgrad.backends.amd.lifter.meanings.table import means
from weftgrad.backends.amd.lifter.routines.faults import report_fault
from weftgrad.backends.amd.lifter.state import HEADER, Fault, Header, Status, header
from weftgrad.backends.amd.lifter.step import Lifting, Step, UnsupportedError
from weftgrad.ir.dtype import UNSIGNED, int32, uint32, uint64
from weftgrad.ir.expr import Const, Expr, const
from weftgrad.ir.kernel.raw import Fence
from weftgrad.ir.kernel.statements import Local

BLOCK = Local("block", uint32)  # The number of the one to run next.
FUEL = Local("fuel", int32)  # How many more to run before returning.
_MODE_REGISTER, _CYCLE_REGISTERS = 1, (29, 30)
# The bits of registers that say which die and compute unit a wave is on. Here there is only one.
_PLACES = {"gfx942": {4: range(4, 16), 20: range(32)}, "gfx1100": {23: range(8, 32)}}
_PLACES["gfx1201"] = _PLACES["gfx1100"]
_REAL_TIME_MESSAGE, _WORKGROUP_BARRIER = 131, 0xFFFF


def go_to(lifting: Lifting, offset: int) -> None:
    lifting.registers.b.assign(BLOCK, word(lifting.graph.numbers[offset]))


def _stop(x: Step, status: Status) -> None:
    x.b.store(HEADER, int(Header.STATUS), long(status))
    x.b.assign(FUEL, const(0, int32))


@means(
    "{s,v,ds}_nop v_{pipeflush,clrexcp} s_{clause,delay_alu,setprio,version,singleuse_vdst} "
    "s_waitcnt{,_depctr,_expcnt,_lgkmcnt,_vmcnt,_vscnt} s_wait_{alu,idle,event} "
    "s_wait_{load,store,ds,km,exp,bvh,sample}cnt s_wait_{load,store}cnt_dscnt "
    "s_{sendmsg,wakeup,sleep,sleep_var,set_inst_prefetch_distance,incperflevel,decperflevel} "
    "s_prefetch_{data,inst}{,_pc_rel} s_buffer_prefetch_data s_ttracedata{,_imm} "
    "s_{icache,gl1}_inv s_dcache_{inv,wb}{,_vol} s_barrier_signal s_atc_probe{,_buffer}"
)
def nothing(x: Step) -> None:
    """Every instruction is done before the next, so there is nothing to wait for."""


@means("buffer_{gl0_inv,gl1_inv,inv,wbl2,wbinvl1,wbinvl1_vol} global_{inv,wb,wbinv}")
def fence(x: Step) -> None:
    x.b.add(Fence())


@means("s_endpgm")
def end(x: Step) -> None:
    _stop(x, Status.ENDED)


@means("s_barrier s_barrier_wait")
def barrier(x: Step) -> None:
    """It waits for the others to wait, and not just to signal, as it may have to on a card."""
    if x.operands and x.operands[0].value != _WORKGROUP_BARRIER:
        raise UnsupportedError("it waits at a named barrier")
    _stop(x, Status.AT_BARRIER)


def _fail(x: Step, fault: Fault, address: Expr | int = 0) -> None:
    x.call(report_fault(), int(fault), address)
    _stop(x, Status.ENDED)


@means("s_trap s_sethalt")
def trap(x: Step) -> None:
    if x.name == "s_sethalt" or is_trap(x.instruction):
        _fail(x, Fault.TRAP)


# ---- Jumps ----


@means("s_branch")
def jump(x: Step) -> None:
    go_to(x.lifting, target_of(x.instruction))


@means("s_cbranch_{scc0,scc1,vccz,vccnz,execz,execnz}")
def branch(x: Step) -> None:
    x.settle()
    test = x.name.removeprefix("s_cbranch_")
    if test.startswith("scc"):
        is_set = x.registers.scc
    else:
        is_set = x.registers.mask(VCC if test.startswith("vcc") else EXEC).ne(0)
    taken = is_set if test.endswith(("1", "nz")) else ~is_set
    x.b.assign(BLOCK, taken.where(x.lifting.graph.numbers[target_of(x.instruction)], BLOCK))


@means("s_getpc_b64")
def get_place(x: Step) -> None:
    x.put(x.operands[0], x.b.local(header(Header.IMAGE) + x.instruction.end, hint="pc"))


@means("s_call_b64")
def call(x: Step) -> None:
    get_place(x)
    jump(x)


@means("s_setpc_b64 s_swappc_b64")
def computed_jump(x: Step) -> None:
    x.settle()
    address, graph = x.raw(x.operands[-1], uint64), x.lifting.graph
    number: Expr = word(-1)
    for offset in graph.computed:
        number = (address - header(Header.IMAGE)).eq(offset).where(graph.numbers[offset], number)
    x.b.assign(BLOCK, number)
    with x.b.if_(BLOCK.eq(-1)):
        _fail(x, Fault.JUMP, address)
    if x.name == "s_swappc_b64":
        get_place(x)


# ---- Modes and clocks ----


def _set_mode(x: Step, start: int, width: int, value: int) -> None:
    mask = (1 << width) - 1 << start
    x.lifting.mode = (x.lifting.mode & ~mask | value << start & mask) & 0xFF
    if x.lifting.mode & 15:
        raise UnsupportedError("floats can only be rounded to the nearest")


@means("s_round_mode s_denorm_mode")
def set_float_mode(x: Step) -> None:
    _set_mode(x, 4 * (x.name == "s_denorm_mode"), 4, x.operands[0].number)


@means("s_setreg{,_imm32}_b32")
def set_register(x: Step) -> None:
    register, start, width = hardware_field(x.operands[0].number)
    if register != _MODE_REGISTER or start + width > 8:
        raise UnsupportedError("of the hardware's registers, only the float modes can be set")
    if not isinstance(value := x.raw(x.operands[1]), Const):
        raise UnsupportedError("the mode that it sets is not a constant of its own block")
    _set_mode(x, start, width, int(value.value))


@means("s_getreg_b32")
def get_register(x: Step) -> None:
    register, start, width = hardware_field(x.operands[1].number)
    mask, place = (1 << width) - 1, _PLACES[x.architecture].get(register, ())
    if register == _MODE_REGISTER and start + width <= 8:
        value = word(x.lifting.mode >> start & mask)  # A constant, so that it can be set again.
    elif register in _CYCLE_REGISTERS and not x.is_cdna:
        value = resized(_tick(x) >> 32 * _CYCLE_REGISTERS.index(register), uint32) >> start & mask
    elif start in place and start + width - 1 in place:
        value = word(0)
    else:
        raise UnsupportedError("it reads neither a float mode, a clock nor a compute unit's number")
    x.put(x.operands[0], value)


def _tick(x: Step) -> Expr:
    """A wave's clock moves when it is read, so that a wait for some time ends."""
    x.b.store(HEADER, int(Header.CLOCK), header(Header.CLOCK) + 64)
    return x.b.local(header(Header.CLOCK), hint="time")


@means("s_mem{,real}time s_sendmsg_rtn_b{32,64}")
def read_clock(x: Step) -> None:
    to, *message = x.operands
    if message and message[0].kind is Kind.IMMEDIATE and message[0].value != _REAL_TIME_MESSAGE:
        raise UnsupportedError("it asks for something other than the time")
    x.put(to, resized(_tick(x), UNSIGNED[32 * to.count]))
