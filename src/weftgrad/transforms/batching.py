"""`vmap`: runs a function on one stand-in example, then gives every record a batch axis.

    y = w @ x, for x: [4]   ->   y = einsum("ij,bj->bi", w, xs), for xs: [B, 4]

That axis comes first. A batching rule takes a record and its inputs, of which some have the axis,
and gives the record with the axis. So a loop of matrix-vector products becomes one matrix product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weftgrad.errors import ShapeError, TransformError
from weftgrad.ir import watching
from weftgrad.ir.expr import Elementwise, Op
from weftgrad.ir.graph.attention import Attention
from weftgrad.ir.graph.custom import CustomKernel
from weftgrad.ir.graph.primitives import (
    Contract,
    Gather,
    GroupedProduct,
    Placeholder,
    Reduce,
    Update,
)
from weftgrad.ir.graph.results import MultiResult, Result
from weftgrad.ir.graph.views import After, Expand, Pad, Permute, Reshape, Slice, with_axis
from weftgrad.ir.index import Size
from weftgrad.ir.node import postorder
from weftgrad.lazy.autograd.rules import Gradients
from weftgrad.lazy.control.body import Control
from weftgrad.lazy.record import CustomVJP, Example, Record, apply, positions, results_of
from weftgrad.lazy.sizes import equal
from weftgrad.lazy.tracing import Scope
from weftgrad.tensor.arguments import to_axis
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.batched_control import batch_control
from weftgrad.transforms.trees import map_results
from weftgrad.transforms.wrapping import Transformed


class _Batcher:
    """Maps each record of one example to the record of the whole batch."""

    def __init__(self, size: Size, start: int, batched: dict[Record, Record]) -> None:
        self.size, self.start, self.batched = size, start, batched
        self.same: dict[Record, Record] = {}  # What is the same for all examples.
        # Of each new tuple, all made with it. A pullback may ask for one later, inside a JIT's
        # trace, where the older tuple would then be a leaf.
        self.results: dict[Record, list[tuple[Record, bool]]] = {}  # With whether each differs.

    def visit(self, root: Record) -> bool:
        """Whether `root` differs from one example to the next."""

        def unvisited(record: Record) -> list[Record]:
            inputs = record.inputs if record.serial > self.start else ()
            return [x for x in inputs if x not in self.batched and x not in self.same]

        for record in postorder([root], unvisited):
            if record in self.batched or record in self.same:
                continue
            with watching.watcher.in_place_of(record):
                self._add(record)
        return root in self.batched

    def _add(self, record: Record) -> None:
        inputs = record.inputs if record.serial > self.start else ()
        if inputs and isinstance(record.op, Result) and inputs[0] in self.results:
            new, differs = self.results[inputs[0]][record.op.number]
            (self.batched if differs else self.same)[record] = new
        elif isinstance(record, Control) and not self.batched.keys().isdisjoint(inputs):
            self.results[record], self.same[record] = batch_control(self, record), record
        elif any(x in self.batched for x in inputs[: 1 if isinstance(record.op, After) else None]):
            self.batched[record] = self.rule(record)
        elif any(self.either(x) is not x for x in inputs):  # Only what it waits for differs.
            self.same[record] = record.with_inputs([*map(self.either, inputs)])
        else:
            self.same[record] = record
        if isinstance(record.op, MultiResult) and (new := self.either(record)) is not record:
            self.results[record] = [(x, record in self.batched) for x in results_of(new)]

    def either(self, x: Record) -> Record:
        return self.batched.get(x) or self.same[x]

    def lifted(self, x: Record) -> Record:
        """With the batch axis, which is only a view if `x` is the same for all."""
        return self.batched.get(x) or self.same[x].expand((self.size, *x.shape))

    def rule(self, record: Record) -> Record:
        op, inputs, shape = record.op, record.inputs, (self.size, *record.shape)
        if isinstance(record, CustomVJP):
            return self.call(record)
        match op:
            case Elementwise() | Attention():
                return record.with_inputs([self.operand(x, record) for x in inputs])
            case Reshape() | Expand() | Permute() | Slice() | Pad() | After():
                return self.view(record, self.lifted(inputs[0]))
            case Reduce(axes=axes):
                return record.with_inputs([self.lifted(inputs[0])], axes=tuple(i + 1 for i in axes))
            case Contract():
                label = (len(op.sizes),)
                left, right = (label * (x in self.batched) for x in inputs)
                labels = left + op.left_labels, right + op.right_labels, label + op.labels
                operands = [self.either(x) for x in inputs]
                return apply(Contract, operands, *labels, (*op.sizes, self.size), op.windows)
            case Gather(axis=axis) if inputs[0] not in self.batched:
                # As one long lookup, so that a table's gradient is not made for each example.
                index = self.batched[inputs[1]].move_axis(0, axis)
                line = index.reshape(with_axis(op.shape, axis, self.size * op.shape[axis]))
                picked = apply(Gather, [self.same[inputs[0]], line], axis)
                return picked.reshape(index.shape).move_axis(axis, 0)
            case GroupedProduct():
                return self.grouped(op, *map(self.lifted, inputs))
            case CustomKernel():
                raise TransformError(
                    f"vmap cannot map the custom kernel {op.code.kernel.name}: give the kernel a "
                    "batch axis of its own"
                )
            case Update():
                region = self.region(inputs[1], Record(Placeholder(op.dtype, shape)))
                return apply(Update, [self.lifted(inputs[0]), region, self.lifted(inputs[2])])
        # The rest keep every axis, or work along one.
        along = getattr(op, "axis", None)
        changes = {} if along is None else {"axis": along + 1}
        return record.with_inputs([self.lifted(x) for x in inputs], **changes)

    def grouped(self, op: GroupedProduct, left: Record, right: Record, bounds: Record) -> Record:
        """The examples lie end to end along the axis that is cut, each with groups of its own."""
        groups, length = bounds.shape[1] - 1, left.shape[1 if op.cuts_rows else 2]
        starts = bounds.slice(1, 0, groups)
        starts = starts + positions(starts.shape, 0, starts.dtype) * length
        bounds = starts.reshape((self.size * groups,)).pad(((0, 1),), self.size * length)

        def joined(x: Record) -> Record:
            return x.reshape((self.size * x.shape[1], *x.shape[2:]))

        left = joined(left) if op.cuts_rows else joined(left.move_axis(1, 2)).move_axis(0, 1)
        return apply(GroupedProduct, [left, joined(right), bounds]).reshape((self.size, *op.shape))

    def operand(self, x: Record, user: Record) -> Record:
        """A scalar goes with every element, but with a batch axis it is no longer a scalar."""
        if x.shape:
            return self.lifted(x)
        if x not in self.batched:
            return self.same[x]
        spread = self.batched[x].reshape((self.size,) + (1,) * len(user.shape))
        return spread.expand((self.size, *user.shape))

    def view(self, record: Record, source: Record) -> Record:
        changes: dict[str, Any] = {"shape": (self.size, *record.shape)}
        match record.op:
            case Permute(order=order):
                changes["order"] = (0, *(axis + 1 for axis in order))
            case Pad(widths=widths):
                changes["widths"] = ((0, 0), *widths)
            case op if hasattr(op, "axis"):
                changes["axis"] = op.axis + 1
        return record.with_inputs([source, *map(self.either, record.inputs[1:])], **changes)

    def region(self, record: Record, whole: Record) -> Record:
        return self.view(record, self.region(record.inputs[0], whole)) if record.inputs else whole

    def call(self, call: CustomVJP) -> CustomVJP:
        """Its pullback is mapped over the examples too."""

        def pullback(gradients: Gradients) -> Gradients:
            examples = [g and Record(Example(g.dtype, g.shape[1:])) for g in gradients]
            self.batched.update((x, g) for x, g in zip(examples, gradients, strict=True) if x and g)
            parts: list[Record | None] = []
            for x, part in zip(call.arguments, call.pullback(examples), strict=True):
                if part is not None:
                    self.visit(part)
                    part = self.lifted(part)
                    if x not in self.batched:
                        part = part.reduce(Op.ADD, (0,)).reshape(x.shape)
                parts.append(part)
            return parts

        values = call.inputs[: len(call.inputs) - len(call.arguments)]
        inputs = (*map(self.lifted, values), *map(self.either, call.arguments))
        return CustomVJP(call.op.with_inputs([x.placeholder for x in inputs]), inputs, pullback)


def _map_with_axes(change: Callable[[Tensor, Any], Tensor], tree: Any, axes: Any) -> Any:
    """`axes` is an axis or None for the whole tree, or has one such thing for each of its parts."""

    def leaf(x: Any) -> Any:
        x = Tensor(x) if isinstance(x, np.ndarray) and axes is not None else x
        return change(x, axes) if isinstance(x, Tensor) else x

    if axes is None or isinstance(axes, int):
        return map_results(leaf, tree)
    if isinstance(tree, dict) and isinstance(axes, dict) and axes.keys() == tree.keys():
        return {key: _map_with_axes(change, item, axes[key]) for key, item in tree.items()}
    if isinstance(tree, tuple | list) and isinstance(axes, Sequence) and len(axes) == len(tree):
        items = [_map_with_axes(change, *pair) for pair in zip(tree, axes, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    raise ShapeError(f"vmap's axes {axes} do not match the structure of {tree!r:.120}")


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Makes a function that applies `function` to each slice along an axis, and stacks the results.

    `in_axes` is that axis, or one for each positional argument, with None for one that is passed
    whole, as keyword arguments are. Each example draws its own random numbers.
    """

    return Transformed(_mapped, function, in_axes, out_axes)


def _mapped(
    function: Callable[..., Any], in_axes: Any, out_axes: Any, /, *args: Any, **kwargs: Any
) -> Any:
    batched: dict[Record, Record] = {}

    def example_of(tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return tensor
        if not tensor.ndim:
            raise ShapeError(f"cannot map over axis {axis} of a scalar: give it an axis of None")
        whole = tensor._value.move_axis(to_axis(axis, tensor.shape), 0)
        batched[example := Record(Example(whole.dtype, whole.shape[1:]))] = whole
        return tensor._result(example)

    examples = _map_with_axes(example_of, args, in_axes)
    sizes = list(dict.fromkeys(whole.shape[0] for whole in batched.values()))
    if not sizes or not all(equal(n, sizes[0]) for n in sizes):
        raise ShapeError(f"vmap needs tensors whose mapped axes have one size, not {sizes}")
    batched = {example: whole.fitted(tuple(sizes[:1])) for example, whole in batched.items()}
    scope = Scope(examples=sizes[0], batched=batched)
    batch = _Batcher(sizes[0], scope.start, batched)
    try:
        with scope:
            result = function(*examples, **kwargs)
    finally:
        _refuse_writes(scope, batch)

    def stacked(tensor: Tensor, axis: int | None) -> Tensor:
        value = tensor._value
        if batch.visit(value) and axis is None:
            raise ShapeError("a result with an out axis of None differs between examples")
        if axis is None:
            return tensor._result(batch.same[value])
        return tensor._result(batch.lifted(value).move_axis(0, to_axis(axis, value.shape, extra=1)))

    return _map_with_axes(stacked, result, out_axes)


def _refuse_writes(scope: Scope, batch: _Batcher) -> None:
    """A write that differs by example has no one meaning. It is undone, so that nothing is lost."""
    wrong = {s: old for s, old in scope.written.items() if batch.visit(s.value) or batch.visit(old)}
    for storage, old in wrong.items():
        storage.set(old)
    if wrong:
        raise TransformError(
            "a function under vmap cannot write to its mapped arguments, or write values that "
            "depend on them to a tensor from outside. Clone it first, or return the new value."
        )
