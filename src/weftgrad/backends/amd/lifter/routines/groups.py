"""The kernel that the worker pool runs: each task is a workgroup, whose waves take turns.

The host has laid out one group as it starts. A task copies that, and fills in what differs.
"""

from __future__ import annotations

from functools import cache

from weftgrad.backends.amd.isa.instruction import TTMP
from weftgrad.backends.amd.lifter.routines.table import Routine, number, value_of
from weftgrad.backends.amd.lifter.state import HEADER, SCALARS, Fault, Header, LaunchWord, Status
from weftgrad.codegen.builder import Builder
from weftgrad.ir.dtype import uint8, uint32, uint64
from weftgrad.ir.expr import FALSE, TRUE, Expr, IndexValue, const
from weftgrad.ir.index import Size, Var
from weftgrad.ir.kernel.raw import AddressOf, CallKernel, Peek, Poke
from weftgrad.ir.kernel.statements import Buffer, Space

CODE = number("code")  # The lifted kernel, and the routines that it is given.
ROUTINES = number("routines")
LAUNCH, TEMPLATE, TEMPLATE_BYTES = map(number, ("launch", "template", "template_bytes"))
WAVES, WAVE_BYTES = number("waves"), number("wave_bytes")
GRID = tuple(map(number, ("grid_x", "grid_y")))
ID_REGISTERS = tuple(map(number, ("id_x", "id_y", "id_z")))  # Those that get the group's place.
HAS_Z = number("has_z")
VARIABLES: tuple[Var, ...] = (
    *(CODE, ROUTINES, LAUNCH, TEMPLATE, TEMPLATE_BYTES, WAVES, WAVE_BYTES),
    *(*GRID, *ID_REGISTERS, HAS_Z),
)
_ROOM = Buffer("room", uint8, 0, Space.SHARED)  # As large as the launch makes a thread's scratch.
_RELATIVE = Header.LDS, Header.SCRATCH, Header.WORK  # In the template, they count from its start.
LINE = 64  # Bytes that are copied at a time.


def _wave(index: Size) -> Expr:
    return AddressOf(_ROOM) + IndexValue.make(index, uint64) * value_of(WAVE_BYTES)


def _start(b: Builder, task: Expr) -> None:
    with b.loop(0, TEMPLATE_BYTES // LINE) as line:
        offset = IndexValue.make(line, uint64) * LINE
        b.add(Poke(AddressOf(_ROOM) + offset, Peek(value_of(TEMPLATE) + offset, uint64, LINE // 8)))
    width, height = map(value_of, GRID)
    row = task / width
    x, y, z = (
        b.local(n.cast(uint32))
        for n in (task - row * width, row - row / height * height, row / height)
    )
    with b.loop(0, WAVES) as index:
        wave = _wave(index)
        for field in _RELATIVE:
            b.add(Poke(wave + 8 * field, Peek(wave + 8 * field, uint64) + AddressOf(_ROOM)))
        b.add(Poke(wave + 8 * Header.GROUP, task))
        scalars = wave + HEADER.max_nbytes
        for register, place in zip(ID_REGISTERS, (x, y, z), strict=True):
            b.add(Poke(scalars + value_of(register) * 4, place))
        b.add(Poke(scalars + 4 * (TTMP + 9), x))  # RDNA4 has them only here.
        b.add(Poke(scalars + 4 * (TTMP + 7), y | z * value_of(HAS_Z).cast(uint32) << 16))


def _write(b: Builder) -> None:
    task = IndexValue.make(b.task(2**62), uint64)
    is_sound = Peek(value_of(LAUNCH) + 8 * LaunchWord.FAULT, uint64).eq(Fault.NONE)
    running, at_barrier = const(Status.RUNNING, uint64), const(Status.AT_BARRIER, uint64)
    goes_on = b.local(is_sound, hint="goes_on")
    with b.if_(goes_on):
        _start(b, task)
    with b.while_(goes_on & is_sound):
        b.assign(goes_on, FALSE)
        with b.loop(0, WAVES) as index, b.if_(Peek(wave := _wave(index), uint64).eq(running)):
            scalars = wave + HEADER.max_nbytes
            b.add(
                CallKernel(
                    "wave", value_of(CODE), (wave, scalars, scalars + SCALARS.max_nbytes, ROUTINES)
                )
            )
            b.assign(goes_on, goes_on | Peek(wave, uint64).eq(running))
        # If none can run, each has ended or has reached the barrier.
        with (
            b.if_(~goes_on),
            b.loop(0, WAVES) as index,
            b.if_(Peek(wave := _wave(index), uint64).eq(at_barrier)),
        ):
            b.add(Poke(wave, running))
            b.assign(goes_on, TRUE)


@cache
def run_group() -> Routine:
    return Routine("run_group", VARIABLES, _write, (_ROOM,))
