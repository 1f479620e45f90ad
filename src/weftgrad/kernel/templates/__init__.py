"""One template per anchor. Each takes a Nest and a Target, and gives one or more kernels.

A global buffer of those kernels that the nest does not have is scratch, for the planner to place.
"""

from __future__ import annotations

from collections.abc import Callable

from weftgrad.ir.kernel import Kernel
from weftgrad.ir.target import Target
from weftgrad.kernel.nest import Anchor, Nest, coalesce
from weftgrad.kernel.templates.attention import attention
from weftgrad.kernel.templates.contraction import contraction
from weftgrad.kernel.templates.reduction import reduction
from weftgrad.kernel.templates.scan import scan
from weftgrad.kernel.templates.scatter import scatter
from weftgrad.kernel.templates.sort import sort

_TEMPLATES: dict[Anchor, Callable[[Nest, Target], list[Kernel]]] = {
    Anchor.MAP: reduction,  # A map is a column reduction with nothing to fold.
    Anchor.ROW: reduction,
    Anchor.CONTRACT: contraction,
    Anchor.SCATTER: scatter,
    Anchor.SCAN: scan,
    Anchor.SORT: sort,
    Anchor.ATTENTION: attention,
}


def generate(nest: Nest, target: Target) -> list[Kernel]:
    return _TEMPLATES[nest.anchor](coalesce(nest), target)
