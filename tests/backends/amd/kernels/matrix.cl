// One matrix instruction for each wave. The host lays the operands out, a vector for each lane.
#include "gpu.h"

#define MATRIX(name, Input, Output, call)                                              \
  kernel void name(global const Input *as, global const Input *bs, global Output *cs) { \
    Input a = as[GLOBAL_X], b = bs[GLOBAL_X];                                          \
    Output c = cs[GLOBAL_X];                                                           \
    cs[GLOBAL_X] = __builtin_amdgcn_##call;                                            \
  }

#if defined(__GFX11__)
MATRIX(wmma_f16, half16, float8, wmma_f32_16x16x16_f16_w32(a, b, c))
MATRIX(wmma_bf16, short16, float8, wmma_f32_16x16x16_bf16_w32(a, b, c))
MATRIX(wmma_f16_to_f16, half16, half16, wmma_f16_16x16x16_f16_w32(a, b, c, false))
MATRIX(wmma_iu8, int4, int8, wmma_i32_16x16x16_iu8_w32(true, a, false, b, c, false))
#elif defined(__GFX12__)
MATRIX(wmma_f16, half8, float8, wmma_f32_16x16x16_f16_w32_gfx12(a, b, c))
MATRIX(wmma_bf16, short8, float8, wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c))
MATRIX(wmma_f16_to_f16, half8, half8, wmma_f16_16x16x16_f16_w32_gfx12(a, b, c))
MATRIX(wmma_iu8, int2, int8, wmma_i32_16x16x16_iu8_w32_gfx12(true, a, false, b, c, false))
#else
#define MFMA(name, Input, Output, shape) MATRIX(name, Input, Output, mfma_##shape(a, b, c, 0, 0, 0))
MFMA(mfma_16x16x4_f32, float, float4, f32_16x16x4f32)
MFMA(mfma_32x32x2_f32, float, float16, f32_32x32x2f32)
MFMA(mfma_4x4x1_f32, float, float4, f32_4x4x1f32)
MFMA(mfma_16x16x16_f16, half4, float4, f32_16x16x16f16)
MFMA(mfma_32x32x8_f16, half4, float16, f32_32x32x8f16)
MFMA(mfma_16x16x4_f16, half4, float16, f32_16x16x4f16)
MFMA(mfma_16x16x16_bf16, short4, float4, f32_16x16x16bf16_1k)
MFMA(mfma_16x16x32_i8, long, int4, i32_16x16x32_i8)
MFMA(mfma_32x32x16_i8, long, int16, i32_32x32x16_i8)
MFMA(mfma_16x16x32_fp8, long, float4, f32_16x16x32_fp8_fp8)
MFMA(mfma_16x16x4_f64, double, double4, f64_16x16x4f64)
#endif
