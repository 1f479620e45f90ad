"""Loads, stores and atomics of a wave. Every address is checked before it is used.

A lane's address must lie in a window: one of the launch's ranges, the group's LDS or the lane's own
scratch. The window is looked up for the first lane, and again only when a lane falls outside it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from weftgrad.backends.amd.lifter.bits import bit, halves, joined, long, smaller
from weftgrad.backends.amd.lifter.routines.atomics import ATOMICS
from weftgrad.backends.amd.lifter.routines.faults import record_fault
from weftgrad.backends.amd.lifter.routines.table import SITE, Routine, number, register, value_of
from weftgrad.backends.amd.lifter.state import (
    LDS_APERTURE,
    SCRATCH_APERTURE,
    VECTORS,
    Fault,
    Header,
    LaunchWord,
    header,
    launch_address,
    launch_word,
)
from weftgrad.codegen.builder import Builder
from weftgrad.ir.dtype import UNSIGNED, uint32, uint64
from weftgrad.ir.expr import FALSE, TRUE, Expr, IndexValue
from weftgrad.ir.index import Lane, Lookup, Size
from weftgrad.ir.kernel.raw import CompareSwap, LaneBits, Peek, Poke
from weftgrad.ir.kernel.statements import Load

MASK, BASE = number("mask"), number("base")  # The lanes that take part, and what each adds to.
ADDRESS, DATA, SECOND, RESULT = map(register, ("address", "data", "second", "result"))
_MOST_RANGES = 2**31


@dataclass(frozen=True)
class Access:
    wave: int
    space: str  # "global", "lds", "scratch", or "flat" for any of them.
    is_wide: bool  # A lane's own part of the address has 64 bits, and not 32.
    nbytes: int

    def __str__(self) -> str:
        return f"{self.space}{'64' * self.is_wide}_b{8 * self.nbytes}_wave{self.wave}"

    def held(self, first: Size, lane: Size, is_wide: bool = False) -> Expr:
        low, high = (Load(VECTORS, (first + i) * self.wave + lane) for i in range(2))
        return joined(low, high) if is_wide else low

    def address(self, lane: Size) -> Expr:
        own = self.held(ADDRESS, lane, self.is_wide)
        if self.space in ("lds", "scratch"):
            return (own + value_of(BASE).cast(uint32)).cast(uint64)
        return own.cast(uint64) + value_of(BASE)


class _Window:
    """An access may start at the `room` addresses from `start` on."""

    def __init__(self, b: Builder, space: str, nbytes: int, writes: bool, slack: int = 1) -> None:
        """The end of a range counts as rounded up to a multiple of `slack`."""
        self.b, self.space, self.nbytes, self.writes, self.slack = b, space, nbytes, writes, slack
        self.start, self.room, self.host, self.stride = (
            b.local(long(0), hint=hint) for hint in ("start", "room", "host", "stride")
        )

    def has(self, address: Expr) -> Expr:
        return address - self.start < self.room

    def on_host(self, address: Expr, lane: Expr | int) -> Expr:
        place = address + (self.host - self.start)
        return place + self.stride * lane if self.space in ("scratch", "flat") else place

    def _become(self, start: Expr, size: Expr, host: Expr, stride: Expr | int = 0) -> None:
        self.b.assign(self.start, start)
        self.b.assign(self.room, (size < self.nbytes).where(0, size - (self.nbytes - 1)))
        self.b.assign(self.host, host)
        self.b.assign(self.stride, start.like(stride))

    def _is_in(self, space: str, aperture: int, address: Expr) -> Expr:
        return (
            (address >> 32).eq(aperture) if self.space == "flat" else TRUE.like(self.space == space)
        )

    def move_to(self, address: Expr) -> None:
        b, is_flat = self.b, self.space == "flat"
        with b.if_(self._is_in("lds", LDS_APERTURE, address)):
            start = long(is_flat * LDS_APERTURE << 32)
            self._become(start, header(Header.LDS_BYTES), header(Header.LDS))
        with b.else_():
            with b.if_(self._is_in("scratch", SCRATCH_APERTURE, address)):
                start, size = long(is_flat * SCRATCH_APERTURE << 32), header(Header.SCRATCH_BYTES)
                self._become(start, size, header(Header.SCRATCH), size)
            with b.else_(), b.loop(0, Lookup(launch_word(LaunchWord.RANGES), _MOST_RANGES)) as i:
                entry = launch_address(LaunchWord.RANGES + 1) + IndexValue.make(24 * i, uint64)
                start, size, is_writable = (Peek(entry + 8 * n, uint64) for n in range(3))
                if self.slack > 1:
                    size = (start + size + (self.slack - 1) & -self.slack) - start
                self._become(start, size * is_writable if self.writes else size, start)
                with b.if_(self.has(address)):
                    b.break_()

    def fault(self, address: Expr) -> Expr:
        other = long(Fault.WRITE if self.writes else Fault.READ)
        other = self._is_in("scratch", SCRATCH_APERTURE, address).where(Fault.SCRATCH, other)
        return self._is_in("lds", LDS_APERTURE, address).where(Fault.LDS, other)


def _lanes_left() -> Expr:
    """After a fault, values are no longer to be trusted, so nothing more is written."""
    return launch_word(LaunchWord.FAULT).eq(Fault.NONE).where(value_of(MASK), 0)


@contextmanager
def _each_lane(
    b: Builder, access: Access, window: _Window, mask: Expr, alignment: int = 1
) -> Iterator[tuple[Size, Expr]]:
    """Gives a lane that is on, and where its access lies in the host's memory."""
    with b.if_(mask.ne(0)), b.loop(0, access.wave, "lane") as lane:
        own = IndexValue.make(lane, uint64)
        with b.if_(bit(mask, own)):
            address = b.local(access.address(lane), hint="address")
            with b.if_(~window.has(address)):
                window.move_to(address)
                with b.if_(~window.has(address)):
                    record_fault(b, window.fault(address), address, own)
                    b.break_()
            if alignment > 1:
                with b.if_((address & alignment - 1).ne(0)):
                    record_fault(b, long(Fault.UNALIGNED), address, own)
                    b.break_()
            yield lane, b.local(window.on_host(address, own), hint="host")


def _move(
    b: Builder, access: Access, writes: bool, lanes: Size, host: Expr, count: int = 0
) -> None:
    """Between memory and one lane's registers, or those of `count` lanes with data in a row."""
    dtype = UNSIGNED[min(8 * access.nbytes, 32)]
    for i in range(-(-access.nbytes // 4)):
        place = (DATA + i) * access.wave + lanes
        if writes:
            b.add(Poke(host + 4 * i, Load(VECTORS, place).cast(dtype)))
        else:
            b.store(VECTORS, place, Peek(host + 4 * i, dtype, count).cast(uint32))


def _all_in_window(b: Builder, access: Access, window: _Window) -> Expr:
    """Whether each lane is in the window of the first. Their low words are compared as vectors."""
    address, first = access.address(0), access.held(ADDRESS, 0).cast(uint64)
    window.move_to(address)
    before = address - window.start
    least = first - smaller(before, first)
    span = smaller(first + (window.room - before), 2**32 - 1) - least
    lanes = Lane(access.wave)
    is_inside = access.held(ADDRESS, lanes) - least.cast(uint32) < span.cast(uint32)
    if access.is_wide:
        is_inside &= access.held(ADDRESS + 1, lanes).eq(access.held(ADDRESS + 1, 0))
    return window.has(address) & LaneBits(~is_inside).eq(0)


def _move_unchecked(b: Builder, access: Access, window: _Window) -> None:
    width = b.target.lanes(uint32)
    origin = b.local(access.address(0) - access.held(ADDRESS, 0).cast(uint64), hint="origin")

    def host(lane: Size) -> Expr:
        address = origin + access.held(ADDRESS, lane).cast(uint64)
        return window.on_host(address, IndexValue.make(lane, uint64))

    with b.loop(0, access.wave // width, "part") as part:
        first, lanes = part * width, part * width + Lane(width)
        is_in_a_row: Expr = FALSE
        if access.nbytes <= 4 and access.space in ("global", "lds"):
            steps = access.held(ADDRESS, lanes) - access.held(ADDRESS, first)
            is_in_a_row = LaneBits(steps.ne(IndexValue(Lane(width) * access.nbytes, uint32))).eq(0)
        with b.if_(is_in_a_row):
            _move(b, access, window.writes, lanes, b.local(host(first)), width)
        with b.else_():
            for lane in range(width):
                _move(b, access, window.writes, first + lane, b.local(host(first + lane)))


@cache
def transfer(access: Access, writes: bool) -> Routine:
    """Data of less than 32 bits is the low part of its register, and a load clears the rest."""

    def write(b: Builder) -> None:
        # A compiler may read three bytes, or seven, as whole words.
        slack = 4 if access.nbytes >= 4 and not writes else 1
        window = _Window(b, access.space, access.nbytes, writes, slack)
        mask = b.local(_lanes_left(), hint="mask")
        with b.if_(mask.eq(2**access.wave - 1)), b.if_(_all_in_window(b, access, window)):
            _move_unchecked(b, access, window)
            b.assign(mask, long(0))
        with _each_lane(b, access, window, mask) as (lane, host):
            _move(b, access, writes, lane, host)

    name = f"{'store' if writes else 'load'}_{access}"
    return Routine(name, (SITE, MASK, ADDRESS, BASE, DATA), write)


@cache
def atomic(access: Access, operation: str) -> Routine:
    update: Callable[..., Expr] = ATOMICS[operation]

    def write(b: Builder) -> None:
        window, is_wide = _Window(b, access.space, access.nbytes, writes=True), access.nbytes == 8
        mask = b.local(_lanes_left(), hint="mask")
        with _each_lane(b, access, window, mask, access.nbytes) as (lane, host):
            seen = b.local(Peek(host, UNSIGNED[8 * access.nbytes]), hint="seen")
            with b.while_(TRUE):
                old = b.local(seen, hint="old")
                new = update(old, *(access.held(first, lane, is_wide) for first in (DATA, SECOND)))
                b.add(CompareSwap(host, seen, new))
                with b.if_(seen.eq(old)):
                    b.break_()
            for i, part in enumerate(halves(seen) if is_wide else (seen,)):
                b.store(VECTORS, (RESULT + i) * access.wave + lane, part)

    variables = SITE, MASK, ADDRESS, BASE, DATA, SECOND, RESULT
    return Routine(f"atomic_{operation}_{access}", variables, write)


@cache
def load_scalars(nbytes: int, wave: int) -> Routine:
    """Into the first lanes of a vector register, from where lifted code takes them.

    Compilers widen a scalar load as far as its alignment makes safe, so a little slack is allowed.
    """

    def write(b: Builder) -> None:
        window, address = _Window(b, "global", nbytes, writes=False, slack=16), value_of(BASE)
        count, dtype = -(-nbytes // 4), UNSIGNED[min(8 * nbytes, 32)]
        window.move_to(address)
        with b.if_(window.has(address)):
            for i in range(count):
                b.store(VECTORS, DATA * wave + i, Peek(address + 4 * i, dtype).cast(uint32))
        with b.else_():
            record_fault(b, long(Fault.READ), address)

    return Routine(f"load_scalar_b{8 * nbytes}_wave{wave}", (SITE, BASE, DATA), write)
