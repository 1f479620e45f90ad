"""Reverse-mode differentiation over records. Gradients are records too, so this can be nested."""

from __future__ import annotations

from collections.abc import Iterable

from weftgrad.graph.primitives import Detach
from weftgrad.ir.expr import Op
from weftgrad.ir.node import postorder
from weftgrad.tensor.history import Past
from weftgrad.tensor.record import Record, Unavailable
from weftgrad.tensor.storage import Cell, forget_history
from weftgrad.transforms.gradient_rules import gradients_of


def _differentiable_inputs(record: Record) -> list[Record]:
    return [] if type(record.op) is Detach else [x for x in record.inputs if x.dtype.is_float]


class Backward:
    """One backward pass, from `root`, whose own gradient is `seed`."""

    def __init__(self, root: Record, seed: Record) -> None:
        self.root, self.seed = root, seed
        self.order = postorder([root], _differentiable_inputs)
        # A tensor that was written to is here in several versions. Its gradient is the latest's.
        self.latest: dict[Cell, Record] = {}
        self.cut_off: dict[Cell, Past] = {}  # Those behind a record whose history was dropped.
        for record in self.order:
            cell = record.cell()
            if cell is not None and record.serial >= self.latest.get(cell, record).serial:
                self.latest[cell] = record
            if record.past is not None and not record.inputs:
                for source in record.past.everything():
                    self.cut_off[source.cell()] = record.past

    @property
    def cells(self) -> list[Cell]:
        """Every cell that the root depends on."""
        return list(self.latest | self.cut_off)

    def run(self, cells: Iterable[Cell]) -> dict[Cell, Record]:
        """The gradients of those cells that have one. One that is cut off is Unavailable."""
        cells = list(cells)
        wanted = {self.latest[cell] for cell in cells if cell in self.latest}
        for record in self.order:
            if not wanted.isdisjoint(_differentiable_inputs(record)):
                wanted.add(record)

        totals = {self.root: self.seed}
        for record in reversed(self.order):
            if record not in totals or wanted.isdisjoint(_differentiable_inputs(record)):
                continue
            for x, part in zip(record.inputs, gradients_of(record, totals[record]), strict=True):
                if part is not None and x in wanted:
                    if part.shape != x.shape:  # A scalar operand goes with every element.
                        part = part.reduce(Op.ADD, tuple(range(len(part.shape)))).reshape(())
                    totals[x] = totals[x] + part if x in totals else part

        found = {c: totals[self.latest[c]] for c in cells if self.latest.get(c) in totals}
        return found | {c: _refusal(c, self.cut_off[c]) for c in cells if c in self.cut_off}

    def release(self) -> None:
        """Lets go of the history that realized tensors kept for this pass."""
        for record in self.order:
            if record.past is not None and record.past.realized:
                forget_history(record)


def _refusal(cell: Cell, past: Past) -> Record:
    reason = (
        f"this gradient has to pass through a tensor that was computed at {past.line[0]}:"
        f"{past.line[1]} (by realize, a jitted function or a read), whose history is gone. To keep "
        "it, set requires_grad=True on the source beforehand and differentiate inside any jitted "
        "function. To stop the gradient there on purpose, call detach()."
    )
    return Record(Unavailable(cell.value.dtype, cell.value.shape, reason))
