"""Gives float32 products operands of 16 bits, where a target multiplies those faster.

    contract(float32(a), float32(b))     ->    contract(a, b), summed in float32

That changes no value. If the user allows it, a float32 is also split into the sum of two bfloat16,
a head and a tail, which keeps 16 of its 24 bits:

    contract(x, y)     ->    contract([head x, head x, tail x], [head y, tail y, head y])
"""

from __future__ import annotations

from weftgrad.compiler.module import Module
from weftgrad.compiler.passes.canonicalize import CANONICAL_RULES
from weftgrad.compiler.passes.convolution import is_depthwise
from weftgrad.ir.dtype import bfloat16, float16, float32, int32
from weftgrad.ir.expr import Cast, Expr
from weftgrad.ir.graph.primitives import Contiguous, Contract, Iota
from weftgrad.ir.graph.views import Expand, Permute, Reshape, Slice, with_axis
from weftgrad.ir.index import hint, prod
from weftgrad.ir.rewrite import RuleSet, rule

FEWEST_SPLIT = 64  # Rows, columns and depth. With fewer, splitting costs more than it saves.


def narrow_products(module: Module) -> Module:
    has_bfloat16 = any(dot.a is bfloat16 for dot in module.dots)
    dtypes = (bfloat16, float16) if module.is_for_gpus else (bfloat16,) * has_bfloat16
    may_split = all(target.splits_float32 for target in module.targets.values())

    @rule(Contract)
    def keep_operands_narrow(node: Contract) -> Expr | None:
        left, right = map(before_widening, node.inputs)
        if node.dtype is float32 and left.dtype is right.dtype and left.dtype in dtypes:
            return node.replace(left=left, right=right, accumulator=float32)
        return _split(node) if may_split and node.left.dtype is float32 else None

    if not may_split and not any(x.dtype in dtypes for x in module.graph.users):
        return module
    return module.rewritten(CANONICAL_RULES + RuleSet(keep_operands_narrow))


def before_widening(x: Expr) -> Expr:
    """The same view of what was cast to float32, if it is one. Otherwise `x` itself."""
    if isinstance(x, Reshape | Permute | Slice | Expand):
        return x.replace(source=before_widening(x.source))
    return x.x if isinstance(x, Cast) and x.dtype is float32 else x


def _split(node: Contract) -> Expr | None:
    both = set(node.left_labels) & set(node.right_labels)
    depths = [label for label in node.summed if label in both]
    own = [set(labels) - both for labels in (node.left_labels, node.right_labels)]
    sizes = [hint(prod(node.sizes[label] for label in labels)) for labels in (*own, depths)]
    if min(sizes) < FEWEST_SPLIT or is_depthwise(node):
        return None
    depth = max(depths, key=lambda label: hint(node.sizes[label]))
    left = _parts(node.left, node.left_labels.index(depth), tail_at=2)
    right = _parts(node.right, node.right_labels.index(depth), tail_at=1)
    longer = with_axis(node.sizes, depth, 3 * node.sizes[depth])
    return node.replace(left=left, right=right, sizes=longer, accumulator=float32)


def _parts(x: Expr, axis: int, tail_at: int) -> Expr:
    """Three times as long along `axis`. An infinity is only in the first part, which meets no tail.

    A tail may be 0, or have the other sign, and either would turn it into NaN.
    """
    shape = (*x.shape[:axis], 3, *x.shape[axis:])
    x = Expand(Reshape(x, with_axis(shape, axis, 1)), shape)
    part = Expand(Reshape(Iota(3, int32), with_axis((1,) * len(shape), axis, 3)), shape)
    largest, is_finite = bfloat16.largest, abs(x) <= float32.largest
    head = (x > largest).where(largest, (x < -largest).where(-largest, x)).cast(bfloat16)
    finite = part.eq(tail_at).where((x - head.cast(float32)).cast(bfloat16), head)
    parts = is_finite.where(finite, part.eq(0).where(x.cast(bfloat16), 0))
    return Reshape(Contiguous(parts), (*shape[:axis], 3 * shape[axis + 1], *shape[axis + 2 :]))
