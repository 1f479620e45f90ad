"""Canonicalisation: removes what does nothing, and brings the rest to the forms that fusion knows.

    reshape(reshape(detach(x * 1)))     ->   reshape(x)
    sum(expand(a) * expand(b), axis)    ->   contract(a, b)
    concat(a, b)                        ->   update(update(empty, first half, a), second half, b)

Each rule keeps every bit of the result, except that a contraction may sum in another order.
"""

from __future__ import annotations

from weftgrad.compiler.module import Module
from weftgrad.ir.expr import Binary, Const, Expr, Op, identity_of
from weftgrad.ir.graph.analysis import bytes_of
from weftgrad.ir.graph.control import Call, ControlFlow, Parameter
from weftgrad.ir.graph.custom import CustomKernel
from weftgrad.ir.graph.exchanges import Communication
from weftgrad.ir.graph.primitives import (
    Concat,
    Contiguous,
    Contract,
    Empty,
    Gather,
    GroupedProduct,
    Iota,
    Marker,
    Overlap,
    Placeholder,
    Reduce,
    Scatter,
    Slot,
    Update,
    Write,
)
from weftgrad.ir.graph.results import is_result_of
from weftgrad.ir.graph.views import Expand, Pad, Permute, Reshape, Slice, View, sliced
from weftgrad.ir.index import Shape, Size, high, prod
from weftgrad.ir.rewrite import RuleSet, rule
from weftgrad.ir.simplify import SIMPLIFY

SPARSE = 8  # A scatter that writes less than one element in so many is better done one by one.


def filled(scalar: Expr, shape: Shape) -> Expr:
    return Expand(Reshape(scalar, (1,) * len(shape)), shape)


def _is_stored(node: Expr) -> bool:
    """Whether it will have a buffer, and one that can be row-major."""
    is_custom = is_result_of(node, CustomKernel) or is_result_of(node, ControlFlow)
    return is_custom or isinstance(node, Slot | Contiguous | Write | Communication)


def in_memory(node: Expr) -> Expr:
    is_there = _is_stored(bytes_of(node)) or isinstance(bytes_of(node), Empty)
    return node if is_there else Contiguous(node)


@rule(Expr)
def drop_empty_tensors(node: Expr) -> Expr | None:
    """After this, no kernel has a loop that is known to be empty."""
    if 0 in node.shape:
        return None if isinstance(node, Slot | Placeholder) else Empty(node.dtype, node.shape)
    match node:
        case Write() if 0 in node.new.shape:
            return node.old
        case Pad(source, fill) if 0 in source.shape:
            return filled(fill, node.shape)
        case Reduce(source, combiner) if 0 in source.shape:
            return filled(identity_of(combiner, node.dtype), node.shape)
        case Contract() | GroupedProduct() | Gather() | Overlap() if any(
            0 in x.shape for x in node.inputs
        ):
            return filled(node.like(0), node.shape)
    return None


@rule(Call)
def inline_call(node: Call) -> Expr:
    return node.body.applied(lambda x: node.operands[x.number] if type(x) is Parameter else x)[0]


@rule(Marker)
def drop_marker(node: Marker) -> Expr | None:
    if isinstance(node, Contiguous) and not _is_stored(node.source):
        return None
    return node.source


@rule(View)
def drop_view_of_everything(node: View) -> Expr | None:
    match node:
        case Permute(source, order) if list(order) == sorted(order):
            return source
        case Reshape(source) | Expand(source) | Pad(source) | Slice(source, Const(0), step=1):
            return source if node.shape == source.shape else None
    return None


@rule(Reshape, Permute, Expand)
def merge_views(node: View) -> Expr | None:
    match node:
        case Reshape(Reshape(source), shape):
            return Reshape(source, shape)
        case Expand(Expand(source), shape):
            return Expand(source, shape)
        case Permute(Permute(source, first), second):
            return Permute(source, tuple(first[axis] for axis in second))
    return None


@rule(Reduce)
def drop_single_element_axes(node: Reduce) -> Expr | None:
    axes = tuple(axis for axis in node.axes if node.source.shape[axis] != 1)
    return node.replace(axes=axes) if axes else node.source


@rule(Reduce)
def recognize_contraction(node: Reduce) -> Expr | None:
    """sum(expand(a) * expand(b)) -> a contraction, when each is repeated along the other."""
    match node:
        case Reduce(Binary(Op.MUL, Expand(a), Expand(b)), Op.ADD, axes):
            sizes = node.source.shape
        case _:
            return None
    left, right = (tuple(i for i, n in enumerate(x.shape) if n != 1) for x in (a, b))
    kept = tuple(i for i, n in enumerate(node.shape) if n != 1)
    if not set(axes) <= set(left) & set(right) or not set(kept) <= {*left, *right}:
        return None
    a, b = (Reshape(x, tuple(sizes[i] for i in labels)) for x, labels in ((a, left), (b, right)))
    return Reshape(Contract(a, b, left, right, kept, sizes), node.shape)


@rule(Permute)
def transpose_grouped_operands(node: Permute) -> Expr | None:
    """(a @ b).T -> b.T @ a.T, so a transposed weight's gradient is made in that weight's order."""
    match node:
        case Permute(GroupedProduct(left, right, bounds), (0, 2, 1)):
            return GroupedProduct(Permute(right, (1, 0)), Permute(left, (1, 0)), bounds)
    return None


@rule(Concat)
def write_parts_in_place(node: Concat) -> Expr:
    """Each part's kernel then stores straight into the result, however many parts there are."""
    whole: Expr = Empty(node.dtype, node.shape)
    start: Size = 0
    for part in node.parts:
        count = part.shape[node.axis]
        whole = Update(
            whole, sliced(Placeholder(node.dtype, node.shape), node.axis, start, count), part
        )
        start += count
    return whole


@rule(Scatter)
def scatter_before_permuting(node: Scatter) -> Expr | None:
    """`x.T[rows] = v` -> a scatter into x itself, which need not transpose it out and back."""
    if not isinstance(old := node.old, Permute):
        return None
    index, new = (Permute(x, old.inverse) for x in (node.index, node.new))
    return Permute(Scatter(old.source, index, new, old.order[node.axis], node.combiner), old.order)


@rule(Update)
def scatter_through_view(node: Update) -> Expr | None:
    """`x[2:][rows] = v` -> a scatter into x itself, which need not copy the view out and back.

    The same view of the elements' own numbers says where each value goes. A miss reads number 0.
    """

    def viewed(whole: Expr, view: Expr = node.region) -> Expr:
        return view.replace(source=viewed(whole, view.source)) if isinstance(view, View) else whole

    def bare(x: Expr) -> Expr:
        return bare(x.source) if isinstance(x, Reshape | Contiguous) else x

    scatter = bytes_of(node.new)
    if not isinstance(scatter, Scatter) or bare(scatter.old) is not bare(viewed(node.old)):
        return None
    size, count = prod(node.shape), prod(scatter.new.shape)
    if SPARSE * high(count) > high(prod(scatter.shape)):
        return None
    numbers = Reshape(viewed(Reshape(Iota(size) + 1, node.shape)), scatter.shape)
    places = Gather(numbers, scatter.index, scatter.axis) - 1
    flat = Reshape(node.old, (size,)), Reshape(places, (count,)), Reshape(scatter.new, (count,))
    return Reshape(Scatter(*flat, 0, scatter.combiner), node.shape)


@rule(Write)
def store_what_is_written_to(node: Write) -> Expr | None:
    if isinstance(node, Update) and isinstance(node.region, Placeholder):
        return node.new
    return node.replace(old=in_memory(node.old))


@rule(Communication)
def store_what_is_sent(node: Communication) -> Expr | None:
    stored = _is_stored(bytes_of(node.source))
    return None if stored else node.replace(source=Contiguous(node.source))


@rule(CustomKernel)
def store_arguments(node: CustomKernel) -> Expr | None:
    return node.replace(operands=tuple(map(in_memory, node.operands)))


_GRAPH_RULES = RuleSet(
    drop_empty_tensors,
    inline_call,
    drop_marker,
    drop_view_of_everything,
    merge_views,
    drop_single_element_axes,
    recognize_contraction,
    transpose_grouped_operands,
    write_parts_in_place,
    scatter_before_permuting,
    scatter_through_view,
    store_what_is_written_to,
    store_what_is_sent,
    store_arguments,
)
CANONICAL_RULES = _GRAPH_RULES + SIMPLIFY


def canonicalize(module: Module) -> Module:
    return module.rewritten(CANONICAL_RULES)
