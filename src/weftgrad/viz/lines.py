"""Finds the user's line of Python for each record, and follows it to the nodes of a graph.

Where a node could be put down to several records, it gets the earliest. So what the forward pass
shares with the gradient is the forward pass's.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.primitives import Slot
from weftgrad.lazy.control.body import Body, Control
from weftgrad.lazy.record import Record, next_serial

MOST_RECORDS = 1 << 20  # The lines of older ones are forgotten.
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__, functools.__file__


class Line(NamedTuple):
    file: str
    number: int
    is_gradient: bool = False  # Of what that line computes.

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}" + " (gradient)" * self.is_gradient


def _frames() -> Iterator[FrameType]:
    """The stack, innermost first, without the frames of weftgrad and of torch, its front end."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_OURS):
            module = str(frame.f_globals.get("__name__", "torch"))  # What torch generates has none.
            if module.partition(".")[0] != "torch":
                yield frame
        frame = frame.f_back


def _line_of(frame: FrameType, is_gradient: bool = False) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno, is_gradient)


def callers() -> tuple[Line, ...]:
    return tuple(map(_line_of, _frames()))


def caller() -> Line | None:
    return next(map(_line_of, _frames()), None)


class Origin(NamedTuple):
    """The record that a node comes from."""

    serial: int
    line: Line
    body: Mapping[Expr, Origin] | None = None  # For a loop or a branch.


_serial = attrgetter("serial")


class Origins:
    """Those of one graph's nodes, kept up to date as passes replace them."""

    def __init__(self, origins: Mapping[Expr, Origin]) -> None:
        self._origins = dict(origins)
        # By serial. Equal nodes in two bodies are one object, so each body has a table of its own.
        self._bodies = {x.serial: Origins(x.body) for x in origins.values() if x.body}

    def line_of(self, node: Expr) -> Line | None:
        return origin.line if (origin := self._origins.get(node)) else None

    def inside(self, node: Expr) -> Origins:
        """For one of the bodies of a loop or a branch."""
        origin, copy = self._origins.get(node), Origins({})
        if origin and (inner := self._bodies.get(origin.serial)):
            copy._origins, copy._bodies = dict(inner._origins), inner._bodies
        return copy

    def follow(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        origins = self._origins
        moved = [(origins[old], new) for old, new in pairs if old in origins and new is not old]
        moved.sort(key=lambda pair: pair[0].serial)
        for origin, new in moved:
            if not isinstance(new, Slot | Const):
                origins[new] = min(origins.get(new, origin), origin, key=_serial)
        for origin, new in moved:
            self._spread(origin, new)
        for inner in self._bodies.values():
            inner.follow(pairs)

    def _spread(self, origin: Origin, root: Expr) -> None:
        """To what a rule has made on its way to the root."""
        stack = [root]
        while stack:
            for x in stack.pop().inputs:
                if x not in self._origins and not isinstance(x, Slot | Const):
                    self._origins[x] = origin
                    stack.append(x)

    def fill_in(self, nodes: Sequence[Expr]) -> None:
        """A node that no record led to goes with its first reader, or else with an input."""
        origins = self._origins
        for node in sorted(filter(origins.__contains__, nodes), key=lambda x: origins[x].serial):
            self._spread(origins[node], node)
        for node in nodes:
            if known := [origins[x] for x in node.inputs if x in origins]:
                origins.setdefault(node, max(known, key=_serial))


class _Blame(threading.local):
    """If it has a line, new records get that, unless the user's code has been called since."""

    line: Line | None = None
    frame: FrameType | None = None  # The user's innermost, when it was set.


class Lines:
    """Notes a line for each record as it is made."""

    def __init__(self) -> None:
        self._recent: dict[int, Line] = {}  # By serial.
        self._older: dict[int, Line] = {}
        self._bodies: WeakKeyDictionary[Body, dict[Expr, Origin]] = WeakKeyDictionary()
        self._blame = _Blame()

    def serial_for_record(self) -> int:
        if len(self._recent) > MOST_RECORDS:
            self._older, self._recent = self._recent, {}
        serial = next_serial()
        if line := self._line_now():
            self._recent[serial] = line
        return serial

    def of(self, record: Record) -> Line | None:
        return self._recent.get(record.serial) or self._older.get(record.serial)

    def _line_now(self) -> Line | None:
        frame, blamed = next(_frames(), None), self._blame.line
        if frame is None or (blamed and frame is self._blame.frame):
            return blamed
        return _line_of(frame, bool(blamed and blamed.is_gradient))  # As in a custom gradient.

    @contextlib.contextmanager
    def _blaming(self, line: Line | None, is_gradient: bool) -> Iterator[None]:
        blame, outer = self._blame, (self._blame.line, self._blame.frame)
        if line:
            blame.line = line._replace(is_gradient=line.is_gradient or is_gradient)
            blame.frame = next(_frames(), None)
        try:
            yield
        finally:
            blame.line, blame.frame = outer

    def backwards(self, records: Sequence[Record]) -> Iterator[Record]:
        for record in reversed(records):
            with self._blaming(self.of(record), True):
                yield record

    def in_place_of(self, record: Record) -> contextlib.AbstractContextManager[None]:
        outer = self._blame.line
        return self._blaming(self.of(record), bool(outer and outer.is_gradient))

    def written_at(self, line: tuple[str, int, bool] | None) -> None:
        self._blame.line = Line(*line) if line else None
        self._blame.frame = next(_frames(), None) if line else None

    def note_body(self, body: Body, nodes: Mapping[Record, Expr]) -> None:
        self._bodies[body] = self.origins({step.record: nodes[step.record] for step in body.steps})

    def origins(self, nodes: Mapping[Record, Expr]) -> dict[Expr, Origin]:
        origins: dict[Expr, Origin] = {}
        for record in sorted(nodes, key=_serial):
            if (line := self.of(record)) and not isinstance(nodes[record], Slot | Const):
                body = self._bodies.get(record.body) if isinstance(record, Control) else None
                origins.setdefault(nodes[record], Origin(record.serial, line, body))
        return origins
