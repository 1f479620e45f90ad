"""Takes an ATen graph, and makes its random operators pure functions of seeds that torch draws.

    y = native_dropout(x, p)   ->   seeds = randint(2**63 - 1, [1])
                                    y = seeded(seeds, 0, native_dropout, x, p)

So they follow `torch.manual_seed`, fuse like any other map, and give the same numbers again when a
checkpoint recomputes them.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from weftgrad.frontends.torch.nodes import Node, aten, device_of, fake, seeded
from weftgrad.frontends.torch.operators import is_random
from weftgrad.frontends.torch.tensors import device_name, tensors_in


def seed_random_operators(graph: Any, forward_only: bool = False) -> None:
    """`forward_only` is for a joint graph, whose backward pass must draw anew each time it runs."""
    draws: defaultdict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        is_later = forward_only and node.meta.get("partitioner_tag") == "is_backward"
        is_own = node.meta.get("is_seeds") or node.kwargs.get("generator") is not None
        if is_random(node.target) and not (is_later or is_own) and device_name(device_of(node)):
            draws[device_of(node)].append(node)
    for device, users in draws.items():
        arguments, options = (2**63 - 1, [len(users)]), {"device": device}
        with graph.inserting_before(users[0]):
            seeds = graph.call_function(aten.randint.default, arguments, options)
        with tensors_in(fake(users[0]))[0].fake_mode:
            value = torch.empty(len(users), dtype=torch.int64, device=device)
        seeds.meta |= {"val": value, "is_seeds": True, "recompute": CheckpointPolicy.MUST_SAVE}
        seeds.meta["partitioner_tag"] = "is_forward"
        for number, node in enumerate(users):
            node.target, node.args = seeded, (seeds, number, node.target, *node.args)
