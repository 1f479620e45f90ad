"""The table of operators, and what they share.

An operator is a function. Its first parameters are the node's inputs, and attributes come by name,
so an attribute that a later opset made an input needs no second version. An input's annotation says
in what form it comes: see `Takes`. Parameters named `run` and `node` get the interpreter and the
node. Several outputs are a tuple, and NotImplemented leaves a node to its definition.
"""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from weftgrad.errors import FormatError, ShapeError
from weftgrad.frontends.onnx.graph import OnnxGraph
from weftgrad.frontends.onnx.values import Array, Value
from weftgrad.ir.dtype import int64, widened
from weftgrad.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Dense = TypeVar("Dense", Tensor, Array)


class Takes(enum.Enum):
    """The form in which an operator wants an input, by that parameter's annotation."""

    TENSOR = "Tensor"
    DENSE = "Dense"  # A tensor or an array, whichever it is.
    VALUE = "Value"  # Anything, as it is.
    LIST = "Sequence"  # Python numbers. Reading them from a tensor ends a compiled stage.
    NUMBER = "int, float or bool"  # Likewise.


class Evaluation(Protocol):
    """The interpreter, as an operator sees it."""

    device: str

    def tensor(self, value: Value) -> Tensor: ...
    def read(self, value: Value) -> Array: ...
    def attempt(self, function: Callable[..., T], *arguments: Any) -> T | None: ...
    def call(self, graph: OnnxGraph, inputs: Sequence[Value]) -> list[Value]: ...


@dataclass(frozen=True)
class Operator:
    """An operator's function, and how to call it."""

    function: functools.partial[Any]
    parameters: frozenset[str]
    reads: frozenset[str]
    inputs: Sequence[tuple[str, Takes]]
    is_variadic: bool
    factors: int
    # What `contrib` declares.
    only: Mapping[str, Any] = field(default_factory=dict)
    refused_inputs: Mapping[int, str] = field(default_factory=dict)
    refused_outputs: Mapping[int, str] = field(default_factory=dict)


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, reads: Sequence[str] = (), factors: int = 0, **limits: Mapping[Any, Any]
) -> Callable[[F], F]:
    """`reads` are attributes that the function takes from `node`. Any others are unsupported.

    So many of its first inputs are `factors` of a product, which `autocast` rounds to 16 bits.
    """

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters
        inputs = [p for p in parameters.values() if p.kind is not p.KEYWORD_ONLY]
        forms = [
            (p.name, next((t for t in Takes if p.annotation.startswith(t.value)), Takes.NUMBER))
            for p in inputs
        ]
        is_variadic = any(p.kind is p.VAR_POSITIONAL for p in inputs)
        # An optional input that comes before a required one cannot have a default of its own.
        absent = {p.name: None for p in inputs if p.default is p.empty and "None" in p.annotation}
        call = functools.partial(function, **absent)
        entry = Operator(
            call, frozenset(parameters), frozenset(reads), forms, is_variadic, factors, **limits
        )
        OPERATORS.update(dict.fromkeys(names, entry))
        return function

    return register


def contrib(
    *names: str, reads: Sequence[str] = (), factors: int = 0, **limits: Mapping[Any, Any]
) -> Callable[[F], F]:
    """An operator of `com.microsoft`, whose signature is also its schema: see `contrib_schemas`.

    `only` has attributes that are supported at just one value. `refused_inputs` and
    `refused_outputs` name, by position, those that are not supported.
    """
    return operator(
        *(f"com.microsoft.{name}" for name in names), reads=reads, factors=factors, **limits
    )


def choose(what: str, name: Any, options: Mapping[Any, T]) -> T:
    if name not in options:
        raise FormatError(f"{what} is {name!r}, and not one of {', '.join(map(str, options))}")
    return options[name]


def one_of(what: str, name: str, *options: str) -> None:
    choose(what, name, dict.fromkeys(options))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} among {rank}")
    return axis % rank


def wide(x: Tensor) -> Tensor:
    return x.cast(widened(x.dtype))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of `rank`."""
    return x.reshape(x.numel(), *[1] * (rank - 1 - axis_of(axis, rank)))


def counting(length: int, axis: int = 0, rank: int = 1) -> Tensor:
    return along(Tensor.arange(length, dtype=int64), axis, rank)


def take(x: Tensor, axis: int, index: Tensor | Array | slice | int) -> Tensor:
    if isinstance(index, np.ndarray):
        index = Tensor(index, x.device)
    return x[(*[slice(None)] * axis_of(axis, x.ndim), index)]


def moved(x: Tensor, source: int, to: int) -> Tensor:
    return x._move_axis(axis_of(source, x.ndim), axis_of(to, x.ndim))


def true_positions(mask: Tensor, run: Evaluation) -> Tensor:
    """Where a vector is true. How many there are is a shape, so that is read."""
    count = run.read(mask.cast(int64).sum()).item()
    return mask.nonzero(size=count).reshape(count).cast(int64)
