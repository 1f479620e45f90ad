"""Computes what a loop keeps adding to and never reads, before that fills the memory.

A lazy moving average holds every step's weights, and a lazy sum of losses every batch. So each time
that memory use has grown, a new epoch begins. In it, an older pending value is examined when it is
first used. If it alone keeps buffers from several epochs alive, it is computed.
"""

from __future__ import annotations

from bisect import bisect
from collections import deque

from weftgrad.ir.index import high, prod
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import LOCK, Device
from weftgrad.tensor.realize import compute, pending_graph
from weftgrad.tensor.record import Record, Unavailable, next_serial
from weftgrad.tensor.storage import Cell
from weftgrad.tensor.tracing import current

GROWTH_BYTES = 16 << 20
MOST_EPOCHS = 2


class _Backlog:
    """To stay quick, operations make the first tests of `poll` and `examine` themselves."""

    __slots__ = ("_epochs", "_examined", "_least_used", "epoch_start", "next_poll")

    def __init__(self) -> None:
        self.next_poll = self.epoch_start = self._least_used = 0
        self._epochs = deque[int](maxlen=64)  # The serials at which they began.
        self._examined: set[int] = set()  # Serials, in this epoch.

    def poll(self) -> None:
        """Due when `next_poll` bytes have been allocated."""
        if current.trace:  # The JIT would take the counters for something that the function reads.
            return
        self.next_poll = GlobalCounters.bytes_ever_allocated + GROWTH_BYTES // 8
        if (used := GlobalCounters.mem_used) > self._least_used + GROWTH_BYTES:
            self._epochs.append(now := next_serial())
            self.epoch_start, self._least_used, self._examined = now, used, set()
        elif used < self._least_used:
            self._least_used = used

    def examine(self, cell: Cell) -> None:
        """For an operand whose value is older than `epoch_start`."""
        storage, examined = cell.storage, self._examined
        value = storage.value
        if value.buffer is not None or value.serial in examined or current.trace or current.scopes:
            return
        with LOCK:
            order, ends = pending_graph([value], lambda x: bool(x.buffer) or x.serial in examined)
            held = [x for x in ends if x.buffer is not None and not x.is_current()]
            epochs = {bisect(self._epochs, x.serial) for x in held}
            is_worth_it = len(epochs) > MOST_EPOCHS and sum(map(_size, held)) > 2 * _size(value)
            if not is_worth_it or any(isinstance(x.op, Unavailable) for x in order):
                examined.update(x.serial for x in order)
                return
            # As a read would, it keeps its history, unless that is of values since overwritten.
            is_state = any(x.cell() not in (None, storage) for x in held)
            compute({value: storage.device or Device.DEFAULT}, realize=is_state)


def _size(record: Record) -> int:
    return high(prod(record.shape)) * record.dtype.itemsize


backlog = _Backlog()
