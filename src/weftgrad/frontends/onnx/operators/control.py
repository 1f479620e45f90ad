"""If, Loop and Scan. Python takes the branches, and each turn records its body anew."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from weftgrad.errors import FormatError, ShapeError
from weftgrad.frontends.onnx.graph import Graph, Node
from weftgrad.frontends.onnx.operators.table import Run, operator, take
from weftgrad.frontends.onnx.values import Value
from weftgrad.ir.dtype import float32
from weftgrad.tensor import Tensor


@operator("If")
def if_(condition: bool, *, run: Run, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    return tuple(run.call(then_branch if condition else else_branch, []))


@operator("Loop")
def loop(
    trips: int | None, condition: Value, *carried: Value, run: Run, body: Graph
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise FormatError("it has neither a trip count nor a condition, so it would never end")
    state, turns = list(carried), []
    goes_on = np.array(True) if condition is None else run.read(condition)
    for turn in itertools.count() if trips is None else range(trips):
        if not goes_on.item():
            break
        again, *results = run.call(body, [np.array(turn, np.int64), goes_on, *state])
        run.end_turn(again, *results)
        state = results[: len(state)]
        turns.append(results[len(state) :])
        if condition is not None:
            goes_on = run.read(again)
    names = body.outputs[1 + len(state) :]
    columns = ([turn[i] for turn in turns] for i in range(len(names)))
    return *state, *(
        _stacked(x, 0, body, name, run) for x, name in zip(columns, names, strict=True)
    )


def _stacked(items: Sequence[Value], axis: int, body: Graph, name: str, run: Run) -> Tensor:
    if items:
        return Tensor.stack(*map(run.tensor, items), dim=axis)
    spec = body.specs[name]  # With no turns, only the body's declaration can give the shape.
    shape = [n if isinstance(n, int) else 0 for n in spec.shape or ()]
    shape.insert(axis % (len(shape) + 1), 0)
    return Tensor.zeros(shape, dtype=spec.dtype or float32)


@operator("Scan")
def scan(
    *inputs: Tensor,
    run: Run,
    node: Node,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def scanned(values: Sequence[Tensor]) -> list[Value]:
        state: list[Value] = list(values[:-num_scan_inputs])
        zeros, turns = [0] * num_scan_inputs, []
        backwards = scan_input_directions or directions or zeros
        series = list(zip(values[len(state) :], scan_input_axes or zeros, backwards, strict=True))
        if len(lengths := {x.shape[axis] for x, axis, _ in series}) != 1:
            raise ShapeError(f"the inputs that it scans have different lengths: {sorted(lengths)}")
        run.end_turn(*values)
        for turn in range(length := lengths.pop()):
            items = [take(x, axis, length - 1 - turn if back else turn) for x, axis, back in series]
            results = run.call(body, [*state, *items])
            run.end_turn(*results)
            state = results[: len(state)]
            turns.append(results[len(state) :])
        names = body.outputs[len(state) :]
        zeros = [0] * len(names)
        layouts = zip(
            names, scan_output_axes or zeros, scan_output_directions or zeros, strict=True
        )
        return state + [
            _stacked([turn[i] for turn in (turns[::-1] if back else turns)], axis, body, name, run)
            for i, (name, axis, back) in enumerate(layouts)
        ]

    if node.version >= 9:
        return tuple(scanned(inputs))
    if node.inputs[0]:
        raise FormatError("sequence_lens, which only opset 8 has, is not supported")
    # In opset 8 everything has a batch axis first, and each example is scanned by itself.
    examples = [scanned([x[i] for x in inputs[1:]]) for i in range(inputs[1].shape[0])]
    return tuple(Tensor.stack(*map(run.tensor, parts)) for parts in zip(*examples, strict=True))
