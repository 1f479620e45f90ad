"""Splits expressions that would need more kernel arguments than the device allows, as WebGPU's do.

y = a*b + c*d + e   ->   t = a*b + c*d; y = t + e       with at most 5 buffers to a kernel
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from weftgrad.compiler.module import Module
from weftgrad.compiler.passes.materialize import with_buffers
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.analysis import values_read
from weftgrad.ir.graph.results import MultiResult
from weftgrad.ir.graph.views import View

REASON = "its reader would have more buffers than the device allows"


def limit_buffers(module: Module) -> Module:
    if (most := module.most_buffers) is None:
        return module
    reasons = limit_sources(module.graph.users, module.reasons, most - 1)  # One is for the result.
    return with_buffers(module, reasons)


def limit_sources(
    nodes: Collection[Expr], stored: Mapping[Expr, str], most: int
) -> dict[Expr, str]:
    """Then each node reads at most `most` buffers, or else one for each of its operands."""
    chosen = dict(stored)
    # A new buffer is one more for an earlier reader that has the same sources by another way too.
    while _store_more(nodes, chosen, most):
        pass
    return {node: chosen[node] for node in nodes if node in chosen}


def _store_more(nodes: Collection[Expr], chosen: dict[Expr, str], most: int) -> bool:
    count = len(chosen)
    sources: dict[Expr, frozenset[Expr]] = {}  # The buffers that a reader of the node takes on.
    for node in nodes:
        values = _values_read(node, chosen)
        while len(read := frozenset[Expr]().union(*(sources[x] for x in values))) > most:
            widest = max(values, key=lambda x: len(sources[x]))
            if len(sources[widest]) <= 1:
                break
            chosen[widest], sources[widest] = REASON, frozenset({widest})
        sources[node] = frozenset({node}) if node in chosen else read
    return len(chosen) > count


def _values_read(node: Expr, chosen: Collection[Expr]) -> list[Expr]:
    """Looks through views, which may be far larger than what they show."""
    values = []
    for x in values_read(node):
        is_transparent = isinstance(x, View | MultiResult) and x not in chosen
        values += _values_read(x, chosen) if is_transparent else [x]
    return values
