"""GEMV: a contraction that reuses no element of its matrix, and so is only a reduction.

# before: a CONTRACT nest
out[i] = sum(w[i, k] * x[k] for k)
# after: a row reduction, or a column reduction if `w` is contiguous along i
for i in this task's rows:
    total = 0  # A vector.
    for k in range(0, K, lanes):
        total = fma(w[i, k:k+lanes], x[k:k+lanes], total)
    out[i] = sum of total's lanes
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.codegen.nest import Fold, Nest
from weftgrad.codegen.templates.cpu.reduction import reduction
from weftgrad.codegen.templates.forms import as_product, as_reduction
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.node import find
from weftgrad.ir.target import Target


def matrix_vector(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    """Declines whatever is a matrix product, which tiling does better."""
    (fold,) = find(Fold, nest)
    if as_product(nest, fold) is None:
        yield from reduction(as_reduction(nest, fold), target)
