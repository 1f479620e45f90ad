"""The Graph: a pure function from input tensors to output tensors, and what the compiler takes."""

from __future__ import annotations

from functools import cached_property

from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.primitives import Slot, Transfer
from weftgrad.ir.index import Var
from weftgrad.ir.node import Node, ir_node, postorder
from weftgrad.ir.plan import Placement

Users = dict[Expr, list[Expr]]


@ir_node
class Graph(Node):
    """Equal graphs are one object, and share one plan."""

    outputs: tuple[Expr, ...]
    slots: tuple[Slot, ...]
    variables: tuple[Var, ...]
    # (output, slot): the output is the slot's next value, and must end up in the slot's memory.
    overwrites: tuple[tuple[int, int], ...]
    placements: tuple[Placement, ...]  # Of each slot.
    destinations: tuple[tuple[str, ...], ...]  # The devices of each output.
    constant_inputs: tuple[int, ...] = ()  # The slots that seldom change, so may be prepacked.
    has_private_weights: bool = False  # Then nothing else reads or writes its constant inputs.

    @cached_property
    def users(self) -> Users:
        """Every node that an output needs, in topological order, with the nodes that read it."""
        users: Users = {node: [] for node in postorder(self.outputs, lambda node: node.inputs)}
        for node in users:
            for operand in dict.fromkeys(node.inputs):
                users[operand].append(node)
        return users

    @property
    def devices(self) -> list[str]:
        groups = [*self.destinations, *(placement.devices for placement in self.placements)]
        for node in self.users:
            if isinstance(node, Transfer):
                groups += (node.origin, node.destination)
        return list(dict.fromkeys(name for group in groups for name in group))
