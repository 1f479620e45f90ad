"""Compiles rendered CUDA kernels for the host: the same text, after another prelude."""

import ctypes
import re
import shutil
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

import pytest

from weftgrad.support import settings

PRELUDE = """
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
#define __global__
#define __launch_bounds__(...)
#define __grid_constant__
extern "C" {
u32 task_index(), thread_index(), warp_shuffle(u32, i32);
u8* shared_memory();
f32 from_half(u16);
u16 to_half(f32);
void barrier(), multiply(f32*, const u32*, int, char);
}
#define BITS(To, From) inline To as_##To(From x) { return __builtin_bit_cast(To, x); }
BITS(f32, u32) BITS(u32, f32) BITS(f64, u64) BITS(u64, f64)
#define MATHS(F) \\
  template <class... T> f32 F(f32 x, T... y) { return __builtin_##F##f(x, y...); } \\
  template <class... T> f64 F(f64 x, T... y) { return __builtin_##F(x, y...); }
MATHS(fabs) MATHS(sqrt) MATHS(floor) MATHS(trunc) MATHS(rint) MATHS(fmod) MATHS(fma)
MATHS(sin) MATHS(cos) MATHS(tanh) MATHS(erf) MATHS(atan2) MATHS(pow)
#define ATOMIC(op, result) template <class T> void atomic_##op(T* p, T x) { *p = result; }
ATOMIC(add, *p + x) ATOMIC(max, *p > x ? *p : x) ATOMIC(min, *p < x ? *p : x)
ATOMIC(and, *p & x) ATOMIC(or, *p | x) ATOMIC(xor, *p ^ x)
template <class T> T compare_and_swap(T* p, T old, T x) {
  T seen = *p;
  if (seen == old) *p = x;
  return seen;
}
#define MMA(k, type, kind) template <class... T> void mma_16x8x##k##_##type(f32* c, T... words) { \\
  u32 all[] = {(u32)words...}; \\
  multiply(c, all, k, kind); \\
}
MMA(16, float16, 'h') MMA(16, bfloat16, 'b') MMA(8, float16, 'h') MMA(8, bfloat16, 'b')
MMA(8, float32, 't')
extern "C" { u16 to_bfloat16(f32); u32 ballot(bool); }
#define PAIR(name, one) inline u32 name(f32 a, f32 b) { return one(a) | (u32)one(b) << 16; }
PAIR(to_float16_pair, to_half) PAIR(to_bfloat16_pair, to_bfloat16)
inline u32 popcount(u32 x) { return __builtin_popcount(x); }
inline f32 rough_exp2(f32 x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline f32 larger(f32 x, f32 y) { return __builtin_fmaxf(x, y); }
"""
ASYNCHRONOUS = """
struct TensorMap { u64 opaque[16]; };
extern "C" {
u32 shared_address(const void*);
void warp_barrier(), async_copy(void*, const void*, u32), init_barrier(u64*, u32);
void count(u64*, int, int), await_phase(u64*, u32), move_matrices(const void*, u32*, char);
void move_box(void*, const TensorMap*, u64*, const i32*, int);
void group_multiply(f32*, int, u64, const u32*, u64, bool, bool, char, bool);
}
#define NOTHING(name) template <int = 0, class... T> void name(T&...) {}
NOTHING(await_copies) NOTHING(keep_registers) NOTHING(take_registers) NOTHING(fence_for_engines)
NOTHING(await_stores) NOTHING(wgmma_fence) NOTHING(wgmma_commit) NOTHING(wgmma_wait) NOTHING(pin)
#define LDMATRIX(name, how) inline uint4 name(void* p) { uint4 x; move_matrices(p, &x.x, how); \\
  return x; }
LDMATRIX(ldmatrix, 'l') LDMATRIX(ldmatrix_transposed, 't')
template <class... T> void stmatrix(void* p, T... x) { u32 all[] = {(u32)x...};
  move_matrices(p, all, 's'); }
inline bool is_elected() { return thread_index() % 32 == 0; }
inline void arrive(u64* p, u32 nbytes = 0) { count(p, 1, nbytes); }
template <class... T> void bulk_load(void* p, const TensorMap& map, u64* barrier, T... x) {
  i32 corner[] = {x...}; move_box(p, &map, barrier, corner, sizeof...(x)); }
template <class... T> void bulk_store(void* p, const TensorMap& map, T... x) {
  bulk_load(p, map, nullptr, x...); }
"""
# A kernel's own function for wgmma. What it does is read from its assembly, and not from its name.
WGMMA = re.compile(
    r"INLINE (void wgmma_[^{]*)\{.*?m64n(\d+)k16\.f32\.(b?f).*?p, 1, 1, (?:(\d), )?(\d);.*?\n\}",
    re.S,
)


def _for_the_host(found):
    heading, n, kind, a_transposed, b_transposed = found.groups()
    a = f"a, nullptr, b, {a_transposed}" if a_transposed else "0, a, b, 0"
    kind = "'b'" if kind == "bf" else "'h'"
    return f"inline {heading}{{ group_multiply(d, {n}, {a}, {b_transposed}, {kind}, adds); }}"


CHECKS = (
    "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero,float-cast-overflow",
    "-fsanitize=alignment,bounds,kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
)
_running = threading.Lock()  # The fibers are shared.


class KernelFaultError(Exception):
    pass


@cache
def _folder():
    settings.cache_folder().mkdir(parents=True, exist_ok=True)
    return tempfile.mkdtemp(dir=settings.cache_folder())  # The test run removes it.


def build(source, *flags):
    """The path of a shared library."""
    if not shutil.which("g++"):
        pytest.skip("running CUDA source on the host needs g++")
    path = Path(tempfile.mkdtemp(dir=_folder()), "library.so")
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-xc++", "-", "-xnone"]
    done = subprocess.run([*command, *flags, "-o", path], input=source.encode(), stderr=-1)
    assert done.returncode == 0, done.stderr.decode()[:3000]
    return path


@cache
def _runtime():
    here = Path(__file__).parent
    parts = (here / name for name in ("cuda_on_host.cpp", "hopper_on_host.cpp"))
    path = build("".join(part.read_text() for part in parts), "-O2")
    launch = ctypes.CDLL(path).launch
    pointer, unsigned = ctypes.c_void_p, ctypes.c_uint
    launch.argtypes = pointer, unsigned, unsigned, ctypes.c_size_t, pointer, pointer, ctypes.c_int
    launch.restype = ctypes.c_char_p
    return path, launch


def heading_of(source):
    """A rendered kernel's launch bound, name and parameter types."""
    found = re.search(r"bounds__\((\d+)(?:, 1)?\) (\w+)\((.*?)\)", source)
    return int(found[1]), found[2], [part.split()[-2] for part in found[3].split(",") if part]


@cache
def _compiled(source):
    _, name, kinds = heading_of(source)
    casts = ["*(TensorMap*)" if kind == "TensorMap" else f"({kind})" for kind in kinds]
    arguments = ", ".join(f"{cast}words[{i}]" for i, cast in enumerate(casts))
    source = ASYNCHRONOUS + WGMMA.sub(_for_the_host, source)
    caller = f'extern "C" void call(const i64* words) {{ {name}({arguments}); }}'
    flags = ("-ffp-contract=off", "-fno-strict-aliasing", *CHECKS, "-nostdlib", _runtime()[0])
    return ctypes.CDLL(build(PRELUDE + source + caller, *flags)).call


def run(source, tasks, threads, shared_bytes, words, ranges):
    """`words` are the arguments, and `ranges` the (address, size) that the kernel may touch."""
    arguments = (ctypes.c_int64 * len(words))(*words)
    ranges = [*ranges, (ctypes.addressof(arguments), 8 * len(words))]
    allowed = (ctypes.c_uint64 * (2 * len(ranges)))(*(x for pair in ranges for x in pair))
    function, launch = _compiled(source), _runtime()[1]
    with _running:
        fault = launch(function, tasks, threads, shared_bytes, arguments, allowed, len(ranges))
    if fault:
        raise KernelFaultError(f"{heading_of(source)[1]}: {fault.decode()}")
