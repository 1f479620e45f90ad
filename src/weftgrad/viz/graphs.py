"""The graphs that the viewer draws, as plain data: a plan's tensors, and a kernel's blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.primitives import Slot
from weftgrad.ir.graph.printer import operation_of, type_of
from weftgrad.ir.graph.views import View
from weftgrad.runtime.program import Code
from weftgrad.viz.layout import arrange
from weftgrad.viz.lines import Line
from weftgrad.viz.recording import Compilation, Site

NODE_SIZE = 150, 38
CHARACTER, LINE_HEIGHT = 7, 14  # Of the text in a block.
_AMD_ELF = b"\xe0\x00"  # The machine's number, at byte 18.
_JOINED_ANOTHER = "it has joined the kernel of another of its inputs"


def _label(node: Expr) -> str:
    if isinstance(node, Slot):
        return f"input {node.number}"
    combiner = getattr(node, "combiner", None)
    return f"{operation_of(node)} {combiner}" if combiner else operation_of(node)


def tensor_graph(
    plan: Compilation, site_number: dict[Site, int], line_number: Callable[[Line | None], int]
) -> dict[str, Any]:
    """Views and constants cost nothing, so they are listed with their readers and not drawn."""
    sites: dict[Expr, Site] = {}
    for site in plan.sites:
        for member in site.op.members if site.op else ():
            if member not in sites or site.seconds > sites[member].seconds:  # Not its packing.
                sites[member] = site
    turns = {site: turn for turn, site in enumerate(plan.sites)}
    # The stored node that it is inlined in. Of several, as when a gradient needs it too, the first.
    computed_for = {node: node for node in plan.stored}
    for node in reversed(plan.nodes):
        for x in node.inputs if node in computed_for else ():
            if x not in plan.stored:
                owners = computed_for[node], computed_for.get(x, computed_for[node])
                computed_for[x] = min(owners, key=lambda n: turns[sites[n]] if n in sites else 0)

    shown = [n for n in plan.nodes if n in plan.stored or not isinstance(n, View | Const)]
    numbers = {node: number for number, node in enumerate(shown)}

    def through_views(node: Expr) -> tuple[Expr, list[str]]:
        views = []
        while node not in numbers and isinstance(node, View):
            views.append(_label(node))
            node = node.source
        return node, views

    def operand(reader: Expr, x: Expr) -> dict[str, Any]:
        source, views = through_views(x)
        if source not in numbers:
            return {"constant": str(getattr(source, "value", "?"))}
        facts: dict[str, Any] = {"node": numbers[source], "views": views[::-1]}
        target = computed_for.get(reader, reader)
        before, after = sites.get(source), sites.get(target)
        if before and before.op and after and before.op is not after.op:
            reasons = (plan.obstacles.get((target, member)) for member in before.op.members)
            is_joined = after.op and after.op.members[0] is not target
            otherwise = _JOINED_ANOTHER if is_joined else "it has a kernel to itself"
            facts["boundary"] = next(filter(None, reasons), otherwise)
        return facts

    nodes: list[dict[str, Any]] = []
    for node in shown:
        owner = sites.get(computed_for.get(node, node))
        nodes.append(
            {
                "label": _label(node),
                "type": type_of(node),
                "site": site_number[owner] if owner else None,
                "line": line_number(plan.lines.get(node)),
                "stored": _why_stored(plan, node, owner),
                "operands": [operand(node, x) for x in node.inputs],
            }
        )
    edges = {
        (x["node"], i): None for i, n in enumerate(nodes) for x in n["operands"] if "node" in x
    }
    for facts, place in zip(nodes, arrange([NODE_SIZE] * len(nodes), list(edges)), strict=True):
        facts["at"] = place
    rules = sum((version.rules for version in plan.passes), Counter[str]())
    return {"nodes": nodes, "rules": rules, "sites": [site_number[s] for s in plan.sites]}


def _why_stored(plan: Compilation, node: Expr, site: Site | None) -> str | None:
    """None if it never reaches memory, as when all its readers have joined its kernel."""
    if node not in plan.stored or not (site and site.op):
        return plan.stored.get(node)
    return plan.stored[node] if plan.buffers[node] in site.op.writes else None


def block_graph(code: Code) -> list[dict[str, Any]] | None:
    """The disassembly of a kernel for an AMD GPU. None for any other."""
    if code.image[:4] != b"\x7fELF" or code.image[18:20] != _AMD_ELF:
        return None
    from weftgrad import amd  # It needs an extra that other devices do not.

    blocks = amd.load(code.image, check=False)[code.entry].blocks()
    numbers = {offset: number for number, offset in enumerate(blocks)}
    texts = [[f"{offset:#x}:", *lines] for offset, (lines, _) in blocks.items()]
    exits = [[numbers[to] for to in following] for _, following in blocks.values()]
    sizes = [(CHARACTER * max(map(len, text)) + 12, LINE_HEIGHT * len(text) + 10) for text in texts]
    places = arrange(sizes, [(i, to) for i, following in enumerate(exits) for to in following])
    rows = zip(texts, exits, sizes, places, strict=True)
    return [dict(zip(("lines", "exits", "size", "at"), row, strict=True)) for row in rows]
