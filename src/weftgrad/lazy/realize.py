"""Eager evaluation: takes records, runs one plan for all that is pending, and gives buffers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from weftgrad.compiler.sharding.spmd import output_placements
from weftgrad.ir.expr import effort
from weftgrad.ir.graph.analysis import elements, is_anchor
from weftgrad.ir.graph.primitives import Detach, Identity, Iota, Marker, Placeholder, Transfer
from weftgrad.ir.graph.results import MultiResult
from weftgrad.ir.graph.views import Reshape, View
from weftgrad.ir.plan import Placement
from weftgrad.lazy import history
from weftgrad.lazy.control import body as control
from weftgrad.lazy.families import Families
from weftgrad.lazy.graphs import Request, graph_of
from weftgrad.lazy.plans import find_plan
from weftgrad.lazy.record import Record, forwarded_value, stored
from weftgrad.lazy.storage import Storage, publish_writes
from weftgrad.lazy.tracing import Computations, current, has_values
from weftgrad.lazy.transfers import (
    Place,
    devices_of,
    known_placement,
    moved,
    place_of,
    wanted_devices,
)
from weftgrad.runtime.buffer import DeviceBuffer, Stored
from weftgrad.runtime.checks import raise_failed_check
from weftgrad.runtime.device import LOCK, Device
from weftgrad.runtime.interrupts import Uninterrupted, deferred_if_needed
from weftgrad.runtime.run import Run

MATERIALIZE_COST = 64  # The effort per element from which a value is stored, and not recomputed.
MOST_KEPT_WRITES = 8  # To one Storage, before its value is realized and loses its history.
MOST_INLINED = 2  # Times that an expensive value which no tensor references may be recomputed.

families = Families()  # Of all eager code.


def compute(roots: Mapping[Record, Place], realize: bool) -> None:
    """Gives the roots their buffers, in one plan. `realize` also drops their history."""
    with deferred_if_needed(), LOCK:
        compute_under_lock(roots, realize)


def compute_under_lock(roots: Mapping[Record, Place], realize: bool) -> None:
    """`compute`, for a caller that holds the devices' lock and can let go of it for a compile."""
    pending = {}
    for record, place in roots.items():
        if record.buffer is None:
            pending[record] = place
            continue
        if finish := record.buffer.pending:
            finish()
            publish_writes()
        if realize:
            history.realize_again(record)
    if not pending:
        return
    run, outputs, commit = _prepare(pending, realize)
    if commit is None:
        return compute_under_lock(roots, realize)
    Computations.count += 1
    with Uninterrupted():
        commit()
        del commit  # It held the old values, whose memory can now be donated.
        if run is not None:
            run_into(outputs, run)
        publish_writes()
    raise_failed_check()


def run_into(outputs: Sequence[Record], run: Run) -> None:
    """Gives each record its result, whatever happens. If the run stops, that is a pending one."""
    try:
        run.advance()
    finally:
        for i, buffer in enumerate(run.results()):
            outputs[i].buffer = buffer


def placement_of(record: Record, place: Place) -> Placement:
    """The placement that it has, or would have if it were computed now. It computes nothing."""
    if isinstance(place, str):
        return Placement((place,))
    if (known := known_placement(record)) and known.devices == place:
        return known
    order, leaves = pending_graph([record])
    return output_placements(
        graph_of(Request(order, leaves, [record], [place], _placements(leaves)))
    )[0]


def _placements(records: Sequence[Any]) -> list[Placement]:
    return [record.buffer.placement for record in records]


def in_place(record: Record, placement: Placement) -> Record:
    """A computed record itself if it has this placement, or else a computed copy."""
    assert record.buffer is not None
    if record.buffer.placement == placement:
        return record
    copy = moved(stored(record.buffer, record.placeholder), None, placement)
    compute({copy: place_of(placement)}, realize=True)
    return copy


def compute_soon(storage: Storage) -> None:
    """Has its value computed, as by a read, along with whatever is computed next.

    For what a training step makes but does not need: a loss, or running statistics. Left lazy, it
    would hold on to that step's inputs and weights, and repeat its work when it is read.
    """
    # A jitted function computes all that it writes or returns, and under vmap there are no values.
    if not current.trace and has_values():
        current.due.add(storage)


def _take_due(places: Collection[Place]) -> dict[Record, Place]:
    if not current.due or current.scopes:
        return {}
    due = [storage for storage in current.due if (storage.device or Device.DEFAULT) in places]
    current.due.remove_all(due)
    due.sort(key=lambda storage: storage.serial)  # The same order finds the same plan.
    return {s.value: s.device or Device.DEFAULT for s in due if s.value.buffer is None}


def pending_graph(
    roots: Iterable[Record], is_leaf: Callable[[Record], bool] | None = None
) -> tuple[list[Record], list[Record]]:
    """The records to compute, inputs first, and the leaves, by default those with a buffer."""
    order: list[Record] = []
    leaves: list[Record] = []
    seen: set[Record] = set()
    stack: list[Record | None] = [*roots]
    stack.reverse()
    pop, add = stack.pop, seen.add
    while stack:
        if (record := pop()) is None:  # A mark: the inputs of the record below it are done.
            order.append(pop())  # type: ignore[arg-type]
        elif record not in seen:
            add(record)
            if is_leaf(record) if is_leaf else record.buffer is not None:
                leaves.append(record)
            elif not (inputs := record.inputs):
                order.append(record)
            elif len(inputs) == 2:  # The usual case, without the cost of a slice.
                stack += (record, None, inputs[1], inputs[0])
            else:
                stack += (record, None, *inputs[::-1])
    return order, leaves


def _prepare(
    places: dict[Record, Place], realize: bool
) -> tuple[Run | None, list[Record], Callable[[], None] | None]:
    """Plans and allocates, which may take long or fail, and leaves every record's value as it is.

    Gives the run, the records that it computes, and `commit`. That cuts history and hands out
    the buffers that need no kernel, so it must be called only just before the run. There is
    none if another thread has computed a part of the graph while this one was compiling.
    """
    outputs, distinct = dict.fromkeys(places, realize), dict.fromkeys(places.values())
    for place in distinct:
        Device.open(devices_of(place))
    for record, place in _take_due(distinct).items():
        outputs.setdefault(record, False)
        places.setdefault(record, place)
    order, leaves = pending_graph(outputs)
    if control.alive and (others := control.other_results(order)):
        wanted = wanted_devices(order, places)
        for record, loop in others.items():
            outputs[record], places[record] = False, place_of(Placement(wanted[loop]))
        order, leaves = pending_graph(outputs)
    kept = _worth_keeping(order, outputs)
    wanted = wanted_devices(order, places) if kept else {}
    for record in kept:
        # State that a loop keeps writing, such as a KV cache, is realized along the way. With its
        # history it would hold on to its old values, and be copied on every write.
        is_state = _replaced_by(record) is not None
        outputs[record] = is_state and (realize or record.cell().version > MOST_KEPT_WRITES)
        places[record] = getattr(record.cell(), "device", None) or place_of(
            Placement(wanted[record])
        )
    shared = {r: buffer for r in outputs if (buffer := _same_bytes(r, places[r]))}
    computed = [record for record in outputs if record not in shared]

    run = None
    if computed:
        slots = {leaf: i for i, leaf in enumerate(leaves)}
        old = [_replaced_by(record) for record in computed]
        overwrites = tuple([(i, slots[leaf]) for i, leaf in enumerate(old) if leaf in slots])
        placements = _placements(leaves) if Device.several_are_open else None
        where = [places[record] for record in computed]
        count = Computations.count
        plan = find_plan(Request(order, leaves, computed, where, placements, overwrites), families)
        if Computations.count != count and any(record.buffer for record in order):
            return None, [], None
        buffers: list[Any] = [leaf.buffer for leaf in leaves]
        run = plan.function.bind(buffers, plan.sizes)

    def commit() -> None:
        history.settle(leaves + order, outputs)
        for record, buffer in shared.items():
            record.buffer = buffer

    return run, computed, commit


def _same_bytes(record: Record, place: Place) -> Stored | None:
    """The buffer that a reshape or an alias can share. That is safe, by copy-on-write."""
    if not isinstance(place, str):
        known = known_placement(record)
        while record.buffer is None and isinstance(record.op, Identity | Detach | Transfer):
            record = record.inputs[0]
        is_there = record.buffer and record.buffer.placement == known and known.devices == place
        return record.buffer if is_there else None
    while record.buffer is None:
        is_same = isinstance(record.op, Marker | Reshape)
        if (source := record.inputs[0] if is_same else forwarded_value(record)) is None:
            return None
        record = source
    buffer = record.buffer
    is_there = (
        isinstance(buffer, DeviceBuffer)
        and buffer.allocator.device == place
        and not buffer.is_shared
    )
    return buffer if is_there else None


def _replaced_by(record: Record) -> Record | None:
    """If this is a Storage's value after a write: the value before, whose memory it may take."""
    cell = record.cell()
    if isinstance(cell, Storage) and cell.value is record and cell.previous:
        old = cell.previous()
        return old if old is not None and old.placeholder is record.placeholder else None
    return None


def _worth_keeping(order: Sequence[Record], roots: Collection[Record]) -> list[Record]:
    """The intermediates to materialise as extra outputs, since they will be needed again.

    Those are the values of written Storages, and expensive ones that a live tensor references.
    Without this, a weight that was never realized would be drawn again for every step, and a
    loop's state would be recomputed from its beginning.
    """
    candidates = []
    for record in order:
        record.times_inlined += 1
        # Most records' tensors are gone, which is quicker to see than whether they are current.
        is_held = (
            (owner := record.owner) is not None and owner() is not None and record.is_current()
        )
        if (is_held or record.times_inlined > MOST_INLINED) and record not in roots:
            candidates.append(record)
    if not candidates:
        return []

    costs: dict[Record, tuple[int, int]] = {}  # Effort, and the size of the largest source.
    frontier: set[Record] = set()  # Of the often recomputed records, those that newer ones read.
    for record in order:
        parts = [costs.get(x) or (0, elements(x.placeholder)) for x in dict.fromkeys(record.inputs)]
        cost = min(MATERIALIZE_COST, effort(record.op) + sum(part for part, _ in parts))
        largest = max((size for _, size in parts), default=0)
        is_expensive = is_anchor(record.op) or isinstance(record.op, Transfer)
        if is_expensive or isinstance(record.op, Iota):
            cost, largest = MATERIALIZE_COST * is_expensive, elements(record.placeholder)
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
        if isinstance(record.op, View | Placeholder | MultiResult):
            return False
        if cost < MATERIALIZE_COST or elements(record.placeholder) > largest:
            return False
        return record.is_current() or record in frontier

    return list(filter(is_wanted, candidates))
