"""What makes tensors mutable, though records are not.

A Tensor points to a cell: a Storage, or a View of another cell. A write gives the Storage a new
record. Expressions built earlier still point to the old one, and so keep the old values.
"""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from weftgrad.errors import ShapeError
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.primitives import Detach, Marker, Placeholder, Update
from weftgrad.ir.graph.views import Expand, Permute, Reshape, Unfold
from weftgrad.ir.index import high
from weftgrad.lazy.record import Record, apply, forwarded_value, next_serial
from weftgrad.lazy.tracing import Trace, current
from weftgrad.lazy.transfers import Place, split_like
from weftgrad.runtime.buffer import DeviceBuffer, ExportedMemory
from weftgrad.runtime.device import LOCK
from weftgrad.support.weak import WeakSet

MOST_OPEN_WRITES = 32


class _Journals(threading.local):
    open: tuple[Any, ...] = ()  # See `journal.py`.


journals = _Journals()


class Cell:
    __slots__ = ("__weakref__", "device", "grad", "requires_grad", "serial", "tensor")

    value: Record
    storage: Storage
    device: Place | None  # None for a constant, which goes with any device.
    serial: int
    tensor: weakref.ref[Any] | None
    requires_grad: bool | None
    grad: Any

    def holds(self, record: Record) -> bool:
        raise NotImplementedError

    def write(self, new: Record) -> None:
        raise NotImplementedError


class Storage(Cell):
    __slots__ = (
        "dependents",
        "earlier",
        "home",
        "is_shared",
        "is_trained",
        "keeps_history_until",
        "open_since",
        "previous",
        "value",
        "variable_since",
        "version",
        "views",
    )

    def __init__(self, value: Record, device: Place | None) -> None:
        self.device, self.serial = device, next_serial()
        self.tensor = self.requires_grad = self.grad = None
        self.value, self.version = value, 0
        value.owner = weakref.ref(self)
        self.previous: weakref.ref[Record] | None = None  # The last value that had a buffer.
        self.dependents: WeakSet[Record] | None = None  # They keep history for its sake.
        self.home: ExportedMemory | None = (
            None  # Memory that another library sees: see `sharing.py`.
        )
        self.is_shared = False  # Another library may write to it, also if we may not.
        self.is_trained = False  # An optimiser holds it, so gradients end here.
        # Its values from the first serial on are one variable: see `writes.py`. What was computed
        # from those from the second on still has its history: see `history.py`.
        self.variable_since = self.open_since = 0
        self.keeps_history_until = MOST_OPEN_WRITES  # A version.
        self.views: WeakSet[ViewCell] | None = None  # Those that have outlived a write.
        self.earlier: list[weakref.ref[Record]] | None = None  # Values that await a gradient.

    @property
    def storage(self) -> Storage:  # type: ignore[override]
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        return Storage(apply(Detach, [self.value]), self.device)

    def holds(self, record: Record) -> bool:
        return self.value is record

    def write(self, new: Record) -> None:
        for watcher in (current.trace, *current.scopes, *journals.open):
            if watcher and self.serial < watcher.start:
                watcher.written.setdefault(self, self.value)
        if self.value.buffer is not None:
            self.previous = weakref.ref(self.value)
        # A backward pass may yet come for the old value.
        is_open = not self.value.differentiated and self.version < self.keeps_history_until
        new = split_like(new, self.value, self.device).new_variable()
        self.set(new, provisional=is_open or current.trace is not None)

    def set(self, value: Record, provisional: bool = False) -> None:
        """A provisional write, such as a traced one, leaves others' history alone."""
        self.value, value.owner = value, weakref.ref(self)
        self.version += 1
        if self.home is not None:
            _away_from_home.add(value.owner)
        if self.views:  # Their old values would force a copy of this memory.
            for view in self.views:
                view._value = Record(view._value.placeholder)
            self.views = None
        if provisional:
            return
        self.open_since, self.keeps_history_until = value.serial, self.version + MOST_OPEN_WRITES
        if self.dependents:
            for record in self.dependents:
                forget_history(record)
            self.dependents = None

    def share(self, home: ExportedMemory | None) -> None:
        """With no `home`, the memory is read-only, and a write leaves it."""
        self.home, self.is_shared = home, True
        shared.add(weakref.ref(self, shared.discard))


shared: set[weakref.ref[Storage]] = set()
_away_from_home: set[weakref.ref[Storage]] = set()


def publish_writes() -> None:
    """Moves newly computed values to the memory that other libraries see, where there is any."""
    for reference in tuple(_away_from_home):
        if (storage := reference()) is not None and storage.home is not None:
            if not isinstance(buffer := storage.value.buffer, DeviceBuffer) or buffer.pending:
                continue
            storage.value.buffer = storage.home.copy_in(buffer)
        _away_from_home.discard(reference)


def forget_history(record: Record) -> None:
    """For a computed record. `record.provenance` still tells what it depended on."""
    record.op, record.inputs = record.placeholder, ()


class ViewCell(Cell):
    """Its value follows its parent's, and a write goes through to the Storage."""

    __slots__ = ("_value", "_version", "arguments", "op", "parent", "storage")

    def __init__(self, parent: Cell, value: Record) -> None:
        """`value` is a view operation, or a marker, applied to the parent's value."""
        self.device, self.serial = parent.device, next_serial()
        self.tensor = self.requires_grad = self.grad = None
        self.parent, self.storage = parent, parent.storage
        self.op: Expr = value.op
        self.arguments = value.inputs[1:]
        self.remember(value)
        if value.inputs[0] is not parent.value:
            self._version = -1  # Another thread has just written to it.

    def remember(self, value: Record) -> None:
        self._value, self._version, value.owner = value, self.storage.version, weakref.ref(self)

    def chain(self) -> list[ViewCell]:
        """The views from the Storage to this one."""
        chain: list[ViewCell] = [self]
        while isinstance(parent := chain[-1].parent, ViewCell):
            chain.append(parent)
        return chain[::-1]

    def _over(self, source: Record) -> Record:
        return Record(self.op, (source, *self.arguments))

    @property
    def value(self) -> Record:  # type: ignore[override]
        if self.storage.is_shared:
            self._forget_computed()
        source = self._value  # Read first: a write in another thread may drop it.
        if self._version != self.storage.version:
            with LOCK:
                source, views = self.storage.value, self.storage.views or WeakSet()
                self.storage.views = views
                for view in self.chain():
                    if view._version != self.storage.version:
                        view.remember(view._over(source))
                        views.add(view)
                    source = view._value
        return self.value_in(trace) if (trace := current.trace) else source

    def _forget_computed(self) -> None:
        """A view that has been read has a buffer of its own, which misses others' writes."""
        is_stale = False
        for view in self.chain():
            if is_stale := is_stale or view._value.buffer is not None:
                view._version = -1

    def value_in(self, trace: Trace) -> Record:
        """A record that leads to the Storage's, so that a replay sees later writes to that.

        A computed one may have dropped this link. It stays the view's own, as gradients need it.
        """
        source = self.storage.value
        for view in self.chain():
            record = view._value
            is_written = forwarded_value(record) is not None and record.serial > trace.start
            if record.inputs[:1] != (source,) and not (is_written and view.holds(record)):
                record = trace.views.setdefault((view, source), view._over(source))
                record.owner = weakref.ref(view)
            source = record
        return source

    def __deepcopy__(self, memo: dict[int, Any]) -> Cell:
        """The same view of the Storage's copy, so that what was tied stays tied."""
        cell: Cell = copy.deepcopy(self.storage, memo)
        for view in self.chain():
            if id(view) not in memo:
                memo[id(view)] = ViewCell(cell, view._over(cell.value))
            cell = memo[id(view)]
        return cell

    def holds(self, record: Record) -> bool:
        return self._value is record and self._version == self.storage.version

    def write(self, new: Record) -> None:
        self.storage.write(updated(self.storage.value, self.chain(), new))


def updated(old: Record, chain: Sequence[ViewCell], new: Record) -> Record:
    """`old`, with `new` in the part of it that these views, one after the other, select."""
    if all(isinstance(view.op, Reshape | Permute | Marker) for view in chain):
        for view in reversed(chain):  # Every element is replaced, so the old ones are not read.
            if isinstance(view.op, Permute):
                new = new.permute(view.op.inverse)
            else:
                new = new.reshape(view.op.inputs[0].shape)
        return new
    region = Record(Placeholder(old.dtype, old.shape))
    for view in chain:
        _check_writable(view.op)
        if not isinstance(view.op, Marker):
            region = view._over(region)
    return apply(Update, (old, region, new))


def _check_writable(op: Expr) -> None:
    match op:
        case Expand(source) if source.shape != op.shape and 0 not in op.shape:
            pass
        case Unfold(_, axis, size, step) if high(size) > step and high(op.shape[axis]) > 1:
            pass
        case _:
            return
    raise ShapeError(
        f"cannot write through a view of shape {op.shape} that repeats elements of a tensor of "
        f"shape {op.inputs[0].shape}. Call .contiguous() on it first."
    )
