"""How a running wave lies in memory, as lifted code, routines and the launcher all see it.

A wave is a header, its scalar registers and its vector registers, in that order. The header leads
to the record of the launch, which all waves share.
"""

from __future__ import annotations

from enum import IntEnum, auto

from weftgrad.ir.dtype import uint32, uint64
from weftgrad.ir.expr import Expr
from weftgrad.ir.kernel.raw import Peek
from weftgrad.ir.kernel.statements import Buffer, Load


class Header(IntEnum):
    """The 64-bit words of a wave's header."""

    STATUS = 0
    BLOCK = auto()  # Where it goes on.
    LAUNCH = auto()  # The address of that record.
    IMAGE = auto()  # The address of the code object.
    LDS = auto()  # Its address, and its size.
    LDS_BYTES = auto()
    SCRATCH = auto()  # The address of the first lane's, and the size of each lane's.
    SCRATCH_BYTES = auto()
    WORK = auto()  # The address of memory for a routine's own use.
    GROUP = auto()  # Its place in the grid, with x running fastest.
    FIRST_THREAD = auto()
    CLOCK = auto()


class Status(IntEnum):
    RUNNING = 0
    AT_BARRIER = auto()
    ENDED = auto()


class LaunchWord(IntEnum):
    """The 64-bit words of a launch's record."""

    FAULT = 0  # The first one. Whatever it is, all waves then stop.
    SITE = auto()  # The offset of its instruction.
    ADDRESS = auto()
    GROUP = auto()
    THREAD = auto()
    RANGES = auto()  # How many follow. Each is its address, its size, and 1 if it is writable.


class Fault(IntEnum):
    NONE = 0
    STOPPED = auto()  # By the host.
    READ = auto()
    WRITE = auto()
    LDS = auto()
    SCRATCH = auto()
    UNALIGNED = auto()
    TRAP = auto()
    JUMP = auto()
    SWIZZLE = auto()
    UNEQUAL_HALVES = auto()


# The upper halves of the flat addresses of LDS and scratch. No process has memory there.
LDS_APERTURE, SCRATCH_APERTURE = 0xC000_0000, 0xD000_0000
WORK_BYTES = 32 << 10
SCC, SCRAP = 128, 130  # After the scalar registers: the condition code, and a pair for any use.
SPARES = 7  # Vector registers after the kernel's own, for what an instruction needs on its way.

HEADER = Buffer("wave", uint64, 16)
SCALARS = Buffer("s", uint32, 144)
VECTORS = Buffer("v", uint32, (512 + SPARES) * 64)  # At most. A register's lanes lie together.
ROUTINES = Buffer("routines", uint64, 4096)  # The addresses of those that the kernel calls.


def header(field: Header) -> Expr:
    return Load(HEADER, int(field))


def launch_address(field: int) -> Expr:
    return header(Header.LAUNCH) + 8 * field


def launch_word(field: int) -> Expr:
    return Peek(launch_address(field), uint64)
