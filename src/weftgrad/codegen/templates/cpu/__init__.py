"""Templates for a core with vector registers: a task is one thread."""

from weftgrad.codegen.nest import Anchor, Template
from weftgrad.codegen.templates.cpu import attention, contraction, reduction, scan, scatter, sort

TEMPLATES: dict[Anchor, Template] = {
    Anchor.MAP: reduction.reduction,  # A map is a column reduction with nothing to fold.
    Anchor.ROW: reduction.reduction,
    Anchor.CONTRACT: contraction.contraction,
    Anchor.SCATTER: scatter.scatter,
    Anchor.SCAN: scan.scan,
    Anchor.SORT: sort.sort,
    Anchor.ATTENTION: attention.attention,
}
