"""Takes a graph and its inputs, and gives lazy outputs. Shape arithmetic is folded on the host."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from weftgrad.errors import DTypeError, FormatError, ShapeError, WeftgradError
from weftgrad.frontends.onnx.folding import fold
from weftgrad.frontends.onnx.graph import OnnxGraph, OnnxNode
from weftgrad.frontends.onnx.operators import OPERATORS
from weftgrad.frontends.onnx.operators.table import Operator, Takes
from weftgrad.frontends.onnx.values import Array, Value, dense, describe, dtype_of, is_symbolic
from weftgrad.ir.dtype import float32
from weftgrad.lazy.tracing import current, refuse_in_body
from weftgrad.runtime.device import Device
from weftgrad.support.settings import AUTOCAST, Context
from weftgrad.tensor import Tensor

T = TypeVar("T")
# What an operator raises for inputs that it cannot take.
MISTAKES = WeftgradError, ValueError, LookupError, TypeError, ArithmeticError


class Interpreter:
    """One evaluation of a model. Operators see it as their `run`."""

    def __init__(
        self, device: str, debug: int = 0, read: Callable[[Tensor], Array] = Tensor.numpy
    ) -> None:
        """A trace gives its own way to `read` a tensor's elements."""
        self.device, self.debug, self._read = device, debug, read
        self.where: list[OnnxNode] = []  # The nodes that are running. An error leaves them here.
        self._scope: Mapping[str, Value] = {}
        self._autocast = AUTOCAST.value

    def tensor(self, value: Value) -> Tensor:
        value = dense(value)
        if isinstance(value, Tensor):
            return value
        if is_symbolic(value) and value.size != 1:
            parts = [Tensor.full(1, x, dtype_of(value), device=self.device) for x in value.flat]
            return (
                Tensor.cat(*parts).reshape(value.shape)
                if parts
                else Tensor.zeros(value.shape, dtype=dtype_of(value))
            )
        if value.size == 1:  # As a number, it is compiled into the kernel.
            return Tensor.full(value.shape, value.item(), dtype_of(value), device=self.device)
        if value.size and value.dtype.kind in "iu" and not value.any():  # As zero points often are.
            return Tensor.zeros(value.shape, dtype=dtype_of(value), device=self.device)
        return Tensor(value, self.device)

    def read(self, value: Value) -> Array:
        """Elements that decide a shape or a branch. For a tensor, that means computing it now."""
        value = dense(value)
        if isinstance(value, np.ndarray):
            return value
        refuse_in_body("read a tensor's values")  # Which ends the `attempt` that this is in.
        return self._read(value)

    def attempt(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """Records a compiled loop or branch, or gives None if its subgraphs do not allow one.

        The caller then interprets them, which meets a real mistake again if that part runs.
        """
        scope, depth = self._scope, len(self.where)
        try:
            return function(*arguments)
        except MISTAKES:
            self._scope, self.where = scope, self.where[:depth]
            return None

    def call(self, graph: OnnxGraph, inputs: Sequence[Value]) -> list[Value]:
        if len(inputs) != len(graph.inputs):
            raise FormatError(f"its graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        return self.evaluate(graph, dict(zip(graph.inputs, inputs, strict=True)))

    def evaluate(self, graph: OnnxGraph, inputs: Mapping[str, Value]) -> list[Value]:
        """Every value keeps the dtype that the model gives it, even under `autocast`."""
        with Context(AUTOCAST="off"):
            return self._evaluate(graph, inputs)

    def _evaluate(self, graph: OnnxGraph, inputs: Mapping[str, Value]) -> list[Value]:
        outer = self._scope
        scope = {name: outer[name] for name in graph.captured}
        self._scope = scope = {**scope, **graph.constants, **inputs, "": None}
        for node in graph.nodes:
            self.where.append(node)
            outer_place, current.describe_place = current.describe_place, self._path
            try:
                results = self._apply(node, [scope[name] for name in node.inputs])
            finally:
                current.describe_place = outer_place
            if len(results) < len(node.outputs) and any(node.outputs[len(results) :]):
                raise FormatError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
            self.where.pop()
            scope.update(pair for pair in zip(node.outputs, results, strict=False) if pair[0])
            if self.debug:
                print(f"{node}: {', '.join(map(describe, results))}", file=sys.stderr)
            # An intermediate that is still held when something is computed would be stored too.
            for name in node.reads:
                if graph.last_reader[name] is node:
                    scope.pop(name, None)
        self._scope = outer
        return [scope[name] for name in graph.outputs]

    def explain(self, error: Exception, model: str) -> WeftgradError:
        """The same error, saying at which node it came."""
        kind = type(error) if isinstance(error, WeftgradError) else ShapeError
        return kind(f"cannot run {model}: at {self._path()}: {' '.join(str(error).split())}")

    def _path(self) -> str:
        return " > ".join(map(str, self.where))

    def _apply(self, node: OnnxNode, inputs: list[Value]) -> Sequence[Value]:
        for group in node.same_types:
            given = [x for i in group if isinstance(x := inputs[i], Tensor | np.ndarray)]
            if len(set(map(dtype_of, given))) > 1:
                raise DTypeError(f"these need one dtype: {', '.join(map(describe, given))}")
        if (folded := fold(node, inputs)) is not None:
            return [folded]
        if operator := OPERATORS.get(node.operator):
            if self._autocast != "off" and self._is_worth_rounding(node):
                inputs = [
                    *map(self._rounded, inputs[: operator.factors]),
                    *inputs[operator.factors :],
                ]
            result = self._invoke(operator, node, inputs)
            if result is not NotImplemented:
                return result if isinstance(result, tuple) else [result]
        assert node.expand is not None
        body = node.expand(inputs)
        return self.call(body, inputs + [None] * (len(body.inputs) - len(inputs)))

    def _is_worth_rounding(self, node: OnnxNode) -> bool:
        """For a convolution in groups, rounding is a good part of the work. It must buy speed."""
        if node.attributes.get("group", 1) == 1:
            return True
        target = Device[self.device].target
        return bool(target.threads) or any(dot.a.is_float for dot in target.dots)

    def _rounded(self, value: Value) -> Value:
        if value is None or dtype_of(value) is not float32:
            return value
        return self.tensor(value).cast(self._autocast).cast(float32)

    def _invoke(self, operator: Operator, node: OnnxNode, inputs: list[Value]) -> Any:
        offered = {**node.attributes, "run": self, "node": node}
        arguments = {name: x for name, x in offered.items() if name in operator.parameters}
        positional = []
        if (
            operator.inputs[:1]
            and operator.inputs[0][1] is Takes.DENSE
            and any(map(is_symbolic, inputs[1:]))
        ):
            inputs = [self.tensor(inputs[0]), *inputs[1:]]  # An array's shape cannot be symbolic.
        for i, value in enumerate(inputs):
            name, takes = operator.inputs[min(i, len(operator.inputs) - 1)]
            if operator.is_variadic:
                positional.append(None if value is None else self._convert(value, takes))
            elif value is not None:
                arguments[name] = self._convert(value, takes)
        return operator.function(*positional, **arguments)

    def _convert(self, value: Value, takes: Takes) -> Any:
        match takes:
            case Takes.TENSOR:
                return self.tensor(value)
            case Takes.DENSE:
                return dense(value)
            case Takes.LIST:
                return self.read(value).ravel().tolist()
            case Takes.NUMBER:
                return self.read(value).item()
        return value
