"""Takes the sizes of one call after another, and tells which vary and which are always equal.

    (8, 30, 8, 30), then (8, 41, 8, 41)   ->   (8, a, 8, a)
    then (5, 17, 5, 16)                   ->   (b, a, b, c)

This is anti-unification: the pattern is the most specific one that fits every call so far.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from weftgrad.ir.index import Shape, Size


class SizePattern(NamedTuple):
    """Positions that have always had equal sizes form a class. Classes count from 0."""

    classes: tuple[int, ...]  # Of each position.
    fixed: tuple[int | None, ...]  # Each class's size, or None if that varies.

    @classmethod
    def of(cls, sizes: Sequence[int], names: Sequence[Hashable] | None = None) -> SizePattern:
        """From a first call. A position with a name is known to vary, with others of that name."""
        labels = list(zip(sizes, names or [None] * len(sizes), strict=True))
        numbers = {label: i for i, label in enumerate(dict.fromkeys(labels))}
        fixed = [size if name is None else None for size, name in numbers]
        return cls(tuple(map(numbers.__getitem__, labels)), tuple(fixed))

    def widened(self, sizes: Sequence[int]) -> SizePattern:
        """The pattern that fits these sizes too. It is this very one if that does."""
        pairs = dict.fromkeys(zip(self.classes, sizes, strict=True))
        fixed = tuple([size if self.fixed[old] == size else None for old, size in pairs])
        if fixed == self.fixed:
            return self
        numbers = {pair: i for i, pair in enumerate(pairs)}
        labels = zip(self.classes, sizes, strict=True)
        return SizePattern(tuple(map(numbers.__getitem__, labels)), fixed)

    def values(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The size of each class that varies, in a call that fits."""
        by_class = dict(zip(self.classes, sizes, strict=True))
        return tuple([by_class[i] for i, size in enumerate(self.fixed) if size is None])

    def filled(self, symbols: Sequence[Size]) -> list[Size]:
        """Each position's size, given a symbol for each class that varies."""
        remaining = iter(symbols)
        by_class = [next(remaining) if size is None else size for size in self.fixed]
        return [by_class[i] for i in self.classes]

    def shapes(self, like: Iterable[Shape], symbols: Sequence[Size]) -> list[Shape]:
        """The same, for a pattern of `sizes_in` some shapes."""
        sizes = iter(self.filled(symbols))
        return [tuple([next(sizes) if n else 0 for n in shape]) for shape in like]


def sizes_in(shapes: Iterable[Sequence[int]]) -> list[int]:
    """Without the zeros. An empty tensor makes another program, and a trivial one."""
    return [n for shape in shapes for n in shape if n]
