"""Conversions between integers and floats of all sizes."""

from __future__ import annotations

import math

from weftgrad.backends.amd.lifter.bits import (
    field,
    halves,
    joined,
    larger,
    signed,
    unsigned,
    viewed,
    word,
)
from weftgrad.backends.amd.lifter.formats import FORMATS, clamped, exponent_of, fp8_of, with_sign_of
from weftgrad.backends.amd.lifter.meanings.floats import power_of_two
from weftgrad.backends.amd.lifter.meanings.table import computes, expand, means, types_in
from weftgrad.backends.amd.lifter.step import INPUTS, RESULTS, Step
from weftgrad.ir import dtype as dtypes
from weftgrad.ir.dtype import DType, float16, float32, float64, int32, uint8, uint32
from weftgrad.ir.expr import Expr, Op

# Writing the result converts it.
computes("{v,s}_cvt_{f32,f64}_{i32,u32} v_cvt_f16_{i16,u16}")(lambda x: x)
computes("{v,s}_cvt_{f16_f32,f32_f16,f32_f64,f64_f32}")(lambda x: x)
computes("v_cvt_off_f32_i4", "b32")(lambda x: signed(field(x, 0, 4, True)).cast(float32) / 16)


@means("s_cvt_hi_f32_f16")
def from_high_half(x: Step) -> None:
    x.write(x.value_of(halves(x.raw(x.operands[1]))[1], FORMATS["f16"]), "f32")


@means("v_cvt_f32_ubyte{0,1,2,3}")
def from_byte(x: Step) -> None:
    x.write(signed(field(x.read("b32")[0], 8 * int(x.name[-1]), 8)).cast(float32), "f32")


def truncated(x: Expr, dtype: DType) -> Expr:
    """It stops at the ends of the range, and NaN gives 0."""
    if dtype is uint32:  # SIMD units convert only to signed integers.
        upper = unsigned((x - 2.0**31).cast(int32)) ^ 2**31
        whole = (x < 2.0**31).where(unsigned(x.cast(int32)), upper)
    else:
        whole = x.cast(int32).cast(dtype)
    whole = (x >= dtype.max + 1).where(dtype.max, (x <= dtype.min).where(dtype.min, whole))
    return x.eq(x).where(whole, 0)


def _normalised(x: Expr, dtype: DType) -> Expr:
    """1 is the largest integer. In float64, the product is exact."""
    whole = (x.apply(Op.MAX, -1).cast(float64) * dtype.max).apply(Op.ROUND)
    return truncated(whole, dtype)


def _define_to_integers(name: str) -> None:
    dtype = FORMATS[types_in(name)[0]].stored
    convert = _normalised if "norm" in name else truncated
    if "pk" in name:
        computes(name, gives="b32")(lambda a, b: joined(convert(a, dtype), convert(b, dtype)))
    else:
        computes(name)(lambda x: convert(x, dtype))


for _name in expand(
    "{v,s}_cvt_{i32,u32}_{f32,f64} v_cvt{,_norm}_{i16,u16}_f16 "
    "v_cvt_{pk,pknorm,pk_norm}_{i16,u16}_{f16,f32}"
):
    _define_to_integers(_name)


def _nan_as_infinity(x: Expr) -> Expr:
    """For the next two, as in AMD's emulator, rocjitsu. Other conversions give 0 for NaN."""
    return x.eq(x).where(x, with_sign_of(x.like(math.inf), x))


@computes("v_cvt_{flr,floor}_i32_f32")
def downwards(x: Expr) -> Expr:
    return truncated(_nan_as_infinity(x).apply(Op.FLOOR), int32)


@computes("v_cvt_{rpi,nearest}_i32_f32")
def nearest_upwards(x: Expr) -> Expr:
    below = _nan_as_infinity(x).apply(Op.FLOOR)
    return truncated((x - below >= 0.5).where(below + 1, below), int32)


@computes("v_cvt_{pk,pkaccum}_u8_f32", "f32 u32 u32", "b32")
def into_byte(x: Expr, which: Expr, others: Expr) -> Expr:
    start = (which & 3) << 3
    byte = truncated(x.apply(Op.ROUND), uint8).cast(uint32)
    return others & ~(word(255) << start) | byte << start


def _write_halves(x: Step, pair: list[Expr]) -> None:
    x.write_bits(joined(*(clamped(half) if x.modifier("clamp") else half for half in pair)))


@means("v_cvt_pkrtz_f16_f32 {v,s}_cvt_pk_rtz_f16_f32")
def halves_towards_zero(x: Step) -> None:
    def half(value: Expr) -> Expr:
        nearest = value.cast(float16)
        is_beyond = abs(nearest.cast(float32)) > abs(value)
        bits = is_beyond.where(unsigned(nearest) - 1, unsigned(nearest))
        return x.flush(viewed(bits, float16), RESULTS)

    _write_halves(x, [half(value) for value in x.read("f32", "f32")])


@means("v_pack_b32_f16")
def pack_halves(x: Step) -> None:
    _write_halves(x, [x.flush(viewed(x.bits(i, float16), float16), INPUTS) for i in (1, 2)])


# ---- Floats of 8 bits. CDNA selects the source's part with SDWA, and RDNA with `op_sel`. ----


def from_fp8(bits: Expr, dtype: DType) -> Expr:
    return viewed(bits.cast(uint8), dtype).cast(float32)


@means("v_cvt_f32_{fp8,bf8}")
def from_one_fp8(x: Step) -> None:
    picks = x.modifier("op_sel")
    byte = x.whole(1, uint32) >> 8 * (picks >> 1 & 1 | (picks & 1) << 1)
    x.write(from_fp8(byte, fp8_of(x.name[-3:], x.is_cdna)), "f32")


@means("v_cvt_pk_f32_{fp8,bf8}")
def from_two_fp8s(x: Step) -> None:
    (pair,), dtype = x.read("b16"), fp8_of(x.name[-3:], x.is_cdna)
    x.write_bits(joined(from_fp8(pair, dtype), from_fp8(pair >> 8, dtype)))


def _to_fp8(x: Expr, dtype: DType) -> Expr:
    if dtype is dtypes.fp8e4m3:  # Kernel IR would saturate.
        x = (abs(x) > 464).where(math.nan, x)
    return x.cast(dtype)


@means("v_cvt_pk_{fp8,bf8}_f32")
def to_two_fp8s(x: Step) -> None:
    dtype = fp8_of(x.name[-7:-4], x.is_cdna)
    x.write_bits(joined(*(_to_fp8(value, dtype) for value in x.read("f32", "f32"))))


@means("v_cvt_sr_{fp8,bf8}_f32")
def to_fp8_stochastically(x: Step) -> None:
    """The top bits of the second source are added below the last place, and the sum is cut."""
    (value, chance), dtype = x.read("f32", "u32"), fp8_of(x.name[-7:-4], x.is_cdna)
    dropped = float32.mantissa - dtype.mantissa
    exponent = larger(exponent_of(value) - float32.bias, 1 - dtype.bias)
    units = abs(value) * power_of_two(dtype.mantissa - exponent, float32)  # Of that place.
    total = (units * 2.0**dropped).cast(int32) + signed(chance >> 32 - dropped)
    size = (total >> dropped).cast(float32) * power_of_two(exponent - dtype.mantissa, float32)
    result = _to_fp8((abs(value) < math.inf).where(with_sign_of(size, value), value), dtype)
    start, to = 8 * (x.modifier("op_sel") >> 2), x.operands[0]
    x.put(to, x.raw(to) & ~word(255 << start) | unsigned(result).cast(uint32) << start)
