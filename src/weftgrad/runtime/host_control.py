"""Drives a loop or a branch from the host, for devices whose queues cannot jump.

The body's batches are linked once, like any others, and are submitted for each iteration with
another counter in the relocation table. Only a flag makes the host wait for the device.
"""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.ir.plan import End, Repeat, Step, Swap
from weftgrad.runtime.backend import Link
from weftgrad.runtime.commands import Batch
from weftgrad.runtime.device import Device
from weftgrad.runtime.linking import Table, patched


def control_links(work: Sequence[Batch | Step], table: Table) -> dict[int, Link]:
    """A link for each control step that the scheduler has left to the host, by its position."""
    links, opened = dict[int, Link](), []
    for at, item in enumerate(work):
        if isinstance(item, Repeat):
            opened.append((at, item))
        elif isinstance(item, End):
            start, repeat = opened.pop()
            links[start] = _Test(repeat, table, False, at - start)
            links[at] = _Test(repeat, table, True, at - start)
        elif isinstance(item, Swap):
            links[at] = _Swapping(item, table)
    return links


class _OnTheTable:
    """A Link that changes only the relocation table."""

    def reserve(self) -> None:
        pass

    def timestamps(self) -> list[float]:
        return []


class _Swapping(_OnTheTable):
    def __init__(self, swap: Swap, table: Table) -> None:
        self._first, self._second = (table.address(access)[0] for access in swap.accesses)

    def submit(self, entries: list[int]) -> None:
        entries[self._first], entries[self._second] = entries[self._second], entries[self._first]


class _Test(_OnTheTable):
    """A Repeat or its End. It leaves in the table where the run goes on."""

    def __init__(self, repeat: Repeat, table: Table, is_end: bool, distance: int) -> None:
        """The End is `distance` segments after the Repeat."""
        self._repeat, self._table, self._is_end, self._distance = repeat, table, is_end, distance
        self._flag = memoryview(bytearray(1))

    def submit(self, entries: list[int]) -> None:
        table, counter = self._table, self._table.counter(self._repeat.counter)
        entries[counter] = entries[counter] + 1 if self._is_end else 0
        if self._passes(entries, entries[counter]):
            entries[table.tally(self._repeat.counter)] += 1
            entries[table.jump] = -self._distance * self._is_end
        else:
            entries[table.jump] = self._distance * (not self._is_end)

    def _passes(self, entries: list[int], count: int) -> bool:
        repeat, table = self._repeat, self._table
        if repeat.trips is not None and count >= patched([table.word(repeat.trips)], entries)[0]:
            return False
        for address in patched([*map(table.address, repeat.accesses)], entries):
            Device[repeat.device].allocator.raw.download(source=address, to=self._flag)
            return bool(self._flag[0]) == repeat.wanted
        return True
