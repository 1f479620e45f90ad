"""The instructions behind `ir/kernel/asynchronous.py`, as CUDA functions that need no header."""

from __future__ import annotations

from weftgrad.ir.dtype import float16
from weftgrad.ir.kernel.asynchronous import Descriptor, GroupMultiply

# On a card that lacks one of them, only a call of it is an error.
PRELUDE = r"""
struct alignas(64) TensorMap { u64 opaque[16]; };
INLINE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }
INLINE void warp_barrier() { __syncwarp(); }
INLINE void async_copy(void* to, const void* from, u32 nbytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
    :: "r"(shared_address(to)), "l"(from), "r"(nbytes) : "memory");
}
template <int pending> INLINE void await_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" :: "n"(pending) : "memory");
}
#define LDMATRIX(name, how) INLINE uint4 name(const void* p) { uint4 x; \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(shared_address(p)) : "memory"); return x; }
LDMATRIX(ldmatrix, "") LDMATRIX(ldmatrix_transposed, ".trans")
INLINE void stmatrix(void* p, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
    :: "r"(shared_address(p)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
// Always the same lane. Under a test of the lane's number, ptxas would loop around each bulk copy.
INLINE bool is_elected() {
  u32 yes;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(yes));
  return yes;
}
template <int n> INLINE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(n));
}
template <int n> INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(n));
}
INLINE void init_barrier(u64* p, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
    :: "r"(shared_address(p)), "r"(count) : "memory");
}
INLINE void arrive(u64* p) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(p)) : "memory");
}
INLINE void arrive(u64* p, u32 nbytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
    :: "r"(shared_address(p)), "r"(nbytes) : "memory");
}
// A wait takes microseconds. So that a deadlock cannot hang the card, it traps after 9 to 13 s:
// at the third tick of the upper half of the clock of nanoseconds.
#define TRY_WAIT " mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;"
INLINE void await_phase(u64* p, u32 parity) {
  asm volatile("{ .reg .pred p; .reg .u32 start, ticks;" TRY_WAIT
    " mov.u32 start, %%globaltimer_hi; AGAIN:" TRY_WAIT
    " mov.u32 ticks, %%globaltimer_hi; sub.u32 ticks, ticks, start;"
    " setp.lt.s32 p, ticks, 3; @p bra AGAIN; trap; DONE: }"
    :: "r"(shared_address(p)), "r"(parity) : "memory");
}
INLINE void fence_for_engines() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
template <int pending> INLINE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(pending) : "memory");
}
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}
// No instruction, but the compiler cannot move a use of these registers across it.
template <int n> INLINE void pin(f32 (&x)[n]) {
  _Pragma("unroll") for (int i = 0; i < n; i++) asm volatile("" : "+f"(x[i]) :: "memory");
}
template <int n> INLINE void pin(u32 (&x)[n]) {
  _Pragma("unroll") for (int i = 0; i < n; i++) asm volatile("" : "+r"(x[i]) :: "memory");
}
"""


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def _bulk_copies(rank: int) -> str:
    """Coordinates come innermost first."""
    corner = "".join(f", i32 x{i}" for i in range(rank))
    inputs = '"r"(shared_address(tile)), "l"(&map)' + "".join(f', "r"(x{i})' for i in range(rank))
    copy, box = f"cp.async.bulk.tensor.{rank}d", f"[%1, {registers(2, rank)}]"
    return (
        f"INLINE void bulk_load(void* tile, const TensorMap& map, u64* barrier{corner}) {{\n"
        f'  asm volatile("{copy}.shared::cluster.global.mbarrier::complete_tx::bytes"\n'
        f'    " [%0], {box}, [%{rank + 2}];"\n'
        f'    :: {inputs}, "r"(shared_address(barrier)) : "memory");\n'
        "}\n"
        f"INLINE void bulk_store(void* tile, const TensorMap& map{corner}) {{\n"
        f'  asm volatile("{copy}.global.shared::cta.bulk_group {box}, [%0];"\n'
        f'    " cp.async.bulk.commit_group;" :: {inputs} : "memory");\n'
        "}\n"
    )


PRELUDE += "".join(map(_bulk_copies, range(2, 6)))


def descriptor_bits(x: Descriptor) -> int:
    """All but the address, which takes the low 14 bits. The 1 on top is the 128-byte swizzle."""
    return 1 << 62 | 2 * x.stride // 16 << 32 | 2 * x.panel // 16 << 16


def wgmma(product: GroupMultiply) -> tuple[str, str]:
    """The name and the text of a function for one step of 16 along the sum.

    There are too many forms for the prelude, so a kernel brings its own.
    """
    a, n, count = product.a, product.columns, product.columns // 2
    kind = "f16" if product.b.tiles.dtype is float16 else "bf16"
    if isinstance(a, Descriptor):
        a_type, inputs, a_operand = "u64", ['"l"(a)'], f"%{count}"
    else:
        a_type, inputs = "const u32*", [f'"r"(a[{i}])' for i in range(4)]
        a_operand = registers(count, 4)
    transposed = [str(int(x.is_transposed)) for x in (a, product.b) if isinstance(x, Descriptor)]
    name, b = f"wgmma_n{n}_{kind}_t{''.join(transposed)}", count + len(inputs)
    outputs = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return name, (
        f"#ifndef has_{name}\n#define has_{name}\n"
        f"INLINE void {name}(f32* d, {a_type} a, u64 b, i32 adds) {{\n"
        f'  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{b + 1}, 0;"\n'
        f'    " wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{kind}.{kind}"\n'
        f'    " {registers(0, count)}, {a_operand}, %{b}, p, 1, 1, {", ".join(transposed)}; }}"\n'
        f'    : {outputs}\n    : {", ".join(inputs)}, "l"(b), "r"(adds));\n'
        "}\n#endif\n"
    )
