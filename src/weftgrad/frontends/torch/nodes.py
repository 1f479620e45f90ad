"""Questions about the nodes of an ATen graph."""

from __future__ import annotations

import contextlib
import operator
import os
import re
from typing import Any

import torch

from weftgrad.frontends.torch.tensors import tensors_in

Node = Any  # Of torch.fx.

aten = torch.ops.aten
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


def seeded(seeds: Any, number: int, op: Any, *args: Any, **kwargs: Any) -> Any:
    """A random operator as a pure function of `seeds[number]`. This body is only its fallback."""
    device = seeds.device
    is_cpu = device.type == "cpu"
    generator = torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]
    with contextlib.ExitStack() as restore:
        restore.callback(generator.set_state, generator.get_state())
        generator.manual_seed(int(seeds[number]))
        return op(*args, **kwargs)


def fake(node: Node) -> Any:
    return node.meta.get("val")


def operator_of(node: Node) -> Any:
    return node.args[2] if node.target is seeded else node.target


def name_of(node: Node) -> str:
    """For a wrapper, such as those around effects and writes, that of the operator in it."""
    op = next((x for x in node.args if isinstance(x, torch._ops.OpOverload)), node.target)
    name = str(op) if isinstance(op, torch._ops.OperatorBase) else op.__name__
    return name.removesuffix(".default")


def device_of(node: Node) -> Any:
    return next((x.device for x in tensors_in(fake(node))), None)


def is_view(node: Node) -> bool:
    """Whether it shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def source_line(node: Node) -> tuple[str, int] | None:
    """The innermost that is not torch's own. A node that autograd has added takes a neighbour's."""
    stacks = (x.meta.get("stack_trace") for x in (node, *node.all_input_nodes, *node.users))
    frames = _FRAME.findall(next(filter(None, stacks), ""))
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return (frames[-1][0], int(frames[-1][1])) if frames else None
