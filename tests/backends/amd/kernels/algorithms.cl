// Common parallel algorithms, most with barriers inside loops.
#include "gpu.h"

kernel void convolve(global const float *image, constant float *weights, global float *out,
                     int width, int height) {
  int x = GLOBAL_X, y = GLOBAL_Y;
  if (x >= width || y >= height) return;
  float sum = 0;
  for (int dy = -1; dy <= 1; dy++)
    for (int dx = -1; dx <= 1; dx++)
      if (x + dx >= 0 && x + dx < width && y + dy >= 0 && y + dy < height)
        sum += image[(y + dy) * width + x + dx] * weights[(dy + 1) * 3 + dx + 1];
  out[y * width + x] = sum;
}

// A block of 128 for each row.
kernel void softmax(global const float *in, global float *out, int width) {
  local float partial[128];
  int x = LOCAL_X;
  in += GROUP_X * width, out += GROUP_X * width;
  float top = -INFINITY, sum = 0;
  for (int k = x; k < width; k += 128) top = __builtin_fmaxf(top, in[k]);
  partial[x] = top;
  for (int step = 64; step > 0; step /= 2) {
    BARRIER();
    if (x < step) partial[x] = __builtin_fmaxf(partial[x], partial[x + step]);
  }
  BARRIER();
  top = partial[0];
  for (int k = x; k < width; k += 128) sum += out[k] = __builtin_expf(in[k] - top);
  BARRIER();
  partial[x] = sum;
  for (int step = 64; step > 0; step /= 2) {
    BARRIER();
    if (x < step) partial[x] += partial[x + step];
  }
  BARRIER();
  for (int k = x; k < width; k += 128) out[k] /= partial[0];
}

// The two local arrays are arguments, so whoever launches the kernel places them.
kernel void scan(global long *values, local long *from, local long *to) {
  int x = LOCAL_X;
  from[x] = values[GLOBAL_X];
  for (int step = 1; step < SIZE_X; step *= 2) {
    BARRIER();
    to[x] = from[x] + (x >= step ? from[x - step] : 0);
    local long *done = to;
    to = from, from = done;
  }
  values[GLOBAL_X] = from[x];
}

kernel void transpose(global const short *in, global short *out, int width, int height) {
  local short tile[16][17];
  if (GLOBAL_X < width && GLOBAL_Y < height)
    tile[LOCAL_Y][LOCAL_X] = in[GLOBAL_Y * width + GLOBAL_X];
  BARRIER();
  int x = GROUP_Y * 16 + LOCAL_X, y = GROUP_X * 16 + LOCAL_Y;
  if (x < height && y < width) out[y * height + x] = tile[LOCAL_X][LOCAL_Y];
}

kernel void bitonic_sort(global int *values) {
  local int keys[256];
  int x = LOCAL_X;
  keys[x] = values[GLOBAL_X];
  for (int run = 2; run <= SIZE_X; run *= 2)
    for (int step = run / 2; step > 0; step /= 2) {
      BARRIER();
      int other = x ^ step;
      if (other > x && (keys[x] > keys[other]) == !(x & run)) {
        int kept = keys[x];
        keys[x] = keys[other], keys[other] = kept;
      }
    }
  BARRIER();
  values[GLOBAL_X] = keys[x];
}
