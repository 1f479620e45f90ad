"""Takes AOTAutograd's joint graph, and gives a forward and a backward one.

torch's min-cut partitioner chooses what to save and what to recompute. No user sees what is only
saved, so an image that comes from a convolution stays as our kernels have it, with channels last.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition

from weftgrad.frontends.torch.nodes import Node, aten, base_of, fake, is_view, operator_of
from weftgrad.frontends.torch.operators import lowering_for
from weftgrad.frontends.torch.seeds import seed_random_operators
from weftgrad.frontends.torch.symbols import expression
from weftgrad.frontends.torch.tensors import tensors_in
from weftgrad.ir.target import FEWEST_CHANNELS

_ALIASES = aten.alias.default, aten.detach.default


def partition(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
    seed_random_operators(joint.graph, forward_only=True)
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
    )
    results = forward.graph.output_node().args[0]
    visible = {base_of(x) for x in results[:num_fwd_outputs] if isinstance(x, torch.fx.Node)}
    images = _images(forward.graph)
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in results[num_fwd_outputs:]:
        if base_of(node) not in visible:
            base_of(node).meta["is_only_saved"] = True
            both = [node, received[node.name]] if node.name in received else []
            if both and node in images and all(map(_may_have_any_strides, both)):
                node.meta["val"] = both[1].meta["val"] = _with_channels_last(fake(node))
    return forward, backward


def _images(graph: Any) -> set[Node]:
    """The results of convolutions, and what is computed from them with the same axes."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or is_view(node) or not tensors_in(fake(node)):
            continue
        result = tensors_in(fake(node))[0]
        if node.target is aten.convolution.default:
            channels = expression(result.shape[1])
            if isinstance(channels, int) and channels >= FEWEST_CHANNELS:
                found.add(node)
        elif any(
            x in found and tensors_in(fake(x))[0].ndim == result.ndim for x in node.all_input_nodes
        ):
            found.add(node)
    return found


def _may_have_any_strides(node: Node) -> bool:
    """Only if torch makes no view of it, and passes it to no kernel of its own."""
    return all(
        user.op == "output"
        or user.target is operator.getitem
        or user.target is aten.sym_size.int
        or (user.target in _ALIASES and _may_have_any_strides(user))
        or (not is_view(user) and lowering_for(operator_of(user)) is not None)
        for user in node.users
    )


def _with_channels_last(x: Any) -> Any:
    order = 0, *range(2, x.ndim), 1
    with x.fake_mode:
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
