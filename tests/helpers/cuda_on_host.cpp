// Runs a rendered kernel on the host, with a fiber for each thread of a task.
//
// Kernels are compiled with g++'s checks for undefined behaviour and for addresses. The functions
// that those checks call are defined here, so that a fault ends the launch and not the process.
#undef _FORTIFY_SOURCE  // It would refuse jumps between stacks.
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef __aarch64__
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif

enum State { READY, AT_BARRIER, AT_WARP, POLLING, DONE };
const int WARP = 32, MOST_THREADS = 1024, WORDS = 6;
const size_t STACK_BYTES = 1 << 20;

struct Fiber { jmp_buf home, paused; char* stack; State state; bool is_new; };
static Fiber fibers[MOST_THREADS];
static jmp_buf scheduler, abandon;
static unsigned task, thread;
static uint32_t posted[MOST_THREADS][WORDS], published[MOST_THREADS][WORDS];
alignas(1024) static char shared[16 + (256 << 10)];  // Used from 16 on, to be aligned to no more.
static size_t shared_bytes;
static void (*kernel)(const int64_t*);
static const int64_t* arguments;
static const uint64_t* ranges;  // A start and a size for each argument, and the arguments' own.
static int range_count;
static const char* fault;
static unsigned long changes;  // To anything that a polling thread may be waiting for.

static void fail(const char* why) { fault = why; _longjmp(abandon, 1); }

static void pause_as(State state) {
  fibers[thread].state = state;
  if (!_setjmp(fibers[thread].paused)) _longjmp(scheduler, 1);
}

static void fiber_main() {
  if (!_setjmp(fibers[thread].home)) _longjmp(scheduler, 1);
  kernel(arguments);
  pause_as(DONE);
}

static void create_fiber() {
  static ucontext_t context;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  fibers[thread].stack = (char*)mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[thread].stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume() {
  Fiber& fiber = fibers[thread];
  bool is_new = fiber.is_new;
  fiber.is_new = false;
  if (!_setjmp(scheduler)) _longjmp(is_new ? fiber.home : fiber.paused, 1);
}

// Each warp runs as far as it can before the next starts, which shows up missing barriers.
static State run_warp(unsigned first, unsigned end) {
  while (true) {
    for (thread = first; thread < end; thread++)
      if (fibers[thread].state == READY || fibers[thread].state == POLLING) resume();
    for (unsigned i = first; i < end; i++)
      if (fibers[i].state == POLLING) return POLLING;
    for (unsigned i = first; i < end; i++)
      if (fibers[i].state != fibers[first].state) fail("only part of a warp waits");
    if (fibers[first].state != AT_WARP) return fibers[first].state;
    memcpy(published[first], posted[first], sizeof posted[0] * (end - first));
    for (unsigned i = first; i < end; i++) fibers[i].state = READY;
  }
}

static void run_task(unsigned threads) {
  memset(shared + 16, 0xff, shared_bytes);
  for (unsigned i = 0; i < threads; i++) fibers[i].is_new = true, fibers[i].state = READY;
  while (true) {
    unsigned long before = changes;
    unsigned reached = 0;
    for (unsigned first = 0; first < threads; first += WARP)
      reached |= 1 << run_warp(first, first + WARP < threads ? first + WARP : threads);
    if (reached == 1 << DONE) return;
    if (reached == 1 << AT_BARRIER)
      for (unsigned i = 0; i < threads; i++) fibers[i].state = READY;
    else if (reached & 1 << AT_BARRIER) fail("only some warps reach a barrier");
    else if (changes == before) fail("a deadlock");
  }
}

static bool inside(uint64_t address, size_t size, uint64_t start, size_t extent) {
  return address >= start && address + size <= start + extent;
}

static void check(uint64_t address, size_t size) {
  if (inside(address, size, (uint64_t)fibers[thread].stack, STACK_BYTES)) return;
  if (inside(address, size, (uint64_t)shared + 16, shared_bytes)) return;
  for (int i = 0; i < range_count; i++)
    if (inside(address, size, ranges[2 * i], ranges[2 * i + 1])) return;
  fail("an access is out of bounds");
}

static const uint32_t (*gather(const uint32_t* words, int count))[WORDS] {
  memcpy(posted[thread], words, 4 * count);
  pause_as(AT_WARP);
  return &published[thread / WARP * WARP];
}

extern "C" {
const char* launch(void (*function)(const int64_t*), unsigned tasks, unsigned threads, size_t bytes,
                   const int64_t* words, const uint64_t* allowed, int allowed_count) {
  kernel = function, shared_bytes = bytes, arguments = words;
  ranges = allowed, range_count = allowed_count;
  for (thread = 0; thread < threads; thread++)
    if (!fibers[thread].stack) create_fiber();
  if (_setjmp(abandon)) return fault;
  for (task = tasks; task--;) run_task(threads);
  return nullptr;
}

unsigned task_index() { return task; }
unsigned thread_index() { return thread; }
char* shared_memory() { return shared + 16; }
void barrier() { pause_as(AT_BARRIER); }
float from_half(uint16_t bits) { Half x; memcpy(&x, &bits, 2); return x; }
uint16_t to_half(float value) { Half x = value; uint16_t bits; memcpy(&bits, &x, 2); return bits; }

uint32_t warp_shuffle(uint32_t word, int lane) {
  if (lane < 0 || lane >= WARP) fail("a warp shuffle names a lane that no warp has");
  return gather(&word, 1)[lane][0];
}

uint32_t ballot(bool holds) {
  uint32_t word = holds, bits = 0;
  auto lanes = gather(&word, 1);
  for (int lane = 0; lane < WARP; lane++) bits |= lanes[lane][0] << lane;
  return bits;
}

uint16_t to_bfloat16(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static float element(uint32_t word, int half, char kind) {
  if (kind == 'h') return from_half(word >> 16 * half);
  word = kind == 'b' ? word >> 16 * half << 16 : word >> 13 << 13;
  float x;
  memcpy(&x, &word, 4);
  return x;
}

// mma.sync.m16n8kK, register by register as recorded on an H100. `kind` is h, b or t (tf32).
void multiply(float* c, const uint32_t* words, int depth, char kind) {
  int per_word = kind == 't' ? 1 : 2, b_words = depth / per_word / 4, a_words = 2 * b_words;
  auto lanes = gather(words, a_words + b_words);
  for (int i = 0; i < 4; i++) {
    int row = thread % WARP / 4 + 8 * (i / 2), column = 2 * (thread % 4) + i % 2;
    double sum = c[i];
    for (int k = 0; k < depth; k++) {
      int quad = k / per_word % 4, step = k / per_word / 4;
      float a = element(lanes[row % 8 * 4 + quad][2 * step + row / 8], k % per_word, kind);
      float b = element(lanes[column * 4 + quad][a_words + step], k % per_word, kind);
      sum += (double)a * b;
    }
    c[i] = sum;
  }
}

#define ACCESS(n) \
  void __asan_load##n##_noabort(uint64_t address) { check(address, n); } \
  void __asan_store##n##_noabort(uint64_t address) { check(address, n); }
ACCESS(1) ACCESS(2) ACCESS(4) ACCESS(8) ACCESS(16)
void __asan_loadN_noabort(uint64_t address, size_t size) { check(address, size); }
void __asan_storeN_noabort(uint64_t address, size_t size) { check(address, size); }

#define UNDEFINED(name, why) void __ubsan_handle_##name() { fail(why); }
UNDEFINED(add_overflow, "signed overflow") UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow") UNDEFINED(negate_overflow, "signed overflow")
UNDEFINED(divrem_overflow, "an undefined division") UNDEFINED(shift_out_of_bounds, "a bad shift")
UNDEFINED(float_cast_overflow, "a float does not fit its integer")
UNDEFINED(type_mismatch_v1, "an access is misaligned")
UNDEFINED(out_of_bounds, "a register array's index is out of bounds")
}
