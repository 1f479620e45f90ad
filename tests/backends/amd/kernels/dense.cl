// Matrix products and a reduction. Also builds on PoCL, with -I for this folder.
#include "gpu.h"

// c = a @ b, for n x n matrices with n a multiple of 16. Blocks are 16 x 16.
kernel void matmul_naive(global const float *a, global const float *b, global float *c, int n) {
  int column = GROUP_X * 16 + LOCAL_X, row = GROUP_Y * 16 + LOCAL_Y;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
  c[row * n + column] = sum;
}

kernel void matmul_tiled(global const float *a, global const float *b, global float *c, int n) {
  local float left[16][16], right[16][16];
  int x = LOCAL_X, y = LOCAL_Y, column = GROUP_X * 16 + x, row = GROUP_Y * 16 + y;
  float sum = 0;
  for (int start = 0; start < n; start += 16) {
    left[y][x] = a[row * n + start + x];
    right[y][x] = b[(start + y) * n + column];
    BARRIER();
    for (int k = 0; k < 16; k++) sum += left[y][k] * right[k][x];
    BARRIER();
  }
  c[row * n + column] = sum;
}

// Each block of 256 items writes the sum of its 256 values, of the n that there are.
kernel void reduce_sum(global const float *values, global float *sums, int n) {
  local float partial[256];
  int x = LOCAL_X, i = GROUP_X * 256 + x;
  partial[x] = i < n ? values[i] : 0;
  BARRIER();
  for (int step = 128; step > 0; step /= 2) {
    if (x < step) partial[x] += partial[x + step];
    BARRIER();
  }
  if (x == 0) sums[GROUP_X] = partial[0];
}
