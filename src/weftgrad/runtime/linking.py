"""Relocations, with which a back end encodes a batch once and runs it on any buffers and sizes.

Each number in an encoding that may change between runs is a Word: an entry of a table, plus a
constant. A run fills in the table, and one loop patches all words from it. So a link holds no
buffer.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from weftgrad.ir.index import Index, Size
from weftgrad.ir.plan import SHARD, Access, Execute
from weftgrad.runtime.commands import TIMELINE, Counter
from weftgrad.runtime.program import Program

Word = tuple[int, int]
# A queue's counter has its device's timeline in the upper bits, so it never needs resetting.
BATCH_SHIFT = 32


class Table:
    """The relocation table's layout: 0, regions' addresses, variables, `state`, symbolic sizes.

    A plan with loops or branches keeps in `state` all that a run needs to go on after a pause.
    """

    def __init__(
        self,
        programs: Sequence[Program],
        devices: Sequence[str],
        variables: int,
        sizes: Iterable[Size] = (),
        counters: int = 0,
    ) -> None:
        """`devices` has each region's. `sizes` are those to have words for, besides task counts."""
        self.programs, self.devices = programs, devices
        self._first_variable = 1 + len(devices)
        wanted = dict.fromkeys([*(program.tasks for program in programs), *sizes])
        symbolic = [size for size in wanted if isinstance(size, Index)]
        first, self._counters = self._first_variable + variables, counters
        self.state = range(first, first + (2 * counters + 2 if counters else 0))
        # How many segments to skip after this one, and where in this one to go on. Usually 0.
        self.jump, self.resume = self.state[-2:] or (0, 0)
        self.sizes = {x: i for i, x in enumerate(symbolic, self.state.stop)}
        self.size = self.state.stop + len(symbolic)

    def counter(self, number: int) -> int:
        """The entry of a Repeat's counter."""
        return self.state[number]

    def tally(self, number: int) -> int:
        """The entry that says how often a Repeat's steps have run in all."""
        return self.state[self._counters + number]

    def word(self, size: Size) -> Word:
        return (0, size) if isinstance(size, int) else (self.sizes[size], 0)

    def address(self, access: Access) -> Word:
        return 1 + access.region, access.offset

    def launch(self, step: Execute) -> list[Word]:
        """A kernel launch: its number of tasks, then its arguments."""
        first = self._first_variable
        numbers = [(0, step.shard) if i == SHARD else (first + i, 0) for i in step.variables]
        program = self.programs[step.kernel]
        numbers += map(self.word, program.numbers)
        return [self.word(program.tasks), *map(self.address, step.accesses), *numbers]

    def value(self, counter: Counter, value: int, devices: Sequence[str]) -> Word:
        """For a back end that adds two entries for each device: its timeline, and that shifted."""
        return self.size + 2 * devices.index(counter.device) + (counter.kind != TIMELINE), value


def patched(words: Sequence[Word], entries: Sequence[int]) -> list[int]:
    return [entries[entry] + constant for entry, constant in words]
