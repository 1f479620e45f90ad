"""Takes a lowered kernel and gives a WGSL compute shader, over one axis of tasks and of threads.

Binding 0 is `launch`, whose words are a zero, a number for the kernel, where each argument starts
in its binding, and both halves of each variable. The arguments' bindings follow. All are writable,
since WebGPU does not let one buffer be bound both read-only and writable, and an arena holds both
kinds of argument. With `Dialect.caps_loops`, a last binding is the word `cut_short`.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from weftgrad.codegen.render.braces import index_dtype, lanes_of
from weftgrad.codegen.render.entry import block_size
from weftgrad.codegen.render.lanes import at_lane, runs
from weftgrad.codegen.render.wgsl.arithmetic import cast, literal, operation, to_words
from weftgrad.codegen.render.wgsl.expressions import Expressions
from weftgrad.codegen.render.wgsl.indices import computed
from weftgrad.codegen.render.wgsl.library import needed_by
from weftgrad.codegen.render.wgsl.uniformity import check_warp_shuffles
from weftgrad.errors import CompilerError, DeviceError
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.dtype import int64, uint32
from weftgrad.ir.expr import TRUE, Fma, Op
from weftgrad.ir.index import Size, Var, counter, prod
from weftgrad.ir.kernel.statements import (
    Assign,
    Atomic,
    Barrier,
    Break,
    Buffer,
    If,
    Kernel,
    Loop,
    Space,
    Statement,
    Store,
    Switch,
    WarpShuffle,
    While,
)
from weftgrad.ir.node import find

_ATOMICS = {Op.ADD: "Add", Op.AND: "And", Op.OR: "Or", Op.XOR: "Xor"}
_UNSIGNED_ATOMICS = _ATOMICS | {Op.MAX: "Max", Op.MIN: "Min"}
_WIDEST_VECTOR = 16  # Threads that lavapipe runs as one.
# Past the driver's cap, every loop ends after one trip. So does this, which should take two.
_LAST_LOOP = """\
  var trips = launch.zero;
  while (trips < 2u) { trips++; }
  if (trips < 2u && cut_short == 0u) { cut_short = launch.kernel; }"""


@dataclass(frozen=True)
class Dialect:
    """What an adapter has, as far as the shader's text depends on it."""

    warp: int
    has_int64: bool
    has_float64: bool
    caps_loops: bool  # The driver gives each thread only so many loop trips, silently.


def render(kernel: Kernel, bindings: Sequence[int], dialect: Dialect) -> str:
    """`bindings` has each argument's, counted from 0. Several that are only read may share one."""
    check_warp_shuffles(kernel)
    renderer, threads = _Renderer(dialect.warp), block_size(kernel)
    if dialect.caps_loops and threads % _WIDEST_VECTOR:
        # That driver fills its last vector with threads that read zeros, and loops for them too.
        renderer.is_idle = f"thread >= {threads}u + launch.zero"
    declarations = renderer.declare(kernel, bindings)
    if find(WarpShuffle, kernel):
        declarations.append(f"var<workgroup> exchanged: array<u32, {threads}>;")
    renderer.bind_axes("task.x", kernel.grid)
    renderer.bind_axes("thread", kernel.block)
    renderer.block(kernel.body)
    if dialect.caps_loops:
        place = f"@group(0) @binding({len(set(bindings)) + 1})"
        declarations.append(f"{place} var<storage, read_write> cut_short: u32;")
        renderer.lines.append(_LAST_LOOP)
    body = "\n".join(renderer.lines)
    library = needed_by(body, dialect.has_int64)
    if not dialect.has_float64 and any("f64" in name for name in library):
        raise DeviceError(f"{kernel.name} needs float64, which this WebGPU adapter does not have")
    heading = (
        f"@compute @workgroup_size({threads})\n"
        "fn main(@builtin(workgroup_id) task: vec3u, @builtin(local_invocation_index) thread: u32)"
    )
    return "\n".join([*declarations, *library.values(), f"{heading} {{", body, "}", ""])


class _Renderer(Expressions):
    """Writes one kernel as a shader: its bindings, statements and control flow."""

    is_idle = ""  # A condition for threads that must leave any loop at once.

    def declare(self, kernel: Kernel, bindings: Sequence[int]) -> list[str]:
        """Gives the lines that come before the function."""
        # Two threads may write to different parts of one word.
        self.atomic = {b for b in kernel.buffers if self.is_packed(b) and b in kernel.writes}
        self.atomic |= {a.buffer for a in find(Atomic, kernel)}
        self.atomic -= {b for b in kernel.buffers if b.space is Space.REGISTER}
        fields, lines = ["zero", "kernel"], []
        for number, (buffer, binding) in enumerate(zip(kernel.arguments, bindings, strict=True)):
            fields.append(start := f"start{number}")
            self.arrays[buffer] = f"memory{binding}[launch.{start} + {{}}]"
            lines.append(
                f"@group(0) @binding({binding + 1}) "
                f"var<storage, read_write> memory{binding}: array<{self.word_of(buffer)}>;"
            )
        for number, var in enumerate(kernel.variables):
            fields += [below := f"low{number}", above := f"high{number}"]
            both = f"wide(launch.{below}, launch.{above})"
            self.symbols[var] = [
                self.define(both if index_dtype(var) is int64 else f"launch.{below}")
            ]
        for buffer in (b for b in kernel.buffers if b.space is not Space.GLOBAL):
            words = -(-buffer.max_nbytes // 4) if self.is_packed(buffer) else buffer.max_size
            words = max(words, buffer.max_nbytes // 4, 1)
            array = f"{(name := self.fresh())}: array<{self.word_of(buffer)}, {words}>;"
            self.arrays[buffer] = f"{name}[{{}}]"
            if buffer.space is Space.SHARED:
                lines.append(f"var<workgroup> {array}")
            else:
                self.write(f"var {array}")
        return [
            f"struct Launch {{ {', '.join(f'{field}: u32' for field in fields)} }}",
            "@group(0) @binding(0) var<uniform> launch: Launch;",
            *dict.fromkeys(lines),
        ]

    def word_of(self, buffer: Buffer) -> str:
        return "atomic<u32>" if buffer in self.atomic else "u32"

    def bind_axes(self, number: str, axes: Sequence[tuple[Var, Size]]) -> None:
        extents = [extent for _, extent in axes]
        position = counter(f"{number} number", 0, prod(extents))
        self.symbols[position] = [cast(number, uint32, index_dtype(position))]
        for (var, _), place in zip(axes, unflatten(position, extents), strict=True):
            self.symbols[var] = self.value(computed(place, index_dtype(var)))

    def statement(self, statement: Statement) -> None:
        match statement:
            case Assign(local, Fma(a, b, total)) if total is local:
                # A term of a sum may be rounded once or twice, so it needs only the instruction.
                lanes, bits = lanes_of(local), local.dtype.bitsize
                factors = self.value(a, lanes), self.value(b, lanes)
                for name, x, y in zip(self.symbols[local], *factors, strict=True):
                    self.write(f"{name} = accumulate_f{bits}({x}, {y}, {name});")
            case Assign(local, value) if local in self.symbols:
                values = self.value(value, lanes_of(local))
                for name, x in zip(self.symbols[local], values, strict=True):
                    self.write(f"{name} = {x};")
            case Assign(local, value):
                values = self.value(value, lanes_of(local))
                self.symbols[local] = [self.define(x, "var") for x in values]
            case Store():
                self.store(statement)
            case Atomic():
                self.combine(statement)
            case Barrier(buffers):
                if any(buffer.space is Space.GLOBAL for buffer in buffers):
                    self.write("storageBarrier();")
                self.write("workgroupBarrier();")
            case Loop():
                self.loop(statement)
            case While(condition, body):
                self.known.overwrite(statement.writes)
                with self.braces("loop"):
                    if self.is_idle:
                        self.write(f"if ({self.is_idle}) {{ break; }}")
                    self.write(f"if (!{self.scalar(condition)}) {{ break; }}")
                    self.block(body)
            case Break():
                self.write("break;")
            case If(condition, yes, no):
                self.branches([(self.scalar(condition), yes)], no)
            case Switch(value, cases, default):  # WGSL's own would catch a `break`.
                self.branches([(self.scalar(value.eq(n)), body) for n, body in cases], default)
            case _:
                raise CompilerError(f"WGSL has no {type(statement).__name__}")

    def store(self, store: Store) -> None:
        buffer, lanes = store.buffer, lanes_of(store.offset)
        values, masks = self.value(store.value, lanes), self.value(store.mask, lanes)
        offsets, size = [at_lane(store.offset, i) for i in range(lanes)], buffer.dtype.itemsize
        # Listed first, since an offset may be read from the very buffer that is being written.
        writes = []
        for run in runs(buffer, offsets, masks):
            fills_words = self.is_packed(buffer) and run.stop - run.start > 1
            count = 4 // size if fills_words else 1
            for i in range(run.start, run.stop, count):
                writes.append((masks[i], self.writing(buffer, offsets[i], values[i : i + count])))
        for mask, lines in writes:
            with nullcontext() if store.mask is TRUE else self.braces(f"if ({mask})"):
                for line in lines:
                    self.write(line)

    def writing(self, buffer: Buffer, offset: Size, values: list[str]) -> list[str]:
        """The lines that store one element, or as many as fill a word."""
        places, bits = self.words_at(buffer, offset), 8 * buffer.dtype.itemsize
        words = [word for x in values for word in to_words(x, buffer.dtype)]
        if len(values) > 1:
            words = [" | ".join(f"({word} << {i * bits}u)" for i, word in enumerate(words))]
        elif self.is_packed(buffer):
            shift = self.shift_at(buffer, offset)
            return [
                f"atomicAnd(&{places[0]}, ~({2**bits - 1:#x}u << {shift}));",
                f"atomicOr(&{places[0]}, {words[0]} << {shift});",
            ]
        form = "atomicStore(&{}, {});" if buffer in self.atomic else "{} = {};"
        return list(map(form.format, places, words))

    def combine(self, atomic: Atomic) -> None:
        op, dtype = atomic.op, atomic.buffer.dtype
        if dtype.bitsize != 32:
            raise CompilerError(f"WGSL has no atomic {op} of {dtype}")
        x, (place,) = self.scalar(atomic.value), self.words_at(atomic.buffer, atomic.offset)
        instructions = {"uint": _UNSIGNED_ATOMICS, "int": _ATOMICS}.get(dtype.kind, {})
        if atomic.buffer.space is Space.REGISTER:
            self.write(f"{place} = {operation(op, dtype, place, x)};")
        elif op in instructions:
            self.write(f"atomic{instructions[op]}(&{place}, {x});")
        else:
            seen = self.define(f"atomicLoad(&{place})", "var")
            with self.braces("loop"):
                new = self.define(operation(op, dtype, seen, x))
                swap = self.define(f"atomicCompareExchangeWeak(&{place}, {seen}, {new})")
                self.write(f"if ({swap}.exchanged) {{ break; }}")
                self.write(f"{seen} = {swap}.old_value;")

    def loop(self, loop: Loop) -> None:
        dtype, name = index_dtype(loop.start, loop.stop, loop.var), self.fresh()
        start, stop = (self.scalar(computed(x, dtype)) for x in (loop.start, loop.stop))
        goes_on = operation(Op.LT, dtype, name, stop)
        following = operation(Op.ADD, dtype, name, literal(1, dtype))
        self.known.overwrite(loop.writes)
        with self.braces(f"for (var {name} = {start}; {goes_on}; {name} = {following})"):
            self.symbols[loop.var] = [self.define(cast(name, dtype, index_dtype(loop.var)))]
            self.block(loop.body)
