"""Scatter and scatter-add, sequential along the scattered axis.

    # before: `inner` is k
    out[index[k], j] += x[k, j]
    # after: tasks share out the columns
    for k in range(K):
        for j in this task's columns, a vector at a time:
            out[index[k], j:j+lanes] += x[k, j:j+lanes]

Two writes can only collide along the scattered axis. That axis therefore runs in order within
one task, which makes the last write win and a scatter-add reproducible, with no atomics.
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import lanes_for, loops, parallel, store_all, strips, task_count
from weftgrad.codegen.nest import Nest, is_contiguous, typical, volume, work_of
from weftgrad.ir.index import Axis, ceil_div, high
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.node import substitute
from weftgrad.ir.target import Target

VECTORS_PER_PART = 8  # Tasks that share a row should not share its cache lines.


def scatter(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    b = Builder(nest.name, target)
    tasks = task_count(target, volume(nest.axes + nest.inner) * work_of(*nest.stores))
    if nest.axes and is_contiguous(nest.stores[0], nest.axes[-1]):
        *outer, last = nest.axes
        lanes = lanes_for(target, nest, last.extent)
        share = max(
            VECTORS_PER_PART, ceil_div(typical([last]), lanes * min(high(tasks), target.cores))
        )
        part = Axis("part", ceil_div(last.extent, lanes * share))
        with parallel(b, [*outer, part], tasks) as place, loops(b, nest.inner, place) as place:
            first = place[part] * share
            for strip in strips(b, last, lanes, first, first + share):
                store_all(b, strip.vectorize(substitute(nest.stores, place)))
    else:
        with parallel(b, nest.axes, tasks) as place, loops(b, nest.inner, place) as place:
            store_all(b, substitute(nest.stores, place))
    yield [b.finish()]
