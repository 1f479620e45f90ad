"""Takes nodes of an ATen graph, and records what they compute, from the memory of their inputs."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.node import map_aggregate

from weftgrad.frontends.torch import nodes
from weftgrad.frontends.torch.nodes import Node, aten, fake
from weftgrad.frontends.torch.operators import lowering_for
from weftgrad.frontends.torch.operators.table import Type, UnsupportedError, to, zeros
from weftgrad.frontends.torch.symbols import Numbers, Sizes
from weftgrad.frontends.torch.tensors import DTYPES, dense_order, memory_shape, permuted, viewed
from weftgrad.ir import watching
from weftgrad.ir.dtype import bool_, float64, uint64
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.ir.index import Shape, prod
from weftgrad.lazy.record import Record
from weftgrad.lazy.sizes import equal, same_shape
from weftgrad.lazy.tracing import Scope, SizeGuards, Trace, apart_from_caller, begin_trace, current
from weftgrad.tensor import Tensor

# These address the storage of their first argument, and not its elements.
BY_STRIDES = aten.as_strided.default, aten.as_strided_scatter.default
# What these arguments ask for is in the result's fake tensor.
_IMPLIED = {"dtype", "out_dtype", "output_dtype", "out_int32", "layout", "device", "pin_memory"}
_IMPLIED |= {"memory_format", "non_blocking", "requires_grad", "generator"}


def operands_of(node: Node) -> list[Node]:
    """What its lowering reads. Sizes are left out, since they are translated from their symbols."""
    inputs = [x for x in node.all_input_nodes if not isinstance(fake(x), int | torch.SymInt)]
    if node.target in BY_STRIDES:
        others = [x for x in inputs if x in node.args[1:]]
        return list(dict.fromkeys([nodes.base_of(node.args[0]), *others]))
    return inputs


class Lowering:
    """One trace. `leaves` has the memory of each input, and `values` the result of each node."""

    def __init__(self, device: str, numbers: Numbers, is_gradient: bool = False) -> None:
        self.device, self.sizes, self.guards = device, Sizes(numbers), SizeGuards()
        self.leaves: dict[Node, Tensor] = {}
        self.values: dict[Node, Any] = {}
        self._is_gradient = is_gradient

    @contextmanager
    def tracing(self, inputs: Sequence[Node]) -> Iterator[Trace]:
        try:
            with apart_from_caller(self.device, self.guards):
                for node in inputs:
                    self._add_input(node)
                yield begin_trace()
        finally:
            watching.watcher.written_at(None)

    def layout_of(self, node: Node) -> tuple[Shape, Shape]:
        tensor = fake(node)
        return tuple(map(self.sizes, tensor.shape)), tuple(map(self.sizes, tensor.stride()))

    def _add_input(self, node: Node) -> None:
        """A float or a bool that varies is passed as a tensor with no axes."""
        if isinstance(value := fake(node), torch.Tensor):
            leaf = Placeholder(DTYPES[value.dtype], memory_shape(*self.layout_of(node)))
        else:
            leaf = Placeholder(float64 if isinstance(value, float | torch.SymFloat) else bool_, ())
        self.leaves[node] = Tensor._of(Record(leaf), self.device)

    def value_of(self, node: Any) -> Any:
        if not isinstance(node, torch.fx.Node):
            return node
        if isinstance(value := fake(node), int | torch.SymInt):
            return value if isinstance(value, bool) else self.sizes(value)
        if node not in self.values:
            x = self.leaves[node]
            if isinstance(value, torch.Tensor):
                x = x._result(viewed(x._value, *self.layout_of(node)))
                x = x.conj() if value.is_conj() else x
                x = -x if value.is_neg() else x
            self.values[node] = x
        return self.values[node]

    def in_memory(self, x: Tensor, node: Node) -> Record | None:
        """With its axes in the order of the node's strides. None if those are not dense."""
        order = dense_order(*self.layout_of(node))
        return None if order is None else permuted(x._value, order)

    def lower(self, node: Node) -> None:
        current.describe_place = lambda: "{}:{}".format(*nodes.source_line(node) or (node, "?"))
        if watching.watcher.is_on and (line := nodes.source_line(node)):
            watching.watcher.written_at((*line, self._is_gradient))
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        out = self._type_of(fake(node))
        several = isinstance(out, list)
        if all(x is None or 0 in x.shape for x in (out if several else [out])):
            results: Any = [x and zeros(x) for x in out] if several else zeros(out)
        elif node.target is nodes.seeded:
            seeds, number, op, *args = node.args
            with Scope(key=self.value_of(seeds)[number]._value.cast(uint64)):
                results = self._call(op, out, args, node.kwargs)
        elif node.target in BY_STRIDES:
            results = self._call(
                node.target, out, [self._stored(node), *node.args[1:]], node.kwargs
            )
        else:
            results = self._call(node.target, out, node.args, node.kwargs)
        self.values[node] = [*map(_fitted, results, out)] if several else _fitted(results, out)

    def _type_of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._type_of(x) for x in value]
        if not isinstance(value, torch.Tensor):
            return None
        return Type(DTYPES[value.dtype], tuple(map(self.sizes, value.shape)))

    def _stored(self, node: Node) -> Any:
        """The first argument's storage as a vector, and its own shape, strides and offset."""
        x = node.args[0]
        base = nodes.base_of(x)
        is_plain = fake(base).dtype == fake(x).dtype and not (fake(x).is_conj() or fake(x).is_neg())
        is_whole = base.op == "call_function" and self.sizes(fake(base).storage_offset()) == 0
        memory = self.in_memory(self.value_of(base), base) if is_plain and is_whole else None
        if memory is None:
            raise UnsupportedError("on memory that the graph has not laid out itself")
        vector = Tensor._of(memory.reshape((prod(memory.shape),)), self.device)
        return vector, *self.layout_of(x), self.sizes(fake(x).storage_offset())

    def _call(self, op: Any, out: Any, given: Sequence[Any], named: dict[str, Any]) -> Any:
        """Passes every argument of the operator's schema, with its default if need be."""
        args, kwargs = [], {}
        for i, argument in enumerate(op._schema.arguments):
            if (name := argument.name) in _IMPLIED:
                continue
            value = given[i] if i < len(given) else named.get(name, argument.default_value)
            if not isinstance(value, tuple):
                value = map_aggregate(value, self.value_of)
            if argument.kwarg_only:
                kwargs[name] = value
            else:
                args.append(value)
        lowering = lowering_for(op)
        assert lowering is not None
        return lowering(out, *args, **kwargs)


def _fitted(x: Tensor | None, out: Type | None) -> Tensor | None:
    """With torch's dtype and shape. So a lowering may skip casts, unit axes and broadcasts."""
    if x is None or out is None:
        return out and zeros(out)
    x = to(out.dtype, x)
    if x._shape == out.shape:
        return x
    if same_shape(x._shape, out.shape):
        return x._result(x._value.fitted(out.shape))
    return x.reshape(out.shape) if equal(x._numel(), prod(out.shape)) else x.expand(out.shape)
