"""A model once it is loaded: plain data, with no protobuf left in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from weftgrad.frontends.onnx.subbyte import Packed, SubByteType
from weftgrad.frontends.onnx.values import Value
from weftgrad.ir.dtype import DType
from weftgrad.tensor import Tensor

_BLOCK_PRODUCTS = "com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4"


@dataclass(frozen=True)
class ValueSpec:
    """What a model declares of an input or output. None is whatever it leaves open."""

    shape: tuple[int | str | None, ...] | None = None  # A string names a dynamic dimension.
    dtype: DType | None = None
    is_optional: bool = False
    is_sequence: bool = False
    sub_byte: SubByteType | None = None  # A type of 2 or 4 bits, whose values `dtype` holds.

    def __str__(self) -> str:
        sizes = ", ".join("?" if n is None else str(n) for n in self.shape or ())
        element = self.sub_byte or self.dtype
        text = (element.name if element else "") + f"[{sizes}]" * (self.shape is not None)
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
    sub_byte_inputs: Mapping[int, SubByteType] = field(default_factory=dict)  # By position.
    sub_byte_output: SubByteType | None = None

    @property
    def subgraphs(self) -> list[OnnxGraph]:
        return [x for x in self.attributes.values() if isinstance(x, OnnxGraph)]

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *(name for x in self.subgraphs for name in x.captured)]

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

    @cached_property
    def packed_weights(self) -> list[Tensor]:
        """The bytes that hold weights of fewer than 8 bits, or blocks, also in its subgraphs."""
        names = {x.inputs[1] for x in self._all_nodes() if x.operator in _BLOCK_PRODUCTS}
        graphs = [self, *(x for node in self._all_nodes() for x in node.subgraphs)]
        constants = [pair for graph in graphs for pair in graph.constants.items()]
        blocks = [x for name, x in constants if name in names and isinstance(x, Tensor)]
        return blocks + [x.data for _, x in constants if isinstance(x, Packed)]

    def _all_nodes(self) -> Iterator[OnnxNode]:
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph._all_nodes()

    def giving(self, outputs: Sequence[str]) -> OnnxGraph:
        """The part of it that these values depend on."""
        needed, nodes = set(outputs), list[OnnxNode]()
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads)
                nodes.append(node)
        inputs = [name for name in self.inputs if name in needed]
        return replace(self, inputs=inputs, outputs=list(outputs), nodes=nodes[::-1])
