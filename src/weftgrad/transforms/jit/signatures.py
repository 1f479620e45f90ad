"""The JIT's cache entries: the captures for one kind of call, and why none of them applies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from weftgrad.ir.index import Bound, Size
from weftgrad.transforms.jit.activity import Line, Obstacle
from weftgrad.transforms.jit.arguments import Arguments
from weftgrad.transforms.jit.capture import Capture
from weftgrad.transforms.jit.guard import Guard

Cause = tuple[str, Line | None]  # With the line that is to blame, if one is.


def aliases_of(call: Arguments, guard: Guard) -> list[tuple[int, int]]:
    """The id and number of each argument that the function also reaches, as through a closure."""
    return [pair for pair in call.numbers.items() if pair[0] in guard.tensors]


@dataclass
class Variant:
    """A capture, and the conditions under which it may be replayed."""

    capture: Capture
    fingerprint: tuple[Any, ...]
    guard: Guard
    aliases: list[tuple[int, int]]

    def applies(self, call: Arguments, sizes: Sequence[Size]) -> bool:
        if self.guard.tensors and aliases_of(call, self.guard) != self.aliases:
            return False
        return self.guard.holds() and self.capture.applies(call.tensors, sizes)

    def why_not(self, call: Arguments, sizes: Sequence[Size]) -> str:
        if not self.guard.holds():
            return f"{self.guard.what_changed()} changed"
        if not self.capture.applies(call.tensors, sizes):
            return "a `grad` that it adds to, or a branch that it took on a size, changed"
        return "an argument that it also reaches in another way changed"


@dataclass
class Signature:
    """What is known about the calls that have one key."""

    variants: list[Variant] = field(default_factory=list)  # The newest first.
    misses: int = 0  # Calls in a row that no variant fitted.
    obstacles: int = 0  # Watched traces in a row that had one.
    is_uncapturable: bool = False  # Even for one call: it keeps tensors, or returns older objects.
    is_pinned: bool = False  # It needs its symbolic sizes as numbers, so it gets plain ones.
    guard: Guard | None = None  # Of the last watched trace,
    obstacle: Obstacle | None = None  # which has either that or this.
    # Recent traces' fingerprints, each with the Variables that had one value in all such traces.
    seen: list[tuple[Any, list[Bound | None]]] = field(default_factory=list)

    def variant_for(self, call: Arguments, sizes: Sequence[Size]) -> Variant | None:
        for variant in self.variants:
            if variant.applies(call, sizes):
                return variant
        return None

    def why_not(self, call: Arguments, sizes: Sequence[Size]) -> Cause | None:
        """Why the call must be traced. None if no trace with this key has been watched."""
        if self.obstacle and (self.obstacles or not self.variants):
            return f"it {self.obstacle.action}", self.obstacle.line
        if self.variants:
            return self.variants[0].why_not(call, sizes), None
        if self.guard is None:
            return None
        if not self.guard.holds():
            return f"{self.guard.what_changed()} changed", None
        is_early = self.misses <= 2
        return "two traces must agree" if is_early else "it does something else each time", None
