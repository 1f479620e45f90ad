// Follows cuda_on_host.cpp: the asynchronous instructions, on raw addresses and descriptor bits.
//
// Each is carried out at once. So this checks what the renderer writes, and the emulator when.
struct Barrier { int32_t nbytes; uint8_t count, pending, phase; };
struct Map { uint64_t address, rank, shape[5], strides[5]; uint16_t box[5]; };  // As fake_cuda has it.

static char* swizzled(uint32_t address) {
  char* p = shared + (address ^ (address >> 7 & 7) << 4);
  check((uint64_t)p, 2);
  return p;
}

static float in_tile(uint64_t descriptor, bool is_transposed, int i, int k, char kind) {
  auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) << 4; };
  uint32_t start = field(0), leading = field(16), stride = field(32);
  if (descriptor >> 46 != 1 << 16) fail("a descriptor has another swizzle, or stray bits");
  start += is_transposed ? i / 64 * leading + i % 64 * 2 + k / 8 * stride + k % 8 * 128
                     : i / 8 * stride + i % 8 * 128 + 2 * k;
  return element(*(uint16_t*)swizzled(start), 0, kind);
}

extern "C" {
uint32_t shared_address(const void* p) { return (const char*)p - shared; }
void warp_barrier() { pause_as(AT_WARP); }

void async_copy(void* to, const void* from, uint32_t nbytes) {
  if (((uint64_t)to | (uint64_t)from) % 16) fail("a copy is misaligned");
  check((uint64_t)to, 16), check((uint64_t)from, nbytes);
  memset(to, 0, 16), memcpy(to, from, nbytes);
}

void move_matrices(const void* row, uint32_t* words, char how) {
  if ((uint64_t)row % 16) fail("a matrix's row is misaligned");
  check((uint64_t)row, 16);
  uint32_t address = shared_address(row);
  auto lanes = gather(&address, 1);
  for (int i = 0; i < 8; i++) {
    int a = thread % WARP / 4, b = thread % 4 * 2 + i % 2;
    char* place = shared + lanes[i / 2 * 8 + (how == 't' ? b : a)][0] + 2 * (how == 't' ? a : b);
    char* held = (char*)words + 2 * i;
    memcpy(how == 's' ? place : held, how == 's' ? held : place, 2);
  }
}

void init_barrier(Barrier* b, uint32_t count) { *b = {0, (uint8_t)count, (uint8_t)count, 0}; }

void count(Barrier* b, int arrivals, int nbytes) {
  b->pending -= arrivals, b->nbytes += nbytes, changes++;
  if (!b->pending && !b->nbytes) b->pending = b->count, b->phase ^= 1;
}

void await_phase(Barrier* b, uint32_t parity) {
  while (b->phase == parity) pause_as(POLLING);
}

// A load if there is a barrier, and else a store.
void move_box(void* tile, const Map* map, Barrier* barrier, const int32_t* corner, int rank) {
  if (rank != map->rank || shared_address(tile) % 128 || corner[0] % 8) fail("a bad bulk copy");
  int size = 1;
  for (int axis = 0; axis < rank; axis++) size *= map->box[axis];
  for (int i = 0; i < size; i++) {
    uint64_t address = map->address;
    bool is_inside = true;
    for (int axis = 0, rest = i; axis < rank; rest /= map->box[axis++]) {
      uint64_t x = corner[axis] + rest % map->box[axis], end = map->shape[axis];
      is_inside &= x < (barrier || axis ? end : (end + 7) / 8 * 8);
      address += x * map->strides[axis];
    }
    uint16_t *near = (uint16_t*)swizzled(shared_address(tile) + 2 * i), *far = (uint16_t*)address;
    if (is_inside) check(address, 2);
    if (barrier) *near = is_inside ? *far : 0;
    else if (is_inside) *far = *near;
  }
  if (barrier) count(barrier, 0, -2 * size);
}

void group_multiply(float* d, int n, uint64_t a, const uint32_t* held, uint64_t b, bool a_transposed,
                    bool b_transposed, char kind, bool adds) {
  auto lanes = held ? gather(held, 4) : nullptr;
  float rows[2][16];
  for (int r = 0, g = thread % WARP / 4; r < 2; r++)
    for (int k = 0; k < 16; k++)
      rows[r][k] = held ? element(lanes[g * 4 + k / 2 % 4][k / 8 * 2 + r], k % 2, kind)
                        : in_tile(a, a_transposed, thread % 128 / WARP * 16 + g + 8 * r, k, kind);
  for (int i = 0; i < n / 2; i++) {
    double sum = adds ? d[i] : 0;
    for (int k = 0; k < 16; k++)
      sum += rows[i / 2 % 2][k] * in_tile(b, b_transposed, i / 4 * 8 + thread % 4 * 2 + i % 2, k, kind);
    d[i] = sum;
  }
}
}
