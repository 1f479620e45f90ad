"""Scans (prefix sums and the like), sequential along the scanned axis.

    # before
    y[i, j] = g(Running(ADD, f(x[i, j])))
    # after, for each of this task's rows
    total = 0
    for each block of up to 1024 elements:
        block[:] = f(x[i, ...])  # The prologue, on vectors.
        for j in the block:
            total += block[j]; results[j] = total
        y[i, ...] = g(results[:])  # The epilogue, on vectors.

The total runs in order, and for sums and products of floats in float64, as torch's does. So a long
sum does not stall, and sums of non-negative numbers never step down, which sampling relies on.
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Strip, lanes_for, parallel, store_all, strips, task_count
from weftgrad.codegen.nest import Nest, Running, is_contiguous, volume, work_of
from weftgrad.ir.dtype import DType, float64
from weftgrad.ir.expr import Expr, Op, identity_of
from weftgrad.ir.index import Axis, Size, ceil_div, high, minimum
from weftgrad.ir.kernel.statements import Kernel, Load, Local, Store
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

BLOCK = 1024  # Elements of a row that pass through the cache together.


def scan(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    b = Builder(nest.name, target)
    (running,) = find(Running, nest)
    tasks = task_count(target, volume(nest.axes + nest.inner) * (4 + work_of(*nest.stores)))
    if nest.axes and is_contiguous(nest.stores[0], nest.axes[-1]):
        _down_columns(b, nest, running, tasks)
    else:
        _along_rows(b, nest, running, tasks)
    yield [b.finish()]


def _total_type(running: Running) -> DType:
    rounds = running.dtype.is_float and running.combiner in (Op.ADD, Op.MUL)
    return float64 if rounds else running.dtype


def _advance(b: Builder, total: Local, running: Running) -> Expr:
    """Takes one element into the total, and gives the result there."""
    before = total if running.decay is None else total * running.decay.cast(total.dtype)
    b.assign(total, before.apply(running.combiner, running.body.cast(total.dtype)))
    return total.cast(running.dtype)


def _down_columns(b: Builder, nest: Nest, running: Running, tasks: Size) -> None:
    """Each lane has a column and a total of its own."""
    (*outer, last), (axis,) = nest.axes, nest.inner
    lanes = lanes_for(b.target, nest, last.extent, 2)
    band = Axis("band", ceil_div(last.extent, lanes))
    with parallel(b, [*outer, band], tasks) as place:
        strip = Strip.ragged(last, place[band] * lanes, lanes)
        total = b.local(identity_of(running.combiner, _total_type(running)), (lanes,), "total")
        with b.loop(0, axis.extent, axis.name) as i:
            here, stores = strip.vectorize(substitute((running, nest.stores), place | {axis: i}))
            store_all(b, substitute(stores, {here: _advance(b, total, here)}))


def _along_rows(b: Builder, nest: Nest, running: Running, tasks: Size) -> None:
    """Only the scan itself is scalar. What is fused before and after it runs on vectors."""
    (axis,) = nest.inner
    lanes = lanes_for(b.target, nest, axis.extent)
    size = min(BLOCK, high(ceil_div(axis.extent, lanes)) * lanes)
    staged = {x: b.scratch(x.dtype, size, "block") for x in running.inputs}
    results = b.scratch(running.dtype, size, "results")
    with parallel(b, nest.axes, tasks) as place:
        total = b.local(identity_of(running.combiner, _total_type(running)), hint="total")
        with b.loop(0, ceil_div(axis.extent, size), "block") as block:
            start, vectors = block * size, (block * (size // lanes), (block + 1) * (size // lanes))
            copies = tuple(Store(buffer, axis - start, x) for x, buffer in staged.items())
            for strip in strips(b, axis, lanes, *vectors):
                store_all(b, strip.vectorize(substitute(copies, place)))
            with b.loop(0, minimum(size, axis.extent - start), axis.name) as i:
                here = running.map_children(lambda x: Load(staged[x], i))  # type: ignore[index]
                b.store(results, i, _advance(b, total, here))
            stores = substitute(nest.stores, {running: Load(results, axis - start)})
            for strip in strips(b, axis, lanes, *vectors):
                store_all(b, strip.vectorize(substitute(stores, place)))
