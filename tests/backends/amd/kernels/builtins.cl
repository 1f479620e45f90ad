// Instructions that programs ask for by name: dot products, byte operations and buffers.
#include "gpu.h"

kernel void integer_dots(global const uint *as, global const uint *bs, global uint *out) {
  int i = GLOBAL_X;
  uint a = as[i], b = bs[i], c = as[ITEMS - 1 - i];
  PUT(out, __builtin_amdgcn_udot4(a, b, c, false)), PUT(out, __builtin_amdgcn_udot4(a, b, c, true));
  PUT(out, __builtin_amdgcn_udot8(a, b, c, false));
#ifdef __GFX9__
  PUT(out, __builtin_amdgcn_sdot4(a, b, c, false));
  PUT(out, __builtin_amdgcn_sdot8(a, b, c, false));
  PUT(out, __builtin_amdgcn_sdot2(as_short2(a), as_short2(b), c, false));
  PUT(out, __builtin_amdgcn_udot2(as_ushort2(a), as_ushort2(b), c, false));
#else
  PUT(out, __builtin_amdgcn_sudot4(true, a, true, b, c, false));
  PUT(out, __builtin_amdgcn_sudot8(true, a, true, b, c, false));
  PUT(out, __builtin_amdgcn_sudot4(true, a, false, b, c, false));
#endif
}

kernel void float_dots(global const half2 *as, global const half2 *bs, global const float *cs,
                       global float *out) {
  int i = GLOBAL_X;
  PUT(out, __builtin_amdgcn_fdot2(as[i], bs[i], cs[i], false));
  PUT(out, __builtin_amdgcn_fdot2(-as[i], bs[i].yx, 2, false));
}

kernel void byte_operations(global const uint *as, global const uint *bs, global const uint *cs,
                            global uint *out) {
  int i = GLOBAL_X;
  uint a = as[i], b = bs[i], c = cs[i];
  PUT(out, __builtin_amdgcn_perm(a, b, c & 0x0f0f0f0f));
  PUT(out, __builtin_amdgcn_alignbit(a, b, c)), PUT(out, __builtin_amdgcn_alignbyte(a, b, c & 3));
  PUT(out, __builtin_amdgcn_sad_u8(a, b, c)), PUT(out, __builtin_amdgcn_sad_u16(a, b, c));
  PUT(out, __builtin_amdgcn_lerp(a, b, c));
  PUT(out, __builtin_amdgcn_ubfe(a, b & 15, c & 15));
}

kernel void float_operations(global const float *as, global const float *bs, global float *out) {
  int i = GLOBAL_X;
  float a = as[i], b = bs[i];
  half2 pair = __builtin_amdgcn_cvt_pkrtz(a, b);
  PUT(out, pair.x), PUT(out, pair.y);
  PUT(out, __builtin_amdgcn_fmed3f(a, b, 0.25f)), PUT(out, __builtin_amdgcn_fmed3f(a * b, 0, 1));
  PUT(out, __builtin_amdgcn_fractf(a));
}

// The last word of a descriptor: 32-bit data, and on RDNA the range check of raw buffers.
#ifdef __GFX9__
#define RAW 0x00020000
#else
#define RAW 0x31004000
#endif

// Only `size` bytes are in range. Past them, loads give zero and stores do nothing.
kernel void raw_buffers(global uint *in, global uint *copy, global uint *out, int size) {
  int i = GLOBAL_X;
  __amdgpu_buffer_rsrc_t from = __builtin_amdgcn_make_buffer_rsrc(in, 0, size, RAW);
  __amdgpu_buffer_rsrc_t to = __builtin_amdgcn_make_buffer_rsrc(copy, 0, size, RAW);
  PUT(out, __builtin_amdgcn_raw_buffer_load_b8(from, i * 3, 0, 0));
  PUT(out, __builtin_amdgcn_raw_buffer_load_b16(from, i * 6, 0, 0));
  PUT(out, __builtin_amdgcn_raw_buffer_load_b32(from, i * 4 + 40, 0, 0));
  PUT(out, __builtin_amdgcn_raw_buffer_load_b32(from, i & 1 ? 0x80000000 : i % 16 * 4, 64, 0));
  uint4 quad = __builtin_amdgcn_raw_buffer_load_b128(from, i * 16, 0, 0);
  __builtin_amdgcn_raw_buffer_store_b128(quad.wzyx + 1, to, i * 16, 0, 0);
}
