"""Operand packing: a copy to dense, aligned memory, from which a product runs faster."""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.codegen.nest import Anchor, Nest, coalesce, typical
from weftgrad.codegen.templates.gpu.map import elementwise
from weftgrad.ir.coordinates import flatten
from weftgrad.ir.expr import Expr
from weftgrad.ir.index import Axis, ceil_div, hint, prod
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store
from weftgrad.ir.node import find
from weftgrad.ir.target import Target

LINE_BYTES = 64  # Lines that are aligned to only 16 cost the copy engine a quarter of its speed.
FEWEST_USES = 384  # Of each element. With fewer, the copy takes longer than it saves.


def is_worth_packing(value: Expr, axes: Sequence[Axis], uses: int) -> bool:
    """Not the windows of a convolution, which would be many times the size of their source."""
    size = typical([axis for axis in axes if axis in value.symbols])
    return uses >= FEWEST_USES and size <= 2 * sum(
        hint(load.buffer.size) for load in find(Load, value)
    )


def packed(
    value: Expr, batch: Sequence[Axis], slow: Axis, fast: Axis, name: str, target: Target
) -> tuple[Kernel, Load]:
    """The kernel that makes the copy, and the same value as a load from that."""
    axes = (*(axis for axis in batch if axis in value.symbols), slow, fast)
    line = LINE_BYTES // value.dtype.itemsize
    shape = [*(axis.extent for axis in axes[:-1]), ceil_div(fast.extent, line) * line]
    buffer = Buffer(name, value.dtype, prod(shape))
    store = Store(buffer, flatten(axes, shape), value)
    kernel = elementwise(coalesce(Nest(Anchor.MAP, axes, (), (store,))), target)
    return kernel.replace(name=f"pack_{kernel.name}"), Load(buffer, store.offset)
