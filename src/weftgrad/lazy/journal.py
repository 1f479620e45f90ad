"""Transactions over in-place writes: an undo log, and rollback on error.

A write only binds a Storage to a new record, so undoing it is binding the old record again.

    with undone_on(Exception, optimizer):
        weight.assign(new)
        raise ValueError  # The weight, and the optimiser's attributes, are as they were.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from weftgrad.lazy.record import Record, next_serial
from weftgrad.lazy.storage import Storage, journals
from weftgrad.lazy.tracing import current
from weftgrad.runtime.interrupts import Uninterrupted


class Journal:
    """An undo log. As a `with` block, it notes what this thread overwrites in older tensors."""

    def __init__(self) -> None:
        self.start = next_serial()
        self.written: dict[Storage, Record] = {}
        self._released: dict[Storage, weakref.ref[Record]] = {}

    def __enter__(self) -> Journal:
        journals.open += (self,)
        return self

    def __exit__(self, *_: object) -> None:
        journals.open = journals.open[:-1]

    def release(self) -> None:
        """Holds the old values only weakly, so that their buffers can be donated to a run.

        Until a run starts, the new values keep them alive, and `undo` still works.
        """
        self._released = {storage: weakref.ref(old) for storage, old in self.written.items()}
        self.written = {}

    def undo(self) -> bool:
        """Puts the old values back. Gives False, and changes nothing, if a run has consumed any."""
        for storage, reference in self._released.items():
            if (old := reference()) is None or storage.value.buffer is not None:
                return False
            self.written[storage] = old
        for storage, old in self.written.items():
            storage.set(old, provisional=True)
            if current.trace and current.trace.written.get(storage) is old:
                del current.trace.written[storage]
        return True


@contextmanager
def undone_on(errors: type[BaseException], *owners: object) -> Iterator[Journal]:
    """On one of `errors`, rolls back tensor writes, and the `owners`' attributes and lists."""
    before = [(vars(owner), dict(vars(owner))) for owner in owners]
    lists = [(x, list(x)) for _, old in before for x in old.values() if isinstance(x, list)]
    with Journal() as journal:
        try:
            yield journal
        except errors:
            with Uninterrupted():
                if journal.undo():
                    for attributes, old in before:
                        attributes.clear()
                        attributes.update(old)
                    for changed, items in lists:
                        changed[:] = items
            raise
