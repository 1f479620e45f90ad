"""Available expressions: common subexpression elimination while a kernel is written as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from weftgrad.ir.node import Node

T = TypeVar("T")


class Available(Generic[T]):
    """A name holds until its block ends, or until something that it reads is written."""

    def __init__(self) -> None:
        self._names: dict[Node, T] = {}
        self._readers: defaultdict[Node, list[Node]] = defaultdict(list)
        self._scope: list[Node] = []

    def __contains__(self, node: Node) -> bool:
        return node in self._names

    def __getitem__(self, node: Node) -> T:
        return self._names[node]

    def __setitem__(self, node: Node, name: T) -> None:
        self._names[node] = name
        self._scope.append(node)
        for symbol in node.symbols:
            self._readers[symbol].append(node)

    def overwrite(self, symbols: Iterable[Node]) -> None:
        for symbol in symbols:
            for node in self._readers.pop(symbol, ()):
                self._names.pop(node, None)

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer, self._scope = self._scope, []
        yield
        for node in self._scope:
            self._names.pop(node, None)
        self._scope = outer
