"""The WGSL functions that kernels call. A shader gets only those that it needs.

WGSL lets a compiler fuse and reorder arithmetic, and assume that no float is infinite or NaN. So
floats are compared as integers, and each constant and result is hidden: combined with a zero that
comes from the host, behind which the compiler can see nothing to simplify.
"""

from __future__ import annotations

import re
from functools import cache

from weftgrad.ir.dtype import DType, float32, float64

# `Bits` is the unsigned type as wide as `fN`. The capitals are filled in by `_floats`.
_FLOATS = """
fn hide_fN(x: Bits) -> Bits { return x ^ Bits(launch.zero); }
fn bits_fN(x: fN) -> Bits { return hide_fN(bitcast<Bits>(x)); }
fn as_fN(x: Bits) -> fN { return bitcast<fN>(x); }
fn neg_fN(x: Bits) -> Bits { return x ^ SIGN; }
fn abs_fN(x: Bits) -> Bits { return x & ~SIGN; }
fn is_nan_fN(x: Bits) -> bool { return abs_fN(x) > INFINITY; }
fn rank_fN(x: Bits) -> Bits { return select(SIGN + x, SIGN - abs_fN(x), x >= SIGN); }
fn ordered_fN(x: Bits, y: Bits) -> bool { return !(is_nan_fN(x) | is_nan_fN(y)); }
fn lt_fN(x: Bits, y: Bits) -> bool { return ordered_fN(x, y) & (rank_fN(x) < rank_fN(y)); }
fn le_fN(x: Bits, y: Bits) -> bool { return ordered_fN(x, y) & (rank_fN(x) <= rank_fN(y)); }
fn eq_fN(x: Bits, y: Bits) -> bool { return !is_nan_fN(x) & (rank_fN(x) == rank_fN(y)); }
fn ne_fN(x: Bits, y: Bits) -> bool { return !eq_fN(x, y); }
fn max_fN(x: Bits, y: Bits) -> Bits { return select(y, x, is_nan_fN(x) | lt_fN(y, x)); }
fn min_fN(x: Bits, y: Bits) -> Bits { return select(y, x, is_nan_fN(x) | lt_fN(x, y)); }
fn add_fN(x: Bits, y: Bits) -> Bits { return bits_fN(as_fN(x) + as_fN(y)); }
fn sub_fN(x: Bits, y: Bits) -> Bits { return add_fN(x, hide_fN(neg_fN(y))); }
fn mul_fN(x: Bits, y: Bits) -> Bits { return bits_fN(as_fN(x) * as_fN(y)); }
fn div_fN(x: Bits, y: Bits) -> Bits { return bits_fN(as_fN(x) / as_fN(hide_fN(y))); }
fn accumulate_fN(x: Bits, y: Bits, total: Bits) -> Bits {
  return bitcast<Bits>(fma(as_fN(x), as_fN(y), as_fN(total)));
}
fn sqrt_fN(x: Bits) -> Bits { return bits_fN(sqrt(as_fN(x))); }
fn floor_fN(x: Bits) -> Bits { return bits_fN(floor(as_fN(x))) | (x & SIGN); }
fn trunc_fN(x: Bits) -> Bits { return bits_fN(trunc(as_fN(x))) | (x & SIGN); }
fn round_fN(x: Bits) -> Bits {
  // From `large` on, all floats are whole, so a sum with it rounds. Mesa's round(1.5) can be 1.
  let large = hide_fN(Bits(BIAS + PLACES) << PLACES);
  return select(x, sub_fN(add_fN(abs_fN(x), large), large) | (x & SIGN), abs_fN(x) < large);
}
fn exponent_fN(x: Bits) -> u32 { return max(u32(abs_fN(x) >> PLACES), 1u); }
fn digits_fN(x: Bits) -> Bits { return abs_fN(x) - (Bits(exponent_fN(x) - 1u) << PLACES); }
fn rem_fN(x: Bits, y: Bits) -> Bits {
  // Long division. WGSL's own is x - y * trunc(x / y), which rounds.
  if (abs_fN(x) >= INFINITY || is_nan_fN(y) || abs_fN(y) == 0) { return ~SIGN; }
  if (abs_fN(x) < abs_fN(y)) { return x; }
  var exponent = exponent_fN(x);
  var rest = digits_fN(x) % digits_fN(y);
  while (exponent > exponent_fN(y)) {
    let step = min(exponent - exponent_fN(y), 8u);
    rest = (rest << step) % digits_fN(y);
    exponent -= step;
  }
  if (rest == 0) { return x & SIGN; }
  while (exponent > 1u && (rest >> PLACES) == 0) { rest <<= 1u; exponent--; }
  return (x & SIGN) | (rest + (Bits(exponent - 1u) << PLACES));
}
fn i32_of_fN(x: Bits) -> u32 {
  return select(0x80000000u, u32(i32(as_fN(x))), exponent_fN(x) < BIAS + 31u);
}
fn whole_fN(x: Bits) -> Wide {
  // Of its magnitude. A count that is negative wraps, and shifts everything out.
  let digits = wide(u32(digits_fN(x)), u32((digits_fN(x) >> 16u) >> 16u));
  let up = exponent_fN(x) - BIAS - PLACES;
  return shl_u64(digits, wide(up, 0u)) | shr_u64(digits, wide(0u - up, 0u));
}
fn i64_of_fN(x: Bits) -> Wide {
  let whole = select(whole_fN(x), neg_u64(whole_fN(x)), x >= SIGN);
  return select(wide(0u, 0x80000000u), whole, exponent_fN(x) < BIAS + 63u);
}
fn u64_of_fN(x: Bits) -> Wide {
  return select(i64_of_fN(x), whole_fN(x), (x >> PLACES) == Bits(BIAS + 63u));
}
fn fN_of_i64(x: Wide) -> Bits { return fN_of_u64(abs_i64(x)) | select(0, SIGN, is_negative(x)); }
"""

_OF_ONE_WIDTH = """
fn fma_f32(x: u32, y: u32, z: u32) -> u32 { return bits_f32(fma(as_f32(x), as_f32(y), as_f32(z))); }
fn larger(x: u32, y: u32) -> u32 { return select(y, x, is_nan_f32(y) | lt_f32(y, x)); }
fn popcount(x: u32) -> u32 { return countOneBits(x); }
fn rough_exp2(x: u32) -> u32 {
  let is_tiny = lt_f32(x, bitcast<u32>(-126f));
  return select(select(bits_f32(exp2(as_f32(x))), x, is_nan_f32(x)), 0u, is_tiny);
}
fn f32_of_u64(x: Wide) -> u32 {
  // The bits that do not fit a word only matter as a group, to break a tie.
  let dropped = wide(32u - countLeadingZeros(high(x)), 0u);
  let top = shr_u64(x, dropped);
  let sticky = u32(!eq_u64(shl_u64(top, dropped), x));
  return bits_f32(f32(low(top) | sticky)) + (low(dropped) << 23u);
}
fn f64_of_u64(x: u64) -> u64 {
  return add_f64(bits_f64(f64(high(x)) * 4294967296.0), bits_f64(f64(low(x))));
}
fn f32_of_f64(x: u64) -> u32 { return bits_f32(f32(as_f64(x))); }
fn f64_of_f32(x: u32) -> u64 { return bits_f64(f64(as_f32(x))); }
fn head_f64(x: u64) -> u64 { return (x + 0x4000000lu) & ~0x7fffffflu; }
fn fma_f64(x: u64, y: u64, z: u64) -> u64 {
  // WGSL's own may round twice, which the float64 functions cannot bear. So this adds what the
  // product and the sum each lost (Dekker, 1971). Halves have 26 bits, so their products are exact.
  let product = mul_f64(x, y);
  let sum = add_f64(product, z);
  let a = head_f64(x); let b = sub_f64(x, a);
  let c = head_f64(y); let d = sub_f64(y, c);
  var lost = sub_f64(mul_f64(a, c), product);
  lost = add_f64(add_f64(add_f64(lost, mul_f64(a, d)), mul_f64(b, c)), mul_f64(b, d));
  let part = sub_f64(sum, product);
  lost = add_f64(lost, add_f64(sub_f64(product, sub_f64(sum, part)), sub_f64(z, part)));
  return select(add_f64(sum, lost), sum, (exponent_f64(lost) == 2047u) | (abs_f64(lost) == 0));
}
"""

# A `Wide` is a `u64` where there is one, and else two words. Both have `&`, `|`, `^` and `~`.
_NATIVE = """
alias Wide = u64;
fn wide(below: u32, above: u32) -> Wide { return u64(below) | (u64(above) << 32u); }
fn low(x: Wide) -> u32 { return u32(x & 0xfffffffflu); }
fn high(x: Wide) -> u32 { return u32(x >> 32u); }
fn add_u64(x: Wide, y: Wide) -> Wide { return x + y; }
fn sub_u64(x: Wide, y: Wide) -> Wide { return x - y; }
fn mul_u64(x: Wide, y: Wide) -> Wide { return x * y; }
fn eq_u64(x: Wide, y: Wide) -> bool { return x == y; }
fn lt_u64(x: Wide, y: Wide) -> bool { return x < y; }
fn shl_u64(x: Wide, n: Wide) -> Wide { return select(0lu, x << (low(n) & 63u), n < 64lu); }
fn shr_u64(x: Wide, n: Wide) -> Wide { return select(0lu, x >> (low(n) & 63u), n < 64lu); }
fn div_u64(x: Wide, y: Wide) -> Wide { return select(x / y, 0lu, y == 0lu); }
"""
_EMULATED = """
alias Wide = vec2<u32>;
fn wide(below: u32, above: u32) -> Wide { return Wide(below, above); }
fn low(x: Wide) -> u32 { return x.x; }
fn high(x: Wide) -> u32 { return x.y; }
fn add_u64(x: Wide, y: Wide) -> Wide { return x + y + Wide(0u, u32(x.x + y.x < x.x)); }
fn sub_u64(x: Wide, y: Wide) -> Wide { return x - y - Wide(0u, u32(x.x < y.x)); }
fn mul_u64(x: Wide, y: Wide) -> Wide {
  let a = x.x & 0xffffu; let b = x.x >> 16u;
  let c = y.x & 0xffffu; let d = y.x >> 16u;
  let middle = b * c + ((a * c) >> 16u);
  let carry = (middle >> 16u) + ((a * d + (middle & 0xffffu)) >> 16u);
  return Wide(x.x * y.x, b * d + carry + x.x * y.y + x.y * y.x);
}
fn eq_u64(x: Wide, y: Wide) -> bool { return all(x == y); }
fn lt_u64(x: Wide, y: Wide) -> bool { return select(x.y < y.y, x.x < y.x, x.y == y.y); }
fn shl_u64(x: Wide, n: Wide) -> Wide {
  let near = Wide(x.x << n.x, (x.y << n.x) | ((x.x >> 1u) >> ~n.x));
  return select(Wide(), select(near, Wide(0u, near.x), n.x >= 32u), lt_u64(n, Wide(64u, 0u)));
}
fn shr_u64(x: Wide, n: Wide) -> Wide {
  let near = Wide((x.x >> n.x) | ((x.y << 1u) << ~n.x), x.y >> n.x);
  return select(Wide(), select(near, Wide(near.y, 0u), n.x >= 32u), lt_u64(n, Wide(64u, 0u)));
}
fn div_u64(x: Wide, y: Wide) -> Wide {
  if (eq_u64(y, Wide())) { return y; }
  if ((x.y | y.y) == 0u) { return Wide(x.x / y.x, 0u); }
  var rest = x;
  var quotient = Wide();
  for (var place = Wide(63u, 0u); place.x < 64u; place.x--) {
    if (!lt_u64(shr_u64(rest, place), y)) {
      rest = sub_u64(rest, shl_u64(y, place));
      quotient |= shl_u64(Wide(1u, 0u), place);
    }
  }
  return quotient;
}
"""
_WIDE = """
fn is_negative(x: Wide) -> bool { return high(x) >= 0x80000000u; }
fn i64_of_i32(x: i32) -> Wide { return wide(u32(x), u32(x >> 31u)); }
fn neg_u64(x: Wide) -> Wide { return sub_u64(Wide(), x); }
fn abs_i64(x: Wide) -> Wide { return select(x, neg_u64(x), is_negative(x)); }
fn lt_i64(x: Wide, y: Wide) -> bool { return lt_u64(x, y) != is_negative(x ^ y); }
fn shr_i64(x: Wide, n: Wide) -> Wide {
  let signs = select(Wide(), ~Wide(), is_negative(x));
  return shr_u64(x ^ signs, n) ^ signs;
}
fn div_i64(x: Wide, y: Wide) -> Wide {
  let size = div_u64(abs_i64(x), abs_i64(y));
  return select(size, neg_u64(size), is_negative(x ^ y));
}
fn rem_u64(x: Wide, y: Wide) -> Wide {
  return select(sub_u64(x, mul_u64(div_u64(x, y), y)), y, eq_u64(y, Wide()));
}
fn rem_i64(x: Wide, y: Wide) -> Wide {
  let size = rem_u64(abs_i64(x), abs_i64(y));
  return select(size, neg_u64(size), is_negative(x));
}
"""


def _floats(dtype: DType) -> str:
    bits, suffix = dtype.bitsize, "lu" if dtype is float64 else "u"
    words = {
        "fN": f"f{bits}",
        "Bits": f"u{bits}",
        "SIGN": f"{1 << bits - 1:#x}{suffix}",
        "INFINITY": f"{dtype.largest_bits + 1:#x}{suffix}",
        "PLACES": f"{dtype.mantissa}u",
        "BIAS": f"{dtype.bias}u",
    }
    return re.sub("|".join(words), lambda match: words[match[0]], _FLOATS)


@cache
def _definitions(has_int64: bool) -> dict[str, str]:
    wide = _NATIVE if has_int64 else _EMULATED
    text = wide + _WIDE + _floats(float32) + _floats(float64) + _OF_ONE_WIDTH
    pieces = re.split(r"\n+(?=fn |alias )", text.strip())
    return {re.split(r"\W", piece)[1]: piece for piece in pieces}


def needed_by(source: str, has_int64: bool) -> dict[str, str]:
    """By name, the definitions that `source` uses, and those that they use."""
    known, needed, unread = _definitions(has_int64), dict[str, str](), [source]
    while unread:
        for name in re.findall(r"\w+", re.sub("//.*", "", unread.pop())):
            if name in known and name not in needed:
                needed[name] = known[name]
                unread.append(known[name])
    return needed
