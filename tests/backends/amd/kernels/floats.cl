// Floating point at every width, and conversions.
#include "gpu.h"
#pragma OPENCL FP_CONTRACT OFF

#define DIVIDE(name, Float)                                                        \
  kernel void name(global const Float *as, global const Float *bs, global Float *out) { \
    int i = GLOBAL_X;                                                              \
    Float a = as[i], b = bs[i];                                                    \
    PUT(out, a / b), PUT(out, 1 / a), PUT(out, __builtin_elementwise_sqrt(a));     \
  }
DIVIDE(divide_f16, half)
DIVIDE(divide_f32, float)
DIVIDE(divide_f64, double)

#define ARITHMETIC(name, Float)                                                    \
  kernel void name(global const Float *as, global const Float *bs, global Float *out) { \
    int i = INDEX;                                                                 \
    Float a = as[i], b = bs[i];                                                    \
    PUT(out, a + b), PUT(out, b - __builtin_elementwise_abs(a)), PUT(out, -a * b); \
    PUT(out, __builtin_elementwise_fma(a, b, -(a * b)));                           \
    PUT(out, __builtin_elementwise_floor(a)), PUT(out, __builtin_elementwise_ceil(a)); \
    PUT(out, __builtin_elementwise_trunc(a)), PUT(out, __builtin_elementwise_rint(a)); \
    PUT(out, __builtin_elementwise_min(a, (Float)0.5));                            \
    PUT(out, __builtin_elementwise_max(b, (Float)-3));                             \
    PUT(out, (a < b) + 2 * (a == b) + 4 * !(a <= b) + 8 * __builtin_isunordered(a, b) \
                 + 16 * __builtin_isnormal(a) + 32 * !!__builtin_isinf(b));        \
  }
#define INDEX GLOBAL_X
ARITHMETIC(arithmetic_f16, half)
ARITHMETIC(arithmetic_f32, float)
ARITHMETIC(arithmetic_f64, double)
#undef INDEX
#define INDEX GROUP_X  // RDNA4 has floats in its scalar unit.
ARITHMETIC(uniform_f16, half)
ARITHMETIC(uniform_f32, float)

#define PACKED(name, Pair)                                                         \
  kernel void name(global const Pair *as, global const Pair *bs, global Pair *out) { \
    int i = GLOBAL_X;                                                              \
    Pair a = as[i], b = bs[i];                                                     \
    PUT(out, a + b.yx), PUT(out, -a * b.xx), PUT(out, a * (Pair)(2, -3));          \
    PUT(out, a - (Pair)(1)), PUT(out, __builtin_elementwise_fma(a, b, -(a * b)));  \
    PUT(out, __builtin_elementwise_max((Pair)(a.y), (Pair)(0.5, -7)));              \
  }
PACKED(packed_f16, half2)
PACKED(packed_f32, float2)

kernel void floats_from_integers(global const long *in, global half *halves, global float *floats,
                                 global double *doubles) {
  int i = GLOBAL_X;
  long a = in[i];
  PUT(halves, (short)a), PUT(halves, (ushort)a), PUT(halves, (int)a);
  PUT(floats, (int)a), PUT(floats, (uint)a), PUT(floats, a), PUT(floats, (ulong)a);
  PUT(floats, (uchar)(a >> 8)), PUT(floats, (uchar)(a >> 24)), PUT(floats, (char)a);
  PUT(doubles, (int)a), PUT(doubles, (uint)a), PUT(doubles, a), PUT(doubles, (ulong)a);
}

// The inputs lie between -1 and 1, so that every result is in range.
kernel void integers_from_floats(global const double *in, global long *out) {
  int i = GLOBAL_X;
  double d = in[i], size = __builtin_fabs(d);
  PUT(out, (int)(d * 0x1p30)), PUT(out, (uint)(size * 0x1p32)), PUT(out, (long)(d * 0x1p62));
  float f = d, length = size;
  PUT(out, (int)(f * 0x1p10f)), PUT(out, (uint)(length * 0x1p32f)), PUT(out, (long)(f * 0x1p40f));
  half h = f;
  PUT(out, (short)(h * (half)1024)), PUT(out, (int)__builtin_floorf(f * 64));
}

kernel void float_widths(global const half *hs, global const float *fs, global const double *ds,
                         global half *halves, global float *floats, global double *doubles) {
  int i = GLOBAL_X;
  PUT(halves, fs[i]), PUT(halves, ds[i]);
  PUT(floats, hs[i]), PUT(floats, ds[i]);
  PUT(floats, __builtin_fmaf(hs[i], hs[ITEMS - 1 - i], fs[i]));
  PUT(doubles, hs[i]), PUT(doubles, fs[i]);
}

kernel void exponents(global const float *fs, global const double *ds, global const int *ns,
                      global float *floats, global double *doubles, global int *powers) {
  int i = GLOBAL_X, power;
  PUT(floats, __builtin_ldexpf(fs[i], ns[i])), PUT(doubles, __builtin_ldexp(ds[i], ns[i] * 8));
  PUT(floats, __builtin_frexpf(fs[i], &power)), PUT(powers, __builtin_isfinite(fs[i]) ? power : 0);
  PUT(doubles, __builtin_frexp(ds[i], &power)), PUT(powers, __builtin_isfinite(ds[i]) ? power : 0);
}

kernel void transcendentals(global const float *in, global float *out) {
  int i = GLOBAL_X;
  float a = in[i];
  PUT(out, __builtin_exp2f(a)), PUT(out, __builtin_expf(a));
  PUT(out, __builtin_log2f(a)), PUT(out, __builtin_logf(a));
  PUT(out, __builtin_sinf(a)), PUT(out, __builtin_cosf(a));
}
