"""Closure conversion: takes the records that a body's function made, and closes them off.

    lambda h, x: (h @ w.T + x * 2).tanh()   ->   parameters h and x; captured w.T and 2

A loop's body keeps only what depends on its parameters. The rest is captured, and so is computed
once, before the loop: that is loop-invariant code motion. A branch keeps all that it made.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from weftgrad.errors import TransformError
from weftgrad.ir import watching
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.control import ControlFlow, Subgraph
from weftgrad.ir.graph.primitives import Detach, Identity, Transfer, Update
from weftgrad.ir.graph.views import Expand
from weftgrad.ir.node import postorder
from weftgrad.lazy.record import CustomVJP, Pullback, Record, forwarded_value, straight_through
from weftgrad.support.weak import WeakSet


class Step(NamedTuple):
    """A record as it was when the body was closed. Computing it later would clear its inputs."""

    record: Record
    op: Expr
    inputs: tuple[Record, ...]


class Body:
    """A function from `inputs`, which are its parameters and then what it captured, to `outputs`.

    It keeps the records, and not only their graph, since a custom gradient is Python.
    """

    def __init__(
        self, start: int, parameters: Sequence[Record] | None, outputs: Sequence[Record]
    ) -> None:
        """Its function began at the serial `start`. A branch has None for `parameters`."""
        self._start, self.outputs = start, list(outputs)
        inside = _inside(start, parameters, outputs)
        order = postorder(outputs, lambda record: record.inputs if record in inside else ())
        self.steps = [Step(x, x.op, x.inputs) for x in order if x in inside]
        self.inputs = list(
            dict.fromkeys([*(parameters or ()), *(x for x in order if x not in inside)])
        )

    def subgraphs(self, leaves: Sequence[Expr], *parts: slice) -> list[Subgraph]:
        """A graph for each part of its outputs, with `leaves` for its inputs."""
        nodes = dict(zip(self.inputs, leaves, strict=True))
        for record, op, inputs in self.steps:
            same = inputs[0] if type(op) in (Identity, Detach) else forwarded_value(record)
            nodes[record] = nodes[same] if same else op.with_inputs([nodes[x] for x in inputs])
        watching.watcher.made_body(self, nodes)
        return [Subgraph(tuple([nodes[x] for x in self.outputs[part]])) for part in parts]

    def affected_by(self, inputs: Iterable[int]) -> set[int]:
        """The numbers of the outputs that depend on any of these inputs."""
        reached = {self.inputs[i] for i in inputs}
        for record, _, operands in self.steps:
            if not reached.isdisjoint(operands):
                reached.add(record)
        return {i for i, x in enumerate(self.outputs) if x in reached}

    def reached_from(self, outputs: Iterable[int]) -> set[int]:
        """The numbers of the inputs that a gradient of these outputs can reach."""
        reached = {self.outputs[i] for i in outputs}
        for record, op, operands in reversed(self.steps):
            if record in reached and type(op) is not Detach:
                reached.update(x for x in operands if x.dtype.is_inexact)
        return {i for i, x in enumerate(self.inputs) if x in reached}

    def __call__(
        self, arguments: Sequence[Record], known: Mapping[Record, Record] | None = None
    ) -> list[Record]:
        """Records its steps again. Those in `known` get that value, and keep their own gradient."""
        new = dict(zip(self.inputs, arguments, strict=True))
        for step in self.steps:
            with watching.watcher.in_place_of(step.record):
                record = self._again(step, new)
            if known and (value := known.get(step.record)):
                record = straight_through(record, value) if record.dtype.is_inexact else value
            new[step.record] = record
        return [new[x] for x in self.outputs]

    def _again(self, step: Step, new: dict[Record, Record]) -> Record:
        record, inputs = step.record, tuple([new.get(x, x) for x in step.inputs])
        if isinstance(record, CustomVJP):
            return CustomVJP(step.op, inputs, self._translated(record.pullback, new))
        return (
            record.with_inputs(inputs) if isinstance(record, Control) else Record(step.op, inputs)
        )

    def _translated(self, pullback: Pullback, new: dict[Record, Record]) -> Pullback:
        """A custom pullback closes over the first call's records. This one reads another's."""

        def translated(gradients: Sequence[Record | None]) -> list[Record | None]:
            parts, known = pullback(gradients), new | {g: g for g in gradients if g}

            def below(record: Record) -> Sequence[Record]:
                return () if record in known or record.serial < self._start else record.inputs

            for x in postorder(filter(None, parts), below):
                if any(known.get(y, y) is not y for y in below(x)):
                    known[x] = self._again(Step(x, x.op, x.inputs), known)
            return [part and known.get(part, part) for part in parts]

        return pullback if pullback is tuple else translated


def _inside(
    start: int, parameters: Collection[Record] | None, outputs: Sequence[Record]
) -> set[Record]:
    def is_outside(record: Record) -> bool:
        if record.serial < start or record.buffer is not None or not record.inputs:
            return True
        return parameters is None and (type(record.op) is Transfer or is_variable(record))

    def is_variable(record: Record) -> bool:
        """Whether a gradient may be asked for it, so that autograd must see it."""
        cell = record.cell()
        return cell is not None and (cell.serial < start or bool(cell.requires_grad))

    order = postorder(outputs, lambda record: () if is_outside(record) else record.inputs)
    varying = set(parameters or ())
    for record in order:
        # Hoisted out of a loop that runs no times, an endless loop would run.
        stays = parameters is None or (isinstance(record.op, ControlFlow) and record.op.may_not_end)
        if not is_outside(record) and (stays or not varying.isdisjoint(record.inputs)):
            varying.add(record)
    inside = varying.difference(parameters or ())
    for record in list(inside):
        if type(record.op) is Transfer:
            raise TransformError(
                "the body of a loop or a branch cannot move or shard the tensors that it computes: "
                "do that before or after it"
            )
        if type(record.op) is Update:  # Its region is no value, but says where it writes.
            inside.update(postorder(record.inputs[1:2], lambda view: view.inputs[:1]))
        # A broadcast is free to repeat, and its source has the smaller gradient to accumulate.
        broadcasts = (x for x in record.inputs if type(x.op) is Expand and not is_outside(x))
        inside.update(x for x in broadcasts if not is_variable(x))
    return inside


class Control(Record):
    """A loop or a branch. Its inputs are the body's arguments, after a branch's predicate.

    A ForLoop's are its carries, then the `scanned` that it takes one slice of, and then the rest.
    """

    __slots__ = ("body", "results", "scanned")
    op: ControlFlow

    def __init__(self, op: ControlFlow, inputs: Sequence[Record], body: Body, scanned: int) -> None:
        super().__init__(op, tuple(inputs))
        self.body, self.scanned = body, scanned
        self.results: list[weakref.ref[Record]] = []  # Those that were handed out.
        alive.add(self)

    def with_inputs(self, inputs: Sequence[Record], **changes: object) -> Control:
        return Control(self.op, inputs, self.body, self.scanned)


alive = WeakSet[Control]()  # Usually empty, which spares `realize` a search.


def other_results(order: Sequence[Record]) -> dict[Record, Control]:
    """Results of these records' loops that are still held. Later, each would run a loop again."""
    seen = set(order)
    results = {x(): r for r in order if type(r) is Control for x in r.results}
    return {x: r for x, r in results.items() if x and x.buffer is None and x not in seen}
