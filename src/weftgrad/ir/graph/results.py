"""Operations with several results. Such a node is a tuple, and a `Result` takes one value from it.

    %4: (float32[1, 9, 8], float32[1, 9], float32[1, 9]) = attention(%0, %1, %2, %3)
    %5: float32[1, 9, 8] = result(%4, number=0)

A result that no `Result` takes is dead, and a kernel may skip the work that only it needs.
"""

from __future__ import annotations

from collections.abc import Iterable

from weftgrad.ir.dtype import DType, float32
from weftgrad.ir.expr import Expr
from weftgrad.ir.index import Shape
from weftgrad.ir.node import ir_node

Type = tuple[DType, Shape]


class MultiResult(Expr):
    """Has no value of its own, and no buffer. Only a `Result` may read it."""

    types: tuple[Type, ...]  # Of its results.

    def gives(self, types: Iterable[Type]) -> None:
        # To a walk that asks, it is a float scalar: it takes no room, and gradients pass through.
        self.derive(types=tuple(types), dtype=float32, shape=())

    def results(self) -> list[Result]:
        return [Result(self, number) for number in range(len(self.types))]


@ir_node
class Result(Expr):
    """One of the results of `operation`."""

    operation: MultiResult
    number: int

    def infer(self) -> None:
        dtype, shape = self.operation.types[self.number]
        self.derive(dtype=dtype, shape=shape)


def is_result_of(node: Expr, kind: type[MultiResult]) -> bool:
    return type(node) is Result and isinstance(node.operation, kind)
