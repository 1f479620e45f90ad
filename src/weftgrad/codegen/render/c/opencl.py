"""Takes a lowered kernel and gives a whole program in OpenCL C 1.2.

It is launched over one axis, with a work-group for each task. Its parameters are the buffers, of
which an Image is an `image2d_t`, and then the variables as `long`. Shared memory is static.

OpenCL 1.2 has no subgroups. A warp is only a run of threads, whose warp shuffles go through shared
memory between two barriers. So the whole task must reach them, as it does in every template.
"""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.codegen.render.braces import Lanes, index_dtype
from weftgrad.codegen.render.c.arithmetic import stored_as, type_of
from weftgrad.codegen.render.c.dialects import Dialect
from weftgrad.codegen.render.c.kernel import Renderer
from weftgrad.codegen.render.entry import block_size, register_indices
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import UNSIGNED, float64
from weftgrad.ir.expr import Expr, Op
from weftgrad.ir.index import Size
from weftgrad.ir.kernel.asynchronous import shared_layout
from weftgrad.ir.kernel.images import Image, StoreTexel, Texel
from weftgrad.ir.kernel.statements import (
    Atomic,
    Ballot,
    Barrier,
    Buffer,
    Kernel,
    Prefetch,
    Space,
    Statement,
    WarpShuffle,
)
from weftgrad.ir.node import find, walk
from weftgrad.ir.target import Target

EXCHANGE_BYTES = 4  # Of shared memory for each thread, which a target must keep from templates.
LONG_ATOMICS = "cl_khr_int64_base_atomics"

# Wide accesses move narrow elements as u32, hence `may_alias`.
_PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
typedef char i8; typedef short i16; typedef int i32; typedef long i64; typedef float f32;
typedef uchar u8; typedef ushort u16; typedef ulong u64;
typedef uint __attribute__((may_alias)) u32;
#define as_f32(x) as_float((u32)(x))
#define as_u32(x) as_uint(x)
#define rough_exp2(x) exp2(x)
#define larger(x, y) fmax(x, y)
#define task_index() get_group_id(0)
#define thread_index() get_local_id(0)
#define to_float16_pair(low, high) (to_half(low) | (u32)to_half(high) << 16)
static f32 from_half(u16 x) { return vload_half(0, (const half*)&x); }
static u16 to_half(f32 x) { u16 y; vstore_half_rte(x, 0, (half*)&y); return y; }
"""
_FLOAT64 = """\
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#define as_f64(x) as_double((u64)(x))
#define as_u64(x) as_ulong(x)
"""
_SAMPLER = """\
__constant sampler_t nearest = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
"""
_WARPS = """\
#define warp_shuffle(x, lane) warp_shuffle_in(slots, x, lane)
#define ballot(x) ballot_in(slots, x)
static u32 warp_shuffle_in(__local u32* slots, u32 x, i32 lane) {
  slots[thread_index()] = x;
  barrier(CLK_LOCAL_MEM_FENCE);
  x = slots[thread_index() / WARP * WARP + lane];
  barrier(CLK_LOCAL_MEM_FENCE);
  return x;
}
static u32 ballot_in(__local u32* slots, bool x) {
  slots[thread_index()] = (u32)x << thread_index() % WARP;
  barrier(CLK_LOCAL_MEM_FENCE);
  u32 bits = 0;
  for (i32 lane = 0; lane < WARP; lane++) bits |= slots[thread_index() / WARP * WARP + lane];
  barrier(CLK_LOCAL_MEM_FENCE);
  return bits;
}
"""
OPENCL = Dialect(
    prelude=_PRELUDE,
    heading="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))\n"
    "void {name}({parameters})",
    qualifiers={Space.GLOBAL: "__global ", Space.SHARED: "__local ", Space.REGISTER: ""},
    matrix=(),
)


def render(kernel: Kernel, target: Target, offsets: bool = False) -> str:
    """With `offsets`, a `long` follows for each buffer: the byte at which it starts in its memory.

    OpenCL's API needs them, since it can pass a part of a buffer only at a coarse alignment.
    """
    return OpenCL(kernel, target, offsets).program()


def has_float64(kernel: Kernel) -> bool:
    return any(isinstance(x, Expr | Buffer) and x.dtype is float64 for x in walk(kernel))


def has_long_atomics(kernel: Kernel) -> bool:
    return any(x.buffer.dtype.bitsize == 64 for x in find(Atomic, kernel))


def local_bytes(kernel: Kernel) -> int:
    return shared_layout(kernel)[1] + EXCHANGE_BYTES * block_size(kernel) * _has_warps(kernel)


def _has_warps(kernel: Kernel) -> bool:
    return any(isinstance(node, WarpShuffle | Ballot) for node in walk(kernel))


class OpenCL(Renderer):
    """The C renderer with OpenCL's static shared memory, images, barriers and atomics."""

    def __init__(self, kernel: Kernel, target: Target, offsets: bool) -> None:
        super().__init__(OPENCL, register_indices(kernel))
        self.kernel, self.has_offsets = kernel, offsets
        self.warp = target.threads.warp if target.threads else 1

    def program(self) -> str:
        kernel = self.kernel
        parts = (
            _PRELUDE,
            _FLOAT64 * has_float64(kernel),
            f"#pragma OPENCL EXTENSION {LONG_ATOMICS} : enable\n" * has_long_atomics(kernel),
            _SAMPLER * bool(find(Texel, kernel)),
            f"#define WARP {self.warp}\n{_WARPS}" * _has_warps(kernel),
        )
        return "".join(parts) + self.function(kernel)

    def parameter_type(self, buffer: Buffer) -> str:
        if isinstance(buffer, Image):
            return f"{'write' if buffer in self.kernel.writes else 'read'}_only image2d_t"
        return super().parameter_type(buffer)

    def bind_arguments(self, kernel: Kernel) -> list[str]:
        parameters = super().bind_arguments(kernel)
        for buffer in kernel.arguments if self.has_offsets else ():
            parameters.append(f"i64 {(offset := self.fresh('offset'))}")
            if not isinstance(buffer, Image):
                (name,), pointer = self.symbols[buffer], self.parameter_type(buffer)
                self.write(f"{name} = ({pointer})((__global u8*){name} + {offset});")
        return parameters

    def declare_shared(self, kernel: Kernel) -> None:
        if _has_warps(kernel):
            self.write(f"__local u32 slots[{block_size(kernel)}];")
        for buffer in shared_layout(kernel)[0]:
            self.symbols[buffer] = [name := self.fresh(buffer.name)]
            array = f"{stored_as(buffer.dtype)} {name}[{max(buffer.max_size, 1)}]"
            self.write(f"__local {array} __attribute__((aligned(64)));")

    def wide(self, kind: str, words: Sequence[str]) -> str:
        return f"({kind})({', '.join(words)})"

    def compute(self, node: Expr) -> Lanes:
        if isinstance(node, Ballot) and self.warp != 32:
            raise CompilerError(f"a ballot has 32 bits, and a warp {self.warp} threads")
        if not isinstance(node, Texel):
            return super().compute(node)
        place = self.texel(node.x, node.y, self.scalar(node.mask))
        texel = self.define(
            "float4", f"read_imagef({self.symbols[node.image][0]}, nearest, {place})"
        )
        return [f"{texel}.s{i}" for i in range(4)]

    def texel(self, x: Size, y: Size, mask: str = "true") -> str:
        """What is masked, or too far out for 32 bits, is read from beyond the border."""
        column, row = (
            f"convert_int_sat({self.index(i)})" if index_dtype(i).bitsize > 32 else self.index(i)
            for i in (x, y)
        )
        return f"(int2)({column if mask == 'true' else f'{mask} ? {column} : -1'}, {row})"

    def statement(self, statement: Statement) -> None:
        match statement:
            case Prefetch():
                pass  # OpenCL does not say that its own may lie outside a buffer.
            case Barrier() if block_size(self.kernel) == 1:
                pass  # Nothing is waited for, and PoCL aborts on some loops that have one.
            case Barrier(buffers):
                is_local = {buffer.space for buffer in buffers} == {Space.SHARED}
                self.call(
                    "barrier", "CLK_GLOBAL_MEM_FENCE | " * (not is_local) + "CLK_LOCAL_MEM_FENCE"
                )
            case StoreTexel(image, x, y, value):
                texel = self.wide("float4", self.value(value, 4))
                self.call("write_imagef", self.symbols[image][0], self.texel(x, y), texel)
            case _:
                super().statement(statement)

    def atomic(self, atomic: Atomic) -> None:
        """Only integers of 32 bits are sure to have more than compare-and-swap."""
        buffer, dtype = atomic.buffer, atomic.buffer.dtype
        if buffer.space is Space.REGISTER or dtype.bitsize < 32:
            return super().atomic(atomic)
        x, address = self.scalar(atomic.value), self.address(buffer, atomic.offset)
        if dtype.is_int and dtype.bitsize == 32 and atomic.op is not Op.MUL:
            return self.call(f"atomic_{atomic.op}", address, x)
        swap = "atomic_cmpxchg" if dtype.bitsize == 32 else "atom_cmpxchg"
        as_bits = f"({self.pointer(buffer, type_of(UNSIGNED[dtype.bitsize]))}){address}"
        # The first guess is 0, since a plain read would race with the other threads.
        return self.swap_until_done(atomic, x, f"{swap}({as_bits}", "0")
