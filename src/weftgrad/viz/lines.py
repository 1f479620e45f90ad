"""Finds the user's line of Python for each record, and follows it to the nodes of a graph."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from weftgrad.ir.expr import Expr
from weftgrad.lazy.record import Record, next_serial

MOST_RECORDS = 1 << 20  # The lines of older ones are forgotten.
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__


class Line(NamedTuple):
    file: str
    number: int
    is_gradient: bool = False  # Of what that line computes.

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}" + " (gradient)" * self.is_gradient


class Lines:
    """Notes a line for each record as it is made, and carries it through the graph passes."""

    def __init__(self) -> None:
        self._recent: dict[int, Line] = {}  # By serial.
        self._older: dict[int, Line] = {}
        self._blamed: Line | None = None
        self.of_node: dict[Expr, Line] = {}  # In the graph that is being compiled.

    def serial_for_record(self) -> int:
        if len(self._recent) > MOST_RECORDS:
            self._older, self._recent = self._recent, {}
        serial = next_serial()
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename.startswith(_OURS):
            frame = frame.f_back
        if frame:
            self._recent[serial] = self._blamed or Line(frame.f_code.co_filename, frame.f_lineno)
        return serial

    def _of(self, record: Record) -> Line | None:
        return self._recent.get(record.serial) or self._older.get(record.serial)

    def backwards(self, records: Sequence[Any]) -> Iterator[Any]:
        outer = self._blamed
        try:
            for record in reversed(records):
                line = self._of(record)
                self._blamed = line._replace(is_gradient=True) if line else outer
                yield record
        finally:
            self._blamed = outer

    def written_at(self, line: tuple[str, int, bool] | None) -> None:
        self._blamed = Line(*line) if line else None

    def start_graph(self, nodes: Mapping[Record, Expr]) -> None:
        self.of_node = {}
        for record, node in nodes.items():
            if line := self._of(record):
                self.of_node.setdefault(node, line)

    def follow(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Of several nodes that have become one, the first keeps its line."""
        for old, new in pairs:
            if old in self.of_node:
                self.of_node.setdefault(new, self.of_node[old])

    def fill_in(self, nodes: Sequence[Expr]) -> None:
        """What a rule has made on its way to a node belongs to that node's line."""
        for node in reversed(nodes):
            for x in node.inputs if node in self.of_node else ():
                self.of_node.setdefault(x, self.of_node[node])
        for node in nodes:
            for x in node.inputs:
                if x in self.of_node:
                    self.of_node.setdefault(node, self.of_node[x])
