"""Which of torch's decompositions AOTAutograd applies: those of operators that we do not lower."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from weftgrad.frontends.torch.operators import lowering_for

# Besides those that lead to Core ATen.
_MORE = """
    addmv alias_copy as_strided_copy dist ldexp
    narrow_copy new_empty_strided permute_copy rrelu_with_noise_backward
    unbind_copy view_copy _batch_norm_no_update _batch_norm_with_update_functional
    batch_norm_backward upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d cauchy
    log_normal
"""


@cache
def decompositions() -> dict[Any, Any]:
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _MORE.split()])
    table = {**core_aten_decompositions(), **more}
    return {op: rule for op, rule in table.items() if lowering_for(op) is None}
