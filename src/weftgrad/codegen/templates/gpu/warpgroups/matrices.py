"""Takes a load or a store, and derives a TMA tensor map from its offset."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from weftgrad.ir.expr import TRUE
from weftgrad.ir.index import (
    Axis,
    Index,
    Size,
    Var,
    factors_of,
    high,
    hint,
    known_factor,
    low,
    prod,
    symbols_of,
    terms_of,
)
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
    if not all(isinstance(s, Axis | Var) for s in symbols_of(access.offset)):
        return None  # It depends on data, which the host does not have.
    start, strides = _start_and_strides(access.offset)
    coordinates = tuple(sorted(strides, key=lambda x: -hint(strides[x])))
    if slow not in coordinates or coordinates[-1] is not fast:
        return None
    for x in (x for x in coordinates if not isinstance(x, Axis)):
        if low(x) < 0 or not all(isinstance(s, Axis) and s not in (slow, fast) for s in x.symbols):
            return None
    # The engine's own clipping is all that marks an edge, and it clips a store only to a chunk.
    if isinstance(access, Store) and known_factor(fast.extent) % CHUNK:
        return None
    shape = tuple(x.extent if isinstance(x, Axis) else high(x) + 1 for x in coordinates)
    tensor = TensorMap(access.buffer, start, shape, tuple(strides[x] for x in coordinates), ())
    matrix = Matrix(tensor, coordinates, slow, fast)
    return None if matrix.boxes(1).flaw() else matrix


def _start_and_strides(offset: Size) -> tuple[Size, dict[Index, Size]]:
    """With axes b, i and j: 64*n*b + 64*i + j + 8*p gives 8*p and {b: 64*n, i: 64, j: 1}."""
    terms, constant = terms_of(offset)
    parts: defaultdict[Size, Size] = defaultdict(int, {1: constant})
    for term, coefficient in terms:
        factors = factors_of(term)
        moving = [x for x in factors if any(isinstance(s, Axis) for s in x.symbols)]
        parts[prod(moving)] += coefficient * prod(x for x in factors if x not in moving)
    return parts[1], {x: stride for x, stride in parts.items() if isinstance(x, Index)}
