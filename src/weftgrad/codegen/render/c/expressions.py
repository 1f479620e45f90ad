"""Kernel IR expressions as C. A vector becomes one scalar for each lane.

Each expression gets a constant of its own, which is reused for as long as it holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from weftgrad.codegen.render.braces import Lanes, Writer, index_dtype, is_branch, lanes_of
from weftgrad.codegen.render.c.arithmetic import (
    cast,
    from_bits,
    from_words,
    literal,
    operation,
    to_bits,
    to_words,
    type_of,
)
from weftgrad.codegen.render.c.dialects import Dialect
from weftgrad.codegen.render.entry import identifier
from weftgrad.codegen.render.lanes import at_lane, is_negative, runs
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import DType, bfloat16, bool_, float16, int32, int64
from weftgrad.ir.expr import (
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
from weftgrad.ir.index import (
    FloorDiv,
    Index,
    Lookup,
    Min,
    Mod,
    Product,
    Size,
    Sum,
    high,
    low,
    weighted_sum,
)
from weftgrad.ir.kernel.asynchronous import LoadMatrices
from weftgrad.ir.kernel.statements import (
    Ballot,
    Buffer,
    Intrinsic,
    Load,
    Local,
    MatrixMultiply,
    Shuffle,
    WarpShuffle,
)
from weftgrad.ir.node import Node

_WORDS = {4: "u32", 8: "uint2", 16: "uint4"}


def _magnitude(x: Size) -> int:
    return max(-low(x), high(x))


class Expressions(Writer):
    """The C renderer's first layer: values, indices and loads."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.dialect = dialect
        self.depth: dict[Node, int] = {}  # The nesting depth of each loop variable.

    # ---- Text ----

    def fresh(self, hint: str = "") -> str:
        """The number keeps a name apart from all others, and from the language's own."""
        number = next(self._numbers)
        return f"{identifier(hint)}_{number}" if hint[:1].isalpha() else f"t{number}"

    def define(self, kind: str, text: str, hint: str = "") -> str:
        self.write(f"{kind} {(name := self.fresh(hint))} = {text};")
        return name

    def define_lanes(self, dtype: DType, texts: Sequence[str]) -> Lanes:
        """Lanes that compute the same share a name, which is how a run's mask is seen to be one."""
        names = {text: self.define(type_of(dtype), text) for text in dict.fromkeys(texts)}
        return [names[text] for text in texts]

    # ---- Values ----

    def words(self, node: Expr, lanes: int, run: slice = slice(None)) -> list[str]:
        """Some of its lanes, packed. One instruction rounds a pair of floats and packs them."""
        if isinstance(node, Cast) and node.dtype in (float16, bfloat16):
            wide = self.value(node.x, lanes)[run]
            pairs = zip(wide[::2], wide[1::2], strict=True)
            return [f"to_{node.dtype.name}_pair({low}, {high})" for low, high in pairs]
        return to_words(self.value(node, lanes)[run], node.dtype)

    def is_packed(self, local: Local) -> bool:
        """Narrow floats are only moved, so a vector of them stays in words, as it is loaded."""
        dtype = local.dtype
        return dtype.is_float and dtype.bitsize < 32 and lanes_of(local) * dtype.itemsize % 4 == 0

    def each_lane(self, node: Expr, text: Callable[..., str]) -> Lanes:
        operands = [self.value(x, lanes_of(node)) for x in node.inputs]
        return self.define_lanes(node.dtype, list(map(text, *operands)))

    def compute(self, node: Expr) -> Lanes:
        lanes = range(lanes_of(node))
        match node:
            case Const(number, dtype):
                return [literal(number, dtype)]
            case Local() if node in self.symbols:
                held = self.symbols[node]
                if self.is_packed(node):
                    return self.define_lanes(node.dtype, from_words(held, node.dtype))
                return held
            case Unary(op, x) | Binary(op, x):
                return self.each_lane(node, lambda *names: operation(op, x.dtype, *names))
            case Fma():
                return self.each_lane(node, "fma({}, {}, {})".format)
            case Where() if is_branch(node):
                return self.rarely(node)
            case Where():
                return self.each_lane(node, "{} ? {} : {}".format)
            case Cast(x, dtype):
                return self.each_lane(node, lambda name: cast(name, x.dtype, dtype))
            case Bitcast(x, dtype):
                return self.each_lane(node, lambda name: from_bits(to_bits(name, x.dtype), dtype))
            case IndexValue(index, dtype):
                numbers = [self.index(at_lane(index, lane)) for lane in lanes]
                return self.define_lanes(dtype, [cast(x, int64, dtype) for x in numbers])
            case Negative(index) if node.shape:
                return [self.scalar(is_negative(at_lane(index, lane))) for lane in lanes]
            case Negative(index):
                return [self.define("bool", f"{self.index(index)} < 0")]
            case Shuffle(a, b, picks):  # Copies, since `v = shuffle(v)` assigns lane by lane.
                both = self.value(a) + self.value(b)
                return self.define_lanes(node.dtype, [both[pick] for pick in picks])
            case Load():
                return self.load(node)
            case WarpShuffle(x, lane):
                source, words = self.scalar(lane), to_words(self.value(x), x.dtype)
                words = [self.define("u32", f"warp_shuffle({word}, {source})") for word in words]
                return self.define_lanes(x.dtype, from_words(words, x.dtype)[:1])
            case Ballot(condition):
                return [self.define("u32", f"ballot({self.scalar(condition)})")]
            case Intrinsic(kind):
                return self.each_lane(node, lambda *names: f"{kind}({', '.join(names)})")
            case LoadMatrices(buffer, offset, is_transposed):
                call = f"ldmatrix{'_transposed' * is_transposed}(&{self.element(buffer, offset)})"
                wide = self.define("uint4", call)
                return self.define_lanes(
                    node.dtype, from_words([f"{wide}.{f}" for f in "xyzw"], node.dtype)
                )
            case MatrixMultiply():
                return self.multiply(node)
        name = node.name if isinstance(node, Local) else type(node).__name__
        raise CompilerError(f"the C renderer cannot evaluate {name}")

    def rarely(self, node: Where) -> Lanes:
        lanes = lanes_of(node)
        conditions = self.value(node.condition, lanes)
        results = [self.define(type_of(node.dtype), x) for x in self.value(node.no, lanes)]
        with self.braces(f"if ({' || '.join(dict.fromkeys(conditions))})"):
            rare = self.value(node.yes, lanes)
            for result, condition, x in zip(results, conditions, rare, strict=True):
                self.write(f"if ({condition}) {result} = {x};")
        return results

    def multiply(self, node: MatrixMultiply) -> Lanes:
        dtype, instruction = node.a.dtype, node.instruction(self.dialect.matrix)
        a = to_words(self.value(node.a, instruction.a.elements), dtype)
        b = to_words(self.value(node.b, instruction.b.elements), dtype)
        c, sums = self.value(node.c, instruction.c.elements), self.fresh()
        self.write(f"f32 {sums}[] = {{{', '.join(c)}}};")
        self.write(f"{instruction}({', '.join([sums, *a, *b])});")
        return [f"{sums}[{i}]" for i in range(len(c))]

    # ---- Indices ----

    def index(self, node: Size, at_least: DType = int32) -> str:
        """A scalar index, in the type that its bounds ask for, or in a wider one."""
        own = index_dtype(node)
        if isinstance(node, int):
            return literal(node, int64 if at_least is int64 else own)
        if node not in self.symbols and node not in self.known:
            self.known[node] = [self.define(type_of(own), self.index_text(node))]
        (name,) = self.symbols.get(node) or self.known[node]
        return f"(i64){name}" if at_least is int64 and own is int32 else name

    def index_text(self, node: Index) -> str:
        match node:
            case Sum(terms, constant) if constant:  # Apart, so that it can go into an address.
                rest = weighted_sum(terms)
                dtype = index_dtype(node, rest, constant)
                return f"{self.index(rest, dtype)} + {self.index(constant, dtype)}"
            case Sum(terms):
                dtype = index_dtype(sum(abs(c) * max(_magnitude(t), 1) for t, c in terms))
                # What changes most often is added last, so that the rest can leave the loop.
                return " + ".join(
                    self.index(t, dtype) + f" * {self.index(c, dtype)}" * (c != 1)
                    for t, c in sorted(terms, key=lambda pair: self.innermost(pair[0]))
                )
            case Product(factors):
                dtype = index_dtype(math.prod(max(_magnitude(x), 1) for x in factors))
                return " * ".join(self.index(x, dtype) for x in factors)
            case Min(a, b):
                dtype = index_dtype(a, b)
                return operation(Op.MIN, dtype, self.index(a, dtype), self.index(b, dtype))
            case FloorDiv() | Mod():
                return self.divide(node)
            case Lookup(x, most):
                dtype = int32 if x.dtype is int32 and index_dtype(most) is int32 else int64
                wide = self.define(type_of(dtype), cast(self.scalar(x), x.dtype, dtype))
                limit = literal(most, dtype)
                return f"{wide} < 0 ? 0 : {wide} > {limit} ? {limit} : {wide}"
        raise CompilerError(f"{node} has no value in this kernel")

    def innermost(self, term: Index) -> int:
        return max((self.depth.get(symbol, 0) for symbol in term.symbols), default=0)

    def divide(self, node: FloorDiv | Mod) -> str:
        """C rounds towards zero, which is down only if nothing is negative."""
        dtype = index_dtype(node.x, node.by)
        x, by = self.index(node.x, dtype), self.index(node.by, dtype)
        if low(node.by) < 1:
            by = self.define(type_of(dtype), f"{by} < 1 ? 1 : {by}")
        if low(node.x) >= 0:
            sign = "/" if isinstance(node, FloorDiv) else "%"
            return f"{to_bits(x, dtype)} {sign} {to_bits(by, dtype)}"
        rest = self.define(type_of(dtype), f"{x} % {by}")
        if isinstance(node, FloorDiv):
            return f"{x} / {by} - ({rest} < 0)"
        return f"{rest} < 0 ? {rest} + {by} : {rest}"

    # ---- Memory ----

    def element(self, buffer: Buffer, offset: Size) -> str:
        return f"{self.symbols[buffer][0]}[{self.index(offset)}]"

    def pointer(self, buffer: Buffer, kind: str) -> str:
        return f"{self.dialect.qualifiers[buffer.space]}{kind}*"

    def wide(self, kind: str, words: Sequence[str]) -> str:
        """An initialiser for a wide access. A lone 0 stands for all its words."""
        return f"{{{', '.join(words)}}}"

    def runs(self, buffer: Buffer, offsets: Sequence[Size], masks: Lanes) -> Iterator[slice]:
        return runs(buffer, offsets, masks)

    def accesses(
        self, buffer: Buffer, offset: Size, mask: Expr, lanes: int
    ) -> Iterator[tuple[slice, str, str, str | None]]:
        """For each run: its lanes, its mask, its place, and if it is wide, the type to move."""
        masks, offsets = self.value(mask, lanes), [at_lane(offset, i) for i in range(lanes)]
        for run in self.runs(buffer, offsets, masks):
            first, count = offsets[run.start], run.stop - run.start
            if count == 1:
                yield run, masks[run.start], self.element(buffer, first), None
                continue
            # Indexed as an array of the wide type. NVRTC splits some accesses through `&x[i]`.
            kind = _WORDS[count * buffer.dtype.itemsize]
            array = f"(({self.pointer(buffer, kind)}){self.symbols[buffer][0]})"
            yield run, masks[run.start], f"{array}[{self.index(first // count)}]", kind

    def load(self, node: Load) -> Lanes:
        dtype, texts = node.dtype, list[str]()
        accesses = self.accesses(node.buffer, node.offset, node.mask, lanes_of(node))
        for run, mask, place, kind in accesses:
            if kind is None:
                text = f"{place} != 0" if dtype is bool_ else place
                texts.append(text if mask == "true" else f"{mask} ? {text} : 0")
                continue
            wide = self.define(kind, place if mask == "true" else self.wide(kind, ["0"]))
            if mask != "true":
                self.write(f"if ({mask}) {wide} = {place};")
            fields = "xyzw"[: (run.stop - run.start) * dtype.itemsize // 4]
            texts += from_words([wide] if kind == "u32" else [f"{wide}.{f}" for f in fields], dtype)
        return self.define_lanes(dtype, texts)
