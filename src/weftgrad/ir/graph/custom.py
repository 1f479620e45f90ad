"""A kernel that the user wrote, as a tensor operation.

Each argument that it writes gives a node of its own, and fusion makes them one launch again.
"""

from __future__ import annotations

from weftgrad.ir.expr import Expr
from weftgrad.ir.index import Index
from weftgrad.ir.kernel.statements import Sealed
from weftgrad.ir.node import ir_node


@ir_node
class Custom(Expr):
    """What operand `number` holds after the kernel. All are dense and row-major."""

    operands: tuple[Expr, ...]  # One for each of the kernel's arguments,
    variables: tuple[Index, ...]  # and for each of its variables.
    code: Sealed
    number: int

    def infer(self) -> None:
        self.derive(dtype=self.operands[self.number].dtype, shape=self.operands[self.number].shape)

    def results(self) -> list[Custom]:
        """This one and the others of its launch."""
        kernel = self.code.kernel
        numbered = enumerate(kernel.arguments)
        return [self.replace(number=i) for i, buffer in numbered if buffer in kernel.writes]
