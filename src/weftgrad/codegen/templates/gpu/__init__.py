"""Templates for a device whose tasks are blocks of threads.

The package above says what a template must do. `map.py` is the place to start reading.
"""

from weftgrad.codegen.nest import Anchor, Template
from weftgrad.codegen.templates.gpu import (
    attention,
    contraction,
    fourier,
    paged,
    reduction,
    scan,
    scatter,
    sort,
)
from weftgrad.codegen.templates.grouped import grouped

# In order of preference.
TEMPLATES: dict[Anchor, tuple[Template, ...]] = {
    Anchor.MAP: (reduction.reduction,),  # With nothing to fold, this goes straight to `map.py`.
    Anchor.ROW: (reduction.reduction,),
    Anchor.CONTRACT: (contraction.contraction,),
    Anchor.GROUPED: (grouped(contraction.in_one_kernel),),
    Anchor.SCATTER: (scatter.scatter,),
    Anchor.SCAN: (scan.scan,),
    Anchor.SORT: (sort.sort,),
    Anchor.FOURIER: (fourier.fourier,),
    Anchor.ATTENTION: (attention.attention,),
    Anchor.PAGED: (paged.paged,),
}
