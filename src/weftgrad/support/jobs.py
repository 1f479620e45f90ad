"""Takes jobs that spend their time in native code, and runs them on several threads.

The caller's thread makes the jobs, which takes Python, and joins in when there are no more to make.
A thread is started only when a job is left waiting, and none outlives the `with` block.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, Self, TypeVar

K = TypeVar("K")
T = TypeVar("T")


class Jobs(Generic[K, T]):
    """Gives each job's result with its label, in any order. A job's exception is raised there."""

    def __init__(self, most_threads: int) -> None:
        self._most_threads, self._threads = most_threads, list[threading.Thread]()
        self._waiting = SimpleQueue[tuple[K, Callable[[], T]] | None]()
        self._ended = SimpleQueue[tuple[K, T] | BaseException]()
        self._unreported, self._is_closed = 0, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Drops the jobs that have not begun, and waits for the others."""
        self._is_closed = True
        self._waiting.put(None)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def add(self, label: K, job: Callable[[], T]) -> None:
        is_behind = not self._waiting.empty()
        self._waiting.put((label, job))
        self._unreported += 1
        if is_behind and len(self._threads) < self._most_threads:
            self._threads.append(threading.Thread(target=self._serve, name="weftgrad-compiler"))
            with suppress(RuntimeError):  # Python is ending, or the system allows no more threads.
                self._threads[-1].start()

    def _serve(self) -> None:
        while (item := self._waiting.get()) and not self._is_closed:
            try:
                self._ended.put((item[0], item[1]()))
            except BaseException as error:
                self._ended.put(error)
        self._waiting.put(None)  # For the next thread.

    def so_far(self) -> Iterator[tuple[K, T]]:
        """The results that are ready."""
        while not self._ended.empty():
            yield self._next_result()

    def rest(self) -> Iterator[tuple[K, T]]:
        """All that are left. This thread runs jobs too."""
        with suppress(Empty):
            while item := self._waiting.get_nowait():
                self._ended.put((item[0], item[1]()))
                yield from self.so_far()
        while self._unreported:
            yield self._next_result()

    def _next_result(self) -> tuple[K, T]:
        if isinstance(outcome := self._ended.get(), BaseException):
            raise outcome
        self._unreported -= 1
        return outcome
