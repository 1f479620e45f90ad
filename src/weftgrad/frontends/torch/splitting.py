"""Takes an ATen graph, and gives its regions and the nodes that torch runs, in a valid order.

    a = x + 1; b = erfc(a); c = b.t() * a; return c[0]
    region(x) -> a;  torch: b = erfc(a);  region(a, b) -> c;  torch: c[0]

A view belongs to no step. A region that reads one has it as index arithmetic, and torch makes it
only if it is returned or a fallback reads it. So no view is copied, and each aliases its base.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch

from weftgrad.frontends.torch import nodes
from weftgrad.frontends.torch.lowering import operands_of
from weftgrad.frontends.torch.nodes import Node, aten, fake
from weftgrad.frontends.torch.region import Graph
from weftgrad.frontends.torch.support import Support
from weftgrad.frontends.torch.symbols import SYMBOLIC, symbols_in, symbols_used_by
from weftgrad.frontends.torch.tensors import tensors_in
from weftgrad.ir.node import postorder

SIZE_QUERIES = {aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset}
_CHECKED_BY_TRACING = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range_for_size.default,
)


def is_size_query(node: Node) -> bool:
    """One that the symbols answer."""
    is_query = getattr(node.target, "overloadpacket", node.target) in SIZE_QUERIES
    return is_query and not node.meta.get("has_unknown_size")


def reads_of(node: Node) -> list[Node]:
    """For torch to run it. A size follows from the symbols, so its tensor need not exist."""
    return [] if is_size_query(node) else list(node.all_input_nodes)


def _is_on_demand(node: Node) -> bool:
    """Views, and arithmetic on sizes."""
    is_python = not isinstance(node.target, torch._ops.OperatorBase)
    is_number = isinstance(fake(node), SYMBOLIC) and node.target is not operator.getitem
    return nodes.is_view(node) or is_size_query(node) or (is_python and is_number)


def _computes(node: Node) -> bool:
    """Views, moving data, reading a number and asserting are torch's work in any case."""
    is_copy = node.target in (aten.copy_.default, aten._to_copy.default, aten.copy.default)
    devices = {x.device for each in (node, *node.all_input_nodes) for x in tensors_in(fake(each))}
    if (is_copy and len(devices) > 1) or node.target is aten.copy_.default:
        return False
    is_new = node.target is not operator.getitem and not nodes.is_view(node)
    return is_new and bool(tensors_in(fake(node)))


class _Part:
    """A region while it grows."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.nodes: list[Node] = []
        self.outputs: list[Node] = []
        self.written: set[Node] = set()
        self.aliased: set[Node] = set()  # What it reads through a view that torch has made.

    def takes(self, node: Node, sources: Sequence[Node]) -> bool:
        """To a plan, its inputs are distinct, and keep their old values throughout."""
        if node.target is aten.copy_.default and node.args[0] in self.aliased:
            return False
        bases = map(nodes.base_of, sources)
        return bool(self.device == nodes.device_of(node)) and self.written.isdisjoint(bases)

    def add(self, node: Node, sources: Sequence[Node]) -> None:
        self.nodes.append(node)
        self.aliased.update(nodes.base_of(x) for x in sources if nodes.is_view(x))
        if node.target is aten.copy_.default:
            self.written.add(node.args[0])


class Split:
    """`steps` has a Graph for each region, and else a node. `fallbacks` has their operators."""

    def __init__(self, graph: Any, frozen: Collection[Node], is_gradient: bool) -> None:
        self._support = Support(graph)
        self._steps: list[Node | _Part] = []
        self._open: _Part | None = None  # It comes after all the steps so far.
        self._owners: dict[Node, _Part] = {}
        self._folded: set[Node] = set()  # The views that can be lowered.
        self._in_torch: set[Node] = set()
        self._known: set[Any] = set()  # The symbols that a value so far defines.
        self._unknown: dict[Node, set[Any]] = {}  # Any others that a node's sizes use.
        self.fallbacks: dict[str, None] = {}
        for node in graph.nodes:
            self._add(node)
        self.steps = [
            self._graph_of(step, frozen, is_gradient) if isinstance(step, _Part) else step
            for step in self._steps
        ]

    def _add(self, node: Node) -> None:
        has_unknown_size = self._note_symbols(node)
        if node.op in ("placeholder", "get_attr"):
            self._in_torch.add(node)
        elif node.op == "output":
            self._close()
            for x in node.all_input_nodes:
                self._require(x)
        elif node.target in _CHECKED_BY_TRACING:
            pass
        elif has_unknown_size:
            node.meta["has_unknown_size"] = True
            self._fall_back(node, "with a size that depends on data")
        elif node.target is operator.getitem and node.args[0] in self._owners:
            self._owners[node] = part = self._owners[node.args[0]]
            part.nodes.append(node)
        elif node.target is operator.getitem and node.args[0] in self._folded:
            self._folded.add(node)
        elif _is_on_demand(node):
            if nodes.is_view(node) and self._support.obstacle(node) is None:
                self._folded.add(node)
        elif node.meta.get("is_seeds"):
            self._run_in_torch(node)
        elif (obstacle := self._support.obstacle(node)) is not None:
            self._fall_back(node, obstacle)
        else:
            self._add_to_region(node)

    def _note_symbols(self, node: Node) -> bool:
        """Whether it or an operand has a size that cannot be known until torch has run it."""
        if unknown := symbols_used_by(fake(node)) - self._known:
            self._unknown[node] = unknown
            self._known.update(symbol for symbol, *_ in symbols_in(fake(node)))
        operands = (self._unknown.get(x, set()) for x in node.all_input_nodes)
        return bool(unknown) or not all(own <= self._known for own in operands)

    def _fall_back(self, node: Node, reason: str) -> None:
        if _computes(node):
            self.fallbacks[nodes.name_of(node) + f" ({reason})" * bool(reason)] = None
        self._run_in_torch(node)

    def _sources(self, node: Node) -> list[Node]:
        """What it reads, behind the views that can be lowered."""
        return [
            source
            for x in operands_of(node)
            for source in (self._sources(x) if x in self._folded else [x])
        ]

    def _add_to_region(self, node: Node) -> None:
        sources = self._sources(node)
        for x in sources:
            if x not in self._owners:
                self._require(x)  # This may close the region.
        if self._open and not self._open.takes(node, sources):
            self._close()
        self._open = part = self._open or _Part(nodes.device_of(node))
        for x in sources:
            if self._owners.get(x) is not part:
                self._require(x)
        self._owners[node] = part
        part.add(node, sources)

    def _require(self, node: Node) -> None:
        """Makes it a value that torch has."""
        if node in self._in_torch:
            return
        if (part := self._owners.get(node)) is None:
            self._run_in_torch(node)
            return
        if part is self._open:
            self._close()
        if node.target is not aten.copy_.default:
            part.outputs.append(node)
        self._in_torch.add(node)

    def _run_in_torch(self, node: Node) -> None:
        """Before the open region, unless it depends on that or either of them writes."""
        if nodes.is_mutation(node) or (
            self._open and self._open.written and not _is_on_demand(node)
        ):
            self._close()
        for x in reads_of(node):
            self._require(x)
        self._steps.append(node)
        self._in_torch.add(node)

    def _close(self) -> None:
        if self._open:
            self._steps.append(self._open)
            self._open = None

    def _graph_of(self, part: _Part, frozen: Collection[Node], is_gradient: bool) -> Graph:
        def is_inside(node: Node) -> bool:
            return node in self._folded or self._owners.get(node) is part

        order = postorder(part.nodes, lambda node: operands_of(node) if is_inside(node) else ())
        inside, inputs = [x for x in order if is_inside(x)], [x for x in order if not is_inside(x)]
        writes = [node for node in part.nodes if node.target is aten.copy_.default]
        return Graph(inside, inputs, part.outputs, writes, part.device, frozen, is_gradient)
