"""Reverse-mode differentiation: walks the tape backwards, and applies each record's VJP.

Gradients are records too, so they are lazy, and can be differentiated again. `pull_back` is the
plain algorithm. `Backward` adds what tensors need: they can be written to, and can lose their tape.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from weftgrad.ir import watching
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.attention import Attention, AttentionForward
from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.graph.results import MultiResult, Result
from weftgrad.ir.graph.views import View
from weftgrad.ir.node import postorder
from weftgrad.lazy.attention import define
from weftgrad.lazy.autograd.control import control_gradient, unavailable
from weftgrad.lazy.autograd.rules import Gradients, attention_gradient, gradients_of
from weftgrad.lazy.control.body import Control
from weftgrad.lazy.history import Provenance, is_written_weight
from weftgrad.lazy.record import CustomVJP, Record, Unavailable, next_serial
from weftgrad.lazy.storage import Cell, forget_history
from weftgrad.lazy.tracing import current

Cotangents = dict[Record, Record]  # For each record, the sum of its gradients so far.

_KEEP_OR_DETACH = (
    "To keep it, set requires_grad=True on the source beforehand and differentiate inside any "
    "jitted function. To stop the gradient there on purpose, call detach()."
)
_BEFORE_WRITING = (
    "The source has been written to since. Take the gradient before writing to it, or call "
    "detach() on what was computed from its earlier values."
)


def _differentiable_inputs(record: Record) -> list[Record]:
    return [] if type(record.op) is Detach else [x for x in record.inputs if x.dtype.is_inexact]


def _accumulate(cotangents: Cotangents, x: Record, part: Record) -> None:
    for either in (cotangents.get(x), part):
        if either and isinstance(either.op, Unavailable):  # Then so is the sum.
            cotangents[x] = unavailable(x, either.op.reason)
            return
    if part.shape != x.shape:  # A scalar operand goes with every element.
        part = part.reduce(Op.ADD, tuple(range(len(part.shape)))).reshape(())
    cotangents[x] = cotangents[x] + part if x in cotangents else part


def _propagate(
    order: Sequence[Record], seeds: Mapping[Record, Record], ends: Iterable[Record]
) -> Cotangents:
    """Goes backwards through `order`, but only where that leads to one of `ends`."""
    wanted, on_the_way = set(ends), []
    for record in order:
        if not wanted.isdisjoint(_differentiable_inputs(record)):
            wanted.add(record)
            on_the_way.append(record)

    cotangents = dict(seeds)
    results: defaultdict[Record, dict[int, Record]] = defaultdict(dict)  # Those with gradients.
    for record in watching.watcher.backwards(on_the_way):
        if record in results:
            parts = _multi_result_gradients(record, results[record], cotangents, wanted)
        elif record not in cotangents:
            continue
        elif isinstance(record.op, Result):
            results[record.inputs[0]][record.op.number] = record
            continue
        elif type(cotangents[record].op) is Unavailable:
            parts = [cotangents[record]] * len(record.inputs)
        else:
            parts = gradients_of(record, cotangents[record])
        for x, part in zip(record.inputs, parts, strict=True):
            if part is not None and x in wanted:
                _accumulate(cotangents, x, part)
    return cotangents


def pull_back(
    seeds: Iterable[tuple[Record, Record | None]],
    ends: Sequence[Record],
    stop: Collection[Record] = (),
) -> Gradients:
    """Given some records' gradients: that of each of `ends`. It looks no further than them."""
    cotangents: Cotangents = {}
    for root, seed in seeds:
        if seed is not None:
            _accumulate(cotangents, root, seed)
    leaves = {*ends, *stop}
    order = postorder(cotangents, lambda x: () if x in leaves else _differentiable_inputs(x))
    cotangents = _propagate([record for record in order if record not in leaves], cotangents, ends)
    return [cotangents.get(end) for end in ends]


def _multi_result_gradients(
    record: Record,
    results: Mapping[int, Record],
    cotangents: Cotangents,
    wanted: Collection[Record],
) -> Gradients:
    """One VJP for the whole operation, once the gradients of all its results are known."""
    op = record.op
    assert isinstance(op, MultiResult)
    seeds = [cotangents[results[i]] if i in results else None for i in range(len(op.types))]
    if lost := next((seed for seed in seeds if seed and type(seed.op) is Unavailable), None):
        return [lost] * len(record.inputs)
    if isinstance(record, Control):
        return control_gradient(record, seeds, wanted, pull_back)
    if isinstance(record, CustomVJP):
        return *(None for _ in seeds), *record.pullback(seeds)
    if isinstance(op, AttentionForward) and results.keys() == {0}:
        return attention_gradient(op, results[0], cotangents[results[0]])
    assert isinstance(op, Attention)  # A higher derivative: it goes through the definition.
    operands = [x.new_variable() for x in record.inputs]
    return pull_back(zip(define(op, operands), seeds, strict=True), operands)


class Backward:
    """One backward pass to tensors, from some records whose own gradients are given."""

    def __init__(self, *seeds: tuple[Record, Record]) -> None:
        self.seeds: Cotangents = {}
        for root, seed in seeds:
            _accumulate(self.seeds, root, seed)
        self.order = postorder(self.seeds, _differentiable_inputs)
        self.latest: dict[Cell, Record] = {}
        self.cut_off: dict[Cell, Provenance] = {}  # Those behind a history that was dropped.
        self._dropped: list[Record] = []
        earlier: list[Record] = []  # A tensor that was written to is here with several values.
        for record in self.order:
            if (cell := record.cell()) is not None:
                other = self.latest.setdefault(cell, record)
                if other is not record:
                    older, self.latest[cell] = sorted((other, record), key=lambda x: x.serial)
                    earlier.append(older)
            if record.provenance is not None and not record.inputs:
                self._dropped.append(record)
                for source in record.provenance.all_sources():
                    self.cut_off[source.cell()] = record.provenance
        self._earlier: dict[Cell, list[Record]] = {}  # Those that count towards its gradient.
        self._earlier_cut_off: dict[Cell, Provenance] = {}
        self._find_earlier_uses(earlier)

    def _find_earlier_uses(self, earlier: list[Record]) -> None:
        earlier = [x for x in earlier if x.serial >= x.cell().storage.variable_since]
        overwritten = [
            (record, cell)
            for record in self._dropped
            if not is_written_weight(record)
            for provenance in postorder([record.provenance], lambda provenance: provenance.earlier)
            for cell in provenance.overwritten()
            if cell is not record.cell()
        ]
        if not earlier and not overwritten:
            return
        unspent = self._unspent()
        for record in earlier:
            since = record.cell().storage.open_since
            if record in unspent and max(unspent[record], record.serial) >= since:
                self._earlier.setdefault(record.cell(), []).append(record)
        for record, cell in overwritten:
            until = min(unspent.get(record, -1), record.differentiated or math.inf)
            if until >= cell.storage.open_since:
                self._earlier_cut_off[cell] = record.provenance

    def _unspent(self) -> dict[Record, float]:
        """For each record: until which serial some way to it had seen no backward pass.

        A use that was differentiated before a weight was written to has had its part in that step.
        So a hidden state that is carried from one step to the next counts as a constant.
        """
        unspent = dict.fromkeys(self.seeds, math.inf)
        for record in reversed(self.order):
            if record in unspent and not is_written_weight(record):
                until = min(unspent[record], record.differentiated or math.inf)
                for x in _differentiable_inputs(record):
                    unspent[x] = max(unspent.get(x, 0), until)
        return unspent

    @property
    def cells(self) -> list[Cell]:
        """Every cell that the root depends on."""
        weights = [cell for cell in self._earlier_cut_off if cell.requires_grad]
        return list(self.latest | self.cut_off | dict.fromkeys(weights))

    def run(self, cells: Iterable[Cell]) -> dict[Cell, Record]:
        """The gradients of those cells that have one. One that is cut off is Unavailable."""
        cells = list(cells)
        if trace := current.trace:
            trace.targets.update(cell for cell in cells if cell.serial < trace.start)
            trace.reached.update(cell for cell in self.latest if cell.serial < trace.start)
        values = {c: [self.latest[c], *self._earlier.get(c, ())] for c in cells if c in self.latest}
        # Where one value leads to another, only a pass that stops at each counts no use twice.
        apart = {cell for cell in self._earlier if cell in values and _are_linked(values[cell])}
        ends = [x for cell, own in values.items() if cell not in apart for x in own]
        cotangents, found = _propagate(self.order, self.seeds, ends), dict[Cell, Record]()
        for cell, own in values.items():
            parts = (
                pull_back(self.seeds.items(), own) if cell in apart else map(cotangents.get, own)
            )
            for part in filter(None, parts):
                is_lost = type(part.op) is Unavailable
                found[cell] = found[cell] + part if cell in found and not is_lost else part
        now = next_serial()
        for record in self.order:
            # A view of a weight outlasts a pass, and may well be in uses that have not had one.
            is_view = record.inputs and isinstance(record.op, View) and record.owner is not None
            if not (record.differentiated or is_view):
                record.differentiated = now
        for cell in cells:
            if cell in self.cut_off:
                found[cell] = _refusal(cell, self.cut_off[cell])
            elif cell in self._earlier_cut_off:
                found[cell] = _refusal(cell, self._earlier_cut_off[cell], _BEFORE_WRITING)
        return found

    def lost(self, cell: Cell) -> Record | None:
        """Unavailable, if the root depends on an earlier value of the cell by a dropped history."""
        for record in self._dropped:
            if record.provenance.involves(cell):
                return _refusal(cell, record.provenance, _BEFORE_WRITING)
        return None

    def release(self) -> None:
        """Lets go of the history that realized tensors kept for this pass."""
        if current.trace:  # Its writes may yet be undone.
            return
        for record in self.order:
            if record.provenance is not None and record.provenance.realized:
                forget_history(record)


def _are_linked(values: Sequence[Record]) -> bool:
    """Whether a gradient may flow from one of a tensor's values to an earlier one."""
    later = sorted(values, key=lambda value: value.serial)[1:]
    return any(type(x.op) is not Detach for value in later for x in value.inputs)


def _refusal(cell: Cell, provenance: Provenance, advice: str = _KEEP_OR_DETACH) -> Record:
    path, line = provenance.line
    reason = (
        f"this gradient has to pass through a tensor that was computed at {path}:{line} "
        f"(by realize, a jitted function or a read), whose history is gone. {advice}"
    )
    return Record(Unavailable(cell.value.dtype, cell.value.shape, reason))
