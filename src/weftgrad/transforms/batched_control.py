"""The batching rules of loops and branches: one loop runs all examples in step.

Where the predicate differs between examples, a branch computes both sides and selects. A while loop
then goes on until every example is done, and those that are done keep their values.
"""

from __future__ import annotations

from typing import Protocol

from weftgrad.ir.expr import Op
from weftgrad.ir.graph.control import Conditional, ForLoop
from weftgrad.lazy.autograd.backward import pull_back
from weftgrad.lazy.autograd.control import control_gradient
from weftgrad.lazy.autograd.rules import Gradients
from weftgrad.lazy.control.body import Control
from weftgrad.lazy.control.operations import Branches, Loop
from weftgrad.lazy.record import Example, Record, with_custom_vjp

Results = list[tuple[Record, bool]]  # Each with whether it has the batch axis.


class Batcher(Protocol):
    """That of `batching.py`."""

    batched: dict[Record, Record]

    def visit(self, root: Record) -> bool: ...
    def either(self, x: Record) -> Record: ...
    def lifted(self, x: Record) -> Record: ...


def batch_control(batch: Batcher, record: Control) -> Results:
    if not isinstance(record.op, Conditional):
        return _loop(batch, record)
    return (_selection if record.inputs[0] in batch.batched else _branch)(batch, record)


def _value(batch: Batcher, x: Record, has_axis: bool) -> Record:
    batch.visit(x)
    return batch.lifted(x) if has_axis else batch.either(x)


def _example(batch: Batcher, whole: Record, has_axis: bool) -> Record:
    if not has_axis:
        return whole
    batch.batched[example := Record(Example(whole.dtype, whole.shape[1:]))] = whole
    return example


def _loop(batch: Batcher, record: Control) -> Results:
    op, body, inputs, carried = record.op, record.body, record.inputs, record.op.carried
    differ = {i for i, x in enumerate(inputs) if x in batch.batched}
    while not (more := {i for i in body.affected_by(differ) if i < carried}) <= differ:
        differ |= more
    if is_ragged := not isinstance(op, ForLoop) and 0 in differ:
        differ.update(range(carried))

    with Loop(op.length, op.reverse) if isinstance(op, ForLoop) else Loop(None) as loop:
        initial = [_value(batch, inputs[i], i in differ) for i in range(carried)]
        any_left = loop.carry(_any(initial[0])) if is_ragged else None
        parameters = list(map(loop.carry, initial))
        for i in range(carried, carried + record.scanned):
            parameters.append(loop.item(batch.either(inputs[i]).move_axis(0, int(i in differ))))
        examples = [_example(batch, x, i in differ) for i, x in enumerate(parameters)]
        outputs = body([*examples, *inputs[len(examples) :]])
        for i in range(carried):
            output = examples[0].where(outputs[i], examples[i]) if is_ragged else outputs[i]
            loop.update(parameters[i], value := _value(batch, output, i in differ))
            if any_left and i == 0:
                loop.update(any_left, _any(value))
        has_axis = list(map(batch.visit, outputs[carried:]))
    lasts, stacks = loop.finish([batch.either(x) for x in outputs[carried:]])
    results = [(x, i in differ) for i, x in enumerate(lasts[is_ragged:])]
    return results + [(x.move_axis(int(b), 0), b) for x, b in zip(stacks, has_axis, strict=True)]


def _any(flags: Record) -> Record:
    return flags.reduce(Op.MAX, (0,)).reshape(())


def _branch(batch: Batcher, record: Control) -> Results:
    with Branches() as branches:
        outputs, count = record.body(record.inputs[1:]), len(record.op.types)
        differ = list(map(batch.visit, outputs))
        has_axis = [differ[i] or differ[count + i] for i in range(count)]
        values = [_value(batch, x, has_axis[i % count]) for i, x in enumerate(outputs)]
    results = branches.finish(batch.either(record.inputs[0]), values[:count], values[count:])
    return list(zip(results, has_axis, strict=True))


def _selection(batch: Batcher, record: Control) -> Results:
    """Its gradient selects too. That of `where` would multiply the other side's NaNs by zero."""

    def pullback(gradients: Gradients) -> Gradients:
        return control_gradient(record, gradients, record.inputs, pull_back)

    outputs, count = record.body(record.inputs[1:]), len(record.op.types)
    chosen = [record.inputs[0].where(outputs[i], outputs[count + i]) for i in range(count)]
    return [
        (_value(batch, x, True), True) for x in with_custom_vjp(chosen, record.inputs, pullback)
    ]
