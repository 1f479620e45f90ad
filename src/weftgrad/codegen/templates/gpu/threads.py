"""The building blocks of GPU templates: threads over axes, wide accesses, and warp shuffles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Place
from weftgrad.errors import CompilerError
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.dtype import int32
from weftgrad.ir.expr import TRUE, Expr, IndexValue, Op, all_of, common_shape, less
from weftgrad.ir.index import Axis, Lane, Size, Var, ceil_div, high, hint, known_factor, prod
from weftgrad.ir.kernel.asynchronous import shared_layout
from weftgrad.ir.kernel.statements import Kernel, Load, Store, WarpShuffle
from weftgrad.ir.node import Node, substitute, walk
from weftgrad.ir.target import Target, Threads

T = TypeVar("T")

BLOCK = 256  # Threads in a task, unless there is a reason for more or fewer. Every GPU allows it.
THREADS_PER_CORE = 1024  # It takes about this many to hide the latency of memory.


def threads_of(target: Target) -> Threads:
    assert target.threads is not None
    return target.threads


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


@contextmanager
def each_thread(b: Builder, axes: Sequence[Axis]) -> Iterator[Place]:
    """A thread for each point, with neighbouring threads along the last axis."""
    extents = [axis.extent for axis in axes]
    count = prod(extents)
    size = min(BLOCK, power_of_two(high(count)))
    number = b.task(ceil_div(count, size)) * size + (b.thread(size) if size > 1 else 0)
    with b.if_(less(number, count)):
        yield dict(zip(axes, unflatten(number, extents), strict=True))


def each_task(b: Builder, axes: Sequence[Axis]) -> Place:
    """A task for each point."""
    return {axis: b.task(axis.extent) for axis in axes}


def those_that_fit(candidates: Iterable[Kernel], target: Target) -> Iterator[Kernel]:
    """Those within the target's shared memory. It is an error if none is."""
    found = False
    for kernel in candidates:
        if (shared := shared_layout(kernel)[1]) <= threads_of(target).shared_bytes:
            found = True
            yield kernel
    if not found:
        raise CompilerError(
            f"{kernel.name} needs {shared} bytes of shared memory, more than there is"
        )


def first_that_fits(candidates: Iterable[Kernel], target: Target) -> Kernel:
    return next(those_that_fit(candidates, target))


# ---- Accesses ----


def main_access(root: Node, axis: Axis) -> Load | Store | None:
    """Of those that move along `axis`, the one to the largest buffer. A store wins a tie."""
    accesses = [n for n in walk(root) if isinstance(n, Load | Store)]
    moving = [
        n for n in reversed(accesses) if isinstance(n.offset, Node) and axis in n.offset.symbols
    ]
    return max(moving, key=lambda access: hint(access.buffer.size), default=None)


def is_dense_along(root: Node, axis: Axis) -> bool:
    """Whether a step along `axis` is a step in memory, though perhaps not at every row's end."""
    access = main_access(root, axis)
    return (
        access is not None
        and substitute(access.offset, {axis: 1}) - substitute(access.offset, {axis: 0}) == 1
    )


def lanes_along(root: Node, axis: Axis, target: Target) -> int:
    """How many elements of `axis` a thread should take, for the widest access that is aligned."""
    access = main_access(root, axis)
    lanes = 1 if access is None else target.vector_bytes // max(access.buffer.dtype.itemsize, 2)
    while lanes > 1 and access is not None:
        at = Var("vector", 0, high(axis.extent) // lanes) * lanes + Lane(lanes)
        start = substitute(access.offset, {axis: at}) - Lane(lanes)
        if (
            high(axis.extent) >= lanes
            and not common_shape(start)
            and known_factor(start) % lanes == 0
        ):
            break
        lanes //= 2
    return lanes


def run_of(axis: Axis, start: Size, lanes: int) -> tuple[Size, Expr]:
    """`lanes` coordinates from `start`, a multiple of that, and whether each is inside the axis."""
    at = start if lanes == 1 else start + Lane(lanes)
    # One condition for all lanes lets them be a single access.
    return at, less(start if known_factor(axis.extent) % lanes == 0 else at, axis.extent)


def masked_at(root: T, axis: Axis, at: Size, inside: Expr) -> T:
    """Substitutes `at` for the axis, and masks the loads with `inside`."""

    def guard(node: Any) -> Any:
        return node.replace(mask=all_of(node.mask, inside)) if isinstance(node, Load) else node

    return substitute(root, {axis: at}, None if inside is TRUE else guard)


def masked_store_at(store: Store, axis: Axis, at: Size, inside: Expr) -> Store:
    """The same for a store, which is masked too."""
    store = masked_at(store, axis, at, inside)
    offset = store.offset + at if axis.extent == 1 else store.offset  # Offsets omit such an axis.
    return store.replace(offset=offset, mask=all_of(store.mask, inside))


# ---- Between threads ----


def lane_of(b: Builder, thread: Size) -> Expr:
    return IndexValue.make(thread % threads_of(b.target).warp, int32)


def across_threads(
    b: Builder, combiner: Op, value: Expr, thread: Size, width: int, in_loop: bool = False
) -> Expr:
    """Combines `value` over each run of `width` threads, and gives all of them the result.

    `width` is a power of two. `in_loop` adds the barrier that running it again needs.
    """
    warp = threads_of(b.target).warp
    value = _butterfly(b, combiner, value, thread, min(width, warp))
    if width <= warp:
        return value
    warps, partials = width // warp, b.scratch(value.dtype, (high(thread) + 1) // warp, "partials")
    if in_loop:  # Others may still be reading those of the last trip.
        b.barrier(partials)
    b.store(partials, thread // warp, value, less(thread % warp, 1))
    b.barrier(partials)
    lanes = min(warps, warp)  # Where warps outnumber lanes, each lane takes several.
    mine = thread // width * warps + thread % lanes
    value = Load(partials, mine)
    for more in range(lanes, warps, lanes):
        value = value.apply(combiner, Load(partials, mine + more))
    return _butterfly(b, combiner, value, thread, lanes)


def _butterfly(b: Builder, combiner: Op, value: Expr, thread: Size, width: int) -> Expr:
    """An all-reduce within a warp: lanes pair up, then pairs do, and so on."""
    value = b.local(value)
    for bit in range(width.bit_length() - 1):
        b.assign(value, value.apply(combiner, WarpShuffle(value, lane_of(b, thread) ^ (1 << bit))))
    return value
