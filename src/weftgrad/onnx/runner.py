"""OnnxRunner: checks a call's inputs, and runs the graph, under the JIT wherever that is right."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from weftgrad.errors import DTypeError, ShapeError, WeftgradError
from weftgrad.formats.mapping import Source
from weftgrad.ir.dtype import DType
from weftgrad.onnx.graph import Graph, ValueSpec
from weftgrad.onnx.interpreter import Interpreter
from weftgrad.onnx.loading import load
from weftgrad.onnx.values import Array, Value, describe, tensors_in
from weftgrad.onnx.weights import Weights
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.device import LOCK, Device
from weftgrad.tensor import Tensor
from weftgrad.tensor.promotion import concrete
from weftgrad.tensor.tracing import current
from weftgrad.transforms.jit import TinyJit

MOST_CAPTURES = 16


class OnnxRunner:
    """An ONNX model as a function from named inputs to named outputs.

    The first call with some shapes walks the graph. If it needed no tensor's values to decide a
    shape or a branch, later calls with those shapes go through the JIT.
    """

    def __init__(self, model_path: Source) -> None:
        """Takes a path, or a vector of uint8 with the file's bytes."""
        self._weights = Weights(model_path)
        self._graph = graph = load(self._weights)
        self._inputs = {name: graph.specs[name] for name in graph.inputs}
        # An input that has an initializer may be given, and need not be.
        self.graph_inputs = {k: v for k, v in self._inputs.items() if k not in graph.constants}
        self.graph_outputs = tuple(graph.outputs)
        # An input that picks a branch is read at the call, so that each branch can be captured.
        self._switches = {node.inputs[0] for node in graph.nodes if node.operator == "If"}
        self._captures: Recent[Any, TinyJit[dict[str, Any]]] = Recent(MOST_CAPTURES)

    def to(self, device: str | None) -> Self:
        """Moves the weights. Inputs are then copied to that device, and outputs lie on it."""
        with LOCK:
            self._weights.to(Device.canonicalize(device))
            self._captures = Recent(MOST_CAPTURES)
        return self

    def __call__(self, inputs: Mapping[str, Any], debug: int = 0) -> dict[str, Any]:
        """Takes tensors or arrays, and gives computed tensors. `debug` prints each node."""
        values = self._checked(inputs)
        switches: dict[str, Array] = {}
        if not (current.trace or current.scopes):  # There, nothing can be read.
            for name in sorted(self._switches & values.keys()):
                if isinstance(switch := values[name], Tensor):
                    switches[name] = switch.numpy()
        key = (
            *((name, _signature(value)) for name, value in values.items()),
            *((name, x.shape, x.tobytes()) for name, x in switches.items()),
        )
        with LOCK:
            if not debug and (capture := self._captures.get(key)):
                return capture(values)
            model = _Model(self._graph, self._weights, switches)
            outputs, is_replayable = model.walk(values, debug)
            if tensors := tensors_in(list(outputs.values())):
                Tensor.realize(*tensors)
            if is_replayable:
                self._captures.put(key, TinyJit(functools.partial(_Model.outputs, model)))
            return outputs

    def _checked(self, inputs: Mapping[str, Any]) -> dict[str, Value]:
        if not isinstance(inputs, Mapping):
            raise DTypeError(
                f"inputs are a dict by name, not {type(inputs).__name__}: {self._takes}"
            )
        required = [name for name, spec in self.graph_inputs.items() if not spec.is_optional]
        problems = [f"no input is named {name!r}" for name in inputs if name not in self._inputs]
        problems += [f"{name!r} is missing" for name in required if inputs.get(name) is None]
        if problems:
            raise ShapeError(f"{', and '.join(problems)}: {self._takes}")
        values: dict[str, Value] = {}
        for name, spec in self._inputs.items():
            if (given := inputs.get(name)) is None:
                values |= {name: None} if name in self.graph_inputs else {}
            elif not spec.is_sequence:
                values[name] = self._tensor(name, given, spec)
            elif isinstance(given, list | tuple):
                values[name] = [self._tensor(name, item, spec) for item in given]
            else:
                raise DTypeError(f"the input {name!r} is a {spec}: pass a list")
        return values

    @property
    def _takes(self) -> str:
        listed = ", ".join(f"{name}: {spec}" for name, spec in self.graph_inputs.items())
        return f"{self._weights.file.name} takes {listed or 'no inputs'}"

    def _tensor(self, name: str, given: Any, spec: ValueSpec) -> Tensor:
        device = self._weights.device
        if isinstance(given, Tensor):
            tensor = given if given.device == device else given.to(device)
        else:
            try:
                tensor = Tensor(given, device, _dtype_for_numbers(given, spec))
            except WeftgradError as error:
                raise type(error)(f"the input {name!r}: {error}") from None
        dtype = concrete(tensor.dtype)
        if spec.dtype and dtype is not spec.dtype and not _widens(dtype, spec.dtype):
            raise DTypeError(f"the input {name!r} must be {spec}, not {dtype.name}: cast it")
        if tensor.dtype is not (wanted := spec.dtype or dtype):
            tensor = tensor.cast(wanted)
        fits = spec.shape is None or (
            len(spec.shape) == tensor.ndim
            and all(
                n == m or not isinstance(n, int)
                for n, m in zip(spec.shape, tensor.shape, strict=True)
            )
        )
        if not fits or not all(isinstance(n, int) for n in tensor.shape):
            raise ShapeError(f"the input {name!r} must be {spec}, not {describe(tensor)}")
        return tensor


class _Model:
    """A graph with its switches set. Captures hold this and not the runner, which holds them."""

    def __init__(self, graph: Graph, weights: Weights, switches: Mapping[str, Value]) -> None:
        self.graph, self.weights, self.switches = graph, weights, switches

    def outputs(self, inputs: Mapping[str, Value]) -> dict[str, Any]:
        return self.walk(inputs)[0]

    def walk(self, inputs: Mapping[str, Value], debug: int = 0) -> tuple[dict[str, Any], bool]:
        run = Interpreter(self.weights.device, debug)
        try:
            results = run.evaluate(self.graph, {**inputs, **self.switches})
        except (WeftgradError, ValueError, LookupError, TypeError, ArithmeticError) as error:
            raise run.explain(error, self.weights.file.name) from error

        def own(value: Value) -> Any:
            """A write to an output must not reach the weight or input that it is a view of."""
            if isinstance(value, list):
                return list(map(own, value))
            return None if value is None else run.tensor(value).clone()

        return dict(zip(self.graph.outputs, map(own, results), strict=True)), run.is_replayable


def _signature(value: Value) -> Any:
    if isinstance(value, list):
        return list, *map(_signature, value)
    return None if value is None else (value.dtype, value.shape)


def _dtype_for_numbers(given: Any, spec: ValueSpec) -> DType | None:
    """Python's numbers have no width, so they take the one that a float input declares."""
    has_dtype = isinstance(given, np.ndarray | np.generic)
    return spec.dtype if not has_dtype and spec.dtype and spec.dtype.is_float else None


def _widens(narrow: DType, wide: DType) -> bool:
    """Integers are int32 here by default, and int64 in most models."""
    return narrow.is_int and wide.is_int and wide.min <= narrow.min and narrow.max <= wide.max
