"""Bounds the memory that lazy values retain, where a loop extends one and never reads it.

    for batch in batches:
        total = total + loss(batch)  # Left lazy, this would keep every batch alive.

A lazy moving average would likewise hold every step's weights. So each time that memory use has
grown by `GROWTH_BYTES`, a new epoch begins, like a garbage collector's generation. A pending value
from an earlier epoch is examined on its first use in this one. If it alone keeps buffers from
several epochs alive, it is computed. A scalar that keeps any alive for as long is computed even
without a use, since a list of metrics is not read until the loop ends.
"""

from __future__ import annotations

from bisect import bisect
from collections import deque
from collections.abc import Container

from weftgrad.ir.index import hint, prod
from weftgrad.lazy.realize import compute, pending_graph
from weftgrad.lazy.record import Record, Unavailable, next_serial
from weftgrad.lazy.storage import Cell, Storage
from weftgrad.lazy.tracing import current
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import LOCK, Device
from weftgrad.support.weak import WeakSet

GROWTH_BYTES = 16 << 20
MOST_EPOCHS = 2
_LEAST_HELD_BYTES = 4096  # About what a scalar's pending records take anyway.


class _Backlog:
    """The epochs, and the scalars being watched.

    For speed, callers inline the tests of `next_poll` and `epoch_start` before `poll` and
    `examine`.
    """

    __slots__ = ("_epochs", "_examined", "_least_used", "_scalars", "epoch_start", "next_poll")

    def __init__(self) -> None:
        self.next_poll = self.epoch_start = self._least_used = 0
        self._epochs = deque[int](maxlen=64)  # The serials at which they began.
        self._examined: set[int] = set()  # Serials, in this epoch.
        self._scalars = WeakSet[Storage]()

    def watch(self, scalar: Storage) -> None:
        """Registers a scalar result, to be examined once it is old."""
        if not current.trace and not current.scopes:
            self._scalars.add(scalar)

    def poll(self) -> None:
        """Starts an epoch if memory use has grown. Due once `next_poll` bytes were allocated."""
        if current.trace or current.scopes:  # Nothing may be computed, or read by the JIT's watch.
            return
        self.next_poll = GlobalCounters.bytes_ever_allocated + GROWTH_BYTES // 8
        if (used := GlobalCounters.mem_used) > self._least_used + GROWTH_BYTES:
            self._epochs.append(now := next_serial())
            self.epoch_start, self._least_used, self._examined = now, used, set()
            self._examine_scalars()
        elif used < self._least_used:
            self._least_used = used

    def examine(self, cell: Cell) -> None:
        """Computes an operand from before `epoch_start`, if it retains too much."""
        value = cell.storage.value
        if value.buffer or value.serial in self._examined or current.trace or current.scopes:
            return
        with LOCK:
            order, held = self._search(value, self._examined)
            epochs = {bisect(self._epochs, x.serial) for x in held}
            if len(epochs) > MOST_EPOCHS and sum(map(_size, held)) > 2 * _size(value):
                _compute(cell.storage, order, held)
            else:
                self._examined.update(x.serial for x in order)

    def _examine_scalars(self) -> None:
        if len(self._epochs) <= MOST_EPOCHS:
            return
        with LOCK:
            old = [x for x in self._scalars if x.serial <= self._epochs[-1 - MOST_EPOCHS]]
            self._scalars.remove_all(old)
            for scalar in sorted(old, key=lambda x: x.serial):
                if scalar.value.buffer is None:
                    order, held = self._search(scalar.value, ())
                    if sum(map(_size, held)) > _LEAST_HELD_BYTES:
                        _compute(scalar, order, held)

    @staticmethod
    def _search(value: Record, known: Container[int]) -> tuple[list[Record], list[Record]]:
        """Its pending records, and the computed records that it reads and that no tensor holds."""
        order, ends = pending_graph([value], lambda x: bool(x.buffer) or x.serial in known)
        return order, [x for x in ends if x.buffer is not None and not x.is_current()]


def _compute(storage: Storage, order: list[Record], held: list[Record]) -> None:
    """Keeps the history, as a read would, unless it holds another tensor's overwritten values."""
    if not any(isinstance(x.op, Unavailable) for x in order):
        is_state = any(x.cell() not in (None, storage) for x in held)
        compute({storage.value: storage.device or Device.DEFAULT}, realize=is_state)


def _size(record: Record) -> int:
    return hint(prod(record.shape)) * record.dtype.itemsize


backlog = _Backlog()
