"""Takes a load or a store, and derives a TMA tensor map from its offset."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from weftgrad.ir.expr import TRUE
from weftgrad.ir.index import Axis, Index, Size, high, low, terms_of
from weftgrad.ir.kernel.asynchronous import CHUNK, LINE, TensorMap
from weftgrad.ir.kernel.statements import Load, Store
from weftgrad.ir.node import Node, substitute


@dataclass(frozen=True)
class Matrix:
    """Lines, one for each value of `slow`, that run along `fast`. Other axes choose the matrix."""

    map: TensorMap
    coordinates: tuple[Index, ...]  # On each axis of the map.
    slow: Axis
    fast: Axis

    def boxes(self, lines: int) -> TensorMap:
        sides: dict[Index, int] = {self.slow: lines, self.fast: LINE}
        return self.map.replace(box=tuple(sides.get(x, 1) for x in self.coordinates))

    def corner(self, place: Mapping[Axis, Size]) -> tuple[Size, ...]:
        return substitute(self.coordinates, place)


def as_matrix(access: Node, slow: Axis, fast: Axis) -> Matrix | None:
    """None if the copy engine cannot address it. Each term of the offset is an axis of the map."""
    if not isinstance(access, Load | Store) or access.mask is not TRUE:
        return None
    terms, start = terms_of(access.offset)
    coordinates, strides = tuple(t for t, _ in terms), tuple(c for _, c in terms)
    others = [x for x in coordinates if x not in (slow, fast)]
    if slow not in coordinates or coordinates[-1] is not fast:
        return None
    for x in others:
        if low(x) < 0 or not all(isinstance(s, Axis) and s not in (slow, fast) for s in x.symbols):
            return None
    # The engine's own clipping is all that marks an edge, and it clips a store only to a chunk.
    if not isinstance(slow.extent, int) or not isinstance(fast.extent, int):
        return None
    if isinstance(access, Store) and fast.extent % CHUNK:
        return None
    shape = tuple(high(x) + 1 for x in coordinates)
    matrix = Matrix(TensorMap(access.buffer, start, shape, strides, ()), coordinates, slow, fast)
    return None if matrix.boxes(1).flaw() else matrix
