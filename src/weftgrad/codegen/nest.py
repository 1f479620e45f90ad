"""What a template is given: a fused group as scalar expressions over axes, with no loops chosen.

`(a @ b + bias).relu()` is a CONTRACT nest over the axes (i, j), with one store:

    out[N*i + j] = relu(Fold(ADD, (k,), a[K*i + k] * b[N*k + j]) + bias[j])

The anchor is the operation that decides the loops. Producers that were fused into it are inside a
Fold's body or a load (the prologue), and consumers surround the Fold (the epilogue).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum, auto
from typing import Any, TypeVar

from weftgrad.ir.attention import PAGE_SIZE, Argument, Part
from weftgrad.ir.coordinates import flatten
from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import Expr, Op, effort
from weftgrad.ir.index import (
    Axis,
    FloorDiv,
    Index,
    Lookup,
    Mod,
    Size,
    clamped,
    high,
    hint,
    maximum,
    minimum,
    prod,
    stride_of,
    symbols_of,
    terms_of,
)
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Sealed, Store
from weftgrad.ir.node import Node, find, ir_node, substitute, walk
from weftgrad.ir.rewrite import RuleSet, rewrite, rule
from weftgrad.ir.target import Target

T = TypeVar("T")
Axes = tuple[Axis, ...]


@ir_node
class Fold(Expr):
    """A reduction: combines `body` over all values of `axes`."""

    combiner: Op
    axes: Axes
    body: Expr

    def infer(self) -> None:
        self.derive(dtype=self.body.dtype, shape=self.body.shape, free=self.free - set(self.axes))


@ir_node
class Grouped(Expr):
    """A sum of products, in which `ragged` runs only from `start` to `stop` for each `group`.

    `ragged` is an axis of the nest, and then decides the group, or else is the one that is summed.
    """

    value: Fold
    group: Axis
    ragged: Axis
    start: Expr
    stop: Expr

    def infer(self) -> None:
        self.derive(dtype=self.value.dtype, shape=())


@ir_node
class Running(Expr):
    """An inclusive scan: combines `body` along the nest's inner axis, up to the current point.

    With `decay`, the total is multiplied by that at each step, which makes a linear recurrence.
    """

    combiner: Op
    body: Expr
    decay: Expr | None = None

    def infer(self) -> None:
        self.derive(dtype=self.body.dtype, shape=self.body.shape)


@ir_node
class Ranked(Expr):
    """An argsort: the position along `axis` of the `key` with this `rank`, from the smallest."""

    axis: Axis
    key: Expr
    rank: Size
    dtype: DType

    def infer(self) -> None:
        self.derive(shape=())


@ir_node
class Spectrum(Expr):
    """The real or the imaginary `part` of one `term` of the DFT of real + i * imag along `axis`."""

    axis: Axis
    real: Expr
    imag: Expr
    sign: int  # Of the exponent.
    term: Size
    part: Size

    def infer(self) -> None:
        self.derive(dtype=self.real.dtype, shape=())

    @property
    def length(self) -> int:
        return high(self.axis.extent)


@ir_node
class Attend(Expr):
    """An element of one of attention's results. The nest's inner axes are attention's five."""

    operands: tuple[Expr, ...]
    part: Part
    scale: float
    causal: bool
    has_modifier: bool = False  # Then the bias is a function of the score, which is Argument 0.
    zero_if_masked: bool = True

    def infer(self) -> None:
        self.derive(dtype=self.operands[0].dtype, shape=())

    def biased(self, score: Expr, bias: Expr) -> Expr:
        """What the softmax is taken of, given the scaled product and the bias at that place."""
        if self.has_modifier:
            return substitute(bias, {Argument(0, score.dtype): score})
        return score + bias

    def divisor(self, row_sum: Expr) -> Expr:
        """The sum is 0 only for a query whose scores are all -inf."""
        return row_sum.eq(0).where(1, row_sum) if self.zero_if_masked else row_sum


@ir_node
class AttendPaged(Expr):
    """An element of paged attention's result.

    The nest's axes are the token and the key head. Its inner axes are the query head, the feature,
    and the three here: a `page` of the cache, a `slot` in that, and an `entry` of the block table.
    """

    q: Expr
    k: Expr
    v: Expr
    listed: Expr  # The page in that entry.
    length: Expr
    page: Axis
    slot: Axis
    entry: Axis
    scale: float
    window: int
    softcap: float

    def infer(self) -> None:
        self.derive(dtype=self.q.dtype, shape=())

    @property
    def most_keys(self) -> int:
        return high(self.entry.extent) * PAGE_SIZE

    def stop(self, place: Mapping[Axis, Size]) -> Size:
        """The end of the keys that a token sees."""
        length = Lookup(substitute(self.length, place), self.most_keys)
        return minimum(length, self.entry.extent * PAGE_SIZE)

    def start(self, stop: Size) -> Size:
        return maximum(stop - self.window, 0) if self.window else 0

    def page_of(self, place: Mapping[Axis, Size], key: Size) -> Size:
        """It is clamped, so no table can lead a kernel out of bounds."""
        entry = minimum(key // PAGE_SIZE, self.entry.extent - 1)
        return clamped(substitute(self.listed, {**place, self.entry: entry}), self.page.extent)

    def capped(self, score: Expr) -> Expr:
        return (score / self.softcap).apply(Op.TANH) * self.softcap if self.softcap else score


@ir_node
class Invoke(Expr):
    """What a user's kernel leaves in the buffer that this is stored to."""

    code: Sealed
    arguments: tuple[Buffer, ...]
    variables: tuple[Index, ...]
    reads: tuple[Load, ...]  # All of each argument that it does not write.
    dtype: DType

    def infer(self) -> None:
        self.derive(shape=())


class Anchor(StrEnum):
    """The kind of a nest, which selects its templates."""

    MAP = auto()  # Any folds are independent from one element to the next: a column reduction.
    ROW = auto()  # All folds run over `inner`, and may use each other. Stores may use `inner` too.
    CONTRACT = auto()  # One fold, a sum of products.
    GROUPED = auto()  # One Grouped.
    SCATTER = auto()  # Stores may collide along `inner`, which must run in order.
    SCAN = auto()  # One Running.
    SORT = auto()  # One Ranked, whose rank is `inner`.
    FOURIER = auto()  # One store, of a Spectrum that may be scaled. `inner` is its term and part.
    ATTENTION = auto()  # Each store is of an Attend.
    PAGED = auto()  # One store, of an AttendPaged.
    CUSTOM = auto()  # No template: a custom kernel or control flow. Stores cover their buffers.


@ir_node
class Nest(Node):
    """One fused group. For each point of `axes`, in any order: computes the values, then stores.

    `inner` has the axes that the anchor runs along, such as a softmax's row or a scan's steps. A
    Nest is interned (hash-consed), so identical layers give the same object and share kernels.
    """

    anchor: Anchor
    axes: Axes  # The last one is contiguous in memory, where any is.
    inner: Axes
    stores: tuple[Store, ...]
    # Weights, usually. A kernel that reads only these runs once, which is how they are prepacked.
    constant_inputs: tuple[Buffer, ...] = ()

    def is_constant(self, value: Expr) -> bool:
        """Whether it reads only `constant_inputs`, so that packing it costs nothing per call."""
        return bool(self.constant_inputs) and value.symbols - {*find(Axis, value)} <= {
            *self.constant_inputs
        }

    @property
    def name(self) -> str:
        folded = [axis for fold in find(Fold, self)[:1] for axis in fold.axes]
        kind = "column" if folded and self.anchor is Anchor.MAP else self.anchor
        axes = (*self.axes, *(self.inner or folded))
        return "_".join([kind, *(str(a.extent) if type(a.extent) is int else "n" for a in axes)])


Template = Callable[[Nest, Target], Iterator[list[Kernel]]]  # `templates/` has the contract.


def volume(axes: Sequence[Axis]) -> Size:
    """How many points the axes have."""
    return prod([axis.extent for axis in axes])


def points(axes: Sequence[Axis]) -> int:
    """The most that `volume` can be, for what must be right at every size."""
    return math.prod([high(axis.extent) for axis in axes])


def typical(axes: Sequence[Axis]) -> int:
    """What `volume` is in a typical run, for what only makes a kernel faster."""
    return math.prod([max(hint(axis.extent), 1) for axis in axes])


def position(axes: Sequence[Axis]) -> Size:
    """The offset of a point in a dense buffer."""
    return flatten(axes, [axis.extent for axis in axes])


def work_of(*roots: Node) -> int:
    """Roughly the instructions for one point, were it computed as scalars."""
    total = 0
    for node in walk(*roots):
        total += effort(node) + 2 * isinstance(node, Load | Store)
        if isinstance(node, Fold):
            total += typical(node.axes) * (1 + work_of_body(node))
    return total


def work_of_body(fold: Fold) -> int:
    """The same for one step of a fold, without what can be hoisted out of it."""
    varying = (node for node in walk(fold.body) if not node.symbols.isdisjoint(fold.axes))
    return sum(effort(node) + 2 * isinstance(node, Load) for node in varying)


def main_load(*roots: Node) -> Load | None:
    """The load from the largest buffer, whose order in memory a loop nest had best follow."""
    loads = find(Load, *roots)
    largest = max((load.buffer for load in loads), key=lambda b: hint(b.size), default=None)
    # Of a quantised block, the values count and not their scale.
    ours = (load for load in loads if load.buffer is largest)
    return max(
        ours, key=lambda x: prod(hint(t) + 1 for t, _ in terms_of(x.offset)[0]), default=None
    )


def is_contiguous(access: Load | Store | None, axis: Axis) -> bool:
    return access is not None and stride_of(access.offset, axis) == 1


def indices_in(*roots: Node) -> list[Index]:
    """Every whole index expression: the offsets, and what masks and values are made from."""
    users = (node for node in walk(*roots) if not isinstance(node, Index | Fold | Nest))
    return list(dict.fromkeys(c for n in users for c in n.children if isinstance(c, Index)))


def merged(axes: Sequence[Axis]) -> tuple[Axis, dict[Axis, Size]]:
    """One axis that runs over all of `axes`, and each of them in terms of it."""
    whole = Axis("".join(axis.name for axis in axes), prod(axis.extent for axis in axes))
    mapping: dict[Axis, Size] = {}
    rest: Size = whole
    for axis in reversed(axes[1:]):
        mapping[axis], rest = rest % axis.extent, rest // axis.extent
    return whole, mapping | {axes[0]: rest}


def merge_adjacent(axes: Axes, indices: Sequence[Size]) -> tuple[Axes, dict[Axis, Size]]:
    """Merges neighbouring axes wherever that makes no index harder to compute."""
    runs = [[axis] for axis in axes[-1:]]
    for axis in reversed(axes[:-1]):
        run = [axis, *runs[0]]
        affected = [x for x in indices if not symbols_of(x).isdisjoint(run)]
        whole, mapping = merged(run)
        if all(_stays_cheap(x, run[-1], substitute(x, mapping), whole) for x in affected):
            runs[0] = run
        else:
            runs.insert(0, [axis])
    results = [merged(run) for run in runs]
    mapping = {old: new for _, part in results for old, new in part.items() if old is not new}
    return tuple(whole for whole, _ in results), mapping


def _stays_cheap(before: Size, last: Axis, after: Size, whole: Axis) -> bool:
    def divisions(x: Size) -> int:
        return 0 if isinstance(x, int) else sum(isinstance(n, FloorDiv | Mod) for n in walk(x))

    stays_linear = stride_of(before, last) is None or stride_of(after, whole) is not None
    return stays_linear and divisions(after) <= divisions(before)


def rebind(root: T, old: Axes, new: Axes, mapping: Mapping[Any, Size]) -> T:
    """Makes the folds over `old` run over `new`, with `mapping` giving the old in the new."""

    @rule(Fold)
    def change_axes(fold: Fold) -> Expr | None:
        return (
            Fold(fold.combiner, new, substitute(fold.body, mapping)) if fold.axes == old else None
        )

    return root if old == new else rewrite(root, RuleSet(change_axes))


def coalesce(nest: Nest) -> Nest:
    """The same nest with as few axes as memory allows, so that inner loops are long."""
    stores, inner = nest.stores, nest.inner
    if nest.anchor in (Anchor.GROUPED, Anchor.PAGED):  # Each of their axes has a role.
        return nest
    if nest.anchor is Anchor.ROW:
        inner, mapping = merge_adjacent(nest.inner, indices_in(*stores))
        stores = substitute(rebind(stores, nest.inner, inner, mapping), mapping)
    else:
        for old in dict.fromkeys(fold.axes for fold in find(Fold, *stores)):
            stores = rebind(stores, old, *merge_adjacent(old, indices_in(*stores)))
    axes, mapping = merge_adjacent(nest.axes, indices_in(*stores))
    return Nest(nest.anchor, axes, inner, substitute(stores, mapping), nest.constant_inputs)
