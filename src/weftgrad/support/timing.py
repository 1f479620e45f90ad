"""Measures blocks of a program. Tensors are lazy, so a block should realize what it is to time."""

from __future__ import annotations

import cProfile
import pstats
import time
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Self

from weftgrad.support.settings import DEBUG


class Timing(ContextDecorator):
    """Prints how long a block or a call took. `on_exit` gets the nanoseconds and adds text."""

    def __init__(
        self, prefix: str = "", on_exit: Callable[[int], str] | None = None, enabled: bool = True
    ) -> None:
        self.prefix, self.on_exit, self.enabled = prefix, on_exit, enabled
        self.et = 0  # The elapsed nanoseconds, once the block has ended.
        self._starts: list[int] = []  # A decorated function may call itself.

    def __enter__(self) -> Self:
        self._starts.append(time.perf_counter_ns())
        return self

    def __exit__(self, *_: object) -> None:
        self.et = time.perf_counter_ns() - self._starts.pop()
        if self.enabled:
            remark = self.on_exit(self.et) if self.on_exit else ""
            print(f"{self.prefix}{self.et / 1e6:6.2f} ms{remark}")


class Profiling(ContextDecorator):
    """Runs Python's profiler, prints the top `frac` of its functions, and saves all to `fn`."""

    def __init__(
        self, enabled: bool = True, sort: str = "cumtime", frac: float = 0.2, fn: str | None = None
    ) -> None:
        self.enabled, self.sort, self.frac, self.fn = enabled, sort, frac, fn

    def __enter__(self) -> Self:
        if self.enabled:
            self._profile = cProfile.Profile()
            self._profile.enable()
        return self

    def __exit__(self, *_: object) -> None:
        if self.enabled:
            self._profile.disable()
            if self.fn:
                self._profile.dump_stats(self.fn)
            shown = [float(self.frac)] if self.frac < 1 else []
            pstats.Stats(self._profile).strip_dirs().sort_stats(self.sort).print_stats(*shown)


def profile_marker(name: str, color: str = "gray") -> None:
    """Puts a heading among the kernel timings that DEBUG=2 prints. `color` is not used."""
    if DEBUG >= 2:
        print(f"---- {name} ----")
