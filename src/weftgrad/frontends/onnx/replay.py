"""Takes a model's checked inputs and gives its outputs, compiling once for each set of shapes.

Unless a tensor's values decide a shape or a branch, all calls with the same shapes record the same
operations. So the graph is traced once, and later calls run the compiled function. That needs no
guards, since an ONNX graph reads no Python state. Any other call is interpreted.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from weftgrad.frontends.onnx.graph import OnnxGraph
from weftgrad.frontends.onnx.interpreter import MISTAKES, Interpreter, NotReplayableError
from weftgrad.frontends.onnx.values import Value, tensors_in
from weftgrad.lazy import history
from weftgrad.lazy.compiled_trace import CompiledTrace, TracedGraph, trace_settings
from weftgrad.lazy.realize import compute
from weftgrad.lazy.record import Record
from weftgrad.lazy.tracing import Trace, current
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.checks import raise_failed_check
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.support import settings
from weftgrad.tensor import Tensor
from weftgrad.transforms.trees import map_leaves

MOST_SIGNATURES = 64

Inputs = Mapping[str, Value]
Outputs = dict[str, Any]


class Replayer:
    """Decides whether a call is compiled or interpreted, and keeps the compiled functions."""

    def __init__(self, graph: OnnxGraph, name: str, device: str) -> None:
        self._graph, self._name, self._device = graph, name, device
        # An input that picks a branch is read at the call, so that each branch can be compiled.
        self._switches = {node.inputs[0] for node in graph.nodes if node.operator == "If"}
        self._compiled: Recent[Hashable, _CompiledModel] = Recent(MOST_SIGNATURES)
        self._is_replayable: Recent[Hashable, bool] = Recent(MOST_SIGNATURES)  # Once interpreted.

    def __call__(self, inputs: Inputs, debug: int) -> Outputs:
        if current.trace or current.scopes:  # It is part of the caller's own transform.
            return self._record(Interpreter(self._device, debug), inputs)
        switches = {
            name: x.numpy()
            for name, x in inputs.items()
            if name in self._switches and isinstance(x, Tensor)
        }
        key = (
            trace_settings(),
            *((name, _signature(value)) for name, value in inputs.items()),
            *(switch.tobytes() for switch in switches.values()),
        )
        inputs = {**inputs, **switches}
        tensors = tensors_in(list(inputs.values()))
        with deferred_if_needed(), LOCK:
            may_compile = settings.JIT and not debug and not _need_gradients(tensors)
            if may_compile and (model := self._compiled.get(key) or self._compile(key, inputs)):
                return model(tensors)
        with LOCK:  # Signals are not deferred here, as a Loop may never end.
            outputs = self._record(interpreter := Interpreter(self._device, debug), inputs)
            if results := tensors_in(list(outputs.values())):
                Tensor.realize(*results)
            self._is_replayable.put(key, interpreter.is_replayable)
            return outputs

    def _compile(self, key: Hashable, inputs: Inputs) -> _CompiledModel | None:
        if self._is_replayable.get(key) is False:
            return None
        interpreter = Interpreter(self._device, is_tracing=True)
        parameters = map_leaves(_parameter_like, inputs)
        with suppress(NotReplayableError):
            try:
                current.trace = trace = Trace()
                outputs = self._record(interpreter, parameters)
            finally:
                current.trace = None
            tensors = tensors_in(list(parameters.values()))
            return self._compiled.put(key, _CompiledModel(trace, tensors, outputs, self._device))
        return None

    def _record(self, run: Interpreter, inputs: Inputs) -> Outputs:
        try:
            results = run.evaluate(self._graph, inputs)
        except MISTAKES as error:
            raise run.explain(error, self._name) from error

        def own(value: Value) -> Any:
            """A write to an output must not reach the weight or input that it is a view of."""
            return None if value is None else run.tensor(value).clone(self._device)

        return dict(zip(self._graph.outputs, map_leaves(own, results), strict=True))


class _CompiledModel:
    """A model for one set of shapes. Whatever else its trace read is a weight, and is prepacked."""

    def __init__(
        self, trace: Trace, parameters: list[Tensor], outputs: Outputs, device: str
    ) -> None:
        records: list[Record] = []

        def number(tensor: Tensor | None) -> int | None:
            if tensor is None:
                return None
            records.append(tensor._value)
            return len(records) - 1

        self._outputs, self._device = map_leaves(number, outputs), device
        graph, cells = TracedGraph(trace, records), [x._cell for x in parameters]
        self._used = [i for i, cell in enumerate(cells) if cell in graph.storages]
        self._weights = [storage for storage in graph.storages if storage not in cells]
        cells = [*(cells[i] for i in self._used), *self._weights]
        weights = tuple(range(len(self._used), len(cells)))
        self._trace = CompiledTrace(graph, cells, [device] * len(records), constant_inputs=weights)

    def __call__(self, inputs: list[Tensor]) -> Outputs:
        records = self._trace.call([inputs[i]._cell for i in self._used] + self._weights, {})
        raise_failed_check()

        def tensor(number: int | None) -> Tensor | None:
            return None if number is None else Tensor._of(records[number], self._device)

        return map_leaves(tensor, self._outputs, fresh=True)  # type: ignore[no-any-return]


def _parameter_like(value: Any) -> Any:
    """A tensor with no values, so that a trace cannot depend on where an input came from."""
    if not isinstance(value, Tensor):
        return value
    return Tensor._of(Record(value._value.placeholder), value.device)


def _need_gradients(inputs: list[Tensor]) -> bool:
    """Whether any still has a history that leads to a tensor with `requires_grad=True`."""
    floats = {x._value: x.device for x in inputs if x.dtype.is_float}
    if settings.NO_GRAD or not floats:
        return False
    if any(record.buffer is None for record in floats):
        compute(floats, realize=False)
    behind = [x for record in floats if record.inputs for x in history.inherited(record)]
    cells = [x.cell() for x in (*floats, *behind) if isinstance(x, Record)]
    return any(cell and cell.requires_grad for cell in cells)


def _signature(value: Value) -> Hashable:
    if isinstance(value, list):
        return list, *map(_signature, value)
    return None if value is None else (value.dtype, value.shape)
