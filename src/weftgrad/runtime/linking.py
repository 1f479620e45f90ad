"""Relocations, with which a back end encodes a batch once and runs it on any buffers and sizes.

Each number in an encoding that may change between runs is a Word: an entry of a table, plus a
constant. A run fills in the table, and one loop patches all words from it. So a link holds no
buffer.
"""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.ir.index import Index
from weftgrad.ir.plan import SHARD, Access, Execute
from weftgrad.runtime.commands import TIMELINE, Counter
from weftgrad.runtime.program import Program

Word = tuple[int, int]
# A queue's counter has its device's timeline in the upper bits, so it never needs resetting.
BATCH_SHIFT = 32


class Table:
    """The relocation table's layout: 0, the regions' addresses, variables, symbolic task counts."""

    def __init__(self, programs: Sequence[Program], devices: Sequence[str], variables: int) -> None:
        self.programs, self.devices = programs, devices  # The device of each region.
        self._first_variable = 1 + len(devices)
        self.size = self._first_variable + variables
        self._tasks: list[Word] = []
        for program in programs:
            tasks = program.tasks
            self._tasks.append((self.size, 0) if isinstance(tasks, Index) else (0, tasks))
            self.size += isinstance(tasks, Index)

    def address(self, access: Access) -> Word:
        return 1 + access.region, access.offset

    def launch(self, step: Execute) -> list[Word]:
        """A kernel launch: its number of tasks, then its arguments."""
        first = self._first_variable
        numbers = [(0, step.shard) if i == SHARD else (first + i, 0) for i in step.variables]
        return [self._tasks[step.kernel], *map(self.address, step.accesses), *numbers]

    def value(self, counter: Counter, value: int, devices: Sequence[str]) -> Word:
        """For a back end that adds two entries for each device: its timeline, and that shifted."""
        return self.size + 2 * devices.index(counter.device) + (counter.kind != TIMELINE), value


def patched(words: Sequence[Word], entries: Sequence[int]) -> list[int]:
    return [entries[entry] + constant for entry, constant in words]
