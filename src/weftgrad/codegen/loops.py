"""The pieces that templates are made of: tasks, vector loops, accumulators, transposes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.nest import Axes, Fold, Nest, points, typical
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import TRUE, Binary, Const, Expr, Op, all_of, common_shape, identity_of, less
from weftgrad.ir.index import Axis, Lane, Size, ceil_div, high, maximum, minimum, prod
from weftgrad.ir.kernel.statements import Load, Local, Shuffle, Store
from weftgrad.ir.node import Node, postorder, substitute, walk
from weftgrad.ir.target import Target

T = TypeVar("T")
Place = dict[Axis, Size]  # A point of a nest: what to `substitute` for each axis.

WORK_PER_TASK = 1 << 16  # Less than this does not pay for waking another core.
TASKS_PER_CORE = 8  # More tasks than cores, so that a slow core is given fewer.
LARGEST_UNROLLED_FOLD = 9


def task_count(target: Target, work: Size) -> Size:
    """How many tasks to cut this much work into: one, or a multiple of the cores in use."""
    if target.cores == 1:
        return 1
    tasks = maximum(minimum(work // WORK_PER_TASK, target.cores * TASKS_PER_CORE), 1)
    return (
        tasks - tasks % target.cores if isinstance(tasks, int) and tasks > target.cores else tasks
    )


@contextmanager
def loops(
    b: Builder, axes: Sequence[Axis], outer: Mapping[Axis, Size] | None = None
) -> Iterator[Place]:
    """A loop per axis, the first outermost. Gives each axis's counter, and those in `outer`."""
    place = dict(outer or {})
    with ExitStack() as stack:
        for axis in axes:
            place[axis] = stack.enter_context(b.loop(0, substitute(axis.extent, place), axis.name))
        yield place


@contextmanager
def parallel(b: Builder, axes: Sequence[Axis], tasks: Size) -> Iterator[Place]:
    """Like `loops`, with the leading axes shared out among about `tasks` tasks."""
    shared = 0
    while high(tasks) > 1 and shared < len(axes) and typical(axes[:shared]) < 8 * high(tasks):
        shared += 1
    extents = [axis.extent for axis in axes[:shared]]
    count = prod(extents)
    if isinstance(count, int) and isinstance(tasks, int):
        share: Size = max(1, ceil_div(count, tasks))
        first = b.task(ceil_div(count, share)) * share
    else:
        share = ceil_div(count, tasks)
        first = b.task(minimum(tasks, count)) * share
    with b.loop(first, first + 1 if share == 1 else minimum(first + share, count), "unit") as unit:
        place = dict(zip(axes[:shared], unflatten(unit, extents), strict=True))
        with loops(b, axes[shared:], place) as place:
            yield place


def task_for_each(b: Builder, axes: Sequence[Axis]) -> Place:
    """Gives each point a task, and gives the running task's point."""
    extents = [axis.extent for axis in axes]
    return dict(zip(axes, unflatten(b.task(prod(extents)), extents), strict=True))


def lanes_for(target: Target, root: Node, extent: Size, registers: int = 1) -> int:
    """A power of two that fills `registers` registers, or less if the axis is short."""
    dtypes = [node.dtype for node in walk(root) if isinstance(node, Load | Fold)] or [float32]
    most = registers * min(map(target.lanes, dtypes))
    while registers > 1 and high(extent) < 4 * most and high(extent) % most:
        most, registers = most // 2, registers // 2
    return max(2, min(most, 1 << (high(extent) - 1).bit_length()))


def epilogue_lanes(target: Target, nest: Nest, extent: Size) -> int:
    """Two registers hide latency. It takes four to fill one with bytes."""
    has_bytes = any(store.buffer.dtype.itemsize == 1 for store in nest.stores)
    return lanes_for(target, nest, extent, 4 if has_bytes else 2)


def guarded(root: T, place: Mapping[Axis, Size], inside: Expr) -> T:
    """Substitutes a place that may lie beyond an axis. Loads then give 0 unless it is `inside`."""

    def guard(node: Any) -> Any:
        return node.replace(mask=all_of(node.mask, inside)) if isinstance(node, Load) else node

    return substitute(root, place, guard)


@dataclass(frozen=True)
class Strip:
    """One vector's worth of an axis: what strip-mining leaves for the innermost loop's body."""

    axis: Axis
    start: Size
    lanes: int
    mask: Expr = TRUE  # The lanes that lie inside the axis.

    @classmethod
    def ragged(cls, axis: Axis, start: Size, lanes: int) -> Strip:
        """A strip that may overrun the axis, and so is masked."""
        return cls(axis, start, lanes, less(start + Lane(lanes), axis.extent))

    @classmethod
    def at_lanes(cls, axis: Axis, at: Size) -> Strip:
        """The same, given each lane's coordinate."""
        lanes = high(common_shape(at)[0])
        return cls.ragged(axis, at - Lane(lanes), lanes)

    @property
    def at(self) -> Size:
        return self.start + Lane(self.lanes)

    def vectorize(self, root: T) -> T:
        """Substitutes the lanes for the axis, and masks the accesses beyond its end."""

        def guard(node: Any) -> Any:
            if isinstance(node, Store) and not common_shape(node.offset):
                node = node.replace(offset=node.offset + self.at)  # Offsets omit an axis of size 1.
            if isinstance(node, Store) or (isinstance(node, Load) and node.shape):
                return node.replace(mask=all_of(node.mask, self.mask))
            return node

        return substitute(root, {self.axis: self.at}, None if self.mask is TRUE else guard)


def strips(
    b: Builder, axis: Axis, lanes: int, first: Size = 0, stop: Size | None = None
) -> Iterator[Strip]:
    """Covers an axis, or its vectors from `first` to `stop`, with a loop and a masked tail.

    The caller's `for` body runs once for each of those, and so writes the code of both.
    """
    whole, count = axis.extent // lanes, ceil_div(axis.extent, lanes)
    stop = count if stop is None else minimum(stop, count)
    if whole == count:
        with b.loop(first, stop, axis.name) as i:
            yield Strip(axis, i * lanes, lanes)
    elif high(count) <= (4 if b.target.masked_memory else 1):  # Too short to be written twice.
        with b.loop(first, stop, axis.name) as i:
            yield Strip.ragged(axis, i * lanes, lanes)
    else:
        with b.loop(first, minimum(stop, whole), axis.name) as i:
            yield Strip(axis, i * lanes, lanes)
        with b.if_(less(whole, stop)):
            yield Strip.ragged(axis, whole * lanes, lanes)


def hoist(b: Builder, roots: tuple[Node, ...]) -> Any:
    """Loop-invariant code motion: computes into locals whatever depends on no axis."""
    varies: dict[Node, bool] = {}
    fixed: dict[Node, Expr] = {}
    for node in walk(*roots):
        varies[node] = isinstance(node, Axis | Fold | Store) or any(
            varies[c] for c in node.children
        )
        if varies[node] or node in roots:
            for child in node.children:
                worthwhile = isinstance(child, Expr) and not isinstance(child, Const | Local)
                if worthwhile and not varies[child] and child not in fixed:
                    fixed[child] = b.local(child)  # type: ignore[arg-type]
    return substitute(roots, fixed) if fixed else roots


def store_all(b: Builder, stores: Sequence[Store]) -> None:
    """Reads before it writes, since an output may share its memory with an input."""
    if len(stores) > 1:
        stores = [s.replace(value=b.local(s.value)) for s in stores]
    for store in stores:
        b.add(store)


def combine(combiner: Op, total: Expr, value: Expr) -> Expr:
    """One step of a fold. A sum of float products becomes a fused multiply-add."""
    match value:
        case Binary(Op.MUL, x, y) if combiner is Op.ADD and value.dtype.is_float:
            return x.fma(y, total)
    return total.apply(combiner, value)


def finite_max(row_max: Expr) -> Expr:
    """Softmax's shift. With no key seen the maximum is -inf, and subtracting that gives NaN."""
    return row_max.eq(-math.inf).where(0, row_max)


def outermost_folds(*roots: Node) -> list[Fold]:
    nodes = postorder(roots, lambda node: () if isinstance(node, Fold) else node.children)
    return [node for node in nodes if isinstance(node, Fold)]


def run_folds(b: Builder, roots: tuple[Node, ...]) -> Any:
    """Writes a loop for the folds in `roots`, each lane on its own, and substitutes the results."""
    by_axes: dict[Axes, list[Fold]] = {}
    for fold in outermost_folds(*roots):
        by_axes.setdefault(fold.axes, []).append(fold)
    results: dict[Node, Expr] = {}
    for axes, folds in by_axes.items():
        totals = [b.local(identity_of(f.combiner, f.dtype), f.shape, "total") for f in folds]
        for place in _each_point(b, axes):
            bodies = run_folds(b, substitute(tuple(fold.body for fold in folds), place))
            for fold, total, body in zip(folds, totals, bodies, strict=True):
                b.assign(total, combine(fold.combiner, total, body))
        results |= zip(folds, totals, strict=True)
    return substitute(roots, results) if results else roots


def _each_point(b: Builder, axes: Axes) -> Iterator[Place]:
    if points(axes) <= LARGEST_UNROLLED_FOLD and all(isinstance(a.extent, int) for a in axes):
        for point in itertools.product(*(range(high(axis.extent)) for axis in axes)):
            yield dict(zip(axes, point, strict=True))
    else:
        with loops(b, axes) as place:
            yield place


def horizontal_reduce(combiner: Op, vector: Expr) -> Expr:
    """Combines the lanes of a vector into a scalar, half against half."""
    while vector.shape:
        half = high(vector.shape[0]) // 2
        low, up = (Shuffle(vector, vector, tuple(range(i, i + half))) for i in (0, half))
        vector = low.apply(combiner, up)
    return vector


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """Transposes n vectors of n lanes, by swapping ever smaller blocks across the diagonal."""
    rows, n = list(rows), len(rows)
    size = n // 2
    while size:
        upper = tuple(n + j - size if j & size else j for j in range(n))
        lower = tuple(n + j if j & size else j + size for j in range(n))
        for i in (i for i in range(n) if not i & size):
            pair = rows[i], rows[i + size]
            rows[i], rows[i + size] = Shuffle(*pair, upper), Shuffle(*pair, lower)
        size //= 2
    return rows
