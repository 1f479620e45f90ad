// Atomics in each address space. No checked result depends on the order of the lanes.
#include "gpu.h"
#define INLINE __device__ __attribute__((always_inline)) inline
#define RELAXED __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT

template <class T> INLINE bool swap_if(T *cell, T *expected, T value) {
  return __hip_atomic_compare_exchange_strong(cell, expected, value, __ATOMIC_RELAXED, RELAXED);
}

// Applies each of 13 operations to its own row of cells, and gives what the cells held.
template <class Signed, class Unsigned>
INLINE void update(Unsigned *cell, int stride, Unsigned value, Unsigned *old) {
  Unsigned expected = value & 3;
  old[0] = __hip_atomic_fetch_add(cell, value, RELAXED);
  old[1] = __hip_atomic_fetch_sub(cell += stride, value, RELAXED);
  old[2] = __hip_atomic_fetch_and(cell += stride, value, RELAXED);
  old[3] = __hip_atomic_fetch_or(cell += stride, value, RELAXED);
  old[4] = __hip_atomic_fetch_xor(cell += stride, value, RELAXED);
  old[5] = __hip_atomic_fetch_min(cell += stride, value, RELAXED);
  old[6] = __hip_atomic_fetch_max(cell += stride, value, RELAXED);
  old[7] = __hip_atomic_fetch_min((Signed *)(cell += stride), (Signed)value, RELAXED);
  old[8] = __hip_atomic_fetch_max((Signed *)(cell += stride), (Signed)value, RELAXED);
  old[9] = __hip_atomic_exchange(cell += stride, value, RELAXED);
  swap_if(cell += stride, &expected, value), old[10] = expected;
  if constexpr (sizeof value == 4)
    old[11] = __builtin_amdgcn_atomic_inc32(cell + stride, value, __ATOMIC_RELAXED, "agent"),
    old[12] = __builtin_amdgcn_atomic_dec32(cell + 2 * stride, value, __ATOMIC_RELAXED, "agent");
  else
    old[11] = __builtin_amdgcn_atomic_inc64(cell + stride, value, __ATOMIC_RELAXED, "agent"),
    old[12] = __builtin_amdgcn_atomic_dec64(cell + 2 * stride, value, __ATOMIC_RELAXED, "agent");
}

enum Space { GLOBAL, LDS, EITHER };

// Each item has cells of its own. With EITHER the space varies by lane, which takes flat atomics.
template <Space space, class Signed, class Unsigned>
INLINE void update_own(Unsigned *cells, const Unsigned *values, Unsigned *out) {
  __shared__ Unsigned staged[13 * 128];
  int i = GLOBAL_X, x = LOCAL_X;
  bool in_lds = space == LDS || (space == EITHER && x % 3);
  Unsigned old[13];
  for (int k = 0; in_lds && k < 13; k++) staged[k * 128 + x] = cells[k * ITEMS + i];
  update<Signed>(in_lds ? staged + x : cells + i, in_lds ? 128 : ITEMS, values[i], old);
  for (int k = 0; in_lds && k < 13; k++) cells[k * ITEMS + i] = staged[k * 128 + x];
  for (int k = 0; k < 13; k++) PUT(out, old[k]);
}

#define RETURNING(name, space, Signed, Unsigned)                                \
  __global__ void name(Unsigned *cells, const Unsigned *values, Unsigned *out) { \
    update_own<space, Signed>(cells, values, out);                              \
  }
RETURNING(global_atomics_32, GLOBAL, int, uint)
RETURNING(global_atomics_64, GLOBAL, long, ulong)
RETURNING(lds_atomics_32, LDS, int, uint)
RETURNING(lds_atomics_64, LDS, long, ulong)
RETURNING(flat_atomics_32, EITHER, int, uint)
RETURNING(flat_atomics_64, EITHER, long, ulong)

// Many items meet in each of five columns, first in LDS and then across groups.
__global__ void contended_atomics(const uint *values, uint *cells) {
  __shared__ uint staged[13 * 5];
  uint value = values[GLOBAL_X], unused[13];
  int x = LOCAL_X;
  if (x < 13 * 5) staged[x] = cells[(1 + GROUP_X) * 13 * 5 + x];
  BARRIER();
  update<int>(staged + value % 5, 5, value, unused);
  update<int>(cells + value % 5, 5, value, unused);
  BARRIER();
  if (x < 13 * 5) cells[(1 + GROUP_X) * 13 * 5 + x] = staged[x];
}

template <class Float> INLINE void gather(const Float *values, Float *cells) {
  __shared__ Float staged[3 * 4];
  int x = LOCAL_X;
  Float value = values[GLOBAL_X];
  if (x < 12) staged[x] = 0;
  BARRIER();
  __hip_atomic_fetch_add(staged + x % 4, value, RELAXED);
  __hip_atomic_fetch_min(staged + 4 + x % 4, value, RELAXED);
  __hip_atomic_fetch_max(staged + 8 + x % 4, value, RELAXED);
  BARRIER();
  if (x >= 4) return;
  __hip_atomic_fetch_add(cells + x, staged[x], RELAXED);
  __hip_atomic_fetch_min(cells + 4 + x, staged[4 + x], RELAXED);
  __hip_atomic_fetch_max(cells + 8 + x, staged[8 + x], RELAXED);
}

__global__ void atomics_f32(const float *values, float *cells) { gather(values, cells); }
__global__ void atomics_f64(const double *values, double *cells) { gather(values, cells); }

// One address for the whole wave: the compiler adds across lanes, and issues a single atomic.
__global__ void tickets(const int *sizes, int *counter, int *starts) {
  int i = GLOBAL_X;
  if (sizes[i]) starts[i] = __hip_atomic_fetch_add(counter, sizes[i], RELAXED);
}

__global__ void retry_loops(const uint *values, uint *product, uchar *counts) {
  uint value = values[GLOBAL_X], seen = __hip_atomic_load(product, RELAXED);
  while (!swap_if(product, &seen, seen * value)) {}
  __hip_atomic_fetch_add(counts + value % 7, 1, RELAXED);  // Bytes also take a loop.
}
