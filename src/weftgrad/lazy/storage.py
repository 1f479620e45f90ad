"""Functionalization: mutable tensors and views, on top of immutable records.

A Tensor points to a cell, which is a Storage or a ViewCell of another cell. A Storage is like a
variable in SSA form: a write binds it to a new record, and earlier expressions keep the old one.

    a = Tensor([1, 2])  # The Storage holds r0.
    b = a + 1           # Add(r0, 1), still lazy.
    a[0] = 5            # The Storage holds r1 = Update(r0, [0], 5). b still gives [2, 3].

Buffers are copy-on-write: when r1 is computed, r0's buffer is donated to it unless something, such
as `b`, still needs the old values.
"""

from __future__ import annotations

import copy
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from weftgrad.errors import ShapeError
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.complex import Component, Reinterpret
from weftgrad.ir.graph.primitives import Detach, Marker, Placeholder, Update
from weftgrad.ir.graph.views import Expand, Permute, Reshape, Unfold
from weftgrad.ir.index import prod
from weftgrad.lazy.record import Record, apply, forwarded_value, next_serial
from weftgrad.lazy.sizes import at_least, same_shape
from weftgrad.lazy.tracing import Trace, current
from weftgrad.lazy.transfers import Place, split_like
from weftgrad.runtime.buffer import DeviceBuffer, ExportedMemory
from weftgrad.runtime.device import LOCK
from weftgrad.support.weak import WeakSet

MOST_OPEN_WRITES = 32  # Writes in a row that may keep older values open: see `history.py`.


class _Journals(threading.local):
    """This thread's open `Journal` blocks, which every write reports to. See `journal.py`."""

    open: tuple[Any, ...] = ()


journals = _Journals()


class Cell:
    """The mutable part of a Tensor: its current record, its device, and its `grad`."""

    __slots__ = ("__weakref__", "device", "grad", "requires_grad", "serial", "tensor")

    value: Record
    storage: Storage
    device: Place | None  # None for a constant, which goes with any device.
    serial: int  # Cells and records are numbered by one counter, so serials act as timestamps.
    tensor: weakref.ref[Any] | None
    requires_grad: bool | None
    grad: Any

    def holds(self, record: Record) -> bool:
        """Whether `record` is this cell's current value."""
        raise NotImplementedError

    def write(self, new: Record) -> None:
        raise NotImplementedError


class Storage(Cell):
    """The cell that owns a value. Its views share it, and `version` counts the writes to it."""

    __slots__ = (
        "dependents",
        "earlier",
        "exported",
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
        # The last value that had a buffer, which may be donated to the current value.
        self.previous: weakref.ref[Record] | None = None
        # Computed records that keep their history so that a gradient can reach this Storage.
        self.dependents: WeakSet[Record] | None = None
        self.exported: ExportedMemory | None = None  # Pinned memory that DLPack shares.
        self.is_shared = False  # Another library may write to it, even if it is read-only to us.
        self.is_trained = False  # An optimiser holds it, so gradients end here.
        # To autograd, its values from this serial on are one variable: see `writes.py`.
        self.variable_since = 0
        # What was computed from its values from this serial on keeps its history: see `history.py`.
        self.open_since = 0
        self.keeps_history_until = MOST_OPEN_WRITES  # A version.
        self.views: WeakSet[ViewCell] | None = None  # Those rebuilt since the last write.
        self.earlier: list[weakref.ref[Record]] | None = None  # Old values that await a gradient.

    @property
    def storage(self) -> Storage:  # type: ignore[override]
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        return Storage(apply(Detach, [self.value]), self.device)

    def holds(self, record: Record) -> bool:
        return self.value is record

    def write(self, new: Record) -> None:
        """Binds a new value, and tells the open traces, scopes and journals of the old one."""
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
        """Binds `value`, and drops the history of what was computed from the earlier values.

        A `provisional` write, such as a traced one, leaves that history alone.
        """
        self.value, value.owner = value, weakref.ref(self)
        self.version += 1
        if self.exported is not None:
            _unpublished.add(value.owner)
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

    def share(self, exported: ExportedMemory | None) -> None:
        """Marks it as shared. With no `exported` the memory is read-only, and a write leaves it."""
        self.exported, self.is_shared = exported, True
        shared.add(weakref.ref(self, shared.discard))


shared: set[weakref.ref[Storage]] = set()  # Usually empty, which lets operations skip snapshots.
_unpublished: set[weakref.ref[Storage]] = set()  # Written, and not yet copied to `exported`.


def publish_writes() -> None:
    """Copies each newly computed value of a shared Storage into its exported memory."""
    for reference in tuple(_unpublished):
        if (storage := reference()) is not None and storage.exported is not None:
            if not isinstance(buffer := storage.value.buffer, DeviceBuffer) or buffer.pending:
                continue
            storage.value.buffer = storage.exported.copy_in(buffer)
        _unpublished.discard(reference)


def forget_history(record: Record) -> None:
    """Makes a computed record a leaf. `record.provenance` still tells what it depended on."""
    record.op, record.inputs = record.placeholder, ()


class ViewCell(Cell):
    """One view operation on a parent cell, such as a slice, a reshape or `detach`.

    It caches its record, and rebuilds that on the first read after a write to the Storage. A write
    to the view becomes a write to the Storage: see `updated`.
    """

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
        """Invalidates views that were computed: their buffers miss the other library's writes."""
        is_stale = False
        for view in self.chain():
            if is_stale := is_stale or view._value.buffer is not None:
                view._version = -1

    def forget(self) -> None:
        """Has its records made anew on the next read."""
        for view in self.chain():
            view._version = -1

    def value_in(self, trace: Trace) -> Record:
        """The view's record in a trace. It must read the Storage's, so replays see later writes.

        The cached record may have lost that edge when it was computed. It stays cached all the
        same, because gradients are looked up by it.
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
    """`old`, with `new` written into the region that this chain of views selects."""
    for i, view in enumerate(chain):
        if isinstance(op := view.op, Component | Reinterpret):  # A region keeps to one dtype.
            whole = functools.reduce(lambda x, cell: cell._over(x), chain[:i], old)
            new = updated(view._over(whole), chain[i + 1 :], new)
            if isinstance(op, Component):
                new = whole.real.with_imag(new) if op.number else new.with_imag(whole.imag)
            else:
                new = apply(Reinterpret, [new])
            return updated(old, chain[:i], new)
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
        case Expand(source) if not same_shape(source.shape, op.shape) and at_least(
            prod(op.shape), 1
        ):
            pass
        case Unfold(_, axis, size, step) if at_least(size, step + 1) and at_least(
            op.shape[axis], 2
        ):
            pass
        case _:
            return
    raise ShapeError(
        f"cannot write through a view of shape {op.shape} that repeats elements of a tensor of "
        f"shape {op.inputs[0].shape}. Call .contiguous() on it first."
    )
