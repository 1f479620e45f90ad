"""Decides how each call of a model runs: by walking the graph, or by replaying a capture.

The first call with some shapes walks the graph. If no tensor's values decided a shape or a branch,
any call with those shapes records the same operations, and the JIT can take over.

The JIT packs the weights that a function closes over, but into a copy for each capture. So only
the shapes in steady use get such a capture. For the others, the weights are arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

from weftgrad.errors import WeftgradError
from weftgrad.frontends.onnx.graph import Graph
from weftgrad.frontends.onnx.interpreter import Interpreter
from weftgrad.frontends.onnx.values import Array, Value, tensors_in
from weftgrad.lazy.tracing import current
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.device import LOCK
from weftgrad.tensor import Tensor
from weftgrad.transforms.jit import TinyJit

MOST_CAPTURES = 64
STEADY_CALLS = 8  # In a row, before other shapes take over the packed weights.

Outputs = dict[str, Any]


class Replayer:
    def __init__(self, graph: Graph, name: str, device: str) -> None:
        self._model = _Model(graph, name, device)
        self._weights = {k: x for k, x in graph.constants.items() if isinstance(x, Tensor)}
        # An input that picks a branch is read at the call, so that each branch can be captured.
        self._switches = {node.inputs[0] for node in graph.nodes if node.operator == "If"}
        self._captures: Recent[Hashable, TinyJit[Outputs]] = Recent(MOST_CAPTURES)
        self._packed: dict[Hashable, TinyJit[Outputs]] = {}  # It has at most one entry.
        self._last_key: Hashable = None
        self._streak = 0

    def __call__(self, inputs: Mapping[str, Value], debug: int) -> Outputs:
        if current.trace or current.scopes:  # It is part of the caller's own jitted function.
            return self._model.walk({}, inputs, debug)[0]
        switches = {
            name: x.numpy()
            for name, x in inputs.items()
            if name in self._switches and isinstance(x, Tensor)
        }
        key = (
            *((name, _signature(value)) for name, value in inputs.items()),
            *(switch.tobytes() for switch in switches.values()),
        )
        function = functools.partial(self._model.outputs, switches)
        with LOCK:
            self._streak, self._last_key = self._streak * (key == self._last_key) + 1, key
            if debug or (capture := self._captures.get(key)) is None:
                outputs, is_replayable = self._model.walk(switches, inputs, debug)
                if tensors := tensors_in(list(outputs.values())):
                    Tensor.realize(*tensors)
                if is_replayable:
                    self._captures.put(key, TinyJit(function))
                return outputs
            if key not in self._packed and (not self._packed or self._streak >= STEADY_CALLS):
                self._packed = {key: TinyJit(function)}
            if key in self._packed:
                return self._packed[key](inputs)
            return capture({**self._weights, **inputs})


class _Model:
    """Captures hold this and not the replayer, so that dropping that frees them at once."""

    def __init__(self, graph: Graph, name: str, device: str) -> None:
        self.graph, self.name, self.device = graph, name, device

    def outputs(self, switches: Mapping[str, Array], inputs: Mapping[str, Value]) -> Outputs:
        return self.walk(switches, inputs)[0]

    def walk(
        self, switches: Mapping[str, Array], inputs: Mapping[str, Value], debug: int = 0
    ) -> tuple[Outputs, bool]:
        run = Interpreter(self.device, debug)
        try:
            results = run.evaluate(self.graph, {**inputs, **switches})
        except (WeftgradError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise run.explain(error, self.name) from error

        def own(value: Value) -> Any:
            """A write to an output must not reach the weight or input that it is a view of."""
            if isinstance(value, list):
                return list(map(own, value))
            return None if value is None else run.tensor(value).clone(self.device)

        return dict(zip(self.graph.outputs, map(own, results), strict=True)), run.is_replayable


def _signature(value: Value) -> Hashable:
    if isinstance(value, list):
        return list, *map(_signature, value)
    return None if value is None else (value.dtype, value.shape)
