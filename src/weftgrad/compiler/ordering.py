"""Puts calls in an order that keeps few temporaries alive and lets writes happen in place."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from weftgrad.compiler.fusion import Call
from weftgrad.ir.kernel import Buffer


def order_calls(
    calls: Sequence[Call], outputs: Collection[Buffer], overwrites: Mapping[Buffer, Buffer]
) -> list[Call]:
    """`overwrites` maps an output to the input whose memory it must end up in."""
    writer = {buffer: i for i, call in enumerate(calls) for buffer in call.writes}
    readers: defaultdict[Buffer, list[int]] = defaultdict(list)
    for i, call in enumerate(calls):
        for buffer in call.reads:
            readers[buffer].append(i)

    # A call needs its producers. It would also like to follow the readers of what it overwrites.
    needs = [{writer[b] for b in call.reads if b in writer} for call in calls]
    likes: list[set[int]] = [set() for _ in calls]
    for output, old in overwrites.items():
        version: Buffer | None = output
        while version in writer:
            i = writer[version]
            likes[i].update(reader for reader in readers[old] if reader != i)
            version = calls[i].base
    followers: list[list[int]] = [[] for _ in calls]
    for i in range(len(calls)):
        for earlier in needs[i] | likes[i]:
            followers[earlier].append(i)

    def priority(i: int) -> tuple[bool, bool, int]:
        # A call that only makes outputs allocates nothing, and may free what it reads.
        return bool(likes[i]), not all(b in outputs for b in calls[i].writes), i

    ready = [priority(i) for i in range(len(calls)) if not needs[i]]
    heapq.heapify(ready)
    order: dict[int, Call] = {}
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
