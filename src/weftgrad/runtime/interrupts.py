"""Holds back Ctrl-C for the moment in which tensors point to memory that is not yet computed."""

from __future__ import annotations

import threading
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from typing import Any


class Uninterrupted:
    """A `with` block after which a Ctrl-C is delivered. A second one does not wait.

    It uses `_signal` since the wrappers in `signal` would take longer than a small plan does.
    """

    __slots__ = ("_handler", "held")

    def __enter__(self) -> Uninterrupted:
        self.held: tuple[Any, ...] | None = None  # Long work should look at it, and stop early.
        is_main = threading.current_thread() is threading.main_thread()  # Only it gets signals.
        self._handler = getsignal(SIGINT) if is_main else None
        if callable(self._handler):
            signal(SIGINT, self._hold)
        return self

    def _hold(self, *arguments: Any) -> None:
        self.held = arguments
        signal(SIGINT, self._handler)

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            signal(SIGINT, self._handler)
            if self.held:
                self._handler(*self.held)
