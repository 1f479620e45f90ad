"""Kernel ordering: list scheduling that shortens live ranges and lets writes happen in place.

w2 = w - g        (w2 is to overwrite w)          y = x @ w
y = x @ w                                   ->    w2 = w - g, which can now reuse w's memory
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from weftgrad.compiler.module import FusedOp, Module
from weftgrad.ir.graph.exchanges import ProcessCollective
from weftgrad.ir.kernel.statements import Buffer


def order_kernels(module: Module) -> Module:
    ops, outputs = module.ops, set(module.outputs)
    writer, readers = module.writers(), module.readers()

    # An op needs its producers. It also prefers to follow the readers of what it overwrites.
    needs = [{writer[b] for b in op.reads if b in writer} for op in ops]
    # Every process must make its collectives in the order of the program.
    collectives = [i for i, op in enumerate(ops) if isinstance(op.communication, ProcessCollective)]
    for earlier, later in itertools.pairwise(collectives):
        needs[later].add(earlier)
    early = [_is_early(op, ops, writer, readers, outputs) for op in ops]
    prefers: list[set[int]] = [set() for _ in ops]
    for output, old in module.overwrites.items():
        version: Buffer | None = output
        while version in writer:
            i = writer[version]
            prefers[i].update(reader for reader in readers[old] if reader != i)
            version = ops[i].bases.get(version)
    followers: list[list[int]] = [[] for _ in ops]
    for i in range(len(ops)):
        for earlier in needs[i] | prefers[i]:
            followers[earlier].append(i)

    def priority(i: int) -> tuple[bool, bool, int]:
        return bool(prefers[i]), not early[i], i

    ready = [priority(i) for i in range(len(ops)) if not needs[i]]
    heapq.heapify(ready)
    order: dict[int, FusedOp] = {}
    while ready:
        i = heapq.heappop(ready)[-1]
        if i in order:
            continue  # It was queued again when its priority rose.
        order[i] = ops[i]
        for follower in followers[i]:
            needs[follower].discard(i)
            prefers[follower].discard(i)
            if not needs[follower]:
                heapq.heappush(ready, priority(follower))
    return replace(module, ops=list(order.values()))


def _is_early(
    op: FusedOp,
    ops: Sequence[FusedOp],
    writer: Mapping[Buffer, int],
    readers: Mapping[Buffer, list[int]],
    outputs: Collection[Buffer],
) -> bool:
    """Whether it should run as soon as it can, rather than when its result is needed.

    An op that only makes outputs allocates nothing, and may free what it reads. And a result that
    is sent early, and received late, travels while other ops run.
    """
    producers = [ops[writer[buffer]] for buffer in op.reads if buffer in writer]
    if op.communication:
        return bool(producers)  # Gathering all weights at the start would defeat sharding them.
    if any(producer.communication for producer in producers):
        return False

    def is_final(buffer: Buffer) -> bool:
        return buffer in outputs or all(ops[i].communication for i in readers[buffer])

    return all(map(is_final, op.writes))
