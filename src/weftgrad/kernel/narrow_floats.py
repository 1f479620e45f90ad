"""Rules that leave float16 and bfloat16 as storage formats only.

Each operation is done in float32 and rounded back, so a fused chain rounds exactly as separate
kernels would. Conversions that the target lacks become integer arithmetic on the bits.
"""

from __future__ import annotations

from weftgrad.ir.dtype import UNSIGNED, DType, bfloat16, bool_, float16, float32, uint32, widened
from weftgrad.ir.expr import Binary, Cast, Expr, Fma, IndexValue, Unary
from weftgrad.ir.rewrite import RuleSet, rule
from weftgrad.ir.target import Target


def _is_narrow(dtype: DType) -> bool:
    return widened(dtype) is not dtype


@rule(Unary, Binary, Fma)
def compute_in_float32(node: Expr) -> Expr | None:
    if not _is_narrow(node.inputs[0].dtype):
        return None
    result = node.with_inputs(x.cast(float32) for x in node.inputs)
    return result if node.dtype is bool_ else result.cast(node.dtype)


@rule(Cast, IndexValue)
def convert_through_float32(node: Cast | IndexValue) -> Expr | None:
    """As torch does, even from float64, where that rounds twice."""
    if isinstance(node, IndexValue):
        return IndexValue(node.index, float32).cast(node.dtype) if _is_narrow(node.dtype) else None
    ends = node.x.dtype, node.dtype
    if float32 in ends or not any(map(_is_narrow, ends)):
        return None
    return node.x.cast(float32).cast(node.dtype)


def _decode(x: Expr) -> Expr:
    dtype = x.dtype
    bits = x.bitcast(UNSIGNED[dtype.bitsize]).cast(uint32)
    if dtype.exponent == float32.exponent:
        return (bits << 32 - dtype.bitsize).bitcast(float32)
    top = dtype.bitsize - 1
    magnitude = bits & (1 << top) - 1
    moved = magnitude << float32.mantissa - dtype.mantissa
    # Multiplying corrects the exponent's bias, and normalises subnormals on the way.
    finite = (moved.bitcast(float32) * 2.0 ** (float32.bias - dtype.bias)).bitcast(uint32)
    is_finite = magnitude < (1 << dtype.exponent) - 1 << dtype.mantissa
    return (is_finite.where(finite, moved | 0x7F800000) | (bits >> top << 31)).bitcast(float32)


def _encode(x: Expr, dtype: DType) -> Expr:
    dropped = float32.mantissa - dtype.mantissa
    infinity = (1 << dtype.exponent) - 1 << dtype.mantissa
    bits = x.bitcast(uint32)

    def to_nearest_even(value: Expr) -> Expr:
        return (value + ((value >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped

    if dtype.exponent == float32.exponent:
        result = to_nearest_even(bits)
    else:
        rebiased = (bits & 0x7FFFFFFF) - (float32.bias - dtype.bias << float32.mantissa)
        normal = to_nearest_even(rebiased)
        normal = (normal < infinity).where(normal, infinity)
        # Beside this number, float32's last place is the narrow type's smallest subnormal.
        large = x.like(2.0 ** (1 - dtype.bias + dropped))
        subnormal = (abs(x) + large).bitcast(uint32) - large.bitcast(uint32)
        result = (abs(x) < 2.0 ** (1 - dtype.bias)).where(subnormal, normal)
        result = result | (bits >> 31 << dtype.bitsize - 1)
    result = x.ne(x).where(infinity | 1 << dtype.mantissa - 1, result)
    return result.cast(UNSIGNED[dtype.bitsize]).bitcast(dtype)


def narrow_float_rules(target: Target) -> RuleSet:
    missing = (bfloat16,) if target.converts_float16 else (bfloat16, float16)

    @rule(Cast)
    def convert_by_bits(node: Cast) -> Expr | None:
        if node.x.dtype in missing:
            return _decode(node.x)
        return _encode(node.x, node.dtype) if node.dtype in missing else None

    return RuleSet(compute_in_float32, convert_through_float32, convert_by_bits)
