"""Takes a call's arguments, and tells which of their sizes a trace should make symbolic.

f(x: (4, 10))   traced for (4, 10)
f(x: (4, 12))   traced for (4, a), since that axis has now had two sizes
f(x: (4, 99))   replayed, with a = 99
"""

from __future__ import annotations

from typing import Any, NamedTuple

from weftgrad.ir.index import UNBOUNDED, Shape
from weftgrad.lazy.patterns import SizePattern, sizes_in
from weftgrad.lazy.sizes import new_symbol
from weftgrad.runtime.cache import Recent
from weftgrad.transforms.jit.arguments import Arguments

MOST_PATTERNS = 64


class DynamicSizes(NamedTuple):
    """The sizes of one call that have varied."""

    key: Any  # Equal for calls that differ only in those.
    values: tuple[int, ...]  # Of each symbol.
    pattern: SizePattern
    shapes: dict[int, Shape]  # By the tensor's number.

    def symbolic_shapes(self) -> dict[int, Shape]:
        """With new symbols of the open trace, in the order of `values`."""
        shapes = self.pattern.shapes(self.shapes.values(), [*map(new_symbol, self.values)])
        return dict(zip(self.shapes, shapes, strict=True))


class SizeHistory:
    """What has varied among one function's calls."""

    def __init__(self) -> None:
        self._patterns: Recent[Any, SizePattern] = Recent(MOST_PATTERNS)

    def note(self, call: Arguments) -> DynamicSizes | None:
        """None if no size has varied yet."""
        shapes = call.resizable()
        sizes = sizes_in(shapes.values())  # type: ignore[arg-type]
        if max(sizes, default=0) > UNBOUNDED:
            return None
        known = self._patterns.get(key := call.key_without(shapes))
        if (pattern := known.widened(sizes) if known else SizePattern.of(sizes)) is not known:
            self._patterns.put(key, pattern)
        values = pattern.values(sizes)
        return DynamicSizes((key, pattern), values, pattern, shapes) if values else None
