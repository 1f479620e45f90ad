"""Takes what a traced call ran, and gives a guard: a check that the state it read is unchanged."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import chain, starmap
from operator import call, is_
from typing import Any

import numpy as np

from weftgrad.transforms.jit.activity import Activity, Obstacle
from weftgrad.transforms.jit.walk import ABSENT, PLAIN_TYPES, Kind, Reading, Walk

# What a reading raises if a variable is gone, a class has changed, or a thread is writing.
_UNREADABLE = AttributeError, LookupError, TypeError, ValueError, RuntimeError


def is_scalar(thing: Any) -> bool:
    return id(type(thing)) in PLAIN_TYPES or issubclass(type(thing), np.number | np.bool_ | np.str_)


def same_value(a: Any, b: Any) -> bool:
    """1 is not 1.0, and 0.0 is not -0.0, but NaN is NaN."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same_value, a, b))
    return is_scalar(a) and repr(a) == repr(b)


def _agree(kind: Kind, a: Any, b: Any) -> bool:
    if kind is Kind.ITEMS:
        return same_value(tuple(a), tuple(b))
    return same_value(a, b) if kind is Kind.OBJECT else bool(a == b)


class Guard:
    """A snapshot of the Python state that a call may read. A replay needs it to still hold.

    It is checked on every call, so each kind of reading is repeated by a loop that runs in C.
    """

    def __init__(
        self, roots: Iterable[tuple[str, Any]], activity: Activity, tensors_made: int
    ) -> None:
        self._activity, self._walk = activity, Walk(roots, activity, tensors_made)
        self.tensors, self.is_cut_short = self._walk.tensors, self._walk.is_cut_short
        self.objects = self._walk.visited  # By id.
        by_kind: dict[Kind, list[Reading]] = {kind: [] for kind in Kind}
        for reading in self._walk.readings.values():
            by_kind[reading.kind].append(reading)
        # A separator after each container, so that an item that moves to the next is noticed.
        mark = Reading("", Kind.ITEMS, iter, (ABSENT,), [ABSENT])
        objects, equal = by_kind[Kind.OBJECT], by_kind[Kind.EQUAL]
        items = [x for reading in by_kind[Kind.ITEMS] for x in (reading, mark)]
        self._objects, self._items, self._equal = (
            [(x.read, x.argument) for x in readings] for readings in (objects, items, equal)
        )
        self._seen = [*(x.value for x in objects), *chain.from_iterable(x.value for x in items)]
        self._seen_equal = [x.value for x in equal]

    def holds(self) -> bool:
        try:
            now = [*starmap(call, self._objects)]
            if self._items:
                now += chain.from_iterable(starmap(call, self._items))
            if len(now) != len(self._seen) or [*starmap(call, self._equal)] != self._seen_equal:
                return False
        except _UNREADABLE:
            return False
        if all(map(is_, now, self._seen)):
            return True
        if is_same := all(map(same_value, now, self._seen)):
            self._seen = now  # Equal numbers in new objects: next time, the quick test will do.
        return is_same

    def what_changed(self) -> str:
        for label, kind, read, argument, value in self._walk.readings.values():
            try:
                if kind is not Kind.RANDOM and not _agree(kind, read(argument), value):
                    return label
            except _UNREADABLE:
                return label
        return "nothing"

    def obstacle(self, before: Guard) -> Obstacle | None:
        """A side effect that a replay would leave out. `before` was made just before it."""
        if self._activity.obstacle:
            return self._activity.obstacle
        if self._walk.opaque:
            label, why = self._walk.opaque
            return self.blame(f"uses {label}, which {why}", label)
        for key, (label, kind, _, _, value) in self._walk.readings.items():
            old = before._walk.readings.get(key)
            if old is not None and not _agree(kind, value, old.value):
                is_draw = kind is Kind.RANDOM
                action = "draws random numbers in Python" if is_draw else f"changes {label}"
                return self.blame(action, label)
        return None

    def is_covered_by(self, before: Guard) -> bool:
        """If not, the call ran code that was not expected, and may have changed what that read."""
        return self._walk.readings.keys() <= before._walk.readings.keys()

    def blame(self, action: str, label: str) -> Obstacle:
        names = re.findall(r"\w+", re.sub(r"^.* of |\[.*?\]", "", label))
        return Obstacle(action, self._activity.line_using(names[::-1]))
