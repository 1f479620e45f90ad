"""Templates for a core with vector registers: a task is one thread.

The package above says what a template must do. `map.py` is the place to start reading.
"""

from weftgrad.codegen.nest import Anchor, Template
from weftgrad.codegen.templates.cpu import (
    attention,
    blockwise,
    contraction,
    decoding,
    depthwise,
    fourier,
    matrix_vector,
    paged,
    reduction,
    scan,
    scatter,
    skinny,
    sort,
    winograd,
)
from weftgrad.codegen.templates.grouped import grouped

# In order of preference.
TEMPLATES: dict[Anchor, tuple[Template, ...]] = {
    # With nothing to fold, a reduction goes straight to `map.py`.
    Anchor.MAP: (blockwise.blockwise, reduction.reduction),
    Anchor.ROW: (reduction.reduction,),
    Anchor.CONTRACT: (
        depthwise.depthwise,
        matrix_vector.matrix_vector,
        skinny.skinny,
        winograd.winograd,
        contraction.contraction,
    ),
    Anchor.GROUPED: (grouped(contraction.in_one_kernel),),
    Anchor.SCATTER: (scatter.scatter,),
    Anchor.SCAN: (scan.scan,),
    Anchor.SORT: (sort.sort,),
    Anchor.FOURIER: (fourier.fourier,),
    Anchor.ATTENTION: (decoding.decoding, attention.attention),
    Anchor.PAGED: (paged.paged,),
}
