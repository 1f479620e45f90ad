"""Takes a tensor node and coordinates, and gives the scalar expression for that element.

    relu(permute(x) + y) at (i, j)   ->   relu(x[8*j + i] + y[4*i + j])

Coordinates are passed down through views and elementwise operations until they reach a buffer,
where they become a load. Padding adds a condition on the way, which masks the loads below it.
"""

from __future__ import annotations

from collections.abc import Mapping

from weftgrad.codegen.nest import (
    Attend,
    AttendPaged,
    Axes,
    Fold,
    Grouped,
    Ranked,
    Running,
    Spectrum,
)
from weftgrad.compiler.layout import Layout
from weftgrad.errors import CompilerError
from weftgrad.ir.attention import shape_of
from weftgrad.ir.dtype import int64, widened
from weftgrad.ir.expr import (
    FALSE,
    TRUE,
    Const,
    Elementwise,
    Expr,
    IndexValue,
    Op,
    all_of,
    conjuncts,
    is_const,
    less,
    within,
)
from weftgrad.ir.graph.attention import Attention, PagedAttention
from weftgrad.ir.graph.complex import Fourier, Interleave
from weftgrad.ir.graph.primitives import (
    Argsort,
    Contiguous,
    Contract,
    Empty,
    Gather,
    GroupedProduct,
    Iota,
    Overlap,
    Recurrence,
    Reduce,
    Scan,
    Scatter,
    Update,
)
from weftgrad.ir.graph.results import Result
from weftgrad.ir.graph.views import Pad, Slice, View, with_axis
from weftgrad.ir.index import Axis, Shape, Size, ceil_div, clamped, high, low, minimum
from weftgrad.ir.kernel.statements import Buffer, Load, Store


def fold_axes(extents: Shape, letter: str = "k") -> Axes:
    return tuple(Axis(f"{letter}{i}", extent) for i, extent in enumerate(extents))


def _masked(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    if condition is TRUE or condition is FALSE:
        return value if condition is TRUE else otherwise
    already = isinstance(value, Load) and conjuncts(condition) <= conjuncts(value.mask)
    return value if already and is_const(otherwise, 0) else condition.where(value, otherwise)


class Lowering:
    """Turns nodes into scalar expressions: a load for one in `buffers`, and others inlined."""

    def __init__(self, buffers: Mapping[Expr, Buffer], layout: Layout) -> None:
        self.buffers, self.layout = buffers, layout
        self._known: dict[tuple[Expr, Shape, Expr], Expr] = {}

    def store(self, node: Expr, at: Shape, value: Expr, mask: Expr = TRUE) -> Store:
        return Store(self.buffers[node], self.layout.offset(node, at), value, mask)

    def read(self, node: Expr, at: Shape, valid: Expr = TRUE) -> Expr:
        """The element as a reader gets it. Where `valid` is false, `at` may be out of range."""
        key = node, at if node.shape else (), valid
        if key not in self._known:
            if valid is FALSE:
                self._known[key] = node.like(0)
            elif buffer := self.buffers.get(node):
                offset = self.layout.offset(node, key[1])
                is_safe = low(offset) >= 0 and high(offset) < low(buffer.size)
                self._known[key] = Load(buffer, offset, TRUE if is_safe else valid)
            else:
                self._known[key] = self.compute(*key)
        return self._known[key]

    def compute(self, node: Expr, at: Shape, valid: Expr = TRUE) -> Expr:
        match node:
            case Const() | IndexValue():
                return node
            case Empty():
                return node.like(0)
            case Iota(_, dtype):
                return IndexValue.make(at[0], dtype)
            case Elementwise():
                return node.with_inputs([self.read(x, at, valid) for x in node.inputs])
            case Contiguous(source):
                return self.read(source, at, valid)
            case Pad(source, fill):
                inside = node.is_inside(at)
                value = self.read(source, node.locate(at), all_of(valid, inside))
                return _masked(inside, value, self.read(fill, ()))
            case View():
                return self.read(node.source, self.locate(node, at), valid)
            case Interleave(first, second):
                halves = (self.read(x, at[:-1], valid) for x in (first, second))
                return _masked(less(at[-1], 1), *halves)
            case Gather(source, index, axis):
                place, found = self.look_up(index, at, source.shape[axis], valid)
                valid = all_of(valid, less(0, source.shape[axis]))  # Or no place is in range.
                return found.where(self.read(source, with_axis(at, axis, place), valid), 0)
            case Reduce(source, combiner, folded):
                order = [axis for axis in self.layout.order(source) if axis in folded]
                axes = fold_axes(tuple(source.shape[axis] for axis in order))
                inner = dict(zip(order, axes, strict=True))
                at = tuple(inner.get(axis, i) for axis, i in enumerate(at))
                return Fold(combiner, axes, self.read(source, at))
            case Contract():
                return self.contract(node, at)
            case GroupedProduct():
                return self.grouped_product(node, at)
            case Overlap():
                return self.overlap(node, at, valid)
            case Scan(source, combiner):
                return Running(combiner, self.read(source, at))
            case Recurrence(source, decay):
                return Running(Op.ADD, self.read(source, at), self.read(decay, at))
            case Argsort(keys, axis):
                (along,) = fold_axes((keys.shape[axis],))
                key = self.read(keys, with_axis(at, axis, along))
                return Ranked(along, key, at[axis], node.dtype)
            case Fourier(source, axis, _, sign, scale):
                (along,) = fold_axes((node.length,))
                real, imag = (
                    self.read(source, (*with_axis(at[:-1], axis, along), i)) for i in (0, 1)
                )
                value = Spectrum(along, real, imag, sign, at[axis], at[-1])
                return value if scale == 1 else value * scale
        raise CompilerError(f"{type(node).__name__} should have been rewritten before lowering")

    def locate(self, view: View, at: Shape) -> Shape:
        if not isinstance(view, Slice):
            return view.locate(at)
        match self.read(view.start, ()):
            case Const(int(start)) | IndexValue(start):
                return view.locate(at, start)
            case loaded:
                return view.locate(at, clamped(loaded, high(view.source.shape[view.axis])))

    def look_up(self, index: Expr, at: Shape, size: Size, valid: Expr) -> tuple[Size, Expr]:
        """A coordinate that is always in range, and whether the index really was."""
        wanted = self.read(index, at, valid).cast(int64)
        found = (wanted >= 0) & (wanted < IndexValue.make(size, int64))
        return clamped(wanted, size), found

    def contract(self, node: Contract, at: Shape) -> Expr:
        summed = [label for label in node.summed if node.sizes[label] != 1]
        letter = "k" if node in self.buffers else "j"  # Inlined, it is within another fold.
        axes = fold_axes(tuple(node.sizes[label] for label in summed), letter)
        place = dict(zip((*node.labels, *summed), (*at, *axes), strict=True))
        left, right = (
            self.read(x, tuple(place.get(label, 0) for label in labels)).cast(widened(node.dtype))
            for x, labels in ((node.left, node.left_labels), (node.right, node.right_labels))
        )
        return (Fold(Op.ADD, axes, left * right) if axes else left * right).cast(node.dtype)

    def grouped_product(self, node: GroupedProduct, at: Shape) -> Expr:
        (k,), (row, column) = fold_axes(node.left.shape[1:]), at[-2:]
        group = Axis("group", node.right.shape[0]) if node.cuts_rows else at[0]
        ragged = row if node.cuts_rows else k
        assert isinstance(group, Axis) and isinstance(ragged, Axis)
        left = self.read(node.left, (row, k))
        right = self.read(node.right, (group, k, column) if node.cuts_rows else (k, column))
        total = Fold(Op.ADD, (k,), left.cast(widened(node.dtype)) * right.cast(widened(node.dtype)))
        start, stop = (self.read(node.bounds, (group + i,)) for i in (0, 1))
        return Grouped(total, group, ragged, start, stop).cast(node.dtype)

    def overlap(self, node: Overlap, at: Shape, valid: Expr) -> Expr:
        source, i = node.source, at[node.axis]
        count, size = source.shape[node.axis], source.shape[-1]
        # Counts back over the windows that could hold this element.
        span = (size - 1) * node.dilation + 1
        back: Size = 0 if node.is_disjoint else Axis("k0", minimum(ceil_div(span, node.step), span))
        window, distance = i // node.step - back, i % node.step + back * node.step
        tap = distance // node.dilation
        inside = all_of(
            within(window, 0, count), less(tap, size), less(distance % node.dilation, 1)
        )
        value = self.read(source, (*with_axis(at, node.axis, window), tap), all_of(valid, inside))
        value = _masked(inside, value, node.like(0))
        if isinstance(back, Axis):
            return Fold(Op.ADD, (back,), value.cast(widened(node.dtype))).cast(node.dtype)
        return value

    def attend(self, result: Result, batch: Shape, five: Shape) -> Store:
        node = result.operation
        assert isinstance(node, Attention)
        read = [
            self.read(x, shape_of(letters, batch, five))
            for x, letters in zip(node.operands, node.operand_letters, strict=True)
        ]
        if node.modifier:
            read[3:] = [node.modifier.bound(read[3:])]
        operands, part = tuple(x.cast(widened(x.dtype)) for x in read), node.parts[result.number]
        options = node.scale, node.causal, node.modifier is not None, node.zero_if_masked
        value = Attend(operands, part, *options).cast(result.dtype)
        store = self.store(result, shape_of(part.letters, batch, five), value)
        # An offset omits an axis of size 1, but templates store a statistic along the queries.
        is_single = part.letters[-1] == "i" and node.extents[1][1] == 1
        return store.replace(offset=store.offset + five[1]) if is_single else store

    def attend_paged(self, node: PagedAttention, axes: Axes, inner: Axes) -> Store:
        (token, head), (g, d, page, slot, entry) = axes, inner
        q, k, v = (
            self.read(x, at).cast(widened(x.dtype))
            for x, at in (
                (node.q, (token, head, g, d)),
                (node.keys, (head, page, d, slot)),
                (node.values, (head, page, slot, d)),
            )
        )
        listed, length = self.read(node.table, (token, entry)), self.read(node.lengths, (token,))
        options = node.scale, node.window, node.softcap
        value = AttendPaged(q, k, v, listed, length, page, slot, entry, *options)
        return self.store(node.results()[0], (token, head, g, d), value.cast(node.q.dtype))

    def write(self, node: Update | Scatter, at: Shape) -> Store:
        """The store for the element at `at` of what is written."""
        value = self.read(node.new, at)
        if isinstance(node, Update):
            view = node.region
            while isinstance(view, View):
                at = self.locate(view, at)
                view = view.source
            return self.store(node, at, value)
        place, found = self.look_up(node.index, at, node.shape[node.axis], TRUE)
        store = self.store(node, with_axis(at, node.axis, place), value, found)
        if node.combiner is None:
            return store
        return store.replace(value=Load(store.buffer, store.offset).apply(node.combiner, value))
