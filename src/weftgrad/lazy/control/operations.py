"""Records loops and branches.

    with Loop(length) as loop:
        total, x = loop.carry(zero), loop.item(xs)
        loop.update(total, total + x)
    (last,), (before,) = loop.finish([total])

The public functions, autograd and `vmap` all build them this way.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from weftgrad.ir.dtype import uint64
from weftgrad.ir.expr import Expr, Op
from weftgrad.ir.graph.analysis import is_anchor
from weftgrad.ir.graph.control import Conditional, ForLoop, Parameter, Position, WhileLoop
from weftgrad.ir.graph.primitives import Write
from weftgrad.ir.graph.views import Reshape, Slice
from weftgrad.ir.index import Size
from weftgrad.ir.node import postorder
from weftgrad.lazy.control.body import Body, Control
from weftgrad.lazy.control.checks import find_checks, taken_out, with_checks
from weftgrad.lazy.record import Example, Record, results_of, scalar
from weftgrad.lazy.tracing import Scope


class Loop(Scope):
    """The scope in which a loop's body is recorded.

    With no `length` it is a while loop, whose first carry says whether to go on.
    """

    def __init__(self, length: Size | None, reverse: bool = False) -> None:
        super().__init__(is_body=True)
        self._length, self._reverse = length, reverse
        self.iteration = Record(Example(uint64, ()))
        self.initial: dict[Record, Record] = {}  # By the carry's parameter,
        self.next: dict[Record, Record] = {}  # and so is this.
        self.scanned: dict[Record, Record] = {}

    def carry(self, initial: Record) -> Record:
        """A parameter that has this value in the first iteration."""
        self.initial[parameter := Record(Example(initial.dtype, initial.shape))] = initial
        return parameter

    def update(self, carry: Record, value: Record) -> None:
        """Says what a carry is in the next iteration."""
        self.next[carry] = value

    def item(self, whole: Record) -> Record:
        """A parameter that is each slice along the first axis in turn."""
        self.scanned[parameter := Record(Example(whole.dtype, whole.shape[1:]))] = whole
        return parameter

    def finish(self, stacked: Sequence[Record] = ()) -> tuple[list[Record], list[Record]]:
        """The last value of each carry, and these values of all iterations."""
        count, outputs = len(self.initial), [*self.next.values(), *stacked]
        made = postorder(outputs, lambda x: x.inputs if x.serial > self.start else ())
        if (iteration := self.iteration) and iteration in made:  # The body draws random numbers.
            self.initial[iteration], self.next[iteration] = scalar(0, uint64), iteration + 1
        first_check, inner = len(self.initial), [*map(taken_out, find_checks(self.start, outputs))]
        for check in inner:
            worst = self.carry(check.distance.like(0))
            self.update(worst, worst.binary(Op.MAX, check.distance))

        record = self._close(stacked)
        results, carried = results_of(record), record.op.carried
        pairs = zip(inner, results[first_check:carried], strict=True)
        checks = [x for check, worst in pairs for x in check.outside(worst)]
        given = _hand_out(record, [*results[:count], *results[carried:][: len(stacked)]], checks)
        return given[:count], given[count:]

    def _close(self, stacked: Sequence[Record]) -> Control:
        parameters, carried = [*self.initial, *self.scanned], len(self.initial)
        body = Body(self.start, parameters, [*map(self.next.__getitem__, self.initial), *stacked])
        inputs = [*self.initial.values(), *self.scanned.values(), *body.inputs[len(parameters) :]]
        operands, leaves = tuple([x.placeholder for x in inputs]), _parameters(inputs)
        if self._length is None:
            (graph,) = body.subgraphs(leaves, slice(None))
            return Control(WhileLoop(operands, graph), inputs, body, 0)
        for i in range(carried, len(parameters)):
            leaves[i] = Reshape(Slice(leaves[i], Position(), 0, 1, 1), parameters[i].shape)
        # What a backward pass would want is among the results, and is dead unless one comes.
        body.outputs += [x for x in residuals(body, carried) if x not in stacked]
        (graph,) = body.subgraphs(leaves, slice(None))
        op = ForLoop(operands, graph, carried, self._length, self._reverse)
        return Control(op, inputs, body, len(self.scanned))


def residuals(body: Body, carried: int) -> list[Record]:
    """What a backward pass takes from each iteration: its carries, and what is costly to redo."""
    costly = (x for x, op, _ in body.steps if is_anchor(op) and not isinstance(op, Write))
    return [*body.inputs[:carried], *costly]


class Branches(Scope):
    """The scope in which both branches of a conditional are recorded."""

    def __init__(self) -> None:
        super().__init__(is_body=True)

    def finish(
        self, predicate: Record, if_true: Sequence[Record], if_false: Sequence[Record]
    ) -> list[Record]:
        """The values of one branch, as the boolean scalar `predicate` says."""
        sides = [list(if_true), list(if_false)]
        found = [find_checks(self.start, side) for side in sides]
        inner = {record: taken_out(record) for record in dict.fromkeys(found[0] + found[1])}
        for side, own in zip(sides, found, strict=True):
            side += [c.distance if x in own else c.distance.like(0) for x, c in inner.items()]
        body, count = Body(self.start, None, sides[0] + sides[1]), len(sides[0])
        inputs = [predicate, *body.inputs]
        graphs = body.subgraphs(_parameters(inputs)[1:], slice(count), slice(count, None))
        op = Conditional(tuple([x.placeholder for x in inputs]), *graphs)
        results = results_of(record := Control(op, inputs, body, 0))
        pairs = zip(inner.values(), results[len(if_true) :], strict=True)
        checks = [x for check, worst in pairs for x in check.outside(worst)]
        return _hand_out(record, results[: len(if_true)], checks)


def _parameters(inputs: Sequence[Record]) -> list[Expr]:
    return [Parameter(i, x.dtype, x.shape) for i, x in enumerate(inputs)]


def _hand_out(record: Control, results: Sequence[Record], checks: Sequence[Record]) -> list[Record]:
    given = [with_checks(x, checks) for x in results]
    record.results = list(map(weakref.ref, given))
    return given
