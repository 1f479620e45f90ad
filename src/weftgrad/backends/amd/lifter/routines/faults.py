"""Leaves a fault in the launch's record, for the host to raise."""

from __future__ import annotations

from functools import cache

from weftgrad.backends.amd.lifter.bits import long
from weftgrad.backends.amd.lifter.routines.table import SITE, Routine, number, value_of
from weftgrad.backends.amd.lifter.state import Fault, Header, LaunchWord, header, launch_address
from weftgrad.codegen.builder import Builder
from weftgrad.ir.expr import Expr
from weftgrad.ir.kernel.raw import CompareSwap, Poke


def record_fault(b: Builder, fault: Expr, address: Expr, lane: Expr | int = 0) -> None:
    """Unless there has been one already."""
    earlier = b.local(long(Fault.NONE), hint="earlier")
    b.add(CompareSwap(launch_address(LaunchWord.FAULT), earlier, fault))
    with b.if_(earlier.eq(Fault.NONE)):
        b.add(Poke(launch_address(LaunchWord.SITE), value_of(SITE)))
        b.add(Poke(launch_address(LaunchWord.ADDRESS), address))
        b.add(Poke(launch_address(LaunchWord.GROUP), header(Header.GROUP)))
        b.add(Poke(launch_address(LaunchWord.THREAD), header(Header.FIRST_THREAD) + lane))


@cache
def report_fault() -> Routine:
    fault, address = number("fault"), number("address")

    def write(b: Builder) -> None:
        record_fault(b, value_of(fault), value_of(address))

    return Routine("report_fault", (SITE, fault, address), write)
