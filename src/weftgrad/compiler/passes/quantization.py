"""Quantised products: a product of dequantised bytes becomes a product of the bytes, in int32.

    a = (float(p) - z) * s                      d = contract(p, q)  # Of bytes, summed in int32.
    b = float(q) * t                  ->        y = float(d - z * sum(q)) * (s * t)
    y = contract(a, b)

The integer sum is exact, so this rounds less often than the floats would. Scales and zero points
leave the sum wherever they are the same for all its terms: per tensor, per row or per channel.
The bytes are then put in the form that the target's dot instruction takes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from weftgrad.compiler.module import Module
from weftgrad.compiler.passes.canonicalize import CANONICAL_RULES, filled
from weftgrad.compiler.passes.convolution import image_first, is_depthwise, is_transposed, padded
from weftgrad.ir.dtype import DType, float32, int8, int16, int32, uint8
from weftgrad.ir.expr import Binary, Cast, Const, Elementwise, Expr, IndexValue, Op, const, is_const
from weftgrad.ir.graph.primitives import Contiguous, Contract, Reduce
from weftgrad.ir.graph.views import Expand, Permute, Reshape, Slice, sliced
from weftgrad.ir.index import Axis, Shape, high, prod, symbols_of
from weftgrad.ir.kernel.dots import DotInstruction
from weftgrad.ir.ranges import reads_as
from weftgrad.ir.rewrite import RuleSet, rule

BYTES = int8, uint8
DEEPEST = 8  # Of the operations that are looked through, to see along which axes a scale varies.
LONGEST_SUM = int32.max // 255**2  # A longer one might wrap, which floats would not.


class Quantized(NamedTuple):
    """(codes - zero) * scale. The last two are scalars, or have the shape of the first."""

    codes: Expr
    zero: Expr  # An int32.
    scale: Expr

    def viewed(self, view: Callable[[Expr], Expr]) -> Quantized:
        return Quantized(*(view(x) if x.shape else x for x in self))


def quantize_products(module: Module) -> Module:
    dots = [x for x in module.dots if x.a.is_int]
    nodes = module.graph.users
    if not dots or not any(isinstance(x, Cast) and x.x.dtype in BYTES for x in nodes):
        return module

    @rule(Contract)
    def multiply_bytes(node: Contract) -> Expr | None:
        return _in_integers(image_first(node), dots)

    return module.rewritten(CANONICAL_RULES + RuleSet(multiply_bytes))


# ---- Recognising ----


def _as_quantized(x: Expr) -> Quantized | None:
    match x:
        case Reshape(source) | Permute(source) | Slice(source) if source.shape:
            found = _as_quantized(source)
            return found and found.viewed(lambda part: x.replace(source=part))
        case Cast(codes, dtype) if codes.dtype in BYTES and dtype in (int32, float32):
            return Quantized(codes, const(0, int32), const(1, float32))
        case Cast(centred, dtype) if centred.dtype is int32 and dtype is float32:
            return _as_quantized(centred)
        case Binary(Op.SUB, a, b) if (found := _as_quantized(a)) and (zero := _as_zero_point(b)):
            is_bare = is_const(found.zero, 0) and is_const(found.scale, 1)
            return found._replace(zero=zero) if is_bare else None
        case Binary(Op.MUL, a, b) if x.dtype is float32:
            for value, scale in (a, b), (b, a):
                if (found := _as_quantized(value)) and is_const(found.scale, 1):
                    return found._replace(scale=scale)
    return None


def _as_zero_point(x: Expr) -> Expr | None:
    """As an int32, if it is sure to be the value of a byte."""
    source = x
    while isinstance(source, Reshape | Expand | Permute) or (
        isinstance(source, Cast) and source.dtype in (int32, float32)
    ):
        source = source.inputs[0]
    if isinstance(source, Const):
        return const(source.value, int32) if source.value in range(-128, 256) else None
    return x.cast(int32) if source.dtype in BYTES else None


def _varying(x: Expr, at: Shape, depth: int = DEEPEST) -> set[object]:
    """The symbols in `at` that the element there may depend on."""
    if isinstance(x, Reshape | Expand | Permute | Slice) and depth:
        is_fixed = not isinstance(x, Slice) or isinstance(x.start, Const | IndexValue)
        if is_fixed and not (isinstance(x, Slice) and isinstance(x.source, Reshape)):
            return _varying(x.source, x.locate(at), depth - 1)
    if isinstance(x, Elementwise) and depth:
        return set().union(*(_varying(y, at, depth - 1) for y in x.inputs if y.shape))
    return set().union(*map(symbols_of, at)) if x.shape else set()


def _compact(x: Expr, labels: Sequence[int], node: Contract) -> Expr | None:
    """An operand's parameter, with the result's axes or 1 for each. None if a sum runs along it."""
    if not x.shape:
        return x
    axes = tuple(Axis(f"i{i}", n) for i, n in enumerate(x.shape))
    varying = _varying(x, axes)
    own = [
        label
        for label, axis in zip(labels, axes, strict=True)
        if axis in varying and axis.extent != 1
    ]
    if not set(own) <= set(node.labels):
        return None
    for axis, label in enumerate(labels):
        if label not in own:
            x = sliced(x, axis, 0, 1)
    return _arranged(x, labels, node) if own else Reshape(x, ())


def _arranged(x: Expr, labels: Sequence[int], node: Contract) -> Expr:
    """`x` has size 1 along its labels that the result lacks."""
    sizes = dict(zip(labels, x.shape, strict=True))
    order = sorted(range(len(labels)), key=lambda i: (*node.labels, labels[i]).index(labels[i]))
    return Reshape(Permute(x, tuple(order)), tuple(sizes.get(label, 1) for label in node.labels))


# ---- Rewriting ----


def _in_integers(node: Contract, dots: Sequence[DotInstruction]) -> Expr | None:
    if node.accumulator or node.dtype not in (int32, float32) or is_transposed(node):
        return None
    a, b = map(_as_quantized, node.inputs)
    if a is None or b is None or not node.summed:
        return None
    images = {w.image for w in node.windows}
    count = prod(node.sizes[label] for label in node.summed if label not in images)
    if node.dtype is float32 and high(count) > LONGEST_SUM:
        return None
    a, b = (a, b) if is_depthwise(node) else _for_instruction(a, b, dots)
    found = [
        _compact(parameter, labels, node)
        for x, labels in ((a, node.left_labels), (b, node.right_labels))
        for parameter in x[1:]
    ]
    if len(parameters := [x for x in found if x is not None]) < len(found):
        return None
    a_zero, a_scale, b_zero, b_scale = parameters
    if node.windows and a_zero.shape:
        return None

    product = padded(node.replace(left=a.codes, right=b.codes, accumulator=int32), a_zero)
    total: Expr = product
    if not is_const(a_zero, 0):
        centred = _sums(product, product.right, product.right_labels)
        if not is_const(b_zero, 0):
            centred = _combined(Op.SUB, centred, b_zero * IndexValue.make(count, int32))
        total = _combined(Op.SUB, total, _combined(Op.MUL, centred, a_zero))
    if not is_const(b_zero, 0):
        sums = _sums(product, product.left, product.left_labels)
        total = _combined(Op.SUB, total, _combined(Op.MUL, sums, b_zero))
    if node.dtype is int32:
        return total
    return _combined(Op.MUL, total.cast(float32), _combined(Op.MUL, a_scale, b_scale))


def _for_instruction(
    a: Quantized, b: Quantized, dots: Sequence[DotInstruction]
) -> tuple[Quantized, Quantized]:
    """The best instruction's dtypes, with the fewest changes. Tiles may give way to vectors."""
    options = [
        (dot, _as_dtype(a, dot.a), _as_dtype(b, dot.b))
        for own in dots
        if not own.on_tiles
        for dot in (own, own.swapped())
    ]
    exact = [x for x in options if x[0].is_exact_for(*(_unviewed(y.codes) for y in x[1:]))]
    best = [x[1:] for x in exact if x[0].name == exact[0][0].name]
    # Weights are usually the second, and symmetric. A zero point there would cost a pass over `a`.
    return min(best, key=lambda x: (not is_const(x[1].zero, 0), x[0] != a), default=(a, b))


def _unviewed(x: Expr) -> Expr:
    return _unviewed(x.source) if isinstance(x, Reshape | Permute | Slice | Contiguous) else x


def _as_dtype(x: Quantized, dtype: DType) -> Quantized:
    """The same values. Flipping a byte's top bit moves it by 128, and 16 bits hold a difference."""
    if dtype is int16:
        centred = x.codes.cast(int16) - x.zero.cast(int16)
        return Quantized(centred, const(0, int32), x.scale)
    if reads_as(_unviewed(x.codes), dtype):
        return x
    shift = 128 if dtype is uint8 else -128
    zero = const(x.zero.value + shift, int32) if isinstance(x.zero, Const) else x.zero + shift
    return Quantized((x.codes.bitcast(uint8) ^ 128).bitcast(dtype), zero, x.scale)


def _sums(node: Contract, operand: Expr, labels: tuple[int, ...]) -> Expr:
    """The product if the other operand were all ones, with size 1 for the axes of that alone."""
    if node.windows and operand is node.left:
        own = tuple(label for label in node.right_labels if label in node.summed)
        kept = tuple(x for x in node.labels if x in labels or x not in node.right_labels)
        ones = filled(const(1, node.right.dtype), tuple(node.sizes[label] for label in own))
        return _arranged(node.replace(right=ones, right_labels=own, labels=kept), kept, node)
    axes = tuple(axis for axis, label in enumerate(labels) if label not in node.labels)
    return _arranged(Reduce(operand.cast(int32), Op.ADD, axes), labels, node)


def _combined(op: Op, a: Expr, b: Expr) -> Expr:
    """With broadcasting, which stays as small as it can, so that constants are computed once."""
    if a.shape and b.shape:
        shape = tuple(m if n == 1 else n for n, m in zip(a.shape, b.shape, strict=True))
        a, b = Expand(a, shape), Expand(b, shape)
    return Binary(op, a, b)
