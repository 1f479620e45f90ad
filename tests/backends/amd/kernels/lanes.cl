// Operations across the lanes of a wave.
#include "gpu.h"
#define LANES __AMDGCN_WAVEFRONT_SIZE__
#define LANE ((int)__builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)))
#if LANES == 32
#define BALLOT(condition) ((ulong)__builtin_amdgcn_ballot_w32(condition))
#else
#define BALLOT(condition) __builtin_amdgcn_ballot_w64(condition)
#endif

kernel void ballots(global const int *in, global ulong *out) {
  int i = GLOBAL_X, a = in[i];
  ulong positive = BALLOT(a > 0);
  PUT(out, LANE), PUT(out, positive);
  PUT(out, __builtin_amdgcn_mbcnt_hi(positive >> 32, __builtin_amdgcn_mbcnt_lo(positive, 0)));
  PUT(out, __builtin_amdgcn_readlane(a, LANES - 3));
  PUT(out, __builtin_amdgcn_readlane(a, GROUP_X * 5));
  if (a & 1) {  // Only the lanes that come here take part.
    PUT(out, BALLOT(a > 0));
    PUT(out, __builtin_amdgcn_readfirstlane(a));
  }
}

kernel void permutes(global const int *in, global const int *targets, global int *out) {
  int i = GLOBAL_X, a = in[i];
  PUT(out, __builtin_amdgcn_ds_bpermute(targets[i] * 4, a));
  PUT(out, __builtin_amdgcn_ds_permute(targets[i] * 4, a));
  PUT(out, __builtin_amdgcn_ds_swizzle(a, 0x8000 | 0x1b));         // Reverses each quad.
  PUT(out, __builtin_amdgcn_ds_swizzle(a, 9 << 10 | 2 << 5 | 0x1b));  // Xor, or and and masks.
#ifndef __GFX9__
  PUT(out, __builtin_amdgcn_permlane16(a, a, 0xb97531ec, 0xa86420fd, false, false));
  PUT(out, __builtin_amdgcn_permlanex16(a, a, 0xb97531ec, 0xa86420fd, false, false));
  PUT(out, __builtin_amdgcn_mov_dpp8(a, 001234567));  // An octal digit for each lane.
#if LANES == 64
  PUT(out, __builtin_amdgcn_permlane64(a));
#endif
#endif
}

#define DPP(control, rows, banks, zero) \
  PUT(out, __builtin_amdgcn_update_dpp(-1, a, control, rows, banks, zero))

kernel void dpp_moves(global const int *in, global int *out) {
  int i = GLOBAL_X, a = in[i];
  DPP(0xb1, 15, 15, false);   // quad_perm:[1,0,3,2]
  DPP(0x103, 15, 15, false);  // row_shl:3
  DPP(0x112, 15, 15, true);   // row_shr:2
  DPP(0x125, 15, 15, false);  // row_ror:5
  DPP(0x140, 5, 15, false);   // row_mirror
  DPP(0x141, 15, 6, true);    // row_half_mirror
  DPP(0x157, 15, 15, false);  // row_share:7, which CDNA calls row_newbcast
#ifdef __GFX9__
  DPP(0x130, 15, 15, false);  // wave_shl:1
  DPP(0x134, 15, 15, false);  // wave_rol:1
  DPP(0x138, 15, 15, true);   // wave_shr:1
  DPP(0x13c, 15, 15, false);  // wave_ror:1
  DPP(0x142, 10, 15, false);  // row_bcast:15
  DPP(0x143, 12, 15, false);  // row_bcast:31
#else
  DPP(0x169, 15, 15, false);  // row_xmask:9
#endif
}

// The optimiser folds these moves into the arithmetic that uses them.
#define FROM_LEFT(value, by) __builtin_amdgcn_update_dpp(0, value, 0x110 + by, 15, 15, true)

kernel void dpp_scan(global const int *in, global int *out) {
  int i = GLOBAL_X, sum = in[i];
  sum += FROM_LEFT(sum, 1), sum += FROM_LEFT(sum, 2);
  sum += FROM_LEFT(sum, 4), sum += FROM_LEFT(sum, 8);
  PUT(out, sum);
  PUT(out, as_int(as_float(FROM_LEFT(as_int((float)in[i]), 1)) - (float)sum));
}
