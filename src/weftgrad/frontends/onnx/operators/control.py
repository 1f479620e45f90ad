"""If, Loop and Scan, as `cond`, `while_loop` and `scan`.

Those need fixed shapes. Where a value changes its shape or is a sequence, or a subgraph must read a
tensor, Python takes the branch or drives the loop, and each iteration records its body anew.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from weftgrad.errors import FormatError, JitError, ShapeError, TransformError
from weftgrad.frontends.onnx.graph import OnnxGraph, OnnxNode
from weftgrad.frontends.onnx.operators.sequences import Unstacked
from weftgrad.frontends.onnx.operators.table import Evaluation, moved, operator
from weftgrad.frontends.onnx.values import Value, tensors_in
from weftgrad.ir.dtype import float32, int64
from weftgrad.ir.node import postorder
from weftgrad.tensor import Tensor
from weftgrad.transforms.control import cond, scan, while_loop

# A loop that stops by itself stacks its outputs in chunks, since their number is not known.
CHUNK_ITERATIONS, CHUNK_BYTES = 1024, 16 << 20

Values = list[Value]
Step = tuple[Value, Values, Values]  # Whether to go on, the next carries, and what is stacked.


@operator("If")
def if_(
    condition: Value, *, run: Evaluation, then_branch: OnnxGraph, else_branch: OnnxGraph
) -> tuple[Value, ...]:
    def branch(graph: OnnxGraph) -> Callable[[], list[Tensor]]:
        return lambda: list(map(run.tensor, run.call(graph, [])))

    if isinstance(condition, Tensor):
        both = partial(cond, condition, branch(then_branch), branch(else_branch))
        if results := run.attempt(both):
            return tuple(results)
    return tuple(run.call(then_branch if run.read(condition).item() else else_branch, []))


@operator("Loop")
def loop(
    trips: Value, condition: Value, *carried: Value, run: Evaluation, body: OnnxGraph
) -> tuple[Value, ...]:
    if trips is None and condition is None:
        raise FormatError("it has neither a trip count nor a condition, so it would never end")
    # A sequence that only grows by one item in each iteration is as good as a stacked output.
    sequences = {i: x for i, x in enumerate(carried) if isinstance(x, list)}
    appends = {i: node for i in sequences if (node := _appending(body, i))}
    rest = [x for i, x in enumerate(carried) if i not in appends]
    results = _Loop(run, _stacking(body, appends), trips, condition, rest).compiled()
    if results is None:
        return tuple(_Loop(run, body, trips, condition, list(carried)).interpreted())
    stacks = [results.pop() for _ in appends][::-1]
    for i, stack in zip(appends, stacks, strict=True):
        items = Unstacked(run.tensor(stack))
        results.insert(i, [*sequences[i], *items] if sequences[i] else items)
    return tuple(results)


def _appending(body: OnnxGraph, number: int) -> OnnxNode | None:
    """The node that appends to this carry, if nothing else in the body touches it."""
    old, new = body.inputs[2 + number :][:1], body.outputs[1 + number :][:1]
    nodes = [node for node in body.nodes if not {*old, *new}.isdisjoint(node.reads)]
    if len(nodes) != 1 or [name for name in body.outputs if name in old + new] != new:
        return None
    (node,) = nodes
    is_append = node.operator == "SequenceInsert" and not any(node.inputs[2:])
    return node if is_append and (node.inputs[:1], node.outputs) == (old, new) else None


def _stacking(body: OnnxGraph, appends: Mapping[int, OnnxNode]) -> OnnxGraph:
    """The body without those carries, and with what it appended as its last outputs."""
    inputs = [name for i, name in enumerate(body.inputs, -2) if i not in appends]
    outputs = [name for i, name in enumerate(body.outputs, -1) if i not in appends]
    outputs += [node.inputs[1] for node in appends.values()]
    nodes = [node for node in body.nodes if node not in appends.values()]
    return replace(body, inputs=inputs, outputs=outputs, nodes=nodes)


class _State(NamedTuple):
    """The carry of a Loop that stops by itself."""

    iteration: Tensor
    goes_on: Tensor
    carried: list[Tensor]
    filled: Tensor  # How many rows of the chunks.
    chunks: list[Tensor]


class _Loop:
    """One Loop node, and the three ways to run it."""

    def __init__(
        self, run: Evaluation, body: OnnxGraph, trips: Value, condition: Value, carried: Values
    ) -> None:
        self.run, self.body, self.trips, self.carried = run, body, trips, carried
        self.has_condition = condition is not None
        self.first: Any = np.array(True) if condition is None else condition
        self.names = body.outputs[1 + len(carried) :]  # Of the outputs that it stacks.

    def compiled(self) -> Values | None:
        run = self.run
        if self.trips is not None and _is_true(self.first):
            trips = run.read(self.trips) if self.names else self.trips
            is_known = isinstance(trips, np.ndarray)
            if is_known and (results := run.attempt(self.counted, run.read(trips).item())):
                return results
        state = run.attempt(self.first_state)
        if state := state and run.attempt(self.until_it_stops, state):
            return self.with_all_chunks(state) if self.names else list(state.carried)
        return None

    def interpreted(self) -> Values:
        run = self.run
        most = None if self.trips is None else run.read(self.trips).item()
        last, columns = _interpreted(run, self.step, self.carried, most, self.first)
        return [*last, *(_stacked(run, self.body, x, columns[i]) for i, x in enumerate(self.names))]

    def step(self, iteration: Value, goes_on: Value, carried: Sequence[Value]) -> Step:
        again, *results = self.run.call(self.body, [iteration, goes_on, *carried])
        again = again if self.has_condition else goes_on
        return again, results[: len(carried)], results[len(carried) :]

    def tensors(self, values: Sequence[Value]) -> list[Tensor]:
        return list(map(self.run.tensor, values))

    def counted(self, trips: int) -> Values:
        def step(carried: list[Tensor], iteration: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            again, new, outputs = self.step(iteration, self.first, carried)
            if not _is_true(again):
                raise TransformError("the loop may stop early")
            return self.tensors(new), self.tensors(outputs)

        iterations = Tensor.arange(max(trips, 0), dtype=int64)
        carried, stacks = scan(step, self.tensors(self.carried), iterations)
        return [*carried, *stacks]

    def first_state(self) -> _State:
        goes_on, *carried = self.tensors([self.first, *self.carried])
        zero, chunks = Tensor(0, dtype=int64), []
        if self.names:  # A loop of no iterations tells their shapes.
            _, empty = scan(
                lambda x, _: (x, self.tensors(self.step(*x)[2])), (zero, goes_on, carried), length=0
            )
            nbytes = sum(int(np.prod(x.shape[1:])) * x.element_size() for x in empty)
            rows = min(CHUNK_ITERATIONS, CHUNK_BYTES // max(nbytes, 1) + 1)
            chunks = [Tensor.zeros(rows, *x.shape[1:], dtype=x.dtype) for x in empty]
        return _State(zero, goes_on, carried, zero, chunks)

    def has_more(self, state: _State) -> Tensor:
        more = state.goes_on.reshape(())
        if self.trips is None:
            return more
        return more & (state.iteration < self.run.tensor(self.trips).reshape(()))

    def until_it_stops(self, start: _State) -> _State:
        """Or until the chunks are full."""

        def test(state: _State) -> Tensor:
            more = self.has_more(state)
            return more & (state.filled < state.chunks[0].shape[0]) if state.chunks else more

        def step(state: _State) -> _State:
            again, new, outputs = self.step(state.iteration, state.goes_on, state.carried)
            for chunk, output in zip(state.chunks, self.tensors(outputs), strict=True):
                chunk[state.filled] = output
            goes_on = self.run.tensor(again).reshape(state.goes_on.shape)
            return _State(
                state.iteration + 1, goes_on, self.tensors(new), state.filled + 1, state.chunks
            )

        last: _State = while_loop(test, step, start)
        if _need_gradients(last.goes_on):
            raise TransformError("a while loop has no gradient")
        return last

    def with_all_chunks(self, state: _State) -> Values:
        parts = []
        while True:
            status = Tensor.stack(state.filled, self.has_more(state).cast(int64))
            filled, has_more = self.run.read(status).tolist()
            parts.append([chunk[:filled] for chunk in state.chunks])
            if not has_more:
                return [*state.carried, *(Tensor.cat(*x) for x in zip(*parts, strict=True))]
            state = self.until_it_stops(state._replace(filled=state.filled.zeros_like()))


def _is_true(value: Value) -> bool:
    """Whether it is known to be, without running anything."""
    return isinstance(value, np.ndarray) and bool(value.item())


def _need_gradients(result: Tensor) -> bool:
    cells = (record.cell() for record in postorder([result._value], lambda record: record.inputs))
    return any(cell and cell.requires_grad for cell in cells)


def _interpreted(
    run: Evaluation,
    step: Callable[[Value, Value, Values], Step],
    state: Values,
    trips: int | None,
    goes_on: Value,
) -> tuple[Values, defaultdict[int, Values]]:
    """The last state, and for each output that is stacked, its value in each iteration."""
    columns: defaultdict[int, Values] = defaultdict(list)
    for iteration in itertools.count() if trips is None else range(trips):
        if not (known := run.read(goes_on)).item():
            break
        # Reading a tensor keeps the runner from unrolling this loop. A caller's own trace has to.
        if known is goes_on:
            with suppress(JitError, TransformError):
                run.read(run.tensor(known))
        goes_on, state, outputs = step(np.array(iteration, np.int64), known, state)
        if tensors := tensors_in([goes_on, state, outputs]):
            Tensor.realize(*tensors)  # So that all iterations share one small plan.
        for i, output in enumerate(outputs):
            columns[i].append(output)
    return state, columns


def _stacked(run: Evaluation, body: OnnxGraph, name: str, items: Values) -> Tensor:
    if items:
        return Tensor.stack(*map(run.tensor, items))
    spec = body.specs[name]  # With no iterations, only the body's declaration can give the shape.
    shape = [n if isinstance(n, int) else 0 for n in spec.shape or ()]
    return Tensor.zeros(0, *shape, dtype=spec.dtype or float32)


@operator("Scan")
def scan_(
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
    def in_order(x: Tensor, is_backwards: int) -> Tensor:
        return x.flip(0) if is_backwards else x

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = list(map(run.tensor, run.call(body, [*state, *items])))
        return results[: len(state)], results[len(state) :]

    def scanned(values: Sequence[Tensor]) -> Values:
        state, zeros = list(values[:-num_scan_inputs]), [0] * num_scan_inputs
        backwards = scan_input_directions or directions or zeros
        series = zip(values[len(state) :], scan_input_axes or zeros, backwards, strict=True)
        xs = [in_order(moved(x, axis, 0), back) for x, axis, back in series]
        if any(x.shape[0] != xs[0].shape[0] for x in xs):
            lengths = [x.shape[0] for x in xs]
            raise ShapeError(f"the inputs that it scans have different lengths: {lengths}")
        names = body.outputs[len(state) :]

        def at(time: Any, goes_on: Value, state: Any) -> Any:
            return goes_on, *step(state, [x[time.item()] for x in xs])

        if not (results := run.attempt(scan, step, state, xs)):
            last, columns = _interpreted(run, at, [*state], xs[0].shape[0], np.array(True))
            results = last, [_stacked(run, body, x, columns[i]) for i, x in enumerate(names)]
        zeros = [0] * len(names)
        layouts = zip(
            results[1], scan_output_axes or zeros, scan_output_directions or zeros, strict=True
        )
        return [*results[0], *(moved(in_order(y, back), 0, axis) for y, axis, back in layouts)]

    if node.version >= 9:
        return tuple(scanned(inputs))
    if node.inputs[0]:
        raise FormatError("sequence_lens, which only opset 8 has, is not supported")
    # In opset 8 everything has a batch axis first, and each example is scanned by itself.
    examples = [scanned([x[i] for x in inputs[1:]]) for i in range(inputs[1].shape[0])]
    return tuple(Tensor.stack(*map(run.tensor, parts)) for parts in zip(*examples, strict=True))
