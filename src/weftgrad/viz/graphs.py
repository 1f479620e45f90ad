"""Takes a compiled graph, and gives the nodes and edges that the viewer draws, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.analysis import values_read
from weftgrad.ir.graph.control import ControlFlow
from weftgrad.ir.graph.exchanges import Exchange
from weftgrad.ir.graph.primitives import Placeholder, Slot
from weftgrad.ir.graph.printer import type_of
from weftgrad.ir.graph.results import Result
from weftgrad.ir.graph.views import View
from weftgrad.ir.node import postorder
from weftgrad.viz.compiled import Scope, name_of
from weftgrad.viz.layout import Graphviz, draw_dataflow

NODE_SIZE, CONNECTOR_SIZE = (138, 38), (76, 18)

Number = Callable[[Any], int | None]  # Of a site, a line or a scope, in the page's tables.


def _label(node: Expr, scope: Scope) -> str:
    if isinstance(node, Slot):
        loop = scope.parent[1] if scope.parent else None
        is_carry = isinstance(loop, ControlFlow) and node.number < loop.carried
        return f"{'carry' if is_carry else 'input'} {node.number}"
    if isinstance(node, Result):
        return f"result {node.number}"
    if isinstance(node, Exchange):
        return f"exchange {node.pattern}"
    return name_of(node)


def _shown_nodes(scope: Scope) -> list[Expr]:
    """Views and constants cost nothing, so they are listed with their readers and not drawn."""
    stored, free = scope.module.reasons, View | Const | Placeholder
    nodes = dict.fromkeys([*scope.module.graph.users, *scope.helpers])
    return [x for x in nodes if x in stored or x in scope.helpers or not isinstance(x, free)]


def tensor_graph(
    scope: Scope, bodies: Sequence[Scope], number: Number, graphviz: Graphviz
) -> dict[str, Any]:
    """`bodies` are those of its loops and branches."""
    shown = _shown_nodes(scope)
    numbers = {node: i for i, node in enumerate(shown)}

    def operands(reader: Expr, x: Expr, views: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
        if x in numbers:
            yield {"node": numbers[x], "views": views, "boundary": _boundary(scope, x, reader)}
        elif isinstance(x, View):
            for source in values_read(x):  # A slice's start may be computed too.
                if source is x.source or not isinstance(source, Const):
                    yield from operands(reader, source, (_label(x, scope), *views))
        else:
            yield {"constant": str(x.value) if isinstance(x, Const) else "the part to write"}

    nodes: list[dict[str, Any]] = [
        {
            "label": _label(node, scope),
            "type": type_of(node),
            "sites": [number(site) for site in scope.sites.get(node, ())],
            "helpers": [number(site) for site in scope.helpers.get(node, ())],
            "bodies": [number(x) for x in bodies if x.parent and x.parent[1] is node],
            "line": None if isinstance(node, Slot) else number(scope.line_of(node)),
            "stored": _why_stored(scope, node),
            "operands": [facts for x in node.inputs for facts in operands(node, x)],
        }
        for node in shown
    ]
    edges = {
        (x["node"], i): x["boundary"]
        for i, n in enumerate(nodes)
        for x in n["operands"]
        if "node" in x
    }
    drawing, connectors = draw_dataflow(
        graphviz, len(nodes), NODE_SIZE, list(edges), CONNECTOR_SIZE
    )
    for facts, corner in zip(nodes, drawing.corners, strict=True):
        facts["box"] = *corner, *NODE_SIZE
    drawn = [
        {"ends": ends, "route": route, "boundary": boundary}
        | ({"connector": (*connectors[ends], *CONNECTOR_SIZE)} if ends in connectors else {})
        for (ends, boundary), route in zip(edges.items(), drawing.routes, strict=True)
    ]
    return {"nodes": nodes, "edges": drawn, "size": drawing.size}


def _boundary(scope: Scope, source: Expr, reader: Expr) -> str | None:
    """Why the reader is not fused with the kernel that computes its operand, if it is not."""
    writers, readers = scope.sites.get(source), scope.sites.get(reader)
    stored, users = scope.module.buffers, scope.module.graph.users
    if source not in stored or not (writers and readers):
        return None
    before, after = writers[0].op, readers[0].op
    if not (before and after) or before is after:
        return None
    # Fusion decides for the stored node that the reader is inlined in.
    above = postorder([reader], lambda node: () if node in stored else users[node])
    owner = next((node for node in after.members if node in above), reader)
    if isinstance(owner, Result):
        owner, reason = owner.operation, "nothing can share its kernels"
    elif known := [
        scope.obstacles[pair] for x in before.members if (pair := (owner, x)) in scope.obstacles
    ]:
        reason = known[0]
    elif not scope.module.optimize:
        reason = "fusion is off"
    else:
        reason = "it has joined another kernel"
    if owner is reader:
        return f"The reader is not fused, as {reason}."
    return f"The reader is inlined in the {_label(owner, scope)}. That is not fused, as {reason}."


def _why_stored(scope: Scope, node: Expr) -> str | None:
    """None if it never reaches memory, as when all its readers have joined its kernel."""
    sites, buffer = scope.sites.get(node, ()), scope.buffers.get(node)
    is_written = any(site.op and buffer in site.op.writes for site in sites)
    is_kept = is_written or not sites or isinstance(node, Result)
    return scope.module.reasons.get(node) if is_kept else None
