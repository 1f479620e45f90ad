"""Kernel IR expressions as WGSL. A vector becomes one scalar for each lane.

Each expression gets a `let` of its own, which is reused for as long as it holds. Constants do too:
WGSL would work out arithmetic on literals itself, and call it an error if that overflows.
"""

from __future__ import annotations

from collections.abc import Callable

from weftgrad.codegen.render.braces import Lanes, Writer, index_dtype, is_branch, lanes_of
from weftgrad.codegen.render.lanes import at_lane, is_negative
from weftgrad.codegen.render.wgsl.arithmetic import cast, from_words, literal, operation, to_words
from weftgrad.codegen.render.wgsl.indices import computed
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import uint32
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
    Unary,
    Where,
)
from weftgrad.ir.index import Size, Var
from weftgrad.ir.kernel.statements import (
    Buffer,
    Intrinsic,
    Load,
    Local,
    Shuffle,
    Space,
    WarpShuffle,
)


class Expressions(Writer):
    """The WGSL renderer's first layer: values and loads."""

    def __init__(self, warp: int) -> None:
        super().__init__()
        self.warp = warp
        self.arrays: dict[Buffer, str] = {}  # Each with `{}` in place of a word's number.
        self.atomic: set[Buffer] = set()

    # ---- Text ----

    def fresh(self) -> str:
        return f"t{next(self._numbers)}"

    def define(self, text: str, keyword: str = "let") -> str:
        self.write(f"{keyword} {(name := self.fresh())} = {text};")
        return name

    # ---- Values ----

    def each_lane(self, node: Expr, text: Callable[..., str]) -> Lanes:
        """Lanes that compute the same share a name, and so does an operand that stays as it is."""
        operands = [self.value(x, lanes_of(node)) for x in node.inputs]
        texts = list(map(text, *operands))
        names = {x: x if x.isidentifier() else self.define(x) for x in dict.fromkeys(texts)}
        return [names[x] for x in texts]

    def compute(self, node: Expr) -> Lanes:
        lanes = range(lanes_of(node))
        match node:
            case Const(number, dtype):
                return [self.define(literal(number, dtype))]
            case Local() if node in self.symbols:  # Copies, since lanes are assigned one by one.
                return [self.define(name) for name in self.symbols[node]]
            case Unary(op, x) | Binary(op, x):
                return self.each_lane(node, lambda *names: operation(op, x.dtype, *names))
            case Fma():
                return self.each_lane(node, f"fma_f{node.dtype.bitsize}({{}}, {{}}, {{}})".format)
            case Where() if is_branch(node):
                return self.rarely(node)
            case Where():
                return self.each_lane(node, "select({2}, {1}, {0})".format)
            case Cast(x, dtype):
                return self.each_lane(node, lambda name: cast(name, x.dtype, dtype))
            case Bitcast(x):
                return self.value(x)
            case IndexValue(Var() as var, dtype) if dtype is index_dtype(var):
                if var not in self.symbols:
                    raise CompilerError(f"{var} has no value in this kernel")
                return self.symbols[var]
            case IndexValue(index, dtype):
                own = index_dtype(index)
                return [self.scalar(computed(at_lane(index, i), own).cast(dtype)) for i in lanes]
            case Negative(index) if node.shape:
                return [self.scalar(is_negative(at_lane(index, lane))) for lane in lanes]
            case Negative(index):
                return self.value(computed(index, index_dtype(index)) < 0)
            case Shuffle(a, b, picks):
                both = self.value(a) + self.value(b)
                return [both[pick] for pick in picks]
            case Load(buffer, offset, mask):
                masks = [None] * len(lanes) if mask is TRUE else self.value(mask, len(lanes))
                return [self.load(buffer, at_lane(offset, i), masks[i]) for i in lanes]
            case WarpShuffle(x, lane):
                source = f"thread - thread % {self.warp}u + {self.scalar(lane)}"
                words = [self.warp_shuffle(w, source) for w in to_words(self.scalar(x), x.dtype)]
                return [self.define(from_words(words, x.dtype))]
            case Intrinsic(kind):
                return self.each_lane(node, lambda *names: f"{kind}({', '.join(names)})")
        name = node.name if isinstance(node, Local) else type(node).__name__
        raise CompilerError(f"the WGSL renderer cannot evaluate {name}")

    def rarely(self, node: Where) -> Lanes:
        lanes = lanes_of(node)
        conditions = self.value(node.condition, lanes)
        results = [self.define(x, "var") for x in self.value(node.no, lanes)]
        with self.braces(f"if ({' | '.join(dict.fromkeys(conditions))})"):
            rare = self.value(node.yes, lanes)
            for result, condition, x in zip(results, conditions, rare, strict=True):
                self.write(f"{result} = select({result}, {x}, {condition});")
        return results

    def warp_shuffle(self, word: str, source: str) -> str:
        """Through memory, so all threads of the task must come here, and not only one warp."""
        self.write(f"exchanged[thread] = {word};")
        self.write("workgroupBarrier();")
        result = self.define(f"exchanged[{source}]")
        self.write("workgroupBarrier();")
        return result

    # ---- Memory: arrays of words, in which narrow elements are packed, except in registers ----

    def is_packed(self, buffer: Buffer) -> bool:
        return buffer.dtype.itemsize < 4 and buffer.space is not Space.REGISTER

    def position(self, index: Size) -> str:
        return self.scalar(computed(index, uint32))

    def words_at(self, buffer: Buffer, offset: Size, mask: str | None = None) -> list[str]:
        """Those that hold an element. Where `mask` is false, the buffer's first stand in."""
        size = buffer.dtype.itemsize
        first = offset // (4 // size) if self.is_packed(buffer) else offset * max(size // 4, 1)
        number = self.position(first)
        if mask:
            number = self.define(f"select(0u, {number}, {mask})")
        return [
            self.arrays[buffer].format(number + step) for step in ["", " + 1u"][: 1 + size // 8]
        ]

    def shift_at(self, buffer: Buffer, offset: Size) -> str:
        """Where a packed element starts in its word."""
        size = buffer.dtype.itemsize
        return self.position(offset % (4 // size) * (8 * size))

    def load(self, buffer: Buffer, offset: Size, mask: str | None) -> str:
        words, dtype = self.words_at(buffer, offset, mask), buffer.dtype
        if buffer in self.atomic:
            words = [f"atomicLoad(&{word})" for word in words]
        if self.is_packed(buffer):
            shift = self.shift_at(buffer, offset)
            words = [f"(({words[0]} >> {shift}) & {256**dtype.itemsize - 1:#x}u)"]
        if mask:
            words = [f"select(0u, {word}, {mask})" for word in words]
        return self.define(from_words(words, dtype))
