"""Finds attention that an exporter has spelled out, so that the fused kernel can run it."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from weftgrad.frontends.onnx.graph import Graph, Node

FUSED_ATTENTION = "fused attention"


def fuse_attention(graph: Graph) -> Graph:
    """MatMul, an optional scale, an optional mask, Softmax and MatMul become one node.

    Whether the shapes suit the kernel is known only at a call, so the old nodes stay as the new
    one's definition. Nothing else may read what lies between them.
    """
    uses = Counter([*graph.outputs, *(name for node in graph.nodes for name in node.reads)])
    makers = {name: node for node in graph.nodes for name in node.outputs if uses[name] == 1}
    fused: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if node.operator == "MatMul" and (found := _attention(node, makers)):
            new, old = found
            if not any(part in fused for part in old):
                fused |= {**dict.fromkeys(old), node: new}
    nodes = (fused.get(node, node) for node in graph.nodes)
    return replace(graph, nodes=list(filter(None, nodes)))


def _attention(last: Node, makers: dict[str, Node]) -> tuple[Node, list[Node]] | None:
    softmax = makers.get(last.inputs[0])
    if softmax is None or softmax.operator != "Softmax":
        return None
    if not (found := _scores(softmax.inputs[0], makers, ("Add", "Mul", "Div"))):
        return None
    old, operands = [*found[0], softmax, last], found[1]
    scale = operands.get("Mul", operands.get("Div", ""))
    inputs = [*old[0].inputs, last.inputs[1], operands.get("Add", ""), scale]
    axis = softmax.attributes.get("axis", -1 if softmax.version >= 13 else 1)
    definition = Graph(inputs, last.outputs, old)
    attributes = {"axis": axis, "divides": "Div" in operands}
    new = Node(FUSED_ATTENTION, inputs, last.outputs, attributes, softmax.name)
    return replace(new, expand=lambda _: definition), old


def _scores(
    name: str, makers: dict[str, Node], allowed: tuple[str, ...]
) -> tuple[list[Node], dict[str, str]] | None:
    """The nodes from a MatMul up to `name`, and the other operand of each that follows it."""
    if (node := makers.get(name)) is None:
        return None
    if node.operator == "MatMul":
        return [node], {}
    if node.operator not in allowed or node.attributes:
        return None
    orders = [node.inputs] if node.operator == "Div" else [node.inputs, node.inputs[::-1]]
    for scores, other in orders:
        if found := _scores(scores, makers, ("Mul", "Div") if node.operator == "Add" else ()):
            return [*found[0], node], {**found[1], node.operator: other}
    return None
