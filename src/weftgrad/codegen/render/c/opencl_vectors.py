"""OpenCL C for a device that is a CPU: a task is one work-item, which computes with vector types.

A value is still a name for each lane, such as `t3.s0`. Where an operation has a form for whole
vectors it is used, and all others go lane by lane, as on a GPU.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from weftgrad.codegen.render.braces import Lanes, lanes_of
from weftgrad.codegen.render.c.arithmetic import operation, stored_as
from weftgrad.codegen.render.c.opencl import OpenCL
from weftgrad.codegen.render.lanes import at_lane
from weftgrad.ir.dtype import DType, bool_, float16, float32, int32, uint32
from weftgrad.ir.expr import Binary, Bitcast, Cast, Const, Expr, Fma, Op, Unary, Where, common_shape
from weftgrad.ir.index import Lane, Size
from weftgrad.ir.kernel.asynchronous import shared_layout
from weftgrad.ir.kernel.statements import Assign, Buffer, Kernel, Load, Local, Shuffle, Store
from weftgrad.ir.target import Target

WIDTHS = (2, 4, 8, 16)
_NAMES = {"8": "char", "16": "short", "32": "int", "64": "long"}
_COMPARISONS = (Op.LT, Op.LE, Op.EQ, Op.NE)
_LIKE_SCALARS = (Op.AND, Op.OR, Op.XOR, Op.MAX, Op.MIN)  # Of integers, which these cannot overflow.
_WRAPPING = (Op.ADD, Op.SUB, Op.MUL)


def render(kernel: Kernel, target: Target, spills: bool) -> str:
    """With offsets. If it `spills`, its scratch is not local memory but a last parameter.

    That has a part for each work-group of a launch, and the global offset tells the first task.
    """
    return Vectors(kernel, target, spills).program()


def vector_type(dtype: DType, lanes: int) -> str:
    """A vector of bools has an int for each, which is 0 or -1."""
    if dtype is bool_:
        return f"int{lanes}"
    kind = stored_as(dtype)
    if kind[0] == "f":
        return f"{'float' if dtype is float32 else 'double'}{lanes}"
    return f"{'u' * (kind[0] == 'u')}{_NAMES[kind[1:]]}{lanes}"


class Vectors(OpenCL):
    """The OpenCL renderer with vector types, such as `float8`, in place of scalarised lanes."""

    def __init__(self, kernel: Kernel, target: Target, spills: bool) -> None:
        super().__init__(kernel, target, offsets=True)
        self.spills = spills
        self.vectors: dict[tuple[str, ...], str] = {}  # The one that has just these lanes.
        if spills:
            self.helpers["tasks"] = "#undef task_index\n#define task_index() get_global_id(0)"

    def bind_arguments(self, kernel: Kernel) -> list[str]:
        return super().bind_arguments(kernel) + ["__global u8* scratch"] * self.spills

    def declare_shared(self, kernel: Kernel) -> None:
        if not self.spills:
            return super().declare_shared(kernel)
        offsets, size = shared_layout(kernel)
        for buffer, offset in offsets.items():
            pointer = f"__global {stored_as(buffer.dtype)}*"
            start = f"({pointer})(scratch + get_group_id(0) * {size + -size % 64} + {offset})"
            self.symbols[buffer] = [self.define(pointer, start, buffer.name)]

    # ---- Between lanes and vectors ----

    def define_vector(self, dtype: DType, lanes: int, text: str, hint: str = "") -> Lanes:
        name = self.define(vector_type(dtype, lanes), text, hint)
        parts = [
            f"({name}.s{i:x} != 0)" if dtype is bool_ else f"{name}.s{i:x}" for i in range(lanes)
        ]
        self.vectors[tuple(parts)] = name
        return parts

    def joined(self, parts: Sequence[str], dtype: DType) -> str:
        if name := self.vectors.get(tuple(parts)):
            return name
        distinct = parts if len(set(parts)) > 1 else parts[:1]
        texts = [f"-(i32){x}" if dtype is bool_ else x for x in distinct]
        return f"({self.wide(vector_type(dtype, len(parts)), texts)})"

    def vector(self, node: Expr, lanes: int) -> str:
        return self.joined(self.value(node, lanes), node.dtype)

    # ---- Values ----

    def compute(self, node: Expr) -> Lanes:
        if (lanes := lanes_of(node)) in WIDTHS and (text := self.whole(node, lanes)):
            return self.define_vector(node.dtype, lanes, text)
        return super().compute(node)

    def whole(self, node: Expr, lanes: int) -> str | None:
        kind = vector_type(node.dtype, lanes)
        match node:
            case Unary(op, x) | Binary(op, x):
                return self.arithmetic(node, op, x.dtype, lanes)
            case Fma():
                return f"fma({', '.join(self.vector(x, lanes) for x in node.inputs)})"
            case Where(condition, yes, no) if not node.rare:
                mask = self.vector(condition, lanes)
                if node.dtype is not bool_ and node.dtype.bitsize != 32:
                    mask = f"convert_{_NAMES[str(8 * node.dtype.itemsize)]}{lanes}({mask})"
                return f"{mask} ? {self.vector(yes, lanes)} : {self.vector(no, lanes)}"
            case Bitcast(x, dtype) if bool_ not in (dtype, x.dtype):
                return f"as_{kind}({self.vector(x, lanes)})"
            case Cast(x, dtype) if x.dtype.is_int and (dtype.is_int or dtype is float32):
                return f"convert_{kind}({self.vector(x, lanes)})"
            case Cast(x, dtype) if (x.dtype, dtype) == (float16, float32):
                bits = self.define(vector_type(float16, lanes), self.vector(x, lanes))
                return f"vload_half{lanes}(0, (const half*)&{bits})"
            case Shuffle(a, b, picks):
                both = self.value(a) + self.value(b)
                return self.joined([both[pick] for pick in picks], node.dtype)
        return None

    def arithmetic(self, node: Expr, op: Op, dtype: DType, lanes: int) -> str | None:
        def operands() -> list[str]:
            return [self.vector(x, lanes) for x in node.inputs]

        if op in _COMPARISONS and dtype is not bool_:
            return f"convert_int{lanes}({operation(op, dtype, *operands())})"
        if dtype is bool_:
            is_logic = op in (Op.AND, Op.OR, Op.XOR, Op.NOT)
            return operation(op, dtype, *operands()) if is_logic else None
        if dtype.is_float or op in _LIKE_SCALARS:
            return operation(op, dtype, *operands())
        if dtype not in (int32, uint32):
            return None
        unsigned, count = f"as_uint{lanes}({{}})".format, node.inputs[-1]
        if op in _WRAPPING:
            text = operation(op, uint32, *map(unsigned, operands()))
        elif op in (Op.SHL, Op.SHR) and isinstance(count, Const) and 0 <= count.value < 32:
            x = operands()[0]
            text = f"{unsigned(x)} << {count.value}" if op is Op.SHL else f"{x} >> {count.value}"
        else:
            return None
        return f"as_{vector_type(dtype, lanes)}({text})"

    def is_packed(self, local: Local) -> bool:
        return False

    def assign(self, assign: Assign) -> None:
        local, lanes = assign.local, lanes_of(assign.local)
        if lanes not in WIDTHS:
            return super().assign(assign)
        text = self.vector(assign.value, lanes)
        if local in self.symbols:
            self.write(f"{self.vectors[tuple(self.symbols[local])]} = {text};")
        else:
            self.symbols[local] = self.define_vector(local.dtype, lanes, text, local.name)

    # ---- Memory. Nothing is known to be aligned, which `vload` and `vstore` allow. ----

    def runs(self, buffer: Buffer, offsets: Sequence[Size], masks: Lanes) -> Iterator[slice]:
        return (slice(lane, lane + 1) for lane in range(len(offsets)))

    def load(self, node: Load) -> Lanes:
        if not _is_dense(node):
            return super().load(node)
        values = []
        for _, start, masks in self.pieces(node):
            text = f"vload{len(masks)}(0, {start})" if masks[1:] else f"*({start})"
            if set(masks) != {"true"}:
                some = [f"{mask} ? ({start})[{i}] : 0" for i, mask in enumerate(masks)]
                # A bare 0 is an int, which OpenCL will not turn into a vector of narrower type.
                zero = f"({stored_as(node.dtype)})0"
                others = self.joined(some, node.dtype) if len(set(masks)) > 1 else zero
                text = f"{self.all_of(masks)} ? {text} : {others}"
            if masks[1:]:
                values += self.define_vector(node.dtype, len(masks), text)
            else:
                values += self.define_lanes(node.dtype, [text])
        return values

    def store(self, store: Store) -> None:
        if not _is_dense(store):
            return super().store(store)
        values = self.value(store.value, lanes_of(store.offset))
        for run, start, masks in self.pieces(store):
            each = [
                f"if ({mask}) ({start})[{i}] = {values[run][i]};" for i, mask in enumerate(masks)
            ]
            if not masks[1:]:
                self.write(*each)
                continue
            vector = self.joined(values[run], store.buffer.dtype)
            condition = self.all_of(masks) if set(masks) != {"true"} else ""
            self.call(f"vstore{len(masks)}", vector, 0, start, condition=condition)
            if len(set(masks)) > 1:
                with self.braces("else"):
                    for line in each:
                        self.write(line)

    def pieces(self, access: Load | Store) -> Iterator[tuple[slice, str, Lanes]]:
        """Cuts a dense access into vectors. For each: its lanes, its address and its masks."""
        first, lanes = 0, lanes_of(access.offset)
        masks, start = self.value(access.mask, lanes), self.index(at_lane(access.offset, 0))
        while first < lanes:
            run = slice(first, first + max(n for n in (1, *WIDTHS) if first + n <= lanes))
            address = f"{self.symbols[access.buffer][0]} + {start}" + f" + {first}" * (first > 0)
            yield run, address, masks[run]
            first = run.stop

    def all_of(self, masks: Lanes) -> str:
        name = self.vectors.get(tuple(masks))
        return f"all({name})" if name else f"({' & '.join(dict.fromkeys(masks))})"


def _is_dense(access: Load | Store) -> bool:
    if access.buffer.dtype is bool_ or not common_shape(access.offset):
        return False
    return not common_shape(access.offset - Lane(lanes_of(access.offset)))
