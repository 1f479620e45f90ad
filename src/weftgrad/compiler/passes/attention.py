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
from weftgrad.ir import watching
from weftgrad.ir.attention import FEWEST_FUSED_QUERIES, Argument, ScoreModifier
from weftgrad.ir.dtype import widened
from weftgrad.ir.expr import Binary, Cast, Const, Elementwise, Expr, Op, Unary, Where, is_const
from weftgrad.ir.graph.attention import AttentionForward
from weftgrad.ir.graph.primitives import Contract, Reduce
from weftgrad.ir.graph.views import Expand, Permute, Reshape
from weftgrad.ir.index import Shape, Size, high, hint, low
from weftgrad.ir.node import postorder

FEWEST_KEYS = 8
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


def _as_attention(node: Contract, module: Module) -> Expr | None:
    """If `node` is the second product of an attention: the same values, fused."""
    for weights, v in _both_orders(node):
        features = set(v.labels) - set(weights.labels)
        if len(weights.labels) < 2 or weights.labels[-1:] != node.summed or len(features) != 1:
            continue
        (*batch, i, j), (e,) = weights.labels, features
        scores, drops_nans = _softmax_input(weights.node)
        if i in v.labels or scores is None:
            continue
        values = v.arranged((*batch, j, e), node.sizes)
        if output := _fused(scores, weights.node, values, drops_nans, module):
            labels = (*batch, i, e)
            output = Reshape(output, tuple(node.sizes[label] for label in labels))
            return Permute(output, tuple(map(labels.index, node.labels)))
    return None


def _softmax_input(weights: Expr) -> tuple[Expr | None, bool]:
    """The x for which these are softmax(x, axis=-1), with batch axes perhaps joined or split.

    Also whether NaNs then become 0, which is how torch exports a query that sees no key.
    """
    p, wide, drops_nans = weights, widened(weights.dtype), False
    while True:
        match p:
            case Reshape(inner):
                p = inner
            case Cast(inner) if inner.dtype.bitsize >= 16 and widened(inner.dtype) is wide:
                p = inner
            case Where(condition, zero, inner) if condition is inner.ne(inner) and _is_zero(zero):
                p, drops_nans = inner, True
            case _:
                return _normalized_input(p, weights), drops_nans


def _is_zero(x: Expr) -> bool:
    return _is_zero(x.source) if isinstance(x, Reshape | Expand) else is_const(x, 0)


def _normalized_input(p: Expr, weights: Expr) -> Expr | None:
    match p:
        case Binary(Op.MUL, e, Expand(Binary(Op.DIV, Const(1.0), total))):
            pass
        case Binary(Op.DIV, e, Expand(total)):
            pass
        case _:
            return None
    last = (len(p.shape) - 1,)
    match e:
        case Unary(Op.EXP, Binary(Op.SUB, x, Expand(peak))) if x.shape[-2:] == weights.shape[-2:]:
            is_softmax = peak is Reduce(x, Op.MAX, last) and total is Reduce(e, Op.ADD, last)
            return x if is_softmax and x.dtype is widened(weights.dtype) else None
    return None


def _fused(
    scores: Expr, weights: Expr, values: Expr, drops_nans: bool, module: Module
) -> Expr | None:
    """`weights` @ `values`, if the `scores` that give those weights come from a product."""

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
    (d,), sizes, heads = product.summed, product.sizes, product.shape[:-2]
    if not _is_worth_fusing(product.shape, (sizes[d], values.shape[-1]), module):
        return None

    formulas, extras = _scalar_forms(product, between)
    softmax = postorder([weights], lambda x: () if x is scores else x.inputs)
    inside = {*formulas, *(x for x in softmax if x.kinds & Contract.bit)}
    readers = [user for x in inside for user in module.graph.users[x] if user not in inside]
    if len(readers) > 1 or not inside.isdisjoint(module.graph.outputs):
        return None
    if len(extras) > MOST_EXTRAS or len(formulas) > LARGEST_MODIFIER:
        return None

    def by_head(x: Expr, rank: int) -> Expr:
        """Queries and scores have an axis for the heads that share keys, which here is 1 long."""
        return Reshape(x, (*heads, *(1, *x.shape[-2:])[-rank:])) if x.shape else x

    operands = (
        by_head(q.arranged((*batch, i, d), sizes), 3),
        k.arranged((*batch, j, d), sizes),
        by_head(values, 2),
        *(by_head(x, 3) for x in extras),
    )
    # A softmax of nothing but -inf is NaN, and so that is what the kernel must give.
    attention = AttentionForward(operands, 1.0, False, ScoreModifier(formulas[scores]), False)
    output, _, row_sum = attention.results()
    if not drops_nans:
        return output
    # One NaN fills its whole row of weights. Zeros in their place still pass on those of `values`.
    own = operands[2]
    sums = Reduce(own * 0, Op.ADD, (len(own.shape) - 2,))
    zeros = Expand(Reshape(sums, (*heads, 1, 1, own.shape[-1])), output.shape)
    return Expand(Reshape(row_sum > 0, (*row_sum.shape, 1)), output.shape).where(output, zeros)


def _is_worth_fusing(scores: Shape, features: tuple[Size, Size], module: Module) -> bool:
    """With no keys at all the plain products give zeros, and the kernel would not."""
    *batch, queries, keys = map(hint, scores)
    are_many = math.prod(batch) * queries * keys >= MANY_SCORES
    widest = MOST_FEATURES_OF_MANY if are_many else MOST_FEATURES
    if not all(isinstance(n, int) and n <= widest for n in features):
        return False
    # A short input now may be a long one later, but one query of many keys is a decoder's step.
    may_grow = scores[-2] == scores[-1] and not isinstance(scores[-1], int)
    is_short = queries < FEWEST_FUSED_QUERIES or high(scores[-1]) < FEWEST_KEYS
    if (is_short and not may_grow) or low(scores[-1]) < 1:
        return False
    if module.is_for_gpus or may_grow:
        return True
    # A CPU's kernel pads few queries to a whole block. Their scores are cheap to store instead.
    padding = -queries % CPU_BLOCK * keys
    wasted = math.prod(batch) * padding * sum(map(high, features))
    return 2 * padding <= queries * keys or wasted <= MOST_WASTED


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
