"""Attention fusion: finds matmul, mask, softmax, matmul, and computes it without the scores.

    s = contract(q, k)
    t = where(mask, mul(s, 0.125), -inf)   ->   attention_forward(q, k, v, mask,
    p = softmax(t)                                  modifier=where(extra1, mul(score, 0.125), -inf))
    y = contract(p, v)

Whatever is done to the scores element by element moves into the kernel as it is, roundings too. So
scales, masks of either kind, biases and soft caps need no cases of their own. It applies only where
nothing else reads the scores or the weights, which a backward pass does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from weftgrad.codegen.templates.cpu.attention import BLOCK_SIZES
from weftgrad.compiler.module import Module
from weftgrad.compiler.passes.canonicalize import CANONICAL_RULES
from weftgrad.compiler.passes.precision import before_widening
from weftgrad.ir import watching
from weftgrad.ir.attention import FEWEST_FUSED_QUERIES, Argument, ScoreModifier
from weftgrad.ir.dtype import DType, widened
from weftgrad.ir.expr import Binary, Cast, Const, Elementwise, Expr, Op, Unary, Where, is_const
from weftgrad.ir.graph.attention import AttentionForward
from weftgrad.ir.graph.primitives import Contract, Reduce
from weftgrad.ir.graph.views import Expand, Permute, Reshape, sliced
from weftgrad.ir.index import Shape, Size, high, hint, low
from weftgrad.ir.node import postorder

FEWEST_KEYS, FEWEST_DECODED_KEYS = 8, 32
# Wider rows overflow a tile's cache, and two plain products are then faster. But with very many
# scores, the memory that those would take matters more.
MOST_FEATURES = 256
MANY_SCORES, MOST_FEATURES_OF_MANY = 1 << 22, 1024
MOST_EXTRAS = 3  # With q, k, v and the result, that many fit any device's limit on buffers.
LARGEST_MODIFIER = 16  # In operations.
CPU_BLOCK = min(BLOCK_SIZES)  # The fewest queries that a CPU's kernel takes at a time.
MOST_WASTED = 1 << 20  # Multiply-adds on padding that take about as long as the kernels saved.


class _Operand(NamedTuple):
    """Of a contraction."""

    node: Expr
    labels: tuple[int, ...]

    def arranged(self, wanted: Sequence[int], sizes: Shape) -> Expr:
        """With an axis for each wanted label, in that order, repeated along those that it lacks."""
        order = tuple(self.labels.index(label) for label in wanted if label in self.labels)
        padded = tuple(sizes[label] if label in self.labels else 1 for label in wanted)
        x = Reshape(Permute(self.node, order), padded)
        return Expand(x, tuple(sizes[label] for label in wanted))


def fuse_attention(module: Module) -> Module:
    graph = module.graph
    products = (node for node in graph.users if isinstance(node, Contract))
    fused: dict[Expr, Expr] = {x: new for x in products if (new := _as_attention(x, module))}
    if not fused:
        return module
    became: dict[Expr, Expr] = {}
    for node in postorder(graph.outputs, lambda node: fused.get(node, node).inputs):
        new = fused.get(node, node)
        became[node] = new.with_inputs([became[x] for x in new.inputs])
    watching.watcher.replaced(became.items())
    return module.with_outputs([became[x] for x in graph.outputs]).rewritten(CANONICAL_RULES)


def _both_orders(node: Contract) -> list[tuple[_Operand, _Operand]]:
    """Of the operands, if it is a product of float matrices over some batch axes."""
    if node.windows or len(node.summed) != 1 or not node.dtype.is_float or len(node.labels) < 2:
        return []
    left, right = _Operand(node.left, node.left_labels), _Operand(node.right, node.right_labels)
    return [(left, right), (right, left)]


class _Softmax(NamedTuple):
    """Of `scores`, along their last axis. It says what a query that sees no key gets."""

    scores: Expr
    zero_if_masked: bool = False  # Zeros, as in `scaled_dot_product_attention`. Otherwise NaN.
    drops_nans: bool = False  # Every NaN then becomes 0, which is how torch exports that.
    rounded_to: DType | None = None  # If the weights have been in a narrow dtype.


def _as_attention(node: Contract, module: Module) -> Expr | None:
    """If `node` is the second product of an attention: the same values, fused."""
    for weights, v in _both_orders(node):
        features = set(v.labels) - set(weights.labels)
        if len(weights.labels) < 2 or weights.labels[-1:] != node.summed or len(features) != 1:
            continue
        (*batch, i, j), (e,) = weights.labels, features
        if i in v.labels or (softmax := _as_softmax(weights.node)) is None:
            continue
        if softmax.rounded_to not in (v.node.dtype, before_widening(v.node).dtype, None):
            continue  # A product of 16 bits may skip that rounding, but no other.
        values = v.arranged((*batch, j, e), node.sizes)
        if output := _fused(softmax, weights.node, values, module):
            labels = (*batch, i, e)
            output = Reshape(output, tuple(node.sizes[label] for label in labels))
            return Permute(output, tuple(map(labels.index, node.labels)))
    return None


def _as_softmax(weights: Expr) -> _Softmax | None:
    """Batch axes may have been joined or split since, and the weights rounded."""
    p, wide, drops_nans = weights, widened(weights.dtype), False
    rounded_to = None
    while True:
        rounded_to = rounded_to if p.dtype is wide else p.dtype
        match p:
            case Reshape(inner):
                p = inner
            case Cast(inner) if inner.dtype.bitsize >= 16 and widened(inner.dtype) is wide:
                p = inner
            case Where(condition, zero, inner) if condition is inner.ne(inner) and _is_zero(zero):
                p, drops_nans = inner, True
            case Binary(Op.MUL, e, Expand(Binary(Op.DIV, Const(1.0), total))):
                break
            case Binary(Op.DIV, e, Expand(total)):
                break
            case _:
                return None
    match e:
        case Unary(Op.EXP, Binary(Op.SUB, x, Expand(peak))) if x.dtype is wide:
            last = (len(p.shape) - 1,)
            top, whole = Reduce(x, Op.MAX, last), Reduce(e, Op.ADD, last)
            guarded = top.eq(-math.inf).where(0, top), whole.eq(0).where(1, whole)
            if x.shape[-2:] == weights.shape[-2:] and (peak, total) in ((top, whole), guarded):
                return _Softmax(x, peak is not top, drops_nans, rounded_to)
    return None


def _is_zero(x: Expr) -> bool:
    return _is_zero(x.source) if isinstance(x, Reshape | Expand) else is_const(x, 0)


def _fused(softmax: _Softmax, weights: Expr, values: Expr, module: Module) -> Expr | None:
    """`weights` @ `values`, if the scores that give those weights come from a product."""
    scores = softmax.scores

    def elementwise_inputs(node: Expr) -> list[Expr]:
        inputs = node.inputs if isinstance(node, Elementwise | Reshape) else ()
        return [x for x in inputs if x.shape[-2:] == scores.shape[-2:]]

    between = postorder([scores], elementwise_inputs)
    product = next((x for x in between if isinstance(x, Contract)), None)
    if product is None or product.dtype is not values.dtype:
        return None
    *batch, i, j = product.labels
    for q, k in _both_orders(product):
        if j not in q.labels and i not in k.labels:
            break
    else:
        return None
    (d,), sizes = product.summed, product.sizes
    if not _is_worth_fusing(product.shape, (sizes[d], values.shape[-1]), module):
        return None

    formulas, extras = _scalar_forms(product, between)
    normalizing = postorder([weights], lambda x: () if x is scores else x.inputs)
    inside = {*formulas, *(x for x in normalizing if x.kinds & Contract.bit)}
    readers = [user for x in inside for user in module.graph.users[x] if user not in inside]
    if len(readers) > 1 or not inside.isdisjoint(module.graph.outputs):
        return None
    if len(extras) > MOST_EXTRAS or len(formulas) > LARGEST_MODIFIER:
        return None

    keys, heads, group = k.arranged((*batch, j, d), sizes), product.shape[:-2], (1,)
    if _is_shared(keys) and _is_shared(values) and keys.shape[-3] == values.shape[-3]:
        heads, group = heads[:-1], (high(heads[-1]),)
        keys, values = (sliced(x, len(x.shape) - 3, 0, 1) for x in (keys, values))
    queries, *extras = (
        Reshape(x, (*heads, *group, *x.shape[-2:])) if x.shape else x
        for x in (q.arranged((*batch, i, d), sizes), *extras)
    )
    keys, values = (Reshape(x, (*heads, *x.shape[-2:])) for x in (keys, values))
    options = ScoreModifier(formulas[scores]), softmax.zero_if_masked
    attention = AttentionForward((queries, keys, values, *extras), 1.0, False, *options)
    output, _, row_sum = attention.results()
    if not softmax.drops_nans:
        return output
    # One NaN fills its whole row of weights. Zeros in their place still pass on those of `values`.
    sums = Reduce(values * 0, Op.ADD, (len(heads),))
    zeros = Expand(Reshape(sums, (*heads, 1, 1, values.shape[-1])), output.shape)
    return Expand(Reshape(row_sum > 0, (*row_sum.shape, 1)), output.shape).where(output, zeros)


def _is_shared(x: Expr) -> bool:
    """Whether arranged keys or values are repeated along their last batch axis, as for GQA."""
    is_fixed = len(x.shape) > 2 and isinstance(x.shape[-3], int)
    return is_fixed and x.inputs[0].shape[-3] == 1 != x.shape[-3]


def _is_worth_fusing(scores: Shape, features: tuple[Size, Size], module: Module) -> bool:
    """With no keys at all the plain products give zeros, and the kernel would not."""
    *batch, queries, keys = map(hint, scores)
    are_many = math.prod(batch) * queries * keys >= MANY_SCORES
    widest = MOST_FEATURES_OF_MANY if are_many else MOST_FEATURES
    if not all(isinstance(n, int) and n <= widest for n in features) or low(scores[-1]) < 1:
        return False
    if scores[-2] in range(FEWEST_FUSED_QUERIES):  # A decoder's step, which only a CPU fuses.
        is_long = high(scores[-1]) >= FEWEST_DECODED_KEYS
        return is_long and not any(target.threads for target in module.targets.values())
    # A short input now may be a long one later.
    if scores[-2] == scores[-1] and not isinstance(scores[-1], int):
        return True
    if queries < FEWEST_FUSED_QUERIES or high(scores[-1]) < FEWEST_KEYS:
        return False
    # A CPU's kernel pads few queries to a whole block. Their scores are cheap to store instead.
    padding = -queries % CPU_BLOCK * keys
    wasted = math.prod(batch) * padding * sum(map(high, features))
    return module.is_for_gpus or 2 * padding <= queries * keys or wasted <= MOST_WASTED


def _scalar_forms(
    product: Contract, between: Sequence[Expr]
) -> tuple[dict[Expr, Expr], list[Expr]]:
    """Each node that depends on `product` as a formula, and the other tensors that those read."""
    formulas: dict[Expr, Expr] = {product: Argument(0, widened(product.dtype)).cast(product.dtype)}
    extras: dict[Expr, Expr] = {}

    def scalar(x: Expr) -> Expr:
        if x in formulas or isinstance(x, Const):
            return formulas.get(x, x)
        return extras.setdefault(x, Argument(len(extras) + 1, x.dtype))

    for node in between:
        if isinstance(node, Elementwise | Reshape) and any(x in formulas for x in node.inputs):
            inputs = list(map(scalar, node.inputs))
            formulas[node] = inputs[0] if isinstance(node, Reshape) else node.with_inputs(inputs)
    return formulas, list(extras)
