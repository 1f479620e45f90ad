"""Takes a scalar index, and gives the integer arithmetic that computes it from its variables."""

from __future__ import annotations

from functools import reduce

from weftgrad.codegen.render.braces import index_dtype
from weftgrad.ir.dtype import UNSIGNED, DType, int32, int64
from weftgrad.ir.expr import Expr, IndexValue, Op, const
from weftgrad.ir.index import FloorDiv, Lookup, Min, Mod, Product, Size, Sum, low


def computed(index: Size, dtype: DType) -> Expr:
    """Sums and products wrap, so they need be no wider than `dtype`, whatever their terms are."""
    match index:
        case int():
            return const(index, dtype)
        case Sum(terms, constant):
            parts = [computed(t, dtype) if c == 1 else computed(t, dtype) * c for t, c in terms]
            total = reduce(Expr.__add__, parts)
            return total + constant if constant else total
        case Product(factors):
            return reduce(Expr.__mul__, (computed(x, dtype) for x in factors))
        case Min(a, b):
            own = index_dtype(a, b)
            return computed(a, own).apply(Op.MIN, computed(b, own)).cast(dtype)
        case FloorDiv() | Mod():
            return _divided(index).cast(dtype)
        case Lookup(x, most):
            wide: Expr = x.cast(index_dtype(most) if x.dtype is int32 else int64)
            return wide.apply(Op.MAX, 0).apply(Op.MIN, most).cast(dtype)
    return IndexValue(index, index_dtype(index)).cast(dtype)


def _divided(index: FloorDiv | Mod) -> Expr:
    """Kernels round towards zero, which is down only if nothing is negative."""
    dtype, op = index_dtype(index.x, index.by), Op.DIV if isinstance(index, FloorDiv) else Op.REM
    x, by = computed(index.x, dtype), computed(index.by, dtype)
    if low(index.by) < 1:
        by = by.apply(Op.MAX, 1)
    if low(index.x) >= 0:
        unsigned = UNSIGNED[dtype.bitsize]
        return x.bitcast(unsigned).apply(op, by.bitcast(unsigned))
    rest = x.apply(Op.REM, by)
    return x / by - (rest < 0).cast(dtype) if op is Op.DIV else (rest < 0).where(rest + by, rest)
