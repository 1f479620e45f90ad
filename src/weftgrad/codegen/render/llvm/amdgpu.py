"""Takes a lowered kernel and gives an LLVM module, as text, for an AMD GPU.

The function's parameters are the buffers' addresses and then the variables, 64 bits each. It is
launched over one axis of tasks and one of threads, and its shared memory (LDS) is static. Control
flow and arithmetic are the CPU renderer's. Unlike that one's, this text is meant for the optimiser.
"""

from __future__ import annotations

from weftgrad.codegen.render.entry import block_size, entry_of, register_indices
from weftgrad.codegen.render.lanes import ALIGNMENT
from weftgrad.codegen.render.llvm.amdgpu_memory import POINTERS, Accesses, condition_at
from weftgrad.codegen.render.llvm.expressions import fits_32_bits, lanes_of, stored_as
from weftgrad.codegen.render.llvm.text import Function, Value, element_of
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import bfloat16, float16, float32
from weftgrad.ir.expr import (
    TRANSCENDENTAL,
    Binary,
    Cast,
    Fma,
    Negative,
    Op,
    Unary,
    Where,
    not_expanded,
)
from weftgrad.ir.index import high, prod
from weftgrad.ir.kernel.asynchronous import shared_layout
from weftgrad.ir.kernel.statements import (
    Assign,
    Atomic,
    Ballot,
    Barrier,
    Break,
    If,
    Intrinsic,
    Kernel,
    Loop,
    MatrixMultiply,
    Space,
    Special,
    Statement,
    Store,
    Switch,
    WarpShuffle,
    While,
)
from weftgrad.ir.node import Node, walk
from weftgrad.ir.target import Target

MOST_PRIVATE_BYTES = 64 << 10  # Of a thread's arrays. It leaves room for spills on every card.
_STATEMENTS = Assign | Store | Atomic | Loop | While | Break | If | Switch
_IN_A_LIBRARY = TRANSCENDENTAL | {Op.ATAN2, Op.POW}
_MFMA_TYPES = {float16: "f16", bfloat16: "bf16.1k", float32: "f32"}

# Version 5 of the code object is the newest that every HIP for these cards can load.
_MODULE = """; {name}
{shared}
define protected amdgpu_kernel void @{entry}({parameters}) #0 {{
{body}
  ret void
}}

attributes #0 = {{
  nounwind "amdgpu-flat-work-group-size"="{threads},{threads}" "uniform-work-group-size"="true"
  "denormal-fp-math"="ieee,ieee" "amdgpu-no-implicitarg-ptr"
}}
!llvm.module.flags = !{{!1}}
!0 = !{{!"branch_weights", i32 1, i32 1000}}
!1 = !{{i32 1, !"amdhsa_code_object_version", i32 500}}
!2 = distinct !{{!2, !{{!"llvm.loop.unroll.full"}}}}
"""


def render(kernel: Kernel, target: Target) -> str:
    _check_limits(kernel, target)
    renderer = _Renderer(target, register_indices(kernel))
    parameters, shared = renderer.bind_parameters(kernel), renderer.declare_scratch(kernel)
    renderer.bind_ids(kernel)
    renderer.block(kernel.body)
    return _MODULE.format(
        name=kernel.name,
        shared="".join(shared),
        entry=entry_of(kernel),
        parameters=", ".join(parameters),
        body="\n".join(renderer.f.lines),
        threads=block_size(kernel),
    )


def _check_limits(kernel: Kernel, target: Target) -> None:
    """LLVM checks some of them too, but by ending the process."""
    assert target.threads is not None
    private = sum(buffer.max_nbytes for buffer in kernel.buffers if buffer.space is Space.REGISTER)
    for needed, most, what in (
        (block_size(kernel), target.threads.most_per_task, "threads"),
        (shared_layout(kernel)[1], target.threads.shared_bytes, "bytes of shared memory"),
        (private, MOST_PRIVATE_BYTES, "bytes of private arrays"),
    ):
        if needed > most:
            raise CompilerError(f"{kernel.name} takes {needed} {what}, but the limit is {most}")


class _Renderer(Accesses):
    """Writes one kernel, with AMD's intrinsics for ids, barriers, shuffles and matrices."""

    narrows_scalars = True  # A GPU takes several instructions for each operation on 64 bits.

    def __init__(self, target: Target, unrolled: set[Node]) -> None:
        super().__init__(Function())
        assert target.threads is not None
        self.warp, self.matrix, self.unrolled = target.threads.warp, target.matrix, unrolled

    def call(self, element: str, lanes: int, name: str, *arguments: Value | str) -> Value:
        result, listed = Value(element, lanes, ""), ", ".join(map(str, arguments))
        return self.f.define(element, lanes, f"call {result.type} @llvm.amdgcn.{name}({listed})")

    # ---- The kernel's start ----

    def bind_parameters(self, kernel: Kernel) -> list[str]:
        """No pointer is `noalias`, since an update may be in place."""
        for buffer in kernel.arguments:
            self.symbols[buffer] = Value(POINTERS[Space.GLOBAL], 0, f"%{buffer.name}.argument")
        for var in kernel.variables:
            self.symbols[var] = Value("i64", 0, f"%{var.name}.argument")
        return [str(self.symbols[symbol]) for symbol in (*kernel.arguments, *kernel.variables)]

    def declare_scratch(self, kernel: Kernel) -> list[str]:
        """Gives the lines for the shared buffers, which are the module's variables."""
        lines = []
        for buffer in kernel.buffers:
            array, pointer = (
                f"[{buffer.max_size} x {stored_as(buffer.dtype)}]",
                POINTERS[buffer.space],
            )
            if buffer.space is Space.REGISTER:
                self.symbols[buffer] = self.f.define(pointer, 0, f"alloca {array}, addrspace(5)")
            elif buffer.space is Space.SHARED:
                self.symbols[buffer] = Value(pointer, 0, name := f"@{buffer.name}.shared")
                kind = f"internal addrspace(3) global {array}"
                lines.append(f"{name} = {kind} poison, align {ALIGNMENT}\n")
        return lines

    def bind_ids(self, kernel: Kernel) -> None:
        for axes, name in ((kernel.grid, "workgroup"), (kernel.block, "workitem")):
            count = min(max(high(prod(extent for _, extent in axes)), 1), 2**31 - 1)
            call = f"call range(i32 0, {count}) i32 @llvm.amdgcn.{name}.id.x()"
            self.bind_axes(axes, self.f.define("i32", 0, call))

    # ---- Statements ----

    def statement(self, statement: Statement) -> None:
        if isinstance(statement, Barrier):
            self.barrier(statement)
        elif isinstance(statement, _STATEMENTS):
            super().statement(statement)
        else:
            raise CompilerError(f"an AMD GPU cannot run {type(statement).__name__}")

    def barrier(self, barrier: Barrier) -> None:
        """The instruction only waits for threads. The fences wait for their memory accesses."""
        only = ', !mmra !{!"amdgpu-synchronize-as", !"local"}'  # Global loads stay in flight.
        if any(buffer.space is Space.GLOBAL for buffer in barrier.buffers):
            only = ""
        self.f.do(f'fence syncscope("workgroup") release{only}')
        self.f.do("call void @llvm.amdgcn.s.barrier()")
        self.f.do(f'fence syncscope("workgroup") acquire{only}')

    def limits(self, loop: Loop) -> tuple[Value, Value]:
        element = "i32" if fits_32_bits(loop.start, loop.stop) else "i64"
        start, stop = super().limits(loop)
        return self.f.resize(start, element), self.f.resize(stop, element)

    def loop_hint(self, loop: Loop) -> str:
        is_unrolled = loop.var in self.unrolled and isinstance(loop.stop - loop.start, int)
        return ", !llvm.loop !2" if is_unrolled else ""

    # ---- Expressions ----

    def compute(self, node: Node) -> Value:
        f, value = self.f, self.value
        match node:
            case Unary(op) | Binary(op) if op in _IN_A_LIBRARY:  # LLVM would end the process.
                raise not_expanded(op, node.dtype)
            case Fma():
                return f.intrinsic("fma", *map(value, node.inputs))
            case Cast(x, dtype) if x.dtype is float16:
                return f.convert("fpext", f.convert("bitcast", value(x), "half"), element_of(dtype))
            case Negative() if node.shape:
                return self.vector_of([value(condition_at(node, i)) for i in range(lanes_of(node))])
            case WarpShuffle(x, lane):
                return self.warp_shuffle(value(x), x.dtype.bitsize, value(lane))
            case Ballot(condition):
                if self.warp != 32:
                    raise CompilerError(f"a ballot has 32 bits, and a wave {self.warp} threads")
                return self.call("i32", 0, "ballot.i32", value(condition))
            case Intrinsic(Special.LARGER):
                return f.intrinsic("maximumnum", *map(value, node.inputs))
            case Intrinsic(Special.ROUGH_EXP2, (x,)):
                return self.rough_exp2(value(x))
            case MatrixMultiply():
                return self.multiply(node)
        return super().compute(node)

    def rarely(self, node: Where) -> Value:
        for below in walk(node.yes):
            if isinstance(below, WarpShuffle | Ballot | MatrixMultiply):
                self.value(below)  # Before the branch, since the whole wave must take part.
        return super().rarely(node)

    def rough_exp2(self, x: Value) -> Value:
        if not x.lanes:
            return self.call("float", 0, "exp2.f32", x)
        return self.vector_of([self.rough_exp2(self.f.shuffle(x, x, (i,))) for i in range(x.lanes)])

    def warp_shuffle(self, x: Value, width: int, lane: Value) -> Value:
        """A permutation moves words, and names each lane by a byte's address."""
        f, address = self.f, self.f.binary("shl", lane, 2)

        def moved(bits: Value) -> Value:
            word = self.call("i32", 0, "ds.bpermute", address, f.resize(bits, "i32", False))
            return f.resize(word, bits.element, False)

        result = moved(bits := f.convert("bitcast", x, f"i{width}"))
        if width == 64:
            result = f.binary("or", result, f.binary("shl", moved(f.binary("lshr", bits, 32)), 32))
        return f.convert("bitcast", result, x.element)

    def multiply(self, node: MatrixMultiply) -> Value:
        f, dtype, instruction = self.f, node.a.dtype, node.instruction(self.matrix)
        shape = f"{node.m}x{node.n}x{node.k}"
        parts = (node.a, instruction.a), (node.b, instruction.b), (node.c, instruction.c)
        a, b, c = (
            f.spread(self.value(x), part.elements if part.elements > 1 else 0) for x, part in parts
        )
        if dtype is float16:  # The intrinsics for bfloat16 take bits.
            a, b = f.convert("bitcast", a, "half"), f.convert("bitcast", b, "half")
        if instruction.name == "mfma":  # The zeros turn off its ways of sharing between lanes.
            name = f"mfma.f32.{shape}{_MFMA_TYPES[dtype]}"
            return self.call("float", c.lanes, name, a, b, c, *["i32 0"] * 3)
        name = f"wmma.f32.{shape}.{'f16' if dtype is float16 else 'bf16'}.{c.suffix}.{a.suffix}"
        return self.call("float", c.lanes, name, a, b, c)
