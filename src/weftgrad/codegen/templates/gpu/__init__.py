"""Templates for a device whose tasks are blocks of threads."""

from weftgrad.codegen.nest import Anchor, Template
from weftgrad.codegen.templates.gpu import attention, contraction, reduction, scan, scatter, sort

TEMPLATES: dict[Anchor, Template] = {
    Anchor.MAP: reduction.reduction,  # A map is a column reduction with nothing to fold.
    Anchor.ROW: reduction.reduction,
    Anchor.CONTRACT: contraction.contraction,
    Anchor.SCATTER: scatter.scatter,
    Anchor.SCAN: scan.scan,
    Anchor.SORT: sort.sort,
    Anchor.ATTENTION: attention.attention,
}
