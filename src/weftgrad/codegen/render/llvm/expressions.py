"""Kernel IR expressions as LLVM values: indices, memory accesses and arithmetic.

LLVM's optimiser is not run, since it would double compile time. So each expression is emitted
once and reused for as long as it holds, and addresses are written in a form that folds well.
"""

from __future__ import annotations

from collections.abc import Iterable

from weftgrad.codegen.render.llvm.arithmetic import cast, float_op, integer_op
from weftgrad.codegen.render.llvm.raw import raw_value
from weftgrad.codegen.render.llvm.text import (
    Function,
    Value,
    element_of,
    integer,
    integers,
    literal,
)
from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import DType, bool_, int32, int64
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
    common_shape,
)
from weftgrad.ir.index import (
    FloorDiv,
    Index,
    Lane,
    Lookup,
    Min,
    Mod,
    Product,
    Size,
    Sum,
    high,
    low,
    terms_of,
)
from weftgrad.ir.kernel.available import Available
from weftgrad.ir.kernel.raw import AddressOf, LaneBits, Peek
from weftgrad.ir.kernel.statements import Buffer, Intrinsic, Load, Local, Shuffle, Special
from weftgrad.ir.node import Node, postorder

ZERO_BYTES = 1024  # The size of @zeros, which a load reads when its mask is off for all lanes.
# For an access in a loop: a pointer that was computed before the loop, and the offset from that.
Rebased = dict[tuple[Buffer, Size], tuple[Value, Size]]


def lanes_of(*operands: Node | int) -> int:
    shape = common_shape(*operands)
    return high(shape[0]) if shape else 0


def fits_32_bits(*sizes: Size) -> bool:
    return all(low(x) >= -(2**31) and high(x) < 2**31 for x in sizes)


def _sum_of(terms: Iterable[tuple[Index, int]]) -> Size:
    return Sum.make(tuple(terms), 0)  # That remembers its results.


def stored_as(dtype: DType) -> str:
    return "i8" if dtype is bool_ else element_of(dtype)


class Expressions:
    """The LLVM renderers' first layer: values, indices and loads."""

    narrows_scalars = False  # Whether scalar indices too are 32 bits wide where they can be.

    def __init__(self, function: Function) -> None:
        self.f = function
        self.known: Available[Value] = Available()
        self.symbols: dict[Node, Value] = {}  # Buffers, variables, and what each local now holds.
        self.depth: dict[Node, int] = {}  # The nesting depth of each loop variable.
        self.rebased: Rebased = {}

    def value(self, root: Node | int) -> Value:
        if isinstance(root, int):
            return integer(root)
        if root in self.symbols:
            return self.symbols[root]
        if root in self.known:
            return self.known[root]
        for node in (root,) if isinstance(root, Index) else postorder([root], self.needed_first):
            if node not in self.known and node not in self.symbols:
                emitted = self.index(node) if isinstance(node, Index) else self.compute(node)
                self.known[node] = emitted
        return self.known[root]

    def needed_first(self, node: Node) -> tuple[Node, ...]:
        """Long chains of arithmetic are walked here, without recursion. Indices are shallow."""
        if node in self.known or not isinstance(node, Expr):
            return ()
        return (node.condition, node.no) if isinstance(node, Where) and node.rare else node.inputs

    def compute(self, node: Node) -> Value:
        f, value = self.f, self.value
        match node:
            case Const(number, dtype):
                return literal(number, dtype)
            case Unary(op, x) | Binary(op, x) if x.dtype.is_float:
                return float_op(f, op, *map(value, node.inputs))
            case Unary(op, x) | Binary(op, x):
                return integer_op(f, op, x.dtype, *map(value, node.inputs))
            case Fma():
                return f.intrinsic("fmuladd", *map(value, node.inputs))
            case Where(rare=True):
                return self.rarely(node)
            case Where():
                return f.select(*map(value, node.inputs))
            case Cast(x, dtype):
                return cast(f, value(x), x.dtype, dtype)
            case Bitcast(x, dtype):
                return f.convert("bitcast", value(x), element_of(dtype))
            case IndexValue(index, dtype):
                whole = value(index)
                return cast(f, whole, int32 if whole.element == "i32" else int64, dtype)
            case Negative(index):
                return f.binary("icmp slt", value(index), 0)
            case Shuffle(a, b, picks):
                return f.shuffle(value(a), value(b), picks)
            case Load():
                return self.load(node)
            case Intrinsic(Special.POPCOUNT, (x,)):
                return f.intrinsic("ctpop", value(x))
            case AddressOf() | Peek() | LaneBits():
                return raw_value(f, node, value)
        name = node.name if isinstance(node, Local) else type(node).__name__
        raise CompilerError(f"the LLVM renderer cannot evaluate {name}")

    def rarely(self, node: Where) -> Value:
        f = self.f
        condition, usual = self.value(node.condition), f.spread(self.value(node.no), lanes_of(node))
        any_lane = condition
        if condition.lanes:
            reduce = f"@llvm.vector.reduce.or.{condition.suffix}"
            any_lane = f.define("i1", 0, f"call i1 {reduce}({condition})")
        before, rare, after = f.label, f.fresh("rare"), f.fresh("after")
        f.do(f"br {any_lane}, label %{rare}, label %{after}, !prof !0")
        f.start(rare)
        with self.known.scope():
            mixed = f.select(condition, self.value(node.yes), usual)
        f.do(f"br label %{after}")
        sources = f"[{usual.name}, %{before}], [{mixed.name}, %{f.label}]"
        f.start(after)
        return f.define(usual.element, usual.lanes, f"phi {usual.type} {sources}")

    # ---- Indices ----

    def index(self, node: Index) -> Value:
        """Scalars are 64 bits wide, like addresses. Vectors are 32 where their bounds prove it."""
        f = self.f
        operands = [c for c in node.children if isinstance(c, Index)]
        narrow = fits_32_bits(node, *(operands if not isinstance(node, Sum | Product) else ()))
        element = "i32" if narrow and (node.shape or self.narrows_scalars) else "i64"

        def operand(x: Size) -> Value:
            return integer(x, element) if isinstance(x, int) else f.resize(self.value(x), element)

        match node:
            case Lane(count):
                return integers(tuple(range(count)))
            case Sum(terms, constant) if constant:
                return f.binary("add", operand(_sum_of(terms)), constant)
            case Sum([(term, coefficient)]):
                return f.binary("mul", operand(term), coefficient)
            case Sum(terms):
                # What changes most often is added last, so that the rest can leave the loop.
                *rest, last = sorted(terms, key=lambda pair: self.innermost(pair[0]))
                return f.binary("add", operand(_sum_of(rest)), operand(last[0] * last[1]))
            case Product(factors):
                *others, inner = sorted(factors, key=self.innermost)
                first = Product.make(tuple(others))
                return f.binary("mul", operand(first), operand(inner))
            case Min(a, b):
                element = element if fits_32_bits(a, b) else "i64"
                return f.intrinsic("smin", operand(a), operand(b))
            case FloorDiv() | Mod():
                return self.divide(node)
            case Lookup(x, most):
                wide = cast(f, self.value(x), x.dtype, int64)
                clamped = f.intrinsic("smin", f.intrinsic("smax", wide, integer(0)), integer(most))
                return f.resize(clamped, element)
        raise CompilerError(f"{node} has no value in this kernel")

    def innermost(self, term: Index) -> tuple[bool, int]:
        return bool(term.shape), max((self.depth.get(s, 0) for s in term.symbols), default=0)

    def divide(self, node: FloorDiv | Mod) -> Value:
        """Unsigned where it can be, if need be after adding a multiple of a fixed divisor."""
        f, by, x = self.f, node.by, node.x
        shift = -(low(x) // by) if isinstance(by, int) and -(2**31) < low(x) < 0 else 0
        x += shift * by
        element = "i32" if fits_32_bits(x, by) else "i64"
        dividend, divisor = (
            integer(n, element) if isinstance(n, int) else f.resize(self.value(n), element)
            for n in (x, by)
        )
        if low(by) < 1:
            divisor = f.intrinsic("smax", divisor, integer(1, element))
        is_quotient = isinstance(node, FloorDiv)
        if low(x) >= 0:
            result = f.binary("udiv" if is_quotient else "urem", dividend, divisor)
        else:  # For a negative x, x // n is ~(~x // n).
            sign = f.binary("ashr", dividend, 31 if element == "i32" else 63)
            result = f.binary(
                "xor", f.binary("udiv", f.binary("xor", dividend, sign), divisor), sign
            )
            if not is_quotient:
                result = f.binary("sub", dividend, f.binary("mul", result, divisor))
        if not (node.shape or self.narrows_scalars):
            result = f.resize(result, "i64", signed=low(x) < 0)
        return f.binary("sub", result, shift) if shift and is_quotient else result

    # ---- Memory ----

    def address(self, buffer: Buffer, offset: Size) -> tuple[Value, Size]:
        """A pointer for the part of `offset` that all lanes share, and the part that they don't."""
        pointer, offset = self.rebased.get((buffer, offset)) or (self.symbols[buffer], offset)
        terms, constant = terms_of(offset)
        for step in (_sum_of(pair for pair in terms if not pair[0].shape), constant):
            if step != 0:
                pointer = self.advance(pointer, buffer, self.value(step))
        return pointer, _sum_of(pair for pair in terms if pair[0].shape)

    def advance(self, pointer: Value, buffer: Buffer, by: Value) -> Value:
        element = stored_as(buffer.dtype)
        return self.f.define("ptr", by.lanes, f"getelementptr {element}, {pointer}, {by}")

    def lane_mask(self, node: Expr) -> Value:
        """The mask of an access. LLVM may see constant lanes only in one that it folds at once.

        LLVM 22 aborts, or drops the mask, when half of a wide load turns out to be off only after
        it has been split. So it is with a condition on the row and a constant one on the lanes,
        and with a shuffle of constants.
        """
        mask = self.value(node)
        if not mask.lanes or not (node.symbols or node.kinds & Shuffle.bit):
            return mask
        never = self.f.binary("icmp slt", Value("i64", 0, "%task"), 0)
        return self.f.binary("xor", mask, never)

    def load(self, node: Load) -> Value:
        f, lanes = self.f, lanes_of(node)
        element, size = stored_as(node.dtype), node.dtype.itemsize
        pointer, spread = self.address(node.buffer, node.offset)
        mask = self.lane_mask(node.mask)
        backwards = lanes > 0 and spread == -Lane(lanes)
        if backwards:
            reverse = tuple(reversed(range(lanes)))
            pointer = self.advance(pointer, node.buffer, integer(1 - lanes))
            mask = f.shuffle(mask, mask, reverse) if mask.lanes else mask
        result = Value(element, lanes, "zeroinitializer")
        if lanes and not backwards and spread != Lane(lanes):
            pointers = self.advance(pointer, node.buffer, f.spread(self.value(spread), lanes))
            result = self.masked_load("gather", pointers, size, f.spread(mask, lanes), result)
        elif mask.lanes or (node.mask is not TRUE and lanes * size > ZERO_BYTES):
            result = self.masked_load("load", pointer, size, f.spread(mask, lanes), result)
        else:
            if node.mask is not TRUE:
                pointer = f.select(mask, pointer, Value("ptr", 0, "@zeros"))
            result = f.define(element, lanes, f"load {result.type}, {pointer}, align {size}")
        if backwards:
            result = f.shuffle(result, result, reverse)
        return f.binary("icmp ne", result, 0) if node.dtype is bool_ else result

    def masked_load(self, kind: str, pointer: Value, size: int, mask: Value, zero: Value) -> Value:
        name = f"@llvm.masked.{kind}.{zero.suffix}.{pointer.suffix}"
        arguments = f"{pointer.type} align {size} {pointer.name}, {mask}, {zero}"
        return self.f.define(zero.element, zero.lanes, f"call {zero.type} {name}({arguments})")
