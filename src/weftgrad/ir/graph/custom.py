"""The operations through which users extend the graph: a kernel, or a gradient, of their own."""

from __future__ import annotations

from weftgrad.ir.expr import Expr, require_real
from weftgrad.ir.graph.results import MultiResult
from weftgrad.ir.index import Index
from weftgrad.ir.kernel.statements import Sealed
from weftgrad.ir.node import ir_node


@ir_node
class CustomKernel(MultiResult):
    """Runs a user's kernel. Its results are the operands that the kernel writes, as it leaves them.

    All of them are dense and row-major.
    """

    operands: tuple[Expr, ...]  # One for each of the kernel's arguments,
    variables: tuple[Index, ...]  # and for each of its variables.
    code: Sealed

    def infer(self) -> None:
        for operand in self.operands:
            require_real(operand.dtype, "a custom kernel")
        self.gives((self.operands[i].dtype, self.operands[i].shape) for i in self.written)

    @property
    def written(self) -> list[int]:
        """For each result, the position of its operand."""
        kernel = self.code.kernel
        return [i for i, buffer in enumerate(kernel.arguments) if buffer in kernel.writes]


@ir_node
class CustomGradient(MultiResult):
    """Its results are `values`, but their gradients go to `arguments`, through a custom VJP.

    Only autograd sees it. The graph that is compiled has the values in its place.
    """

    values: tuple[Expr, ...]
    arguments: tuple[Expr, ...]

    def infer(self) -> None:
        self.gives((x.dtype, x.shape) for x in self.values)
