"""Loops and branches: operations that hold subgraphs, and run them as often as the data says.

    %2: (float32[8], float32[100, 8]) = for_loop(%0, %1, carried=1, length=100)
        body:
            %0: float32[8] = parameter(number=0)
            ...

A subgraph is closed. It reads only its Parameters, and Parameter i is the operation's operand i.
A loop's first operands are the initial values of its carries. The rest are the same throughout.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from weftgrad.errors import CompilerError
from weftgrad.ir import watching
from weftgrad.ir.dtype import DType, bool_, int64
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.results import MultiResult, Type
from weftgrad.ir.index import Shape, Size
from weftgrad.ir.node import Node, ir_node, postorder


@ir_node
class Parameter(Expr):
    """An input of the innermost subgraph."""

    number: int
    dtype: DType
    shape: Shape


@ir_node
class Position(Expr):
    """Where the innermost ForLoop is along the axis that it scans."""

    def infer(self) -> None:
        self.derive(dtype=int64, shape=())


@ir_node
class Subgraph(Node):
    """It is no Expr, so a walk along `inputs` stays outside it."""

    outputs: tuple[Expr, ...]

    @property
    def nodes(self) -> list[Expr]:
        return postorder(self.outputs, lambda node: node.inputs)

    def applied(self, leaf: Callable[[Parameter | Position], Expr]) -> tuple[Expr, ...]:
        """Its outputs, with each of its own Parameters and its Position replaced."""
        new: dict[Expr, Expr] = {}
        for node in self.nodes:
            is_leaf = isinstance(node, Parameter | Position)
            new[node] = leaf(node) if is_leaf else node.with_inputs([new[x] for x in node.inputs])  # type: ignore[arg-type]
        watching.watcher.replaced(new.items())
        return tuple(new[x] for x in self.outputs)


@ir_node
class Call(Expr):
    """The one output of `body`. Canonicalising inlines it."""

    operands: tuple[Expr, ...]
    body: Subgraph

    def infer(self) -> None:
        (output,) = self.body.outputs
        self.derive(dtype=output.dtype, shape=output.shape)


def _types(values: Sequence[Expr]) -> list[Type]:
    return [(x.dtype, x.shape) for x in values]


def _require_alike(first: Sequence[Expr], second: Sequence[Expr]) -> None:
    if _types(first) != _types(second):
        raise CompilerError(f"a subgraph gives {_types(first)}, and not {_types(second)}")


class ControlFlow(MultiResult):
    """Its operands and results are dense and row-major, once it is compiled."""

    operands: tuple[Expr, ...]
    carried: int
    bodies: tuple[Subgraph, ...]
    may_not_end: bool  # It is a WhileLoop, or holds one.

    def holds(self, *bodies: Subgraph) -> None:
        inner = (node for body in bodies for node in body.nodes if isinstance(node, ControlFlow))
        endless = isinstance(self, WhileLoop) or any(node.may_not_end for node in inner)
        self.derive(bodies=bodies, may_not_end=endless)


@ir_node
class ForLoop(ControlFlow):
    """Runs `body` at each Position in [0, length). That gives the next carries, and more values.

    The results are the last carries, and then each of those values at every position, stacked.
    """

    operands: tuple[Expr, ...]
    body: Subgraph
    carried: int
    length: Size
    reverse: bool = False

    def infer(self) -> None:
        carries, stacked = self.body.outputs[: self.carried], self.body.outputs[self.carried :]
        _require_alike(carries, self.operands[: self.carried])
        self.gives([*_types(carries), *((x.dtype, (self.length, *x.shape)) for x in stacked)])
        self.holds(self.body)


@ir_node
class WhileLoop(ControlFlow):
    """Runs `body`, which gives the next carries, for as long as the first carry is true."""

    operands: tuple[Expr, ...]
    body: Subgraph

    def infer(self) -> None:
        _require_alike(self.body.outputs, self.operands[: len(self.body.outputs)])
        _require_alike(self.operands[:1], [Parameter(0, bool_, ())])
        self.gives(_types(self.body.outputs))
        self.derive(carried=len(self.types))
        self.holds(self.body)


@ir_node
class Conditional(ControlFlow):
    """Runs one of two subgraphs, as its first operand says, and gives that one's outputs."""

    operands: tuple[Expr, ...]
    if_true: Subgraph
    if_false: Subgraph

    def infer(self) -> None:
        _require_alike(self.if_false.outputs, self.if_true.outputs)
        _require_alike(self.operands[:1], [Parameter(0, bool_, ())])
        self.gives(_types(self.if_true.outputs))
        self.derive(carried=0)
        self.holds(self.if_true, self.if_false)
