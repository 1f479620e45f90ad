"""A set of weak references whose members die without running any Python code.

The standard library's WeakSet has a callback in Python, and a Ctrl-C that lands in one is lost.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakSet(Generic[T]):
    __slots__ = ("_references",)

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def remove_all(self, members: Iterable[T]) -> None:
        self._references -= set(map(weakref.ref, members))

    def __bool__(self) -> bool:
        return bool(self._references)

    def __iter__(self) -> Iterator[T]:
        members = [reference() for reference in self._references.copy()]
        return iter([member for member in members if member is not None])
