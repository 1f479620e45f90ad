"""Lays out a workgroup as it starts, runs a grid of them on the worker pool, and raises a fault."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weftgrad.backends.amd.isa.decoder import decode
from weftgrad.backends.amd.isa.disassembler import text_of
from weftgrad.backends.amd.isa.instruction import EXEC, TTMP
from weftgrad.backends.amd.lifter.elf import aligned_zeros
from weftgrad.backends.amd.lifter.flow import Program
from weftgrad.backends.amd.lifter.native import Native, address_of, compile_program
from weftgrad.backends.amd.lifter.routines.groups import LINE, run_group
from weftgrad.backends.amd.lifter.state import (
    HEADER,
    SCALARS,
    SCRAP,
    WORK_BYTES,
    Fault,
    Header,
    LaunchWord,
)
from weftgrad.backends.cpu.pool import pool_of
from weftgrad.backends.cpu.processor import thread_count
from weftgrad.errors import KernelError, ShapeError
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.waiting import wait_until

Extents = tuple[int, int, int]
MOST_THREADS, MOST_LDS_BYTES, MOST_SCRATCH_BYTES = 1024, 64 << 10, 256 << 10
_GROUP_IDS, _GROUP_INFO, _THREAD_IDS = 7, 10, 11  # Bits of RSRC2.
_CAUSES = {
    Fault.READ: "reads {address:#x}, outside the buffers that it was given",
    Fault.WRITE: "writes {address:#x}, outside the buffers that it may write",
    Fault.LDS: "reaches byte {low:,} of LDS, of which there are {start.lds_bytes:,}",
    Fault.SCRATCH: "reaches byte {low:,} of scratch, of which a lane has {start.scratch_bytes:,}",
    Fault.UNALIGNED: "is an atomic at {address:#x}, which is not a multiple of its size",
    Fault.TRAP: "is a trap: an assertion has failed, or the kernel has aborted",
    Fault.JUMP: "jumps to {address:#x}, where no function starts and no call returns",
    Fault.SWIZZLE: "has a descriptor that swizzles or adds the lane, which the lifter cannot do",
    Fault.UNEQUAL_HALVES: "has an A or B that is not the same in each row of 16 lanes",
}


class Range(NamedTuple):
    """Memory that a kernel may use."""

    address: int
    nbytes: int
    is_writable: bool
    name: str


@dataclass(frozen=True)
class Start:
    rsrc2: int  # Says how many user registers there are, and which ids follow them.
    user_registers: Sequence[int]
    lds_bytes: int
    scratch_bytes: int
    image: int  # The address of the code.


def check_sizes(
    name: str, grid: Extents, block: Extents, lds_bytes: int, scratch_bytes: int
) -> None:
    if not 1 <= math.prod(block) <= MOST_THREADS:
        raise ShapeError(f"a block has from 1 to {MOST_THREADS} threads, and not {block}")
    if grid[0] * block[0] >= 2**32 or max(grid[1:]) >= 2**16:
        limits = "under 2**32 threads in x, and under 2**16 groups in y and in z"
        raise ShapeError(f"a grid has {limits}, and not {grid} groups of {block}")
    for what, size, most in (
        ("LDS", lds_bytes, MOST_LDS_BYTES),
        ("scratch for each lane", scratch_bytes, MOST_SCRATCH_BYTES),
    ):
        if not 0 <= size <= most:
            raise ShapeError(f"{name} asks for {size:,} bytes of {what}, and a card has {most:,}")


class _Group:
    """The waves, then LDS. Work memory and scratch follow, and are not part of the template."""

    def __init__(self, program: Program, native: Native, start: Start, block: Extents) -> None:
        self.threads, self.wave = math.prod(block), program.wave
        self.waves = -(-self.threads // self.wave)
        self.wave_bytes = HEADER.max_nbytes + SCALARS.max_nbytes + 4 * self.wave * native.registers
        lds = self.waves * self.wave_bytes
        self.template = aligned_zeros(work := lds + start.lds_bytes + -start.lds_bytes % LINE)
        self.template[lds:] = 0xFF  # What is read before it is written shows as NaN or -1.
        self.nbytes = work + WORK_BYTES + self.waves * self.wave * start.scratch_bytes
        self.nbytes += -self.nbytes % LINE

        waves = self.template[:lds].reshape(self.waves, -1)
        self.headers = waves[:, : HEADER.max_nbytes].view(np.uint64)
        first_threads = np.arange(self.waves) * self.wave
        fields: dict[Header, int | np.ndarray] = {
            Header.IMAGE: start.image,
            Header.LDS: lds,
            Header.LDS_BYTES: start.lds_bytes,
            Header.WORK: work,
            Header.SCRATCH: work + WORK_BYTES + first_threads * start.scratch_bytes,
            Header.SCRATCH_BYTES: start.scratch_bytes,
            Header.FIRST_THREAD: first_threads,
        }
        for field, value in fields.items():
            self.headers[:, field] = value
        registers = waves[:, HEADER.max_nbytes :].view(np.uint32)
        self.id_registers = self._set_scalars(registers, start)
        registers[:, SCALARS.size :][:, : self.wave] = self._thread_ids(start.rsrc2, block)

    def _set_scalars(self, scalars: np.ndarray, start: Start) -> list[int]:
        scalars[:, : len(start.user_registers)] = start.user_registers
        following, ids, numbers = start.rsrc2 >> 1 & 31, [], np.arange(self.waves)
        for axis in range(3):
            is_wanted = start.rsrc2 >> _GROUP_IDS + axis & 1
            ids.append(following if is_wanted else SCRAP)
            following += is_wanted
        if start.rsrc2 >> _GROUP_INFO & 1:
            scalars[:, following] = (numbers == 0) << 31 | numbers << 20 | self.waves
        scalars[:, TTMP + 8] = numbers << 25
        for number in range(self.waves):
            mask = (1 << min(self.wave, self.threads - number * self.wave)) - 1
            scalars[number, EXEC : EXEC + 2] = mask & 0xFFFF_FFFF, mask >> 32
        return ids

    def _thread_ids(self, rsrc2: int, block: Extents) -> np.ndarray:
        thread, last_axis = np.arange(self.waves * self.wave), rsrc2 >> _THREAD_IDS & 3
        y, z = thread // block[0] % block[1], thread // (block[0] * block[1])
        ids: np.ndarray = thread % block[0] | y * (last_axis > 0) << 10 | z * (last_axis > 1) << 20
        return ids.reshape(self.waves, self.wave)


def prepare(program: Program) -> None:
    """Compiles and starts all that a first launch would."""
    with LOCK:
        compile_program(program)
        address_of(run_group())
        pool_of(thread_count())


def launch(
    program: Program, start: Start, grid: Extents, block: Extents, ranges: Sequence[Range]
) -> None:
    check_sizes(program.name, grid, block, start.lds_bytes, start.scratch_bytes)
    with LOCK:
        native = compile_program(program)
        group = _Group(program, native, start, block)
        facts = [number for given in ranges for number in given[:3]]
        record = np.array([0] * LaunchWord.RANGES + [len(ranges), *facts], np.uint64)
        group.headers[:, Header.LAUNCH] = record.ctypes.data
        arguments = (
            *(native.address, native.routines.ctypes.data, record.ctypes.data),
            *(group.template.ctypes.data, group.template.nbytes, group.waves, group.wave_bytes),
            *(*grid[:2], *group.id_registers, int(group.id_registers[2] != SCRAP)),
        )
        if 0 not in grid:
            _run(program.name, math.prod(grid), arguments, group.nbytes, record)
    if record[LaunchWord.FAULT]:
        raise KernelError(_describe(program, start, grid, block, ranges, record.tolist()))


def _run(name: str, groups: int, arguments: Sequence[int], nbytes: int, record: np.ndarray) -> None:
    """In another thread, so that Ctrl-C and the time-out can stop a kernel that never ends."""
    pool, room = pool_of(thread_count()), aligned_zeros(nbytes * thread_count())
    job = address_of(run_group()), groups, arguments, room.ctypes.data, nbytes
    # Thread.is_alive will not do: it is false once Ctrl-C has interrupted a join.
    running, ended = threading.Lock(), threading.Event()

    def work() -> None:
        with running:
            if not record[LaunchWord.FAULT]:
                pool.run(*job)
        ended.set()

    try:
        threading.Thread(target=work, name="weftgrad-lifted").start()
        wait_until(lambda: ended.wait(0.1), lambda: f"{name} has not ended")
    except BaseException:
        record[LaunchWord.FAULT] = Fault.STOPPED
        while running.locked():  # Its memory must not be freed before.
            with suppress(KeyboardInterrupt):
                ended.wait(0.1)
        raise


def _describe(
    program: Program,
    start: Start,
    grid: Extents,
    block: Extents,
    ranges: Sequence[Range],
    record: list[int],
) -> str:
    fault, site, address = (
        Fault(record[LaunchWord.FAULT]),
        record[LaunchWord.SITE],
        record[LaunchWord.ADDRESS],
    )
    instruction = decode(program.code, site, program.architecture, program.wave)
    cause = _CAUSES[fault].format(address=address, low=address & 0xFFFF_FFFF, start=start)
    if fault in (Fault.READ, Fault.WRITE) and ranges:
        near = min(ranges, key=lambda r: max(r.address - address, address - r.address - r.nbytes))
        if abs(address - near.address) < near.nbytes + (1 << 20):
            only = ", and is read-only" * (fault is Fault.WRITE and not near.is_writable)
            cause += (
                f": byte {address - near.address:,} of {near.name}, which has {near.nbytes:,}{only}"
            )
    thread, group = (
        tuple(map(int, np.unravel_index(record[field], extents, order="F")))
        for field, extents in ((LaunchWord.THREAD, block), (LaunchWord.GROUP, grid))
    )
    text = text_of(instruction, program.architecture)
    return f"in {program.name}, thread {thread} of group {group}: `{text}` at {site:#x} {cause}"
