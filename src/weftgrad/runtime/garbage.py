"""Deferred release of a driver's memory and handles, after their owners are dropped.

An owner may die in any thread, in a forked child, at exit, or while queued work still needs what it
owned. So its death is only queued, and the back end collects when that is safe.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any


class Garbage:
    """One back end's resources that await release. It is true if there are any."""

    def __init__(self) -> None:
        # By the reference's id, since references to one owner are equal while it lives.
        self._watched: dict[int, tuple[weakref.ref[Any], Callable[[], object], object]] = {}
        self._dropped: list[weakref.ref[Any]] = []

    def release_with(
        self, owner: object, release: Callable[[], object], needs: object = None
    ) -> None:
        """`needs` is kept alive until the release."""
        # The callback runs no Python code, in which a Ctrl-C would be raised and then discarded.
        reference = weakref.ref(owner, self._dropped.append)
        self._watched[id(reference)] = reference, release, needs

    def __bool__(self) -> bool:
        return bool(self._dropped)

    def collect(self, wait: Callable[[], object] = lambda: None) -> None:
        """Waits, and then releases. If either raises, the rest is left for the next time."""
        unused = self._dropped.copy()  # Before waiting: what dies later may have work queued later.
        wait()
        for reference in unused:
            try:
                self._dropped.remove(reference)
            except ValueError:  # Another thread has taken it.
                continue
            _, release, _needs = self._watched.pop(id(reference))
            release()
