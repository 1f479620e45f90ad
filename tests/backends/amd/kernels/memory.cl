// Scratch, LDS, constant tables and arguments.
#include "gpu.h"

// Too large for registers, so it lives in scratch.
kernel void private_histogram(global const uchar *in, global int *out) {
  int counts[200], i = GLOBAL_X;
  for (int k = 0; k < 200; k++) counts[k] = k;
  for (int k = 0; k < 24; k++) counts[in[i * 24 + k] % 200] += 1000;
  for (int k = 0; k < 4; k++) PUT(out, counts[(in[i * 24 + k] + k / 2) % 200]);
}

// Small enough for registers, which are then indexed through m0 or the index mode.
kernel void indexed_registers(global const int16 *in, global const int *picks, global int *out) {
  int i = GLOBAL_X;
  int16 row = in[i];
  row[picks[GROUP_X] & 15] = -1;
  row[picks[i] >> 4 & 15] += 5;
  PUT(out, row[picks[GROUP_X] >> 8 & 15]), PUT(out, row[picks[i] & 15]);
}

kernel void private_sort(global short *values) {
  short kept[37];
  values += GLOBAL_X * 37;
  for (int n = 0; n < 37; n++) {
    int at = n;
    for (; at > 0 && kept[at - 1] > values[n]; at--) kept[at] = kept[at - 1];
    kept[at] = values[n];
  }
  for (int n = 0; n < 37; n++) values[n] = kept[n];
}

constant uchar PRIMES[16] = {2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53};
constant double POWERS[8] = {1, -0.5, 0.25, -0.125, 0.0625, -0.03125, 0.015625, -0.0078125};

kernel void constant_tables(global const uint *in, global double *out) {
  int i = GLOBAL_X;
  PUT(out, PRIMES[in[i] % 16] * POWERS[in[i] >> 29]);
  PUT(out, PRIMES[GROUP_X + 3] * POWERS[GROUP_X]);
}

// Writes LDS in wide pieces, and reads it back in every width.
kernel void lds_widths(global const uint4 *in, global long *out) {
  local union {
    uint4 quads[128];
    long longs[256];
    int ints[512];
    short shorts[1024];
    char chars[2048];
  } cells;
  int i = GLOBAL_X, x = LOCAL_X, back = 127 - x;
  cells.quads[x] = in[i];
  cells.chars[x * 16 + 5] = x, cells.shorts[x * 8 + 7] = -x;
  BARRIER();
  uint4 quad = cells.quads[back];
  PUT(out, quad.x ^ quad.y ^ quad.z ^ quad.w);
  PUT(out, cells.longs[back] ^ cells.longs[back + 128]);
  PUT(out, cells.ints[back] ^ cells.ints[back + 3]);
  PUT(out, cells.ints[x] ^ cells.ints[x + 320]);
  PUT(out, cells.shorts[back * 7]), PUT(out, (ushort)cells.shorts[x * 3]);
  PUT(out, cells.chars[back * 13]), PUT(out, (uchar)cells.chars[x * 11]);
}

typedef struct __attribute__((packed)) {
  char tag;
  int count;
  double weight;
  short parts[3];
} Record;

kernel void unaligned_records(global const Record *in, global Record *out) {
  Record record = in[GLOBAL_X];
  record.count += record.tag, record.weight *= 2, record.parts[GLOBAL_X % 3] = 7;
  out[ITEMS - 1 - GLOBAL_X] = record;
}

typedef struct {
  char shift;
  double scale;
  int table[5];
  short last;
} Options;

kernel void arguments(char c, global double *out, short s, Options options, uchar u, long l,
                      float f, double d) {
  int i = GLOBAL_X;
  PUT(out, options.table[i % 5] * options.scale + options.shift), PUT(out, options.last);
  PUT(out, c), PUT(out, s), PUT(out, u), PUT(out, l), PUT(out, f), PUT(out, d);
}
