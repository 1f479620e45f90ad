"""Float promotion: rules that leave the floats of 8 and 16 bits as storage formats only.

    # before, with x and y of bfloat16
    y[i] = x[i] + x[j]
    # after
    a = bitcast(uint32(bits(x[i])) << 16, float32)
    b = bitcast(uint32(bits(x[j])) << 16, float32)
    y[i] = the top 16 bits of a + b, rounded to nearest even

Each operation is done in float32 and rounded back, so a fused chain rounds exactly as separate
kernels would. Conversions that the target lacks become integer arithmetic on the bits, as here.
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
    """A narrow float to float32. No step is subnormal: a device or a library may flush those."""
    dtype = x.dtype
    bits = x.bitcast(UNSIGNED[dtype.bitsize]).cast(uint32)
    if dtype.exponent == float32.exponent:
        return (bits << 32 - dtype.bitsize).bitcast(float32)
    top = dtype.bitsize - 1
    magnitude = bits & (1 << top) - 1
    moved = magnitude << float32.mantissa - dtype.mantissa
    normal = moved + (float32.bias - dtype.bias << float32.mantissa)
    # A subnormal has no leading 1, and twice the scale. For any other value this gives too much.
    small = (normal.bitcast(float32) * 2 - 2.0 ** (1 - dtype.bias)).bitcast(uint32)
    finite = (small < normal).where(small, normal)
    if dtype.encoding == "fnuz":
        result = bits.eq(dtype.nan_bits).where(float32.nan_bits, finite)
    else:  # Filling the exponent gives infinity if the fraction is 0, and else NaN.
        result = (magnitude <= dtype.largest_bits).where(finite, moved | 0x7F800000)
    return (result | (bits >> top << 31)).bitcast(float32)


def _with_carry(bits: Expr, dropped: int) -> Expr:
    """Shifting the result down rounds to nearest even."""
    return bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)


def _encode_magnitude(size: Expr, dtype: DType) -> Expr:
    """Overflow is as in torch: "fn" saturates, and the others go on to the next pattern.

    That is infinity, or for "fnuz" NaN.
    """
    dropped = float32.mantissa - dtype.mantissa
    rebiased = size.bitcast(uint32) - (float32.bias - dtype.bias << float32.mantissa)
    normal = _with_carry(rebiased, dropped) >> dropped
    overflow = dtype.largest_bits + (dtype.encoding != "fn")
    normal = (normal < overflow).where(normal, overflow)
    # Beside this number, float32's last place is the narrow type's smallest subnormal.
    large = size.like(2.0 ** (1 - dtype.bias + dropped))
    subnormal = (size + large).bitcast(uint32) - large.bitcast(uint32)
    return (size < 2.0 ** (1 - dtype.bias)).where(subnormal, normal)


def _encode(x: Expr, dtype: DType) -> Expr:
    """float32 to a narrow float, rounding to nearest even."""
    bits = x.bitcast(uint32)
    if dtype.exponent == float32.exponent:
        # The shift comes last, so that widening again leaves just a mask.
        dropped = 32 - dtype.bitsize
        result = x.ne(x).where(dtype.nan_bits << dropped, _with_carry(bits, dropped)) >> dropped
    else:
        magnitude = x.ne(x).where(dtype.nan_bits, _encode_magnitude(abs(x), dtype))
        result = magnitude | (bits >> 31 << dtype.bitsize - 1)
        if dtype.encoding == "fnuz":
            result = magnitude.eq(0).where(0, result)
    return result.cast(UNSIGNED[dtype.bitsize]).bitcast(dtype)


def narrow_float_rules(target: Target) -> RuleSet:
    def is_missing(dtype: DType) -> bool:
        return _is_narrow(dtype) and not (dtype is float16 and target.converts_float16)

    @rule(Cast)
    def convert_by_bits(node: Cast) -> Expr | None:
        if is_missing(node.x.dtype):
            return _decode(node.x)
        if node.dtype is bfloat16 and target.rounds_to_bfloat16:
            return None
        return _encode(node.x, node.dtype) if is_missing(node.dtype) else None

    return RuleSet(compute_in_float32, convert_through_float32, convert_by_bits)
