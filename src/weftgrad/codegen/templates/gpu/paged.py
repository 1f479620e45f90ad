"""Paged attention: a block of threads has one head of one token, and walks that token's keys.

    # before
    out[t] = softmax(q[t] @ keys[table[t]][: lengths[t]].T * scale) @ values[table[t]]
    # after: an online softmax
    for each chunk of keys:
        weights = exp(q @ keys[chunk].T * scale - row_max)  # A thread has a key.
        sums = sums * rescale + weights @ values[chunk]  # A thread has a feature.

A page has its keys transposed, so in both steps neighbouring threads read neighbouring addresses.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import finite_max
from weftgrad.codegen.nest import AttendPaged, Nest, points
from weftgrad.codegen.templates.gpu.threads import across_threads, each_task
from weftgrad.ir.attention import PAGE_SIZE
from weftgrad.ir.expr import Expr, Op, const, less
from weftgrad.ir.index import Size, Var, ceil_div, maximum, minimum
from weftgrad.ir.kernel.statements import Kernel, Load
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

CHUNK = 128  # Keys, and threads.


def paged(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    b, (attend,), (g, d, *_) = Builder(nest.name, target), find(AttendPaged, nest), nest.inner
    place, thread = each_task(b, (*nest.axes, g)), b.thread(CHUNK)
    zero, weights = const(0, attend.dtype), b.scratch(attend.dtype, CHUNK, "weights")
    sums = {first + thread: b.local(zero, hint="sum") for first in range(0, points([d]), CHUNK)}
    row_max, row_sum = b.local(zero.like(-math.inf), hint="row_max"), b.local(zero, hint="row_sum")

    def cached(x: Expr, key: Size, feature: Size) -> Expr:
        at = {attend.page: attend.page_of(place, key), attend.slot: key % PAGE_SIZE}
        return substitute(x, place | at | {d: minimum(feature, d.extent - 1)})

    stop = Var("stop", 0, attend.most_keys)
    with (
        b.let(stop, attend.stop(place)),
        b.loop(attend.start(stop) // CHUNK, ceil_div(stop, CHUNK), "chunk") as chunk,
    ):
        start = chunk * CHUNK
        seen = maximum(attend.start(stop) - start, 0), minimum(stop - start, CHUNK)
        score = b.local(zero.like(-math.inf), hint="score")
        with b.if_(less(seen[0] - 1, thread) & less(thread, seen[1])):
            b.assign(score, zero)
            with b.loop(0, d.extent, "d") as i:
                q = substitute(attend.q, place | {d: i})
                b.assign(score, q.fma(cached(attend.k, start + thread, i), score))
            b.assign(score, attend.capped(score * attend.scale))
        peak = across_threads(b, Op.MAX, score, thread, CHUNK, in_loop=True)
        new_max = b.local(row_max.apply(Op.MAX, peak), hint="new_max")
        rescale, weight = (
            b.local((x - finite_max(new_max)).apply(Op.EXP)) for x in (row_max, score)
        )
        b.assign(row_max, new_max)
        b.assign(row_sum, row_sum.fma(rescale, weight))  # Each thread's own, until the end.
        b.store(weights, thread, weight)
        b.barrier(weights)
        for total in sums.values():
            b.assign(total, total * rescale)
        with b.loop(*seen, "key") as key:
            for feature, total in sums.items():
                b.assign(
                    total, Load(weights, key).fma(cached(attend.v, start + key, feature), total)
                )
        b.barrier(weights)
    whole = across_threads(b, Op.ADD, row_sum, thread, CHUNK)
    for feature, total in sums.items():
        with b.if_(less(feature, d.extent)):
            done = substitute(nest.stores[0], {attend: total / whole.eq(0).where(1, whole)})
            b.add(substitute(done, place | {d: minimum(feature, d.extent - 1)}))
    yield [b.finish()]
