"""Loads, stores and atomics for AMD GPUs. A vector's access is cut into runs, each one instruction.

Offsets are 32 bits wide where the buffer is small enough, so that all threads can share a base.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from weftgrad.codegen.render.lanes import at_lane, is_negative, runs
from weftgrad.codegen.render.llvm.cpu import Renderer
from weftgrad.codegen.render.llvm.expressions import lanes_of, stored_as
from weftgrad.codegen.render.llvm.text import Value, integer
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import bool_
from weftgrad.ir.expr import TRUE, Binary, Expr, Negative, Op, Unary
from weftgrad.ir.index import Size, low, terms_of
from weftgrad.ir.kernel.statements import Atomic, Buffer, Load, Shuffle, Space, Store

POINTERS = {
    Space.GLOBAL: "ptr addrspace(1)",
    Space.SHARED: "ptr addrspace(3)",
    Space.REGISTER: "ptr addrspace(5)",
}
# Without this promise, which holds for the card's own memory, a sum of floats would be a loop.
_OWN_MEMORY = "!amdgpu.no.fine.grained.memory !{}, !amdgpu.no.remote.memory !{}"


def condition_at(condition: Expr, lane: int) -> Expr:
    """One lane of it. Lanes that always agree give the same node, if indices decide them."""
    match condition:
        case _ if not condition.shape:
            return condition
        case Negative(index):
            return is_negative(at_lane(index, lane))
        case Unary(Op.NOT) | Binary(Op.AND | Op.OR):
            return condition.with_inputs(condition_at(x, lane) for x in condition.inputs)
    return Shuffle(condition, condition, (lane,))


class Accesses(Renderer):
    """The LLVM renderer with a GPU's address spaces and wide, aligned accesses."""

    def vector_of(self, scalars: Sequence[Value]) -> Value:
        element, lanes = scalars[0].element, len(scalars)
        vector = Value(element, lanes, "poison")
        for lane, x in enumerate(scalars):
            vector = self.f.define(element, lanes, f"insertelement {vector}, {x}, i32 {lane}")
        return vector

    def place(self, buffer: Buffer, offset: Size, mask: Expr = TRUE) -> Value:
        """A pointer to the element, or to the buffer's start if `mask` is false."""
        f, pointer, size = self.f, self.symbols[buffer], buffer.dtype.itemsize
        constant = terms_of(offset)[1]  # It can be part of the instruction.
        if mask is not TRUE or constant < 0 or low(offset) < constant:
            constant = 0
        element = "i32" if buffer.max_nbytes < 2**31 else "i64"
        step = f.binary("mul", f.resize(self.value(offset - constant), element), size)
        if mask is not TRUE:
            step = f.select(self.value(mask), step, integer(0, element))
        for by in (f.resize(step, "i64", signed=False), integer(constant * size)):
            pointer = f.define(pointer.element, 0, f"getelementptr inbounds i8, {pointer}, {by}")
        return pointer

    def runs(self, access: Load | Store, lanes: int) -> list[tuple[range, Size, Expr]]:
        """The lanes of each, its first offset and its mask."""
        numbers = range(max(lanes, 1))
        offsets = [at_lane(access.offset, lane) for lane in numbers]
        masks = [condition_at(access.mask, lane) for lane in numbers]
        found = runs(access.buffer, offsets, [self.value(mask).name for mask in masks])
        return [(numbers[run], offsets[run.start], masks[run.start]) for run in found]

    def load(self, node: Load) -> Value:
        """Masked lanes read the buffer's start. With no branches, all loads can be in flight."""
        f, buffer, element = self.f, node.buffer, stored_as(node.dtype)
        scalars: list[Value] = []
        for run, offset, mask in self.runs(node, lanes_of(node)):
            part = zero = Value(element, len(run) if len(run) > 1 else 0, "zeroinitializer")
            if len(run) <= buffer.max_size:  # Otherwise the mask is never true.
                pointer, width = self.place(buffer, offset, mask), len(run) * node.dtype.itemsize
                part = f.define(element, zero.lanes, f"load {zero.type}, {pointer}, align {width}")
                part = part if mask is TRUE else f.select(self.value(mask), part, zero)
            scalars += [f.shuffle(part, part, (i,)) for i in range(part.lanes)] or [part]
        result = self.vector_of(scalars) if node.shape else scalars[0]
        return f.binary("icmp ne", result, 0) if node.dtype is bool_ else result

    def store(self, store: Store) -> None:
        f, buffer, lanes = self.f, store.buffer, lanes_of(store.offset)
        value = f.spread(self.value(store.value), lanes)
        if buffer.dtype is bool_:
            value = f.resize(value, stored_as(bool_), signed=False)
        # Listed first, since an offset may be read from the very buffer that is being written.
        writes = [(run, self.place(buffer, at), mask) for run, at, mask in self.runs(store, lanes)]
        for mask, group in itertools.groupby(writes, lambda write: write[2]):
            then, after = f.fresh("store"), f.fresh("after")
            if mask is not TRUE:
                f.do(f"br {self.value(mask)}, label %{then}, label %{after}")
                f.start(then)
            for run, pointer, _ in group:
                part = f.shuffle(value, value, tuple(run)) if lanes else value
                f.do(f"store {part}, {pointer}, align {len(run) * buffer.dtype.itemsize}")
            if mask is not TRUE:
                f.do(f"br label %{after}")
                f.start(after)

    def atomic(self, atomic: Atomic) -> None:
        op, buffer, dtype = atomic.op, atomic.buffer, atomic.buffer.dtype
        if dtype.bitsize < 32:
            raise CompilerError(f"a GPU has no atomic {op} of {dtype}")
        if buffer.space is Space.REGISTER:
            combined = Binary(op, Load(buffer, atomic.offset), atomic.value)
            self.store(Store(buffer, atomic.offset, combined))
            return
        x, pointer = self.value(atomic.value), self.place(buffer, atomic.offset)
        order = f'syncscope("{"agent" if buffer.space is Space.GLOBAL else "workgroup"}") monotonic'
        self.combine_into(pointer, atomic, x, order, f", {_OWN_MEMORY}")
