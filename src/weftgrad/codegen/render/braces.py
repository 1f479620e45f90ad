"""What the renderers for C and WGSL share: nested blocks of lines, and a name for each value."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from weftgrad.ir.dtype import DType, int32, int64
from weftgrad.ir.expr import Expr, Where, common_shape
from weftgrad.ir.index import Size, high, low
from weftgrad.ir.kernel.asynchronous import LoadMatrices
from weftgrad.ir.kernel.available import Available
from weftgrad.ir.kernel.statements import Ballot, Block, MatrixMultiply, Statement, WarpShuffle
from weftgrad.ir.node import Node, postorder, walk

Lanes = list[str]  # A name or a literal for each lane. A scalar has one.


def lanes_of(node: Node | int) -> int:
    shape = common_shape(node)
    return high(shape[0]) if shape else 1


def index_dtype(*sizes: Size) -> DType:
    """A GPU takes several instructions for each operation on 64 bits."""
    return int32 if all(low(x) > -(2**31) and high(x) < 2**31 for x in sizes) else int64


def is_branch(node: Node) -> bool:
    """Whether a rare `Where` may be a real branch: not if it holds a warp-wide operation."""
    if not (isinstance(node, Where) and node.rare):
        return False
    together = WarpShuffle | Ballot | MatrixMultiply | LoadMatrices
    return not any(isinstance(below, together) for below in walk(node.yes))


class Writer(ABC):
    """The base of the C and WGSL renderers. It scalarises vectors, and reuses expressions.

    A subclass says how to write one expression and one statement.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.known: Available[Lanes] = Available()
        self.symbols: dict[Node, Lanes] = {}  # What has been declared, and is still in scope.
        self.indent = 1
        self._numbers = itertools.count()

    @abstractmethod
    def compute(self, node: Expr) -> Lanes:
        """Writes the lines for one node."""

    @abstractmethod
    def statement(self, statement: Statement) -> None: ...

    def write(self, line: str) -> None:
        self.lines.append("  " * self.indent + line)

    @contextmanager
    def braces(self, opening: str) -> Iterator[None]:
        outer = set(self.symbols)
        self.write(f"{opening} {{".lstrip())
        self.indent += 1
        with self.known.scope():
            yield
        self.indent -= 1
        self.write("}")
        for declared_here in self.symbols.keys() - outer:
            del self.symbols[declared_here]

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)
            self.known.overwrite(statement.writes)

    def branches(self, cases: Sequence[tuple[str, Block]], otherwise: Block) -> None:
        for number, (test, body) in enumerate(cases):
            with self.braces(f"{'else if' if number else 'if'} ({test})"):
                self.block(body)
        if otherwise:
            with self.braces("else" if cases else "if (true)"):
                self.block(otherwise)

    def value(self, root: Expr, lanes: int = 1) -> Lanes:
        """A scalar is repeated `lanes` times."""
        for node in postorder([root], self.needed_first):
            if node not in self.known:
                self.known[node] = self.compute(node)
        names = self.known[root]
        return names * lanes if len(names) == 1 else names

    def scalar(self, node: Expr) -> str:
        return self.value(node)[0]

    def needed_first(self, node: Expr) -> tuple[Expr, ...]:
        """Long chains of arithmetic are walked here, without recursion. Indices are shallow."""
        if node in self.known:
            return ()
        return node.inputs[::2] if is_branch(node) else node.inputs
