"""Puts calls in an order that keeps few temporaries alive and lets writes happen in place."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from weftgrad.compiler.fusion import FusedOp
from weftgrad.ir.graph.exchanges import Across
from weftgrad.ir.kernel.statements import Buffer


def order_calls(
    calls: Sequence[FusedOp], outputs: Collection[Buffer], overwrites: Mapping[Buffer, Buffer]
) -> list[FusedOp]:
    """`overwrites` maps an output to the input whose memory it must end up in."""
    writer = {buffer: i for i, call in enumerate(calls) for buffer in call.writes}
    readers: defaultdict[Buffer, list[int]] = defaultdict(list)
    for i, call in enumerate(calls):
        for buffer in call.reads:
            readers[buffer].append(i)

    # A call needs its producers. It would also like to follow the readers of what it overwrites.
    needs = [{writer[b] for b in call.reads if b in writer} for call in calls]
    # Every process must make its collectives in the order of the program.
    collectives = [i for i, call in enumerate(calls) if isinstance(call.communication, Across)]
    for earlier, later in itertools.pairwise(collectives):
        needs[later].add(earlier)
    early = [_is_early(call, calls, writer, readers, outputs) for call in calls]
    likes: list[set[int]] = [set() for _ in calls]
    for output, old in overwrites.items():
        version: Buffer | None = output
        while version in writer:
            i = writer[version]
            likes[i].update(reader for reader in readers[old] if reader != i)
            version = calls[i].bases.get(version)
    followers: list[list[int]] = [[] for _ in calls]
    for i in range(len(calls)):
        for earlier in needs[i] | likes[i]:
            followers[earlier].append(i)

    def priority(i: int) -> tuple[bool, bool, int]:
        return bool(likes[i]), not early[i], i

    ready = [priority(i) for i in range(len(calls)) if not needs[i]]
    heapq.heapify(ready)
    order: dict[int, FusedOp] = {}
    while ready:
        i = heapq.heappop(ready)[-1]
        if i in order:
            continue  # It was queued again when its priority rose.
        order[i] = calls[i]
        for follower in followers[i]:
            needs[follower].discard(i)
            likes[follower].discard(i)
            if not needs[follower]:
                heapq.heappush(ready, priority(follower))
    return list(order.values())


def _is_early(
    call: FusedOp,
    calls: Sequence[FusedOp],
    writer: Mapping[Buffer, int],
    readers: Mapping[Buffer, list[int]],
    outputs: Collection[Buffer],
) -> bool:
    """Whether it should run as soon as it can, rather than when its result is needed.

    A call that only makes outputs allocates nothing, and may free what it reads. And a result that
    is sent early, and received late, travels while other calls run.
    """
    producers = [calls[writer[buffer]] for buffer in call.reads if buffer in writer]
    if call.communication:
        return bool(producers)  # Gathering all weights at the start would defeat sharding them.
    if any(producer.communication for producer in producers):
        return False

    def is_final(buffer: Buffer) -> bool:
        return buffer in outputs or all(calls[i].communication for i in readers[buffer])

    return all(map(is_final, call.writes))
