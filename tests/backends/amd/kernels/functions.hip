// Calls, generic pointers and variables outside kernels.
#include "gpu.h"
#define CALLED __device__ __attribute__((noinline))

struct Sums {
  long terms[20];  // Too large for registers: it is returned through the stack.
};

CALLED long weigh(int value, int k) { return (long)value * (k + GROUP_X) + LOCAL_X; }

CALLED Sums running_sums(int value) {
  Sums sums;
  for (int k = 0; k < 20; k++) sums.terms[k] = weigh(value, k) + (k ? sums.terms[k - 1] : 0);
  return sums;
}

__global__ void calls(const int *in, long *out) {
  int i = GLOBAL_X;
  out[i] = in[i] & 1 ? running_sums(in[i]).terms[i % 20] : weigh(in[i], -3);
}

CALLED int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

__global__ void recursion(const int *in, int *out) { out[GLOBAL_X] = fibonacci(in[GLOBAL_X]); }

CALLED int twice(int n) { return 2 * n; }
CALLED int square(int n) { return n * n; }
CALLED int negate(int n) { return -n; }
__device__ int (*operations[3])(int) = {twice, square, negate};

__global__ void function_pointers(const int *in, int *out) {
  int i = GLOBAL_X;
  PUT(out, operations[GROUP_X % 3](in[i])), PUT(out, operations[in[i] % 3](i));
}

CALLED void add_to(int *cell, int amount) { *cell += amount; }

// Within one wave, the same pointer leads to global memory, to LDS and to scratch.
__global__ void generic_pointers(const int *spaces, int *out) {
  __shared__ int shared[128];
  int i = GLOBAL_X, own[4] = {10, 20, 30, 40};
  shared[LOCAL_X] = 2, out[i] = 1;
  int *cell = spaces[i] == 0 ? &out[i] : spaces[i] == 1 ? &shared[LOCAL_X] : &own[i % 4];
  add_to(cell, i);
  BARRIER();
  out += ITEMS;
  PUT(out, shared[127 - LOCAL_X]), PUT(out, own[0] + own[1] + own[2] + own[3]);
}

__device__ int totals[4] = {100, 200, 300, 400};
__device__ int launches;
__constant__ short factors[4] = {-2, 3, 5, 7};

// The variables keep their values from one launch to the next.
__global__ void device_variables(int *out) {
  int x = LOCAL_X;
  out[x] = totals[x] += factors[x] * (launches + 1);
  BARRIER();
  if (x == 0) launches++;
}

__global__ void dynamic_lds(float *values) {
  __shared__ char signs[3];
  extern __shared__ float staged[];
  if (LOCAL_X < 3) signs[LOCAL_X] = LOCAL_X - 1;
  staged[LOCAL_X] = values[GLOBAL_X];
  BARRIER();
  values[GLOBAL_X] = staged[SIZE_X - 1 - LOCAL_X] + signs[LOCAL_X % 3];
}

__global__ void bfloat16(const __bf16 *as, const float *bs, __bf16 *out) {
  int i = GLOBAL_X;
  __bf16 a = as[i], b = (__bf16)bs[i];
  PUT(out, b), PUT(out, a + b), PUT(out, a * b);
}
