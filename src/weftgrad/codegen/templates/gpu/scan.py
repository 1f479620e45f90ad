"""Parallel scans: Hillis and Steele's within a warp, and reduce-then-scan across tasks.

    # before
    y[i, j] = Running(ADD, x[i, j])
    # after: a task has row i
    carry = 0
    for each block of the row:
        own = the scan of this thread's 16 bytes
        own += the totals of the earlier lanes, by warp shuffles
        own += carry + the totals of the earlier warps, by shared memory
        y[i, this thread's elements] = own; carry += the block's total

Many short scans get a thread each. A few long rows are cut into chunks, whose totals are found and
scanned first.

An element is a step y -> combiner(decay * y, value). Two steps compose into such a step, which lets
a linear recurrence run in parallel.
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import store_all
from weftgrad.codegen.nest import Nest, Running, is_contiguous, points, position, typical, volume
from weftgrad.codegen.templates.gpu.threads import (
    BLOCK,
    each_task,
    each_thread,
    lane_of,
    lanes_along,
    masked_at,
    masked_store_at,
    power_of_two,
    run_of,
    threads_of,
)
from weftgrad.ir.dtype import DType, float64
from weftgrad.ir.expr import TRUE, Expr, Op, common_shape, const, identity_of, less, within
from weftgrad.ir.index import Axis, Lane, Size, ceil_div, high, minimum, prod
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Local, Shuffle, Store, WarpShuffle
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

CHUNK = 8 * BLOCK
LONGEST_FOR_A_THREAD = 16

Step = tuple[Expr, ...]  # The value, and the decay if there is one.


def scan(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    yield scan_stages(nest, target)


def scan_stages(nest: Nest, target: Target, stage: int = 0) -> list[Kernel]:
    template, (axis,), rows = _Scan(nest, target), nest.inner, typical(nest.axes)
    has_columns = bool(nest.axes) and is_contiguous(nest.stores[0], nest.axes[-1])
    if points([axis]) <= LONGEST_FOR_A_THREAD or (has_columns and rows >= target.cores * BLOCK):
        return [template.by_threads()]
    if points([axis]) <= 2 * CHUNK or rows >= 2 * target.cores:
        return [template.by_tasks(Axis("chunk", 1), points([axis]))]

    chunks = Axis(f"chunk{stage}", ceil_div(axis.extent, CHUNK))
    size, offset = volume((*nest.axes, chunks)), position((*nest.axes, chunks))
    carried, *totals = (
        Load(Buffer(f"{name}{stage}", template.dtype, size), offset)
        for name in ("carried", "totals", "decays")[: 1 + len(template.neutral)]
    )
    store = Store(carried.buffer, offset, Running(template.running.combiner, *totals))
    return [
        template.by_tasks(chunks, CHUNK, totals=totals),
        *scan_stages(nest.replace(inner=(chunks,), stores=(store,)), target, stage + 1),
        template.by_tasks(chunks, CHUNK, carried=carried),
    ]


class _Scan:
    """Writes the kernels that scan one nest, with a thread or a task for each row or chunk."""

    def __init__(self, nest: Nest, target: Target) -> None:
        self.nest, self.target, (self.axis,) = nest, target, nest.inner
        (self.running,) = find(Running, nest)
        combiner = self.running.combiner
        rounds = self.running.dtype.is_float and combiner in (Op.ADD, Op.MUL)
        widens = rounds and threads_of(target).has_float64
        self.dtype: DType = float64 if widens else self.running.dtype
        neutral = identity_of(combiner, self.dtype), const(1, self.dtype)
        self.neutral: Step = neutral[: len(self.running.inputs)]
        self.step: Step = tuple(x.cast(self.dtype) for x in self.running.inputs)

    def compose(self, first: Step, second: Step) -> Step:
        if len(first) == 1:
            return (first[0].apply(self.running.combiner, second[0]),)
        return first[0] * second[1] + second[0], first[1] * second[1]

    def stores(self, result: Expr) -> tuple[Store, ...]:
        return substitute(self.nest.stores, {self.running: result.cast(self.running.dtype)})

    def by_threads(self) -> Kernel:
        b = Builder(self.nest.name, self.target)
        with each_thread(b, self.nest.axes) as place:
            total = b.local(self.neutral[0], hint="total")
            with b.loop(0, self.axis.extent, self.axis.name) as i:
                here = place | {self.axis: i}
                b.assign(
                    total, self.compose((total, *self.neutral[1:]), substitute(self.step, here))[0]
                )
                store_all(b, substitute(self.stores(total), here))
        return b.finish()

    def by_tasks(
        self,
        chunks: Axis,
        length: int,
        totals: list[Load] | None = None,
        carried: Load | None = None,
    ) -> Kernel:
        """Stores each chunk's `totals`, or else the results, starting from what is `carried` in."""
        b = Builder(("totals_" if totals else "") + self.nest.name, self.target)
        warp = threads_of(self.target).warp
        lanes = min(lanes_along(self.nest, self.axis, self.target), power_of_two(length // warp))
        size = max(warp, min(BLOCK, power_of_two(length // lanes)))
        place, thread = each_task(b, (*self.nest.axes, chunks)), b.thread(size)
        start, so_far = place[chunks] * length, [b.local(x, hint="carry") for x in self.neutral]
        if carried:
            with b.if_(less(0, place[chunks])):
                b.assign(so_far[0], substitute(carried, place | {chunks: place[chunks] - 1}))
        blocks = ceil_div(minimum(length, self.axis.extent - start), size * lanes)
        with b.loop(0, blocks, "block") as block:
            at, inside = run_of(self.axis, start + (block * size + thread) * lanes, lanes)
            step = masked_at(substitute(self.step, place), self.axis, at, inside)
            pairs = zip(step, self.neutral, strict=True)
            own = [b.local(inside.where(*pair), common_shape(at)) for pair in pairs]
            result = self.scan_block(b, own, so_far, thread, size)
            if not totals:
                stores = substitute(self.stores(result), place)
                store_all(b, [masked_store_at(store, self.axis, at, inside) for store in stores])
        for load, total in zip(substitute(tuple(totals or ()), place), so_far, strict=False):
            b.store(load.buffer, load.offset, total, less(thread, 1))
        return b.finish()

    def scan_block(
        self, b: Builder, own: list[Local], so_far: list[Local], thread: Size, size: int
    ) -> Expr:
        """Gives this thread's results, and takes the whole block into `so_far`."""
        warp, lane = threads_of(self.target).warp, lane_of(b, thread)
        lanes = high(prod(own[0].shape))
        for bit in range(lanes.bit_length() - 1):
            picks = tuple(max(i - (1 << bit), 0) for i in range(lanes))
            earlier = tuple(b.local(Shuffle(x, x, picks)) for x in own)
            _update(b, own, self.compose(earlier, tuple(own)), less((1 << bit) - 1, Lane(lanes)))
        ends = [b.local(Shuffle(x, x, (lanes - 1,)) if x.shape else x) for x in own]

        def copy_in(step: list[Local], distance: int) -> None:
            earlier = tuple(b.local(WarpShuffle(x, (lane - distance) & warp - 1)) for x in ends)
            _update(b, step, self.compose(earlier, tuple(step)), lane >= distance)

        for bit in range(warp.bit_length() - 1):
            copy_in(ends, 1 << bit)
        copy_in(own, 1)

        of_warps = [b.scratch(x.dtype, size // warp, "warps") for x in own]
        for buffer, x in zip(of_warps, ends, strict=True):
            b.store(buffer, thread // warp, x, less(warp - 2, thread % warp))
        b.barrier(*of_warps)
        before = [b.local(x) for x in so_far]
        with b.loop(0, size // warp, "warp") as w:
            _update(b, before, tuple(so_far), within(thread // warp, w, w + 1))
            _update(b, so_far, self.compose(tuple(so_far), tuple(Load(x, w) for x in of_warps)))
        b.barrier(*of_warps)
        return b.local(self.compose(tuple(before), tuple(own))[0])


def _update(b: Builder, step: list[Local], new: Step, condition: Expr = TRUE) -> None:
    """The value goes first, since it is made from the old decay."""
    for local, value in zip(step, new, strict=True):
        b.assign(local, condition.where(value, local))
