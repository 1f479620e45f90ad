"""A model once it is loaded: plain data, with no protobuf left in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from weftgrad.frontends.onnx.values import Value
from weftgrad.ir.dtype import DType


@dataclass(frozen=True)
class ValueSpec:
    """What a model declares of an input or output. None is whatever it leaves open."""

    shape: tuple[int | str | None, ...] | None = None  # A string names a dynamic dimension.
    dtype: DType | None = None
    is_optional: bool = False
    is_sequence: bool = False

    def __str__(self) -> str:
        sizes = ", ".join("?" if n is None else str(n) for n in self.shape or ())
        text = (self.dtype.name if self.dtype else "") + f"[{sizes}]" * (self.shape is not None)
        return "optional " * self.is_optional + "sequence of " * self.is_sequence + text


@dataclass(eq=False)
class OnnxNode:
    """One operator applied to named values."""

    operator: str  # Prefixed with its domain, if that is not ONNX's own.
    inputs: list[str]  # One that is left out has an empty name, and so has an unwanted output.
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    version: int = 0  # The opset in which this form of the operator first came.
    same_types: Sequence[Sequence[int]] = ()  # Groups of inputs that must have one dtype.
    # Its definition in other operators, which may depend on the inputs' types.
    expand: Callable[[Sequence[Value]], OnnxGraph] | None = None

    @property
    def reads(self) -> list[str]:
        graphs = (x for x in self.attributes.values() if isinstance(x, OnnxGraph))
        return [*filter(None, self.inputs), *(name for x in graphs for name in x.captured)]

    def __str__(self) -> str:
        return f"{self.operator} node {self.name or next(filter(None, self.outputs), '')!r}"


@dataclass(eq=False)
class OnnxGraph:
    """A model's graph, a subgraph of If, Loop or Scan, or a function's body."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[OnnxNode]  # In topological order.
    constants: dict[str, Value] = field(default_factory=dict)
    specs: dict[str, ValueSpec] = field(default_factory=dict)

    @cached_property
    def last_reader(self) -> dict[str, OnnxNode | None]:
        """Liveness: each value's last use. An output has None, as it outlives all nodes."""
        readers = {name: node for node in self.nodes for name in node.reads}
        return readers | dict.fromkeys(filter(None, self.outputs))

    @cached_property
    def captured(self) -> list[str]:
        """Its free variables: what it reads from the graphs around it."""
        own = {*self.inputs, *self.constants, *(x for node in self.nodes for x in node.outputs)}
        return [name for name in self.last_reader if name not in own]
