"""Grouped products: a plain product's kernel, run for each group with that group's own size.

    # before
    out[i, j] = Grouped(sum(a[i, k] * b[group, k, j] for k))
    # after: a task has a group, and a share of that group's work
    first, count = bounds[group], bounds[group + 1] - bounds[group]
    for this task's share of the tasks of a product of `count` rows:
        out[first + i, j] = sum(a[first + i, k] * b[group, k, j] for k)

The plain product is written for symbolic sizes, which are then read from memory, and not passed at
the launch. So the tiles, the packing and the epilogue are those of the CPU or the GPU template.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.nest import Anchor, Grouped, Nest, Template, rebind, typical
from weftgrad.ir.index import Axis, Lookup, Var, ceil_div, high, hint, prod
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

Product = Callable[[Nest, Target], Kernel]  # In one kernel, with no scratch in global memory.


def grouped(product: Product) -> Template:
    def template(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
        (grouping,) = find(Grouped, nest)
        group, ragged = grouping.group, grouping.ragged
        usual, most = ceil_div(typical([ragged]), typical([group])), high(ragged.extent)
        # An empty group has no rows to compute, but its empty sums must be stored.
        count = Var("count", int(ragged in nest.axes), most, usual)
        number, first = Var("group", 0, group.high), Var("first", 0, most - count.low)
        own = Axis(ragged.name, count)

        stores = substitute(nest.stores, {grouping: grouping.value})
        stores = rebind(stores, (ragged,), (own,), {ragged: first + own})
        stores = substitute(stores, {ragged: first + own, group: number})
        axes = tuple(own if axis is ragged else axis for axis in nest.axes if axis is not group)
        cores = ceil_div(target.cores, typical([group]))
        kernel = product(Nest(Anchor.CONTRACT, axes, (), stores), replace(target, cores=cores))

        b = Builder(nest.name, target)
        start, stop = substitute((grouping.start, grouping.stop), {group: number})
        tasks = prod(extent for _, extent in kernel.grid)
        # The launch is the same for every group, and any one of them can fill the device.
        shares = min(high(tasks), max(hint(tasks), target.cores))
        with b.let(number, b.task(group.extent)):
            share = b.task(shares)
            start, size = (
                b.local(start, hint="group_start"),
                b.local(stop - start, hint="group_size"),
            )
            with (
                b.if_(size >= count.low),
                b.let(first, Lookup(start, first.high)),
                b.let(count, Lookup(size - count.low, most - count.low) + count.low),
                b.loop(0, ceil_div(tasks - share, shares), "group_trip") as trip,
            ):
                b.inline(kernel, trip * shares + share)
        yield [b.finish()]

    return template
