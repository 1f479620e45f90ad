"""Hazard tracking: takes the bytes that each step touches, and gives the steps it must wait for."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from weftgrad.ir.index import high
from weftgrad.ir.plan import Access
from weftgrad.runtime.commands import Queue

# The latest step of each queue. To wait for one is to wait for all before it on its queue.
Latest = dict[Queue, int]


@dataclass(slots=True)
class _History:
    writer: Latest = field(default_factory=dict)  # At most one.
    readers: Latest = field(default_factory=dict)  # Since it wrote.


class _Region:
    """A region, cut into intervals of bytes that share a history. The last one has no end."""

    def __init__(self) -> None:
        self.starts, self.histories = [0], [_History()]

    def intervals(self, access: Access) -> slice:
        first = self._cut(access.offset)
        return slice(first, self._cut(access.offset + high(access.nbytes)))

    def _cut(self, at: int) -> int:
        """The number of the interval that starts here. Both sides of a new cut keep the history."""
        i = bisect_right(self.starts, at)
        if self.starts[i - 1] == at:
            return i - 1
        old = self.histories[i - 1]
        self.starts.insert(i, at)
        self.histories.insert(i, _History(old.writer, dict(old.readers)))
        return i


class Tracker:
    """A read waits for the last write of its bytes. A write also waits for the reads since."""

    def __init__(self) -> None:
        self._regions: defaultdict[int, _Region] = defaultdict(_Region)

    def add(self, queue: Queue, number: int, accesses: Sequence[Access]) -> Latest:
        """Records a step, whose number is the highest so far, and gives what it waits for."""
        accesses = [access for access in accesses if access.nbytes != 0]
        needs: Latest = {}
        # All is looked up before anything changes, so a step whose arguments alias skips itself.
        for access in accesses:
            region = self._regions[access.region]
            for history in region.histories[region.intervals(access)]:
                _keep_latest(needs, history.writer)
                if access.written:
                    _keep_latest(needs, history.readers)
        for access in accesses:
            region = self._regions[access.region]
            intervals = region.intervals(access)
            if access.written:
                region.starts[intervals] = [access.offset]
                region.histories[intervals] = [_History({queue: number})]
            else:
                for history in region.histories[intervals]:
                    history.readers[queue] = number
        return needs


def _keep_latest(latest: Latest, others: Latest) -> None:
    for queue, number in others.items():
        if number > latest.get(queue, -1):
            latest[queue] = number
