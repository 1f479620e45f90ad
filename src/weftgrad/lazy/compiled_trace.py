"""Takes the records that a trace made, and gives a function from cells to computed records.

This is what the JIT and the front ends share on top of CompiledFunction: which of a graph's leaves
are inputs, where each call finds their buffers, and what autograd is told about the results.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.index import Bound, Size, evaluator, hint
from weftgrad.ir.node import substitute
from weftgrad.ir.plan import Placement
from weftgrad.lazy import history
from weftgrad.lazy.families import Families
from weftgrad.lazy.graphs import Request
from weftgrad.lazy.plans import BoundPlan, find_plan
from weftgrad.lazy.random import Draws
from weftgrad.lazy.realize import (
    compute,
    compute_under_lock,
    in_place,
    pending_graph,
    placement_of,
    run_into,
)
from weftgrad.lazy.record import Record
from weftgrad.lazy.storage import Cell, Storage, ViewCell
from weftgrad.lazy.tracing import SizeGuards, Trace
from weftgrad.lazy.transfers import Place, devices_of, place_of, wanted_devices
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.device import Device
from weftgrad.runtime.function import CompiledFunction
from weftgrad.runtime.run import Run
from weftgrad.support import settings

Rebound = Mapping[Bound, Size]  # For each symbol of the trace, what this call has for it.

_IRRELEVANT = "DEBUG", "CACHELEVEL", "PROFILE", "WAIT_TIMEOUT"  # No result depends on them.
# Those that a compiled trace is specific to.
TRACE_SETTINGS = [s for s in settings.SETTINGS.values() if s.name not in _IRRELEVANT]
trace_settings = settings.reader(*TRACE_SETTINGS)


class TracedGraph:
    """The records between a trace's outputs and its leaves, with the leaves sorted by kind."""

    def __init__(self, trace: Trace, outputs: Sequence[Record]) -> None:
        def is_leaf(record: Record) -> bool:
            if record.buffer is not None and record.serial > trace.start:
                return True
            cell = record.cell()
            # An older view is followed to its Storage, which may hold other values next time.
            is_view = isinstance(cell, ViewCell) and record.inputs
            return (
                record.serial < trace.start
                and not is_view
                and bool(record.inputs or cell or record.buffer)
            )

        self.outputs, self.draws = outputs, trace.draws
        self.order, leaves = pending_graph(outputs, is_leaf)
        self.storages: list[Storage] = []  # Older than the trace. Each call reads them anew.
        self.constants: list[Record] = []  # The same in every call.
        self.drawn: list[Record] = []  # Random state, which each call reserves anew.
        for leaf in leaves:
            cell = leaf.cell()
            if trace.draws and leaf in trace.draws.places:
                self.drawn.append(leaf)
            elif _is_private(leaf):
                self.constants.append(leaf)
            elif isinstance(cell, Storage) and cell.serial < trace.start and cell.holds(leaf):
                self.storages.append(cell)
            else:
                self.constants.append(leaf)


class CompiledTrace:
    """A traced graph as a CompiledFunction, called with cells in the place of its Storages."""

    def __init__(
        self,
        graph: TracedGraph,
        cells: Sequence[Cell],
        places: Sequence[Place | None],
        writes: tuple[tuple[int, int], ...] = (),
        may_pack: Callable[[Cell], bool] = lambda _: False,
        families: Families | None = None,
        guards: SizeGuards | None = None,
    ) -> None:
        """`cells` has the graph's Storages in the order that calls will use. `places` is by output.

        Each of `writes` is an output and the cell whose memory it may take. `may_pack` tells the
        weights that may be prepacked. `guards` are the trace's so far.
        """
        self._constants, self._drawn = graph.constants, graph.drawn
        self._draws: Draws | None = graph.draws
        self._placeholders = [record.placeholder for record in graph.outputs]
        self.plan: BoundPlan | None = None  # With no outputs, there is nothing to run.
        self.gaps: list[Size] = list(guards.gaps) if guards else []
        # With one size pinned, Python runs for each new shape anyway. The plan cache then does
        # better with numbers, among which it finds those that vary.
        pinned = list(guards.symbols) if guards and guards.is_pinned else []
        self.gaps += [gap for x in pinned for gap in (x - x.value, x.value - x)]
        # Before compiling, since other threads may then write to the cells.
        self._differentiable, self._sources = _gradient_paths(graph, cells, writes)
        if graph.outputs:
            request = self._request(graph, cells, places, writes, may_pack)
            self.plan = plan = find_plan(request, families, pinned)
            self._is_applied = not self._drawn and not Device.several_are_open
            if self._is_applied:
                buffers: list[Any] = [record.buffer for record in self._constants]
                self.plan = plan._replace(function=plan.function.with_last(buffers))

    def _request(
        self,
        graph: TracedGraph,
        cells: Sequence[Cell],
        given: Sequence[Place | None],
        writes: tuple[tuple[int, int], ...],
        may_pack: Callable[[Cell], bool],
    ) -> Request:
        order, outputs = graph.order, graph.outputs
        named = (place for place in (*given, *(cell.device for cell in cells)) if place)
        usual = next(named, None) or Device.DEFAULT  # For a constant, which has no device.
        places = [place or usual for place in given]
        wanted = wanted_devices(order, dict(zip(outputs, places, strict=True)))

        def place_for(record: Record) -> Place:
            own = getattr(record.cell(), "device", None)
            return own or (place_of(Placement(wanted[record])) if record in wanted else usual)

        compute({record: place_for(record) for record in self._constants}, realize=False)
        leaves = [*(cell.value for cell in cells), *self._constants, *self._drawn]
        self._placements = placements = [
            leaf.buffer.placement
            if leaf.buffer and i >= len(cells)
            else placement_of(leaf, place_for(leaf))
            for i, leaf in enumerate(leaves)
        ]
        for devices in {*map(devices_of, places), *(p.devices for p in placements)}:
            Device.open(devices)
        private = {i: x.cell() for i, x in enumerate(self._constants, len(cells)) if _is_private(x)}
        weights = [i for i, cell in (*enumerate(cells), *private.items()) if may_pack(cell)]
        if weights:  # What the trace itself has made never changes either.
            weights += {*range(len(cells), len(cells) + len(self._constants))} - private.keys()
        packing = tuple(sorted(weights)), bool(private)
        return Request(order, leaves, outputs, places, placements, writes, *packing)

    def fingerprint(self, bounds: Sequence[Bound]) -> tuple[Any, ...]:
        """Equal for two that compute the same. `bounds` count by position, and not by value."""
        if self.plan is None:
            return ()
        bound = [
            bounds.index(b) if b in bounds else b for b in self.plan.symbols if type(b) is Bound
        ]
        return self.plan.meaning, bound, list(map(_digest_of_values, self._constants))

    # ---- Calling: the caller holds the devices' lock, and then calls `raise_failed_check` ----

    def holds_for(self, rebound: Rebound) -> bool:
        """Whether the trace would be the same with these sizes, and the plan can take them."""
        return self.sizes_for(rebound) is not None

    def sizes_for(self, rebound: Rebound) -> tuple[int, ...] | None:
        """What the plan's function takes as its sizes, if the trace holds for these."""
        value = _evaluator(rebound)
        return self._sizes(value) if all(value(gap) >= 0 for gap in self.gaps) else None

    def function_of_cells(self) -> CompiledFunction:
        """It takes the cells' buffers alone. For a trace on one device that draws no numbers."""
        assert self.plan and not self._drawn
        buffers: list[Any] = [] if self._is_applied else [x.buffer for x in self._constants]
        return self.plan.function.with_last(buffers)

    def _sizes(self, value: Callable[[Size], int]) -> tuple[int, ...] | None:
        plan = self.plan
        return plan.binding.sizes([*map(value, plan.symbols)]) if plan else ()

    def compute_inputs(self, cells: Sequence[Cell]) -> None:
        """A call does this too, but without letting other threads run while it compiles."""
        if self.plan and any(cell.value.buffer is None for cell in cells):
            pairs = zip(cells, self._placements, strict=False)
            compute_under_lock({cell.value: place_of(where) for cell, where in pairs}, False)

    def call(self, cells: Sequence[Cell], rebound: Rebound) -> list[Record]:
        """For a trace that writes to nothing. If it is interrupted, it leaves nothing behind."""
        outputs, run = self.bind(cells, rebound)
        self.note_history(cells, outputs)
        if run:
            run_into(outputs, run)
        return outputs

    def bind(self, cells: Sequence[Cell], rebound: Rebound) -> tuple[list[Record], Run | None]:
        """New records, and the run that is to fill them. It changes no tensor, but may fail."""
        outputs = []
        for placeholder in self._placeholders:
            outputs.append(
                Record(substitute(placeholder, rebound) if placeholder.free else placeholder)
            )
        if (plan := self.plan) is None:
            if self._draws:
                self._draws.next([], _evaluator(rebound))
            return outputs, None
        buffers: list[Any] = []
        for cell in cells:
            buffers.append(cell.value.buffer)
        for record in () if self._is_applied else self._constants:
            buffers.append(record.buffer)
        if None in buffers or Device.several_are_open:
            buffers = self._computed_in_place(cells)
        if self._draws:
            buffers += self._draws.next(self._drawn, _evaluator(rebound))
        sizes = self._sizes(_evaluator(rebound)) if rebound else plan.sizes
        assert sizes is not None
        return outputs, plan.function.bind(buffers, sizes)

    def _computed_in_place(self, cells: Sequence[Cell]) -> list[Any]:
        """The inputs' buffers, if one may be lazy or on another device than the plan expects."""
        records = [cell.value for cell in cells] + ([] if self._is_applied else self._constants)
        pairs = list(zip(records, self._placements, strict=False))
        if any(record.buffer is None for record in records):
            compute({x: place_of(placement) for x, placement in pairs}, realize=False)
        return [in_place(x, placement).buffer for x, placement in pairs]

    def note_history(
        self, cells: Sequence[Cell], outputs: Sequence[Record], others: Sequence[Any] = ()
    ) -> history.Provenance | None:
        """Notes the outputs' sources, and `others`, so that a gradient through them raises."""
        if not (self._differentiable or others):
            return None
        sources = []
        for i in self._sources:
            sources.append(cells[i].value)
        provenance = history.Provenance.after(sources, others, history.users_line(depth=5))
        for i in self._differentiable:
            outputs[i].provenance = provenance
        return provenance


def _evaluator(rebound: Rebound) -> Callable[[Size], int]:
    return evaluator({symbol: hint(size) for symbol, size in rebound.items()})


def _gradient_paths(
    graph: TracedGraph, cells: Sequence[Cell], writes: Sequence[tuple[int, int]]
) -> tuple[list[int], list[int]]:
    """The outputs that a gradient could flow back from, and the cells that it would reach."""
    written = {position for _, position in writes}
    reach = {  # A bit for each cell.
        cell.value: 1 << i
        for i, cell in enumerate(cells)
        if i not in written and cell.value.dtype.is_inexact and cell.requires_grad is not False
    }
    # A weight's new value is a source too, as for a moving average that is not detached.
    weights = {graph.outputs[o]: 1 << i for o, i in writes if cells[i].requires_grad}
    reach |= weights
    for record in graph.order:
        if record.dtype.is_inexact and not isinstance(record.op, Detach):
            for x in record.inputs:
                reach[record] = reach.get(record, 0) | reach.get(x, 0)
    outputs = [i for i, x in enumerate(graph.outputs) if reach.get(x, 0) != weights.get(x, 0)]
    return outputs, [
        i for i in range(len(cells)) if any(reach[graph.outputs[o]] >> i & 1 for o in outputs)
    ]


def _is_private(record: Record) -> bool:
    return isinstance(record.buffer, DeviceBuffer) and record.buffer.is_private


def _digest_of_values(record: Record) -> bytes | int:
    if _is_private(record):
        return record.serial
    assert record.buffer is not None
    total = hashlib.sha256()
    for part in record.buffer.parts:
        part.read_into(memoryview(data := bytearray(part.nbytes)))
        total.update(data)
    return total.digest()
