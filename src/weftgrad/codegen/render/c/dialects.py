"""What differs between the languages of the C family. CUDA is here, OpenCL in `opencl.py`.

A kernel's body is plain C over the names that a dialect's prelude defines:

- the types `i8` to `u64`, `f32` and `f64`, and `uint2` and `uint4` for wide accesses;
- `as_f32`, `as_u32`, `as_f64` and `as_u64`, which keep the bits, `from_half` and `to_half`;
- `to_float16_pair` and `to_bfloat16_pair`, which round two floats into one word;
- `ballot`, and a function for each `Special`;
- `task_index`, `thread_index`, `shared_memory`, `barrier`, and `warp_shuffle` of a 32-bit word;
- `atomic_add` and the like, and `compare_and_swap`;
- a function for each matrix instruction, which takes accumulators and then words of A and B;
- the maths library, overloaded for both widths.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from weftgrad.codegen.render.c.cuda_asynchronous import PRELUDE, registers
from weftgrad.ir.dtype import bfloat16, float16, float32
from weftgrad.ir.kernel import matrix
from weftgrad.ir.kernel.matrix import MatrixInstruction
from weftgrad.ir.kernel.statements import Space


@dataclass(frozen=True)
class Dialect:
    """One language of the C family, as data for the renderer."""

    prelude: str
    heading: str  # Of a kernel, with the fields `name`, `threads` and `parameters`.
    qualifiers: Mapping[Space, str]  # What comes before the type that a pointer points to.
    matrix: tuple[MatrixInstruction, ...]


_CUDA_PRELUDE = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64;
#define INLINE __device__ __forceinline__
INLINE f32 as_f32(u32 x) { return __uint_as_float(x); }
INLINE u32 as_u32(f32 x) { return __float_as_uint(x); }
INLINE f64 as_f64(u64 x) { return __longlong_as_double((i64)x); }
INLINE u64 as_u64(f64 x) { return (u64)__double_as_longlong(x); }
INLINE f32 from_half(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
#if __CUDA_ARCH__ >= 800
INLINE u32 to_float16_pair(f32 low, f32 high) {
  u32 y; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y;
}
// If a wgmma's sum is rounded by the instruction for one value, ptxas serialises the products.
INLINE u16 to_half(f32 x) { return (u16)to_float16_pair(x, x); }
#else
INLINE u16 to_half(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE u32 to_float16_pair(f32 low, f32 high) { return to_half(low) | (u32)to_half(high) << 16; }
#endif
INLINE u32 to_bfloat16_pair(f32 low, f32 high) {
  u32 y; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y;
}
INLINE u32 popcount(u32 x) { return __popc(x); }
INLINE f32 rough_exp2(f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE f32 larger(f32 x, f32 y) { return fmaxf(x, y); }
INLINE u32 ballot(bool x) { return __ballot_sync(0xffffffffu, x); }
INLINE u32 task_index() { return blockIdx.x; }
INLINE u32 thread_index() { return threadIdx.x; }
extern __shared__ __align__(16) u8 dynamic_shared[];
INLINE u8* shared_memory() { return dynamic_shared; }
INLINE void barrier() { __syncthreads(); }
INLINE u32 warp_shuffle(u32 x, i32 lane) { return __shfl_sync(0xffffffffu, x, lane); }
template <class T> INLINE void atomic_add(T* p, T x) { atomicAdd(p, x); }
template <class T> INLINE void atomic_max(T* p, T x) { atomicMax(p, x); }
template <class T> INLINE void atomic_min(T* p, T x) { atomicMin(p, x); }
template <class T> INLINE void atomic_and(T* p, T x) { atomicAnd(p, x); }
template <class T> INLINE void atomic_or(T* p, T x) { atomicOr(p, x); }
template <class T> INLINE void atomic_xor(T* p, T x) { atomicXor(p, x); }
template <class T> INLINE T compare_and_swap(T* p, T old, T x) { return atomicCAS(p, old, x); }
"""


def _mma_sync(instruction: MatrixInstruction) -> str:
    """The instruction as a function. On a card that lacks it, only a call is an error."""
    size = instruction.dtype.itemsize
    a = [f"a{i}" for i in range(instruction.a.elements * size // 4)]
    b = [f"b{i}" for i in range(instruction.b.elements * size // 4)]
    parameters = ", ".join(f"u32 {word}" for word in a + b)
    kind = {float16: "f16", bfloat16: "bf16", float32: "tf32"}[instruction.dtype]
    shape = f"m{instruction.m}n{instruction.n}k{instruction.k}"

    c = registers(0, 4)
    operands = f"{c}, {registers(4, len(a))}, {registers(4 + len(a), len(b))}, {c}"
    outputs = ", ".join(f'"+f"(c[{i}])' for i in range(4))
    inputs = ", ".join(f'"r"({word})' for word in a + b)
    return (
        f"INLINE void {instruction}(f32* c, {parameters}) {{\n"
        f'  asm volatile("mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 "\n'
        f'    "{operands};"\n'
        f"    : {outputs} : {inputs});\n"
        "}\n"
    )


_CUDA_MATRIX = (*matrix.CUDA_16_8_16, *matrix.CUDA_16_8_8, matrix.CUDA_TF32)
CUDA = Dialect(
    prelude=_CUDA_PRELUDE + PRELUDE + "".join(map(_mma_sync, _CUDA_MATRIX)),
    heading='extern "C" __global__ void __launch_bounds__({threads}) {name}({parameters})',
    qualifiers=dict.fromkeys(Space, ""),
    matrix=_CUDA_MATRIX,
)
