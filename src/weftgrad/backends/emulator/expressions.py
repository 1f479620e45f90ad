"""Evaluates expressions for a group of threads: all those of some tasks, at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from weftgrad.backends.emulator import dots, warps
from weftgrad.backends.emulator.arithmetic import SPECIAL, cast, operation
from weftgrad.backends.emulator.buffers import Elements
from weftgrad.backends.emulator.faults import Fault, first, require_defined
from weftgrad.backends.emulator.fma import fma
from weftgrad.backends.emulator.indices import evaluate_index
from weftgrad.backends.emulator.values import (
    EVERYONE,
    NOBODY,
    Array,
    Value,
    as_words,
    choose,
    computed,
    constant,
    held_as,
    narrowed,
    spread,
    unless_defined,
)
from weftgrad.ir.dtype import float32, int64
from weftgrad.ir.expr import (
    TRUE,
    Binary,
    Bitcast,
    Cast,
    Const,
    Expr,
    Fma,
    IndexValue,
    Negative,
    Op,
    Unary,
    Where,
)
from weftgrad.ir.index import Index, Size, high, prod
from weftgrad.ir.kernel.asynchronous import Descriptor, LoadMatrices, TensorMap
from weftgrad.ir.kernel.dots import DOTS, WORD_BYTES, Dot, DotInstruction, Words
from weftgrad.ir.kernel.statements import (
    Ballot,
    Buffer,
    Intrinsic,
    Load,
    MatrixMultiply,
    Shuffle,
    Statement,
    WarpShuffle,
)
from weftgrad.ir.node import Node
from weftgrad.ir.target import Target


def lanes_of(node: Any) -> int:
    return high(prod(node.shape)) if node.shape else 1


class Expressions:
    """The interpreter's expression layer.

    A value is computed for inactive threads too, but they touch no memory and cause no fault.
    """

    def __init__(self, target: Target, threads: Array, buffers: dict[Buffer, Elements]) -> None:
        self.target, self.threads, self.buffers = target, threads, buffers
        self.values: dict[Node, Value] = {}  # Of variables, locals, and all evaluated nodes.
        self.active = EVERYONE
        self.statement: Statement | None = None
        self.reads: dict[tuple[Any, Buffer], int] = {}  # The mark of each statement's reads.

    def evaluate(self, nodes: Iterable[Node]) -> None:
        """Operands must come first."""
        for node in nodes:
            self.values[node] = _RULES.get(type(node), Expressions.index)(self, node)

    def size(self, x: Size) -> Value:
        return Value(x) if isinstance(x, int) else self.values[x]

    def defined(self, value: Value, what: str, where: Array | None = None) -> Any:
        """The data of a value that must be defined."""
        if value.marks is not None:
            where = self.active if where is None else where
            require_defined(value.marks, where, self.threads, f"decides {what}")
        return value.data

    def refuse(self, what: str) -> Fault:
        return Fault(what, *first(self.active, self.threads))

    # ---- Arithmetic ----

    def index(self, node: Index) -> Value:
        return evaluate_index(node, self.values)

    def const(self, node: Const) -> Value:
        return constant(node.value, node.dtype)

    def unary(self, node: Unary) -> Value:
        x = self.values[node.x]
        return computed(operation(node.op, node.x.dtype)(x.data), x)

    def binary(self, node: Binary) -> Value:
        a, b = self.values[node.a], self.values[node.b]
        result = computed(operation(node.op, node.a.dtype)(a.data, b.data), a, b)
        if result.marks is not None and node.op in (Op.AND, Op.OR):
            # `false & x` and `true | x` discard x, as a Where does.
            for x in (a, b):
                settles = (x.data if node.op is Op.AND else ~x.data) == 0
                result.marks = result.marks * ~(settles & (x.all_marks == 0))
        return result

    def fma(self, node: Fma) -> Value:
        a, b, c = self.values[node.a], self.values[node.b], self.values[node.c]
        operation(Op.ADD, node.dtype)  # Refuses the narrow floats.
        return computed(fma(a.data, b.data, c.data), a, b, c)

    def intrinsic(self, node: Intrinsic) -> Value:
        operands = [self.values[x] for x in node.operands]
        return computed(SPECIAL[node.kind](*(x.data for x in operands)), *operands)

    def where(self, node: Where) -> Value:
        condition = self.values[node.condition]
        chosen = choose(condition.data, self.values[node.yes], self.values[node.no])
        return _tainted_by(chosen, condition)

    def cast(self, node: Cast) -> Value:
        x = self.values[node.x]
        return computed(cast(x.data, node.x.dtype, node.dtype), x)

    def bitcast(self, node: Bitcast) -> Value:
        x = self.values[node.x]
        return Value(x.data.view(held_as(node.dtype)), x.marks)

    def index_value(self, node: IndexValue) -> Value:
        x = self.size(node.index)
        return computed(cast(x.array, int64, node.dtype), x)

    def negative(self, node: Negative) -> Value:
        x = self.size(node.index)
        return computed(x.array < 0, x)

    def shuffle(self, node: Shuffle) -> Value:
        a, b, lanes = self.values[node.a], self.values[node.b], lanes_of(node.a)

        def picked(x: Array, y: Array) -> Array:
            if max(node.picks) < lanes:
                return x.take(node.picks, axis=0) if len(x) > 1 else x
            shape = (lanes, *np.broadcast(x, y).shape[1:])
            return np.concatenate([spread(x, shape), spread(y, shape)]).take(node.picks, axis=0)

        if a.marks is None and b.marks is None:
            return Value(picked(a.data, b.data))
        return Value(picked(a.data, b.data), unless_defined(picked(a.all_marks, b.all_marks)))

    def instruction(self, name: str) -> DotInstruction:
        if DOTS[name.partition(".")[0]] not in self.target.dots:
            raise self.refuse(f"the target has no {name}. It has {list(self.target.dots)}")
        return DOTS[name]

    def words(self, node: Words) -> Value:
        return as_words(self.values[node.x], lanes_of(node.x))

    def dot(self, node: Dot) -> Value:
        if lanes_of(node) * WORD_BYTES != self.target.vector_bytes:
            raise self.refuse(f"{node.instruction} takes one register, not {lanes_of(node)} lanes")
        a, b, total = operands = [self.values[x] for x in node.inputs]
        bits = dots.dot(self.instruction(node.instruction), a.data, b.data, total.data.view("u4"))
        return computed(bits.view(held_as(node.dtype)), *operands)

    # ---- Memory ----

    def access(self, offset: Size, mask: Expr) -> tuple[Array, Array]:
        """The offsets of an access, and the lanes that make it."""
        on = self.active
        if mask is not TRUE:
            on = narrowed(on, self.defined(self.values[mask], "a mask"))
        offsets = self.size(offset)
        self.defined(offsets, "an address", on)
        return offsets.array, on

    def mark_for(self, buffer: Buffer) -> int:
        return self.reads.setdefault((self.statement, buffer), 2 * len(self.reads) + 2)

    def load(self, node: Load) -> Value:
        offsets, on = self.access(node.offset, node.mask)
        if on is NOBODY:
            return constant(0, node.dtype)
        return self.buffers[node.buffer].load(offsets, on, self.threads, self.mark_for(node.buffer))

    # ---- Warps ----

    def warp_shuffle(self, node: WarpShuffle) -> Value:
        if self.target.threads is None:
            raise self.refuse("the target has no warps")
        lane = self.defined(self.values[node.lane], "the lane of a warp shuffle")
        warp = self.target.threads.warp
        return warps.warp_shuffle(self.values[node.value], lane, self.active, self.threads, warp)

    def ballot(self, node: Ballot) -> Value:
        if self.target.threads is None or self.target.threads.warp != 32:
            raise self.refuse("the target has no warps of 32")
        return warps.ballot(self.values[node.condition], self.active, self.threads)

    def require_async_copies(self) -> None:
        if self.target.threads is None or not self.target.threads.has_async_copies:
            raise self.refuse("the target has no asynchronous copies, and does not load matrices")

    def load_matrices(self, node: LoadMatrices) -> Value:
        self.require_async_copies()
        rows, on = self.access(node.offset, TRUE)
        offsets = warps.matrix_elements(rows, node.is_transposed, on, self.threads)
        return self.buffers[node.buffer].load(offsets, on, self.threads, self.mark_for(node.buffer))

    def matrix_multiply(self, node: MatrixMultiply) -> Value:
        wanted = (node.m, node.n, node.k, node.a.dtype, node.warp)
        units = (u for u in self.target.matrix if (u.m, u.n, u.k, u.dtype, u.lanes) == wanted)
        if (unit := next(units, None)) is None or node.dtype is not float32:
            kind = f"{node.m}x{node.n}x{node.k} from {node.a.dtype.name} to {node.dtype.name}"
            lacking = f"the target has no matrix instruction {kind} on {node.warp} lanes"
            raise self.refuse(f"{lacking}. It has {list(self.target.matrix)}")
        given = [lanes_of(x) for x in (node.a, node.b, node.c)]
        taken = [fragment.elements for fragment in (unit.a, unit.b, unit.c)]
        if given not in (taken, [*taken[:2], 1]):
            raise self.refuse(f"{unit} takes {taken} elements from each lane, not {given}")
        a, b, c = self.values[node.a], self.values[node.b], self.values[node.c]
        return warps.multiply(unit, a, b, c, self.active, self.threads)


def _tainted_by(chosen: Value, condition: Value) -> Value:
    """What an undefined condition chooses is undefined, and counts as computed."""
    if condition.marks is None:
        return chosen
    doubt = computed(None, condition).all_marks
    return Value(chosen.data, np.where(doubt != 0, doubt, chosen.all_marks))


_RULES: dict[type[Node], Callable[[Expressions, Any], Value]] = {
    Const: Expressions.const,
    Unary: Expressions.unary,
    Binary: Expressions.binary,
    Fma: Expressions.fma,
    Where: Expressions.where,
    Cast: Expressions.cast,
    Bitcast: Expressions.bitcast,
    IndexValue: Expressions.index_value,
    Negative: Expressions.negative,
    Shuffle: Expressions.shuffle,
    Words: Expressions.words,
    Dot: Expressions.dot,
    Load: Expressions.load,
    WarpShuffle: Expressions.warp_shuffle,
    MatrixMultiply: Expressions.matrix_multiply,
    Intrinsic: Expressions.intrinsic,
    Ballot: Expressions.ballot,
    LoadMatrices: Expressions.load_matrices,
    **dict.fromkeys((Descriptor, TensorMap), lambda *_: Value(0)),  # Statements read their fields.
}
