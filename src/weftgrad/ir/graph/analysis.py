"""Questions about a graph's nodes, which passes and the lazy layer both ask."""

from __future__ import annotations

import math
from collections.abc import Iterable

from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.complex import Fourier
from weftgrad.ir.graph.custom import CustomGradient
from weftgrad.ir.graph.exchanges import Communication
from weftgrad.ir.graph.primitives import (
    Argsort,
    Contract,
    Empty,
    GroupedProduct,
    Overlap,
    Recurrence,
    Reduce,
    Scan,
    Update,
    Write,
)
from weftgrad.ir.graph.results import Result
from weftgrad.ir.graph.views import After, Reshape
from weftgrad.ir.index import hint

Product = Contract | GroupedProduct
Sweep = Scan | Recurrence | Argsort  # These work along one axis, and keep it.


def elements(node: Expr) -> int:
    """How many it has in a typical run. It is 0 only if it never has any."""
    return math.prod([n if isinstance(n, int) else max(hint(n), 1) for n in node.shape])


def is_anchor(node: Expr) -> bool:
    """Whether it needs loops of its own, and so cannot be inlined. A kernel is built around one."""
    if isinstance(node, Overlap):
        return not node.is_disjoint
    if isinstance(node, Result):
        return not isinstance(node.operation, CustomGradient)
    return isinstance(node, Reduce | Product | Write | Sweep | Fourier | Communication)


def values_read(node: Expr) -> tuple[Expr, ...]:
    """Its inputs, without those that it only has to run after."""
    return (node.source,) if isinstance(node, After | Communication) else node.inputs


def bytes_of(node: Expr) -> Expr:
    """The node whose buffer, if row-major, holds this one too."""
    return node.source if isinstance(node, Reshape) else node


def concatenating_writes(nodes: Iterable[Expr]) -> dict[Update, None]:
    """The writes that fill a new tensor part by part, as a Concat's do."""
    found: dict[Update, None] = {}
    for node in nodes:
        if isinstance(node, Update) and (isinstance(node.old, Empty) or node.old in found):
            found[node] = None
    return found
