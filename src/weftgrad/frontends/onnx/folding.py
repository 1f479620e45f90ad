"""Constant folding on the host, so that every tensor's shape is known as it is recorded.

A rule applies only where all inputs are shapes or small constants, and the result is small too. It
gives None to leave a node to the compiler. A node with a tensor input never comes here.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.values import (
    DTYPES,
    MOST_ON_HOST,
    Array,
    Value,
    dtype_of,
    host_array,
    is_symbolic,
)


def fold(node: OnnxNode, inputs: Sequence[Value]) -> Array | None:
    rule = _RULES.get(node.operator)
    if node.sub_byte_output:  # The rules know only NumPy's dtypes.
        return None
    if rule is None or not all(x is None or isinstance(x, np.ndarray) for x in inputs):
        return None
    arrays: list[Any] = [x if x is None else _plain_if_it_can_be(x) for x in inputs]  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        if any(map(is_symbolic, arrays)):
            return _fold_symbolic(node, arrays)
        result = rule(*arrays, **node.attributes)
    return None if result is None or result.size > MOST_ON_HOST else np.asarray(result)


def _plain_if_it_can_be(x: Array) -> Array:
    """A slice of a symbolic shape may have only numbers."""
    return host_array(x.ravel().tolist(), dtype_of(x)).reshape(x.shape) if is_symbolic(x) else x


def _fold_symbolic(node: OnnxNode, inputs: list[Any]) -> Array | None:
    """Integer arithmetic stays on the host, and a comparison leaves a guard."""
    name, dtype = node.operator, dtype_of(next(filter(is_symbolic, inputs)))
    if name == "Cast":
        dtype, result = DTYPES[node.attributes["to"]], inputs[0]
        if dtype.bitsize < 32 or (dtype.kind == "uint" and any(x < 0 for x in result.flat)):
            return None
        limit = 2 ** (dtype.mantissa + 1) if dtype.is_float else dtype.max
        if not all(-limit <= x <= limit for x in result.flat):
            return None
    elif name in _MOVE_ELEMENTS and not (name != "Concat" and is_symbolic(inputs[1])):
        result = _RULES[name](*inputs, **node.attributes)
    elif name in _ON_SIZES and dtype.kind == "int":
        result = _ON_SIZES[name](*inputs, **node.attributes)
    else:
        return None
    if result is None or name in _COMPARISONS:
        return None if result is None else np.asarray(result, bool)
    if not isinstance(result, np.ndarray):  # NumPy gives the element of a result with no axes.
        return host_array([result], dtype).reshape(())
    is_small = result.size <= MOST_ON_HOST
    return host_array(result.ravel().tolist(), dtype).reshape(result.shape) if is_small else None


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*inputs: Array, **legacy: int) -> Any:
        size = math.prod(np.broadcast_shapes(*(x.shape for x in inputs)))
        return None if legacy or size > MOST_ON_HOST else function(*inputs)

    return rule


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    return _elementwise(lambda *inputs: functools.reduce(function, inputs))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        axes = () if axes is None else tuple(np.ravel(axes))
        if x.dtype.kind != "i" or (not x.size and function in (np.min, np.max)):
            return None
        chosen = axes if axes or noop_with_empty_axes else None
        return function(x, axis=chosen, keepdims=bool(keepdims)).astype(x.dtype)

    return rule


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _mod(a: Array, b: Array, fmod: int = 0) -> Any:
    return _elementwise(np.fmod if fmod else np.mod)(a, b)


def _cast(x: Array, to: int, **_: Any) -> Array | None:
    return x.astype(DTYPES[to].name) if DTYPES[to].fmt else None


def _gather(x: Array, indices: Array, axis: int = 0) -> Any:
    return np.take(x, indices, axis)


def _expand(x: Array, shape: Array) -> Array | None:
    full = np.broadcast_shapes(x.shape, tuple(shape.tolist()))
    return np.broadcast_to(x, full) if math.prod(full) <= MOST_ON_HOST else None


def _constant_of_shape(shape: Array, value: Value = None) -> Array | None:
    value = np.zeros((), np.float32) if value is None else value
    return _expand(value.reshape(()), shape) if isinstance(value, np.ndarray) else None


def _range(start: Array, limit: Array, delta: Array, **_: Any) -> Array | None:
    if start.dtype.kind != "i" or not delta.item():
        return None
    numbers = range(start.item(), limit.item(), delta.item())
    return np.array(numbers, start.dtype) if len(numbers) <= MOST_ON_HOST else None


# Reshape, Slice and the like need no rule: their operators take arrays as they take tensors.
_RULES: dict[str, Callable[..., Any]] = {
    "Abs": _elementwise(np.abs),
    "Add": _elementwise(np.add),
    "And": _elementwise(np.logical_and),
    "Cast": _cast,
    "Ceil": _elementwise(np.ceil),
    "Concat": lambda *parts, axis=1: np.concatenate(parts, axis),
    "ConstantOfShape": _constant_of_shape,
    "Div": _elementwise(_divide),
    "Equal": _elementwise(np.equal),
    "Expand": _expand,
    "Floor": _elementwise(np.floor),
    "Gather": _gather,
    "Greater": _elementwise(np.greater),
    "GreaterOrEqual": _elementwise(np.greater_equal),
    "Less": _elementwise(np.less),
    "LessOrEqual": _elementwise(np.less_equal),
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Mod": _mod,
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Not": _elementwise(np.logical_not),
    "Or": _elementwise(np.logical_or),
    "Range": _range,
    "Reciprocal": _elementwise(np.reciprocal),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Round": _elementwise(np.rint),
    "Sqrt": _elementwise(np.sqrt),
    "Sub": _elementwise(np.subtract),
    "Where": _elementwise(np.where),
    "Xor": _elementwise(np.logical_xor),
}


def _truncated_quotient(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        is_whole = x.ndim == 1 and not noop_with_empty_axes  # As a shape is.
        return function(x, keepdims=bool(keepdims)) if is_whole else None

    return rule


# With symbolic sizes. NumPy applies Python's operators to an array of objects.
_MOVE_ELEMENTS = "Concat", "Expand", "Gather"
_COMPARISONS = "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"
_ARITHMETIC = "Abs", "Add", "Mul", "Neg", "Sub", "Where"
_ON_SIZES = {name: _RULES[name] for name in (*_COMPARISONS, *_ARITHMETIC)} | {
    "Div": _elementwise(np.frompyfunc(_truncated_quotient, 2, 1)),
    "Max": lambda *inputs: np.maximum(*inputs) if len(inputs) == 2 else None,
    "Min": lambda *inputs: np.minimum(*inputs) if len(inputs) == 2 else None,
    "Mod": lambda a, b, fmod=0: None if fmod else np.mod(a, b),
    "ReduceProd": _total(np.prod),
    "ReduceSum": _total(np.sum),
}
