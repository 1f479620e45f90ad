"""Takes a kernel, and decides once where each of its expressions is evaluated.

A node is evaluated before the first statement that needs it, and kept for as long as it holds.
One that depends on counters alone can neither fail nor change, so it is hoisted out of the loops
whose counters it does not use.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from weftgrad.ir.kernel.available import Available
from weftgrad.ir.kernel.statements import (
    Assign,
    Ballot,
    Block,
    Buffer,
    Kernel,
    Load,
    Local,
    Loop,
    MatrixMultiply,
    Statement,
    WarpShuffle,
    While,
)
from weftgrad.ir.node import Node, Symbol, postorder


@dataclass
class Step:
    """A statement, with the expressions to evaluate for it and the steps of its blocks."""

    statement: Statement
    nodes: list[Node] = field(default_factory=list)  # To evaluate first; in a While, on each trip.
    blocks: list[list[Step]] = field(default_factory=list)
    each_trip: list[Node] = field(default_factory=list)  # What follows from a Loop's counter.
    declares: bool = False  # It is the first assignment to a local.


class Steps:
    """A kernel prepared for the interpreter, with common and loop-invariant expressions shared."""

    def __init__(self, kernel: Kernel) -> None:
        self.nodes: set[Node] = set()  # All that are evaluated anywhere.
        self._known: Available[None] = Available()
        self._declared: set[Local] = set()
        self._impure: set[Node] = set()
        # For the kernel and each open loop: its counter, and the nodes that have moved to its top.
        self._levels: list[tuple[Node | None, dict[Node, None]]] = [(None, {})]
        self.body = self._block(kernel.body)
        self.prologue = list(self._levels[0][1])  # What no loop changes.

    def _block(self, block: Block) -> list[Step]:
        outer = set(self._declared)
        with self._known.scope():
            steps = [self._step(statement) for statement in block]
        self._declared = outer
        return steps

    def _step(self, statement: Statement) -> Step:
        step = Step(statement)
        if isinstance(statement, While):
            self._known.overwrite(statement.writes)
            with self._known.scope():
                step.nodes = self._needed(statement)
                step.blocks = [self._block(statement.body)]
        elif isinstance(statement, Loop):
            step.nodes = self._needed(statement)
            self._known.overwrite(statement.writes)
            self._levels.append((statement.var, {}))
            step.blocks = [self._block(statement.body)]
            step.each_trip = list(self._levels.pop()[1])
        else:
            step.nodes = self._needed(statement)
            step.blocks = [self._block(block) for block in statement.blocks()]
        if isinstance(statement, Assign):
            step.declares = statement.local not in self._declared
            self._declared.add(statement.local)
        self._known.overwrite(statement.writes)
        return step

    def _needed(self, statement: Statement) -> list[Node]:
        """What must be evaluated here, operands first."""
        here = []
        roots = self._missing(statement.operands())
        for node in postorder(roots, lambda node: self._missing(node.children)):
            self.nodes.add(node)
            if self._is_pure(node):
                self._top_for(node)[node] = None
            else:
                self._impure.add(node)
                self._known[node] = None
                here.append(node)
        return here

    def _missing(self, nodes: Iterable[Node]) -> list[Node]:
        return [
            node
            for node in nodes
            if not isinstance(node, Symbol)
            and node not in self._known
            and not any(node in moved for _, moved in self._levels)
        ]

    def _is_pure(self, node: Node) -> bool:
        if isinstance(node, Load | WarpShuffle | Ballot | MatrixMultiply):
            return False
        return not any(c in self._impure or isinstance(c, Local | Buffer) for c in node.children)

    def _top_for(self, node: Node) -> dict[Node, None]:
        inside = (moved for var, moved in reversed(self._levels) if var in node.symbols)
        return next(inside, self._levels[0][1])
