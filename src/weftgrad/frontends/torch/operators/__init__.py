"""The lowerings of ATen's operators, a file for each family. `table.py` says how one is written."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch

from weftgrad.frontends.torch.operators import (  # noqa: F401  They fill the table.
    attention,
    creation,
    elementwise,
    indexing,
    losses,
    movement,
    norms,
    pooling,
    products,
    random,
    reductions,
)
from weftgrad.frontends.torch.operators.table import LOWERINGS, Lowering, Type


@cache
def lowering_for(op: Any) -> Lowering | None:
    if not isinstance(op, torch._ops.OpOverload):
        return None
    overload = str(op).removeprefix("aten.")
    name = overload.rpartition(".")[0]
    if overload in LOWERINGS or op._schema.is_mutable:
        return LOWERINGS.get(overload)
    if name.startswith("_foreach_") and overload not in _SCALARS_IN_A_TENSOR:
        each = LOWERINGS.get(name) or LOWERINGS.get(name.removeprefix("_foreach_"))
        return each and partial(_for_each, each)
    return LOWERINGS.get(name)


_SCALARS_IN_A_TENSOR = "_foreach_addcdiv.Tensor", "_foreach_addcmul.Tensor"


def _for_each(lowering: Lowering, outs: list[Type], *args: Any, **kwargs: Any) -> list[Any]:
    """The operators over lists of tensors, which optimisers use."""
    return [
        lowering(out, *(x[i] if isinstance(x, list) else x for x in args), **kwargs)
        for i, out in enumerate(outs)
    ]


def is_random(op: Any) -> bool:
    return lowering_for(op) in random.DRAWS
