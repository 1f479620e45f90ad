"""Takes a lowered kernel and gives a function in a language of the C family, for a GPU.

Its parameters are the buffers' addresses and then the variables, 64 bits each, and then any tensor
maps. It is launched over one axis of tasks and one of threads, with the shared memory that
`shared_layout` asks for.
"""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.codegen.render.braces import index_dtype, lanes_of
from weftgrad.codegen.render.c.arithmetic import (
    from_bits,
    literal,
    operation,
    stored_as,
    to_bits,
    type_of,
)
from weftgrad.codegen.render.c.asynchronous import Asynchronous
from weftgrad.codegen.render.c.dialects import Dialect
from weftgrad.codegen.render.entry import block_size, entry_of, register_indices
from weftgrad.errors import CompilerError
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.dtype import UNSIGNED
from weftgrad.ir.expr import Op
from weftgrad.ir.index import Size, Var, counter, prod
from weftgrad.ir.kernel.asynchronous import (
    TILE_ALIGNMENT,
    GroupMultiply,
    maps_of,
    roles_of,
    shared_layout,
)
from weftgrad.ir.kernel.statements import (
    Assign,
    Atomic,
    Barrier,
    Break,
    Buffer,
    If,
    Kernel,
    Local,
    Loop,
    Space,
    Statement,
    Store,
    Switch,
    While,
)
from weftgrad.ir.node import Node, find


def render(kernel: Kernel, dialect: Dialect) -> str:
    """The function alone. It compiles after `dialect.prelude`, which several may share."""
    return Renderer(dialect, register_indices(kernel)).function(kernel)


class Renderer(Asynchronous):
    """Writes one kernel as a C function: its parameters, statements and control flow."""

    def __init__(self, dialect: Dialect, unrolled: set[Node]) -> None:
        super().__init__(dialect)
        self.unrolled = unrolled

    def function(self, kernel: Kernel) -> str:
        parameters = ", ".join(self.bind_arguments(kernel))
        self.declare_shared(kernel)
        self.declare_registers(kernel)
        self.bind_axes("task", kernel.grid)
        self.bind_axes("thread", kernel.block)
        name, threads = entry_of(kernel), str(block_size(kernel))
        if roles_of(kernel):
            threads += ", 1"  # One task to a core, which fixes the registers that the roles share.
            # After a warp shuffle, the compiler knows that a whole warp has the same addresses.
            (warp, _), _ = kernel.block
            self.bind(warp, f"warp_shuffle({self.index(warp)}, 0)")
        self.block(kernel.body)
        heading = self.dialect.heading.format(name=name, threads=threads, parameters=parameters)
        return "\n".join([*self.helpers.values(), f"{heading} {{", *self.lines, "}", ""])

    def bind_arguments(self, kernel: Kernel) -> list[str]:
        """Gives the parameters. No pointer is `restrict`, since an update may be in place."""
        parameters = []
        for buffer in kernel.arguments:
            self.symbols[buffer] = [name := self.fresh(buffer.name)]
            parameters.append(f"{self.parameter_type(buffer)} {name}")
        for var in kernel.variables:
            parameters.append(f"i64 {(name := self.fresh(var.name))}")
            self.bind(var, name)
        for tensor in maps_of(kernel):
            self.symbols[tensor] = [name := self.fresh("map")]
            parameters.append(f"const __grid_constant__ TensorMap {name}")
        return parameters

    def parameter_type(self, buffer: Buffer) -> str:
        return self.pointer(buffer, stored_as(buffer.dtype))

    def bind(self, var: Var, text: str) -> None:
        self.symbols[var] = [self.define(type_of(index_dtype(var)), text, var.name)]

    def declare_shared(self, kernel: Kernel) -> None:
        base = "shared_memory()"
        if roles := roles_of(kernel):
            base = self.define("u8*", f"{base} + -shared_address({base}) % {TILE_ALIGNMENT}")
            taken = [x for product in find(GroupMultiply, roles) for x in (product.sums, product.a)]
            self.arrays = {x: self.fresh(x.name) for x in taken if isinstance(x, Local)}
        for buffer, offset in shared_layout(kernel)[0].items():
            pointer = self.pointer(buffer, stored_as(buffer.dtype))
            start = f"({pointer})({base} + {offset})"
            self.symbols[buffer] = [self.define(pointer, start, buffer.name)]

    def declare_registers(self, kernel: Kernel) -> None:
        for buffer in kernel.buffers:
            if buffer.space is Space.REGISTER:
                self.symbols[buffer] = [name := self.fresh(buffer.name)]
                self.write(f"{stored_as(buffer.dtype)} {name}[{max(buffer.max_size, 1)}] = {{0}};")

    def bind_axes(self, kind: str, axes: Sequence[tuple[Var, Size]]) -> None:
        extents = [extent for _, extent in axes]
        position = counter(f"{kind} number", 0, prod(extents))
        self.bind(position, f"{kind}_index()")
        for (var, _), place in zip(axes, unflatten(position, extents), strict=True):
            self.bind(var, self.index(place))

    def statement(self, statement: Statement) -> None:
        match statement:
            case Assign():
                self.assign(statement)
            case Store():
                self.store(statement)
            case Atomic():
                self.atomic(statement)
            case Barrier():
                self.write("barrier();")
            case Loop():
                self.loop(statement)
            case While(condition, body):
                self.known.overwrite(statement.writes)
                with self.braces("while (true)"):
                    self.write(f"if (!{self.scalar(condition)}) break;")
                    self.block(body)
            case Break():
                self.write("break;")
            case If(condition, yes, no):
                self.branches([(self.scalar(condition), yes)], no)
            case Switch(value, cases, default):  # C's own would catch a `break`.
                subject = self.scalar(value)
                tests = [(f"{subject} == {literal(n, value.dtype)}", body) for n, body in cases]
                self.branches(tests, default)
            case _:
                self.asynchronous(statement)

    def assign(self, assign: Assign) -> None:
        local = assign.local
        kind, parts = type_of(local.dtype), self.value(assign.value, lanes_of(local))
        if self.is_packed(local):
            kind, parts = "u32", self.words(assign.value, lanes_of(local))
        if local not in self.symbols and (array := self.arrays.get(local)):
            self.write(f"{kind} {array}[] = {{{', '.join(parts)}}};")
            self.symbols[local] = [f"{array}[{i}]" for i in range(len(parts))]
            return
        if local not in self.symbols:
            self.symbols[local] = [self.define(kind, part, local.name) for part in parts]
            return
        for name, part in zip(self.symbols[local], parts, strict=True):
            self.write(f"{name} = {part};")

    def store(self, store: Store) -> None:
        lanes = lanes_of(store.offset)
        values = self.value(store.value, lanes)
        # Listed first, since an offset may be read from the very buffer that is being written.
        accesses = list(self.accesses(store.buffer, store.offset, store.mask, lanes))
        for run, mask, place, kind in accesses:
            value = values[run.start]
            if kind is not None:
                value = self.define(kind, self.wide(kind, self.words(store.value, lanes, run)))
            self.write(f"if ({mask}) " * (mask != "true") + f"{place} = {value};")

    def atomic(self, atomic: Atomic) -> None:
        op, buffer, dtype = atomic.op, atomic.buffer, atomic.buffer.dtype
        if dtype.bitsize < 32:
            raise CompilerError(f"a GPU has no atomic {op} of {dtype}")
        x, place = self.scalar(atomic.value), self.element(buffer, atomic.offset)
        bits = type_of(UNSIGNED[dtype.bitsize])
        as_bits = f"({self.pointer(buffer, bits)})&{place}"
        if buffer.space is Space.REGISTER:
            self.write(f"{place} = {operation(op, dtype, place, x)};")
        elif op in ((Op.ADD,) if dtype.is_float else (Op.MAX, Op.MIN)):
            self.write(f"atomic_{op}(&{place}, {x});")
        elif dtype.is_int and op is not Op.MUL:  # These are the same with and without a sign.
            self.write(f"atomic_{op}({as_bits}, {to_bits(x, dtype)});")
        else:
            self.swap_until_done(atomic, x, f"compare_and_swap({as_bits}", to_bits(place, dtype))

    def swap_until_done(self, atomic: Atomic, x: str, swap: str, guess: str) -> None:
        """A compare-and-swap loop, on bits since NaN != NaN. `swap` is a call up to its address."""
        op, dtype = atomic.op, atomic.buffer.dtype
        bits = type_of(UNSIGNED[dtype.bitsize])
        seen = self.define(bits, guess)
        with self.braces("while (true)"):
            expected = self.define(bits, seen)
            old = self.define(type_of(dtype), from_bits(seen, dtype))
            new = to_bits(self.define(type_of(dtype), operation(op, dtype, old, x)), dtype)
            self.write(f"{seen} = {swap}, {expected}, {new});")
            self.write(f"if ({seen} == {expected}) break;")

    def loop(self, loop: Loop) -> None:
        start, stop, name = self.index(loop.start), self.index(loop.stop), self.fresh(loop.var.name)
        kind = type_of(index_dtype(loop.start, loop.stop, loop.var))
        self.known.overwrite(loop.writes)
        if loop.var in self.unrolled and isinstance(loop.stop - loop.start, int):
            self.write("#pragma unroll")
        elif self.arrays:  # A loop around wgmma is long already, and short of registers.
            self.write("#pragma unroll 1")
        with self.braces(f"for ({kind} {name} = {start}; {name} < {stop}; {name}++)"):
            self.symbols[loop.var], self.depth[loop.var] = [name], self.indent
            self.block(loop.body)
