"""Uniformity analysis: all threads of a task must reach a warp shuffle, as it uses barriers.

Kernel IR asks that only of a warp, and a barrier that some threads miss has no defined meaning.
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.errors import CompilerError
from weftgrad.ir.kernel.statements import (
    Block,
    Break,
    Kernel,
    Local,
    Loop,
    Space,
    Statement,
    WarpShuffle,
    While,
)
from weftgrad.ir.node import Node, find


def check_warp_shuffles(kernel: Kernel) -> None:
    varying: set[Node] = {var for var, _ in kernel.block}
    varying |= {buffer for buffer in kernel.buffers if buffer.space is Space.REGISTER}

    def diverges(statement: Statement) -> bool:
        return any(not varying.isdisjoint(x.symbols) for x in statement.operands())

    def some_leave(block: Block) -> bool:
        return any(
            bool(find(Break, x)) if diverges(x) else any(map(some_leave, x.blocks())) for x in block
        )

    def divergent(block: Block) -> Iterator[Statement]:
        """The outermost statements in which threads may go different ways, or get other values."""
        for statement in block:
            repeats = isinstance(statement, Loop | While)
            if diverges(statement) or (repeats and any(map(some_leave, statement.blocks()))):
                yield statement
            else:
                for inner in statement.blocks():
                    yield from divergent(inner)

    # Until nothing is added, since a loop carries values back to earlier statements.
    while (
        more := {x for s in divergent(kernel.body) for x in s.writes if type(x) is Local} - varying
    ):
        varying |= more
    if any(find(WarpShuffle, *block) for s in divergent(kernel.body) for block in s.blocks()):
        raise CompilerError(f"only some threads of {kernel.name} may come to a warp shuffle")
