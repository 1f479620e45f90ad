"""Reverse-mode differentiation over records. Gradients are records too, so this can be nested."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from weftgrad.graph.attention import Attention
from weftgrad.graph.primitives import Detach, Returned
from weftgrad.ir import watching
from weftgrad.ir.expr import Op
from weftgrad.ir.node import postorder
from weftgrad.tensor.attention import define
from weftgrad.tensor.history import Past
from weftgrad.tensor.record import Call, Record, Unavailable
from weftgrad.tensor.storage import Cell, forget_history
from weftgrad.tensor.tracing import current
from weftgrad.transforms.gradient_rules import Gradients, gradients_of

Totals = dict[Record, Record]

_KEEP_OR_DETACH = (
    "To keep it, set requires_grad=True on the source beforehand and differentiate inside any "
    "jitted function. To stop the gradient there on purpose, call detach()."
)


def _differentiable_inputs(record: Record) -> list[Record]:
    return [] if type(record.op) is Detach else [x for x in record.inputs if x.dtype.is_float]


def _add(totals: Totals, x: Record, part: Record) -> None:
    if part.shape != x.shape:  # A scalar operand goes with every element.
        part = part.reduce(Op.ADD, tuple(range(len(part.shape)))).reshape(())
    totals[x] = totals[x] + part if x in totals else part


def _propagate(
    order: Sequence[Record], seeds: Mapping[Record, Record], ends: Iterable[Record]
) -> Totals:
    """Goes backwards through `order`, but only where that leads to one of `ends`."""
    wanted, on_the_way = set(ends), []
    for record in order:
        if not wanted.isdisjoint(_differentiable_inputs(record)):
            wanted.add(record)
            on_the_way.append(record)

    totals = dict(seeds)
    of_results: defaultdict[Record, dict[int, Record]] = defaultdict(dict)  # For each Call.
    for record in watching.watcher.backwards(on_the_way):
        parts: Gradients | None
        if isinstance(record, Call) and record in of_results:
            parts = record.pullback([of_results[record].get(i) for i in range(record.count)])
        elif record not in totals:
            continue
        elif isinstance(record.op, Returned):
            of_results[record.inputs[1]][record.op.number] = totals[record]
            continue
        elif (parts := gradients_of(record, totals[record])) is None:
            parts = _by_definition(record, totals[record])
        for x, part in zip(record.inputs, parts, strict=True):
            if part is not None and x in wanted:
                _add(totals, x, part)
    return totals


def pull_back(
    seeds: Iterable[tuple[Record, Record | None]],
    ends: Sequence[Record],
    stop: Collection[Record] = (),
) -> Gradients:
    """Given some records' gradients: that of each of `ends`. It looks no further than them."""
    totals: Totals = {}
    for root, seed in seeds:
        if seed is not None:
            _add(totals, root, seed)
    leaves = {*ends, *stop}
    order = postorder(totals, lambda x: () if x in leaves else _differentiable_inputs(x))
    totals = _propagate([record for record in order if record not in leaves], totals, ends)
    return [totals.get(end) for end in ends]


def _by_definition(record: Record, g: Record) -> Gradients:
    assert isinstance(record.op, Attention)
    operands = [x.again() for x in record.inputs]
    return pull_back([(define(record.op, operands), g)], operands)


class Backward:
    """One backward pass to tensors, from some records whose own gradients are given."""

    def __init__(self, *seeds: tuple[Record, Record]) -> None:
        self.seeds: Totals = {}
        for root, seed in seeds:
            _add(self.seeds, root, seed)
        self.order = postorder(self.seeds, _differentiable_inputs)
        # A tensor that was written to is here in several versions. Its gradient is the latest's.
        self.latest: dict[Cell, Record] = {}
        self.cut_off: dict[Cell, Past] = {}  # Those behind a record whose history was dropped.
        self._dropped: list[Past] = []
        for record in self.order:
            cell = record.cell()
            if cell is not None and record.serial >= self.latest.get(cell, record).serial:
                self.latest[cell] = record
            if record.past is not None and not record.inputs:
                self._dropped.append(record.past)
                for source in record.past.everything():
                    self.cut_off[source.cell()] = record.past

    @property
    def cells(self) -> list[Cell]:
        """Every cell that the root depends on."""
        return list(self.latest | self.cut_off)

    def run(self, cells: Iterable[Cell]) -> dict[Cell, Record]:
        """The gradients of those cells that have one. One that is cut off is Unavailable."""
        cells = list(cells)
        if trace := current.trace:
            trace.targets.update(cell for cell in cells if cell.serial < trace.start)
            trace.reached.update(cell for cell in self.latest if cell.serial < trace.start)
        ends = [self.latest[cell] for cell in cells if cell in self.latest]
        totals = _propagate(self.order, self.seeds, ends)
        found = {c: totals[self.latest[c]] for c in cells if self.latest.get(c) in totals}
        return found | {c: _refusal(c, self.cut_off[c]) for c in cells if c in self.cut_off}

    def lost(self, cell: Cell) -> Record | None:
        """Unavailable, if the root depends on an earlier value of the cell by a dropped history."""
        for past in self._dropped:
            if past.involves(cell):
                return _refusal(cell, past, "Take the gradient before writing to the source.")
        return None

    def release(self) -> None:
        """Lets go of the history that realized tensors kept for this pass."""
        if current.trace:  # Its writes may yet be undone.
            return
        for record in self.order:
            if record.past is not None and record.past.realized:
                forget_history(record)


def _refusal(cell: Cell, past: Past, advice: str = _KEEP_OR_DETACH) -> Record:
    reason = (
        f"this gradient has to pass through a tensor that was computed at {past.line[0]}:"
        f"{past.line[1]} (by realize, a jitted function or a read), whose history is gone. {advice}"
    )
    return Record(Unavailable(cell.value.dtype, cell.value.shape, reason))
