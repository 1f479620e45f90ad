// Built with single-precision denormals flushed to zero, and OpenCL's default, looser division.
#include "gpu.h"
#pragma OPENCL FP_CONTRACT OFF

kernel void flushed_arithmetic(global const float *as, global const float *bs, global float *out,
                               global double *doubles) {
  int i = GLOBAL_X;
  float a = as[i], b = bs[i];
  PUT(out, a + b), PUT(out, a * b), PUT(out, a * 0x1p30f), PUT(out, a * 0x1p-30f);
  doubles[i] *= 0.5;  // Doubles keep their denormals.
}

kernel void fast_division(global const float *as, global const float *bs, global float *out) {
  int i = GLOBAL_X;
  PUT(out, as[i] / bs[i]), PUT(out, 1 / bs[i]), PUT(out, __builtin_sqrtf(as[i]));
}
