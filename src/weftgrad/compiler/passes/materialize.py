"""Materialisation: decides which nodes are computed once, into a buffer. The rest are inlined.

    a = exp(v)                     a: stored, since each element is read 64 times
    b = expand(a) * x        ->    b: inlined into the sum
    y = sum(b, axis=1)             y: stored, since a reduction needs loops of its own

This errs towards a buffer: if the writer and all its readers later end up in one kernel, the
buffer disappears again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from weftgrad.compiler.module import Module
from weftgrad.ir.dtype import bfloat16, int8, int32, uint8
from weftgrad.ir.expr import Cast, Elementwise, Expr, effort
from weftgrad.ir.graph.analysis import Product, elements, is_anchor, values_read
from weftgrad.ir.graph.attention import Attention
from weftgrad.ir.graph.primitives import (
    Contiguous,
    Contract,
    Gather,
    GroupedProduct,
    Placeholder,
    Reduce,
    Slot,
)
from weftgrad.ir.graph.results import MultiResult
from weftgrad.ir.graph.views import Expand, Unfold, View
from weftgrad.ir.index import prod
from weftgrad.ir.kernel.dots import is_symmetric
from weftgrad.ir.kernel.statements import Buffer

LOAD_EFFORT, GATHER_EFFORT = 2, 4
CHEAP_TO_REPEAT = 5  # Less effort than this is redone for every element of a broadcast.
CHEAP_TO_SHARE = 8  # Less than this is redone by each reader.
LARGEST_INLINED = 200
DEEPEST_INLINED = 48  # Lowering recurses this far.
PATTERN_DEPTH = 10
MOST_PATTERNS = 2500
LARGEST_SMALL = 1 << 18
MOST_CHANNELS = 1 << 14
LONGEST_RUN = 128
LARGEST_RUN_EFFORT = 32  # Several rows share the unpacking of a run, however much work that is.
INPUT = "it is an input"


def materialize(module: Module) -> Module:
    graph = module.graph
    optimize = module.optimize and _is_worth_fusing(graph.users)
    reasons = _choose_stored(graph.users, set(graph.outputs), module.constants, optimize)
    return with_buffers(replace(module, optimize=optimize), reasons)


def with_buffers(module: Module, reasons: Mapping[Expr, str]) -> Module:
    """Gives each input a buffer, and then each of these nodes."""
    reasons = dict.fromkeys(module.graph.slots, INPUT) | dict(reasons)
    buffers = {x: _buffer(f"n{i}", x) for i, x in enumerate(reasons)}
    return replace(module, buffers=buffers, reasons=reasons)


def _buffer(name: str, node: Expr) -> Buffer:
    value = node.source if isinstance(node, Contiguous) else node
    return Buffer(name, node.dtype, prod(node.shape), is_symmetric=is_symmetric(value))


@dataclass
class _Use:
    """How a node is read, looking through views."""

    count: int = 0
    repeated: bool = False  # Some reader takes each element many times.
    contracted: bool = False
    unfolded: bool = False
    attended: bool = False
    in_place: bool = False  # By a grouped product, which has nowhere to pack it.
    only_folded: bool = True  # It is used for reductions alone, which can often share a pass.


@dataclass(frozen=True)
class _Inlined:
    """What a reader takes on by inlining a node."""

    effort: int
    depth: int
    largest_source: int
    follows_anchor: bool
    is_narrow: bool  # It is cheap arithmetic on inputs of 8 and 16 bits.
    has_bytes: bool

    @property
    def unpacks(self) -> bool:
        """Whether it is like a quantised weight: bytes, and perhaps their scales."""
        return self.is_narrow and self.has_bytes


def _is_widened_by_reader(node: Expr, use: _Use) -> bool:
    """Attention copies its operands in any case, and is faster if it sees that they are narrow."""
    return use.attended and isinstance(node, Cast) and node.x.dtype is bfloat16


def _uses(users: Mapping[Expr, Sequence[Expr]]) -> dict[Expr, _Use]:
    uses: dict[Expr, _Use] = {}
    for node in reversed(list(users)):
        use = uses[node] = _Use()
        for user in users[node]:
            if node not in values_read(user):
                continue
            if isinstance(user, Attention) and node in user.operands[:3]:
                use.contracted = use.repeated = True  # Keys are read for each block of queries.
                use.attended = True
            is_free = isinstance(user, View) or _is_widened_by_reader(user, uses[user])
            through = uses[user] if is_free else _Use()
            use.attended |= through.attended
            use.count += max(through.count, 1)
            use.contracted |= through.contracted or isinstance(user, Product)
            use.in_place |= through.in_place or (type(user) is GroupedProduct and node is user.left)
            use.unfolded |= through.unfolded or (isinstance(user, Unfold) and through.contracted)
            is_passed_on = isinstance(user, Elementwise) and bool(users[user])
            use.only_folded &= isinstance(user, Reduce) or (is_passed_on and uses[user].only_folded)
            grows = elements(user) > elements(node) or isinstance(user, MultiResult)
            can_repeat = isinstance(user, Expand | Unfold | Gather | Contract) or not node.shape
            use.repeated |= through.repeated or (can_repeat and grows)
    return uses


def _choose_stored(
    users: Mapping[Expr, Sequence[Expr]],
    outputs: Collection[Expr],
    constants: Collection[Expr],
    fuse: bool,
) -> dict[Expr, str]:
    """The nodes that get a buffer, and why. Each is after its inputs, as it is in `users`."""
    uses, stored = _uses(users), {}
    inlined: dict[Expr, _Inlined] = {}
    regions: set[Expr] = set()
    for node in users:
        if isinstance(node, Placeholder) or (isinstance(node, View) and node.source in regions):
            regions.add(node)  # Says where an Update writes, and has no value.
            continue
        parts = [inlined[x] for x in dict.fromkeys(values_read(node)) if x not in regions]
        whole = _Inlined(
            effort(node) + sum(part.effort for part in parts),
            1 + max((part.depth for part in parts), default=0),
            max((part.largest_source for part in parts), default=0),
            any(part.follows_anchor for part in parts),
            effort(node) <= 1 and all(part.is_narrow for part in parts),
            any(part.has_bytes for part in parts),
        )
        if isinstance(node, Gather):  # It is no outer product, however small its table is.
            whole = replace(
                whole, effort=whole.effort + GATHER_EFFORT, largest_source=elements(node)
            )
        if fuse and node not in outputs and _is_run_of_longer_sum(node, users):
            inlined[node] = replace(
                whole, effort=min(whole.effort, LARGEST_RUN_EFFORT), largest_source=0
            )  # So what follows is not stored either.
            continue
        reason = _requirement(node, outputs) or _reason_to_store(node, whole, uses[node], fuse)
        if node in constants and not reason and _is_per_channel(node, whole, uses[node]):
            reason = "it is a constant, and so is computed only once"
        if reason:
            stored[node] = reason
            is_input = isinstance(node, Slot)
            whole = _Inlined(
                LOAD_EFFORT,
                0,
                elements(node),
                not is_input,
                is_input and node.dtype.itemsize <= 2,
                node.dtype in (int8, uint8),
            )
        inlined[node] = whole
    return stored


def _requirement(node: Expr, outputs: Collection[Expr]) -> str | None:
    if isinstance(node, Slot):
        return INPUT
    if node in outputs:
        return "it is a result, or a tensor of the program still holds it"
    if isinstance(node, Contiguous):
        return "it was asked to be contiguous"
    return "it needs loops of its own" if is_anchor(node) else None


def _is_run_of_longer_sum(node: Expr, users: Mapping[Expr, Sequence[Expr]]) -> bool:
    """Whether it is a short product of bytes, which is only scaled and summed over its batch axis.

    Operands with a scale for each block give this. Stored, it would be an outer product's size.
    """
    if not isinstance(node, Contract) or node.accumulator is not int32:
        return False
    reader: Expr = node
    while len(users[reader]) == 1 and isinstance(reader := users[reader][0], Elementwise):
        pass
    if not isinstance(reader, Reduce) or len(node.shape) - 1 in reader.axes:
        return False
    shared = set(node.left_labels) & set(node.right_labels)
    depth = prod(node.sizes[label] for label in node.summed)
    return depth in range(2, LONGEST_RUN + 1) and all(node.labels[i] in shared for i in reader.axes)


def _is_per_channel(node: Expr, whole: _Inlined, use: _Use) -> bool:
    is_small = elements(node) <= MOST_CHANNELS and bool(node.shape) and not use.contracted
    return isinstance(node, Elementwise) and use.repeated and is_small and not whole.unpacks


def _reason_to_store(node: Expr, whole: _Inlined, use: _Use, fuse: bool) -> str | None:
    if isinstance(node, MultiResult):
        return None  # Its results have the buffers.
    if whole.depth >= DEEPEST_INLINED:
        return "the chain behind it is too long"
    if isinstance(node, View) or not node.inputs or _is_widened_by_reader(node, use):
        return None
    if whole.effort >= LARGEST_INLINED:
        return "it is too much work to add to a reader"
    if use.unfolded:
        return "a convolution reads it through overlapping windows"
    if use.in_place:
        return "a grouped product reads it one element at a time"
    if whole.unpacks and fuse:
        return None  # Its values would take several times the memory, and the time to read.
    if isinstance(node, Cast) and node.dtype in (int8, uint8) and whole.follows_anchor:
        return "it is quantised, and bytes take the least time to write and to read"
    if use.repeated and whole.effort >= CHEAP_TO_REPEAT:
        return "a reader takes each element many times"
    if elements(node) > 4 * whole.largest_source:
        return None  # An outer product may be far too large to store, and need never be.
    if use.contracted and whole.follows_anchor:
        return "a product reads it, and it is best computed once, by the kernel before"
    if use.count > 1 and whole.effort >= CHEAP_TO_SHARE * (2 if use.only_folded else 1):
        return "it has several readers, and is too expensive to compute for each"
    return None if fuse else "fusion is off"


def _is_worth_fusing(nodes: Iterable[Expr]) -> bool:
    """False for a long graph of small tensors that does not repeat itself, as a model's layers do.

    Fusing would give thousands of different kernels, each of which takes far longer to compile
    than it could save. Unfused, the operations share a few dozen.
    """
    # Each node gets a number for its pattern: its operation, and what is a few steps behind it.
    # Sizes do not count. Other sizes need other kernels with fusion off too, or else share code.
    patterns: dict[Expr, list[int]] = {}
    small = set()
    for node in nodes:
        own = hash((type(node), node.dtype, len(node.shape), getattr(node, "op", None)))
        behind = [patterns[x] for x in node.inputs]
        patterns[node] = [own, *map(hash, zip([own] * PATTERN_DEPTH, *behind, strict=False))]
        if elements(node) <= LARGEST_SMALL:
            small.add(patterns[node][-1])
    return len(small) <= MOST_PATTERNS
