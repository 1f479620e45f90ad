// Control flow that differs between lanes, and the shape of a launch.
#include "gpu.h"

kernel void collatz(global const uint *starts, global int *steps) {
  int count = 0;
  for (ulong n = starts[GLOBAL_X]; n != 1; count++) n = n & 1 ? 3 * n + 1 : n / 2;
  steps[GLOBAL_X] = count;
}

kernel void nested_exits(global const int *in, global int *out) {
  int n = in[GLOBAL_X], total = 0;
  if (n % 7 == 0) return;
  for (int a = 0; a < n % 11; a++) {
    if ((n >> a & 3) == 0) continue;
    for (int b = a; b < 9; b++) {
      if ((n + b) % 5 == 0) break;
      total += a * b + 1;
      if (total > 150) {
        out[GLOBAL_X] = -total;
        return;
      }
    }
  }
  out[GLOBAL_X] = total;
}

// A tiny interpreter: items follow the same program at first, and then their own.
kernel void switches(global const uchar *programs, global uint *out) {
  uint value = GLOBAL_X;
  for (int at = 0; at < 12; at++)
    switch (programs[(at < 4 ? GROUP_X : GLOBAL_X) * 12 + at]) {
      case 0: value += 17; break;
      case 1: value *= 3;  // Falls through.
      case 2: value ^= 0x55; break;
      case 3: value >>= 1; break;
      case 5: at++; break;
      case 6: value = -value; break;
      default: value -= at;
    }
  out[GLOBAL_X] = value;
}

// The loop has two entries, so neither of its blocks dominates the other.
kernel void irreducible(global const uint *in, global uint *out) {
  uint n = in[GLOBAL_X], trace = 1;
  if (n & 1) goto second;
first:
  trace = trace * 3 + 1, n /= 2;
  if (n < 5) goto done;
second:
  trace ^= n, n -= n / 4 + 1;
  if (n % 3 == 1) goto second;
  if (n > 2) goto first;
done:
  out[GLOBAL_X] = trace;
}

// The number of barriers depends on the data, and so differs from group to group.
kernel void spread_until_stable(global int *values, global int *rounds) {
  local int cells[160], changed;
  int x = LOCAL_X, count = 0, again;
  cells[x] = values[GLOBAL_X];
  do {
    if (x == 0) changed = 0;
    BARRIER();
    int offered = cells[(x + 1) % SIZE_X] - 3;
    BARRIER();
    if (offered > cells[x]) cells[x] = offered, changed = 1;
    BARRIER();
    again = changed, count++;
    BARRIER();
  } while (again);
  values[GLOBAL_X] = cells[x];
  rounds[GROUP_X] = count;
}

kernel void three_dimensions(global int *out, int width, int height) {
  out += ((GLOBAL_Z * height + GLOBAL_Y) * width + GLOBAL_X) * 6;
  out[0] = LOCAL_X, out[1] = LOCAL_Y, out[2] = LOCAL_Z;
  out[3] = GROUP_X, out[4] = GROUP_Y, out[5] = GROUP_Z;
}

// Lanes past the end of a group would write to the cells that it leaves out.
kernel void partial_wave(global int *out) { out[GROUP_X * 128 + LOCAL_X] = TOTAL_X - GLOBAL_X; }

#ifdef __AMDGCN__
kernel void launch_shape(global int *out) {
  constant ushort *packet = (constant ushort *)__builtin_amdgcn_dispatch_ptr();
  constant ushort *hidden = (constant ushort *)__builtin_amdgcn_implicitarg_ptr();
  for (int axis = 0; axis < 3; axis++) {
    out[axis] = packet[2 + axis];                       // Items in a group.
    out[3 + axis] = ((constant uint *)packet)[3 + axis];  // Items in the grid.
    out[6 + axis] = ((constant uint *)hidden)[axis];    // Groups in the grid.
    out[9 + axis] = hidden[6 + axis];                   // Items in a group.
    out[12 + axis] = hidden[9 + axis];                  // Items in a partial group.
  }
}
#endif
