// Integer arithmetic at every width.
#include "gpu.h"

// The host leaves out zero divisors and the one signed quotient that overflows.
#define DIVIDE(name, Signed, Unsigned)                                                   \
  kernel void name(global const Signed *as, global const Signed *bs, global Signed *out) { \
    int i = GLOBAL_X;                                                                    \
    Signed a = as[i], b = bs[i], c = as[GROUP_X], d = bs[GROUP_X];                       \
    PUT(out, a / b), PUT(out, a % b);                                                    \
    PUT(out, (Unsigned)a / (Unsigned)b), PUT(out, (Unsigned)a % (Unsigned)b);            \
    PUT(out, a / 7), PUT(out, (Unsigned)a % 100);                                        \
    PUT(out, c / d), PUT(out, (Unsigned)c % (Unsigned)d);                                \
  }
DIVIDE(divide_i16, short, ushort)
DIVIDE(divide_i32, int, uint)
DIVIDE(divide_i64, long, ulong)

kernel void bit_tricks(global const uint *as, global const uint *bs, global uint *out) {
  int i = GLOBAL_X;
  uint a = as[i], b = bs[i];
  PUT(out, __builtin_popcount(a) + b);
  PUT(out, a ? __builtin_clz(a) : 32);
  PUT(out, a ? __builtin_ctz(a) : 32);
  PUT(out, __builtin_bitreverse32(a));
  PUT(out, __builtin_bswap32(a));
  PUT(out, __builtin_rotateleft32(a, b));
  PUT(out, a >> 5 & 0x7ff);
  PUT(out, (int)(a << 9) >> 20);
  PUT(out, (a & b) | (~a & 0x12345678));
  PUT(out, (a & 0xff00) | b >> 24 | b << 16);
  PUT(out, ~(a ^ b));
  PUT(out, (a & 0xffffff) * (b & 0xffffff) + a);
  PUT(out, (ulong)a * b >> 32);
  PUT(out, (long)(int)a * (int)b >> 32);
  PUT(out, __builtin_elementwise_add_sat(a, b));
  PUT(out, __builtin_elementwise_sub_sat((int)a, (int)b));
}

kernel void arithmetic_i64(global const ulong *as, global const ulong *bs, global ulong *out) {
  int i = GLOBAL_X;
  ulong a = as[i], b = bs[i];
  PUT(out, a + b), PUT(out, a - b), PUT(out, a * b + 0x123456789abcdef);
  PUT(out, a << (b & 63)), PUT(out, a >> (b & 63)), PUT(out, (long)a >> (b & 63));
  PUT(out, (a << 3) + b);
  PUT(out, a < b ? a : b), PUT(out, (long)a > (long)b ? a : b);
  PUT(out, (long)(int)a * (int)b + a);
  PUT(out, (unsigned __int128)a * b >> 64);
  PUT(out, __builtin_popcountl(a)), PUT(out, a ? __builtin_clzl(a) : 64);
}

kernel void bytes_and_shorts(global const char *cs, global const ushort *ss, global uchar *bytes,
                             global short *shorts) {
  int i = GLOBAL_X;
  char c = cs[i];
  uchar u = cs[ITEMS - 1 - i];
  ushort s = ss[i];
  PUT(bytes, c * u), PUT(bytes, s >> 8), PUT(bytes, ((uchar)c + u) / 2);
  PUT(bytes, c < (char)u ? c : u);
  PUT(shorts, c * u + s), PUT(shorts, (short)s >> (u & 15)), PUT(shorts, s * 40000u >> 16);
  PUT(shorts, c + cs[GROUP_X] + (short)ss[GROUP_X]);
}

kernel void byte_vectors(global const uchar4 *as, global const uchar4 *bs, global uchar4 *out) {
  int i = GLOBAL_X;
  uchar4 a = as[i], b = bs[i];
  PUT(out, a + b.wzyx), PUT(out, a * b), PUT(out, (uchar4)(a.y, b.w, 0, a.x));
  PUT(out, __builtin_elementwise_max(a, b) >> (uchar)1);
}

kernel void packed_i16(global const short2 *as, global const short2 *bs, global short2 *out) {
  int i = GLOBAL_X;
  short2 a = as[i], b = bs[i];
  ushort2 u = as_ushort2(a), v = as_ushort2(b);
  PUT(out, as_short2(u + v.yx)), PUT(out, as_short2(u * v - (ushort2)(3, 700)));
  PUT(out, a >> b), PUT(out, as_short2(u << v));  // OpenCL takes shifts modulo the width.
  PUT(out, __builtin_elementwise_min(a, (short2)(b.x)));
  PUT(out, as_short2(__builtin_elementwise_max(u, v)));
  PUT(out, __builtin_elementwise_add_sat(a, b));
  PUT(out, as_short2(__builtin_elementwise_sub_sat(u, v)));
}

// Every operand is the same across a group, so the scalar unit does the work.
kernel void uniform_integers(constant ulong *as, constant ulong *bs, global ulong *out) {
  int i = GROUP_X;
  ulong a = as[i], b = bs[i];
  uint c = a, d = b;
  PUT(out, a + b), PUT(out, a - b), PUT(out, a * b), PUT(out, (long)a >> (b & 63));
  PUT(out, (a & ~b) ^ a << (d & 63)), PUT(out, a < b ? c : d);
  PUT(out, __builtin_popcountl(a)), PUT(out, c ? __builtin_ctz(c) : 32);
  PUT(out, __builtin_bitreverse32(c)), PUT(out, (char)c + (short)d);
  PUT(out, (int)c < (int)d ? c : d), PUT(out, (c << 2) + (d >> 7 & 0x1ff));
  PUT(out, c & 0x100 ? c << 16 | (d & 0xffff) : ~(c | d));
}
