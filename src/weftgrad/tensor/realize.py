"""Computes records: finds what is pending, runs its plan, and gives each result its buffer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from weftgrad.compiler.partition import elements, is_anchor
from weftgrad.graph.primitives import Bundle, Hole, Iota, Marker, Transfer
from weftgrad.graph.views import Reshape, View
from weftgrad.ir.expr import effort
from weftgrad.runtime.buffer import Buffer
from weftgrad.runtime.device import LOCK, Backend, Device
from weftgrad.runtime.interrupts import Uninterrupted
from weftgrad.tensor import history
from weftgrad.tensor.plans import Launch, find_plan
from weftgrad.tensor.record import Record
from weftgrad.tensor.storage import Storage, publish_writes
from weftgrad.tensor.tracing import current
from weftgrad.tensor.transfers import local

DEAR = 64  # The effort per element from which a value is kept rather than computed again.
MOST_KEPT_WRITES = 8
MOST_INLINED = 2  # Times that a dear value which no tensor holds is computed and thrown away.


def compute(roots: Iterable[Record], backend: Backend, realize: bool) -> None:
    """Gives the roots their buffers. `realize` also lets go of history, which a read does not."""
    with LOCK:
        pending = []
        for record in dict.fromkeys(roots):
            if record.buffer is None:
                pending.append(record)
            elif realize:
                history.realize_again(record)
        if pending and Device.several_are_open:
            _transfer(pending, realize)
            pending = [record for record in pending if record.buffer is None]
        if not pending:
            return
        launch, regions, outputs, commit = _prepare(pending, backend, realize)
        with Uninterrupted():
            commit()
            del commit  # It held the old values, whose memory may now be free to claim.
            if launch is not None:
                for record, buffer in zip(outputs, launch.executable.claim(regions), strict=True):
                    record.buffer = buffer
                launch.executable.run(regions, tuple([bound.value for bound in launch.bound]))
            publish_writes()


def _transfer(roots: Sequence[Record], realize: bool) -> None:
    """Does the copies between devices that the roots need, each after the plan for its source."""
    for record in pending_graph(roots)[0]:
        if isinstance(op := record.op, Transfer):
            (source,) = record.inputs
            compute([source], Device[op.origin], realize=False)
            assert source.buffer is not None
            copy = local(source.buffer, Device[op.destination])
            with Uninterrupted():
                history.settle([source, record], {record: realize and record in roots})
                record.buffer = copy


def compute_soon(storage: Storage) -> None:
    """Has its value computed, as by a read, along with whatever is computed next.

    For what a training step makes but does not need: a loss, or running statistics. Left lazy, it
    would hold on to that step's inputs and weights, and repeat its work when it is read.
    """
    # A jitted function computes all that it writes or returns, and under vmap there are no values.
    if not current.trace and all(scope.examples is None for scope in current.scopes):
        current.due.add(storage)


def _take_due(backend: Backend) -> list[Record]:
    if not current.due or current.scopes:
        return []
    due = [storage for storage in current.due if Device[storage.device] is backend]
    current.due -= due
    due.sort(key=lambda storage: storage.serial)  # The same order finds the same plan.
    return [storage.value for storage in due if storage.value.buffer is None]


def pending_graph(
    roots: Iterable[Record], is_leaf: Callable[[Record], bool] | None = None
) -> tuple[list[Record], list[Record]]:
    """The records to compute, inputs first, and the leaves, by default those with a buffer."""
    order: list[Record] = []
    leaves: list[Record] = []
    seen: set[Record] = set()
    stack = list[Record | None](roots)[::-1]
    while stack:
        record = stack.pop()
        if record is None:  # A mark: the inputs of the record below it are done.
            order.append(stack.pop())  # type: ignore[arg-type]
        elif record not in seen:
            seen.add(record)
            if is_leaf(record) if is_leaf else record.buffer is not None:
                leaves.append(record)
            else:
                stack += (record, None, *record.inputs[::-1])
    return order, leaves


def _prepare(
    roots: Sequence[Record], backend: Backend, realize: bool
) -> tuple[Launch | None, list[Buffer], list[Record], Callable[[], None]]:
    """Does all that takes long or may fail. Records change only when the last result is called."""
    outputs = dict.fromkeys(roots, realize)
    if (due := _take_due(backend)) and Device.several_are_open:
        _transfer(due, realize=False)
    for record in due:
        if record.buffer is None:
            outputs.setdefault(record, False)
    order, leaves = pending_graph(outputs)
    for record in _worth_keeping(order, outputs):
        # State that a loop keeps writing, such as a KV cache, is realized along the way. With its
        # history it would hold on to its old values, and be copied on every write.
        is_state = _replaced_by(record) is not None
        outputs[record] = is_state and (realize or record.cell().version > MOST_KEPT_WRITES)
    shared = {record: buffer for record in outputs if (buffer := _same_bytes(record, backend))}
    computed = [record for record in outputs if record not in shared]

    launch, regions = None, []
    if computed:
        slots = {leaf: i for i, leaf in enumerate(leaves)}
        old = [_replaced_by(record) for record in computed]
        overwrites = tuple([(i, slots[leaf]) for i, leaf in enumerate(old) if leaf in slots])
        launch = find_plan(order, leaves, computed, overwrites, backend)
        regions = buffers_of(leaves, backend) + launch.scalars + launch.executable.allocate()

    def commit() -> None:
        history.settle(leaves + order, outputs)
        for record, buffer in shared.items():
            record.buffer = buffer

    return launch, regions, computed, commit


def buffers_of(records: Iterable[Record], backend: Backend) -> list[Buffer]:
    """Of computed records. A constant belongs to no device, and may have been computed on any."""
    buffers: list[Any] = [record.buffer for record in records]
    return [local(buffer, backend) for buffer in buffers] if Device.several_are_open else buffers


def _same_bytes(record: Record, backend: Backend) -> Buffer | None:
    """A reshaped or renamed buffer needs no kernel. Sharing is safe, as a write claims it first."""
    while record.buffer is None and isinstance(record.op, Marker | Reshape):
        record = record.inputs[0]
    buffer = record.buffer
    return (
        buffer
        if buffer and buffer.allocator is backend.allocator and not buffer.is_shared
        else None
    )


def _replaced_by(record: Record) -> Record | None:
    """If this is a Storage's value after a write: the value before, whose memory it may take."""
    cell = record.cell()
    if isinstance(cell, Storage) and cell.value is record and cell.previous:
        old = cell.previous()
        return old if old is not None and old.hole is record.hole else None
    return None


def _worth_keeping(order: Sequence[Record], roots: Collection[Record]) -> list[Record]:
    """Values on the way that will be wanted again: a written Storage's, and dear ones in use.

    Without this, a weight that was never realized would be drawn again for every step, and a
    loop's state would be recomputed from its beginning.
    """
    candidates = []
    for record in order:
        record.times_inlined += 1
        if (record.times_inlined > MOST_INLINED or record.is_current()) and record not in roots:
            candidates.append(record)
    if not candidates:
        return []

    costs: dict[Record, tuple[int, int]] = {}  # Effort, and the size of the largest source.
    frontier: set[Record] = set()  # Of the much-inlined records, those that newer ones read.
    for record in order:
        parts = [costs.get(x) or (0, elements(x.hole)) for x in dict.fromkeys(record.inputs)]
        cost = min(DEAR, effort(record.op) + sum(part for part, _ in parts))
        largest = max((size for _, size in parts), default=0)
        if is_anchor(record.op) or isinstance(record.op, Iota):
            cost, largest = DEAR * is_anchor(record.op), elements(record.hole)
        costs[record] = cost, largest
    for record in reversed(order):
        if record.times_inlined <= MOST_INLINED or (
            record in frontier and isinstance(record.op, View)
        ):
            frontier.update(record.inputs)

    def is_wanted(record: Record) -> bool:
        if _replaced_by(record):
            return True
        cost, largest = costs[record]
        if isinstance(record.op, View | Hole | Bundle):
            return False
        if cost < DEAR or elements(record.hole) > largest:
            return False
        return record.is_current() or record in frontier

    return list(filter(is_wanted, candidates))
