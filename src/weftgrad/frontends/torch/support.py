"""Takes a node of an ATen graph, and tells why it cannot be lowered, if it cannot."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.node import map_aggregate

from weftgrad.errors import WeftgradError
from weftgrad.frontends.torch import nodes
from weftgrad.frontends.torch.lowering import BY_STRIDES, Lowering, operands_of
from weftgrad.frontends.torch.nodes import Node, aten, fake
from weftgrad.frontends.torch.operators import lowering_for
from weftgrad.frontends.torch.symbols import SYMBOLIC, expression, symbols_in
from weftgrad.frontends.torch.tensors import DTYPES, dense_order, device_name, tensors_in

GUESS = 64  # For a size that depends on data.
_OPERANDS = torch.Tensor, float, *SYMBOLIC


class Support:
    """Finds out by trying. A model repeats its layers, so most nodes are like an earlier one."""

    def __init__(self, graph: Any) -> None:
        self._verdicts: dict[Any, str | None] = {}
        self._examples = {
            symbol: GUESS if example is None else example
            for node in graph.nodes
            for symbol, example, _ in symbols_in(fake(node))
        }
        self._read_by_strides = {
            nodes.base_of(node.args[0]) for node in graph.nodes if node.target in BY_STRIDES
        }

    def obstacle(self, node: Node) -> str | None:
        """None if there is none, and "" if the operator is unknown."""
        if lowering_for(nodes.operator_of(node)) is None:
            return ""
        if node.target in (*BY_STRIDES, aten.copy_.default) or node in self._read_by_strides:
            return self._try(node)
        args = node.args[2:] if node.target is nodes.seeded else node.args
        key = node.target, map_aggregate((args, (*node.kwargs.items(),), node), _signature)
        if key not in self._verdicts:
            self._verdicts[key] = self._try(node)
        return self._verdicts[key]

    def _try(self, node: Node) -> str | None:
        operands, device = operands_of(node), nodes.device_of(node)
        if device is None or not all(isinstance(fake(x), _OPERANDS) for x in operands):
            return ""
        if (name := device_name(device)) is None:
            return f"on {device.type}"
        for x in (x for each in (node, *operands) for x in tensors_in(fake(each))):
            if x.dtype not in DTYPES or x.layout != torch.strided:
                return f"of {x.layout if x.dtype in DTYPES else x.dtype}"
        for x in (x for each in operands for x in tensors_in(fake(each))):
            if x.device != device and (x.ndim or x.device.type != "cpu"):
                return "between devices"
        if node.kwargs.get("pin_memory") or node.kwargs.get("generator") is not None:
            return "with pinned memory or a generator"
        lowering = Lowering(name, self._examples)
        try:
            with lowering.tracing(operands):
                lowering.lower(node)
                if node.target is aten.copy_.default or node in self._read_by_strides:
                    return self._obstacle_in_memory(node, lowering)
        except (WeftgradError, ValueError, TypeError, OverflowError) as error:
            return str(error)
        return None

    def _obstacle_in_memory(self, node: Node, lowering: Lowering) -> str | None:
        """A region writes whole, dense tensors, and has nothing to put in their gaps."""
        value = fake(node)
        if dense_order(*lowering.layout_of(node)) is None or value.is_conj() or value.is_neg():
            return "into memory with gaps"
        if node.target is aten.copy_.default:
            return None if node.args[0].op == "placeholder" else "into a view"
        return None if lowering.sizes(value.storage_offset()) == 0 else "into memory with gaps"


def _signature(x: Any) -> Any:
    if isinstance(x, torch.fx.Node):
        return map_aggregate(fake(x), _signature)
    if isinstance(x, torch.Tensor):
        return x.dtype, x.device, x.layout, *map(expression, x.shape)
    return type(x), expression(x)
