"""If, Loop and Scan. Python takes the branches, and each iteration records its body anew."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from weftgrad.errors import FormatError, ShapeError
from weftgrad.frontends.onnx.graph import OnnxGraph, OnnxNode
from weftgrad.frontends.onnx.operators.table import Evaluation, operator, take
from weftgrad.frontends.onnx.values import Value
from weftgrad.ir.dtype import float32
from weftgrad.tensor import Tensor


@operator("If")
def if_(
    condition: bool, *, run: Evaluation, then_branch: OnnxGraph, else_branch: OnnxGraph
) -> tuple[Value, ...]:
    return tuple(run.call(then_branch if condition else else_branch, []))


@operator("Loop")
def loop(
    trips: int | None, condition: Value, *carried: Value, run: Evaluation, body: OnnxGraph
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise FormatError("it has neither a trip count nor a condition, so it would never end")
    state, iterations = list(carried), []
    keep_going = np.array(True) if condition is None else run.read(condition)
    for iteration in itertools.count() if trips is None else range(trips):
        if not keep_going.item():
            break
        again, *results = run.call(body, [np.array(iteration, np.int64), keep_going, *state])
        run.end_iteration(again, *results)
        state = results[: len(state)]
        iterations.append(results[len(state) :])
        if condition is not None:
            keep_going = run.read(again)
    names = body.outputs[1 + len(state) :]
    columns = ([iteration[i] for iteration in iterations] for i in range(len(names)))
    return *state, *(
        _stacked(x, 0, body, name, run) for x, name in zip(columns, names, strict=True)
    )


def _stacked(
    items: Sequence[Value], axis: int, body: OnnxGraph, name: str, run: Evaluation
) -> Tensor:
    if items:
        return Tensor.stack(*map(run.tensor, items), dim=axis)
    spec = body.specs[name]  # With no iterations, only the body's declaration can give the shape.
    shape = [n if isinstance(n, int) else 0 for n in spec.shape or ()]
    shape.insert(axis % (len(shape) + 1), 0)
    return Tensor.zeros(shape, dtype=spec.dtype or float32)


@operator("Scan")
def scan(
    *inputs: Tensor,
    run: Evaluation,
    node: OnnxNode,
    body: OnnxGraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def scanned(values: Sequence[Tensor]) -> list[Value]:
        state: list[Value] = list(values[:-num_scan_inputs])
        zeros, iterations = [0] * num_scan_inputs, []
        backwards = scan_input_directions or directions or zeros
        series = list(zip(values[len(state) :], scan_input_axes or zeros, backwards, strict=True))
        if len(lengths := {x.shape[axis] for x, axis, _ in series}) != 1:
            raise ShapeError(f"the inputs that it scans have different lengths: {sorted(lengths)}")
        run.end_iteration(*values)
        for time in range(length := lengths.pop()):
            items = [take(x, axis, length - 1 - time if back else time) for x, axis, back in series]
            results = run.call(body, [*state, *items])
            run.end_iteration(*results)
            state = results[: len(state)]
            iterations.append(results[len(state) :])
        names = body.outputs[len(state) :]
        zeros = [0] * len(names)
        layouts = zip(
            names, scan_output_axes or zeros, scan_output_directions or zeros, strict=True
        )
        return state + [
            _stacked([row[i] for row in iterations[:: -1 if back else 1]], axis, body, name, run)
            for i, (name, axis, back) in enumerate(layouts)
        ]

    if node.version >= 9:
        return tuple(scanned(inputs))
    if node.inputs[0]:
        raise FormatError("sequence_lens, which only opset 8 has, is not supported")
    # In opset 8 everything has a batch axis first, and each example is scanned by itself.
    examples = [scanned([x[i] for x in inputs[1:]]) for i in range(inputs[1].shape[0])]
    return tuple(Tensor.stack(*map(run.tensor, parts)) for parts in zip(*examples, strict=True))
