"""Holds back Ctrl-C for the moment in which tensors point to memory that is not yet computed."""

from __future__ import annotations

from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from typing import Any


class Uninterrupted:
    """A `with` block after which a Ctrl-C is delivered. A second one does not wait.

    It uses `_signal` since the wrappers in `signal` would take longer than a small plan does.
    """

    __slots__ = ("_handler", "held")

    def __enter__(self) -> Uninterrupted:
        self.held: tuple[Any, ...] | None = None  # Long work should look at it, and stop early.
        self._handler = getsignal(SIGINT)
        if callable(self._handler):
            try:
                signal(SIGINT, self._hold)
            except ValueError:  # This is not the main thread, which alone gets signals.
                self._handler = None
        return self

    def _hold(self, *arguments: Any) -> None:
        self.held = arguments
        signal(SIGINT, self._handler)

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            signal(SIGINT, self._handler)
            if self.held:
                try:
                    self._handler(*self.held)
                finally:
                    self.held = None  # Its frame leads back here, and holds the run's buffers.
