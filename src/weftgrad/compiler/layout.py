"""The order in memory of each tensor's axes, and the addresses that follow from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from weftgrad.ir.coordinates import flatten, reshape_coordinates
from weftgrad.ir.expr import Expr
from weftgrad.ir.index import Axis, Shape, Size


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


@dataclass(frozen=True)
class Layout:
    """Every tensor is dense. Those in `permuted` have an order other than row-major."""

    permuted: dict[Expr, list[int]] = field(default_factory=dict)

    def order(self, node: Expr) -> list[int]:
        """The axes that are longer than one, outermost first."""
        return self.permuted.get(node) or long_axes(node.shape)

    def is_row_major(self, node: Expr) -> bool:
        return node not in self.permuted

    def extents(self, node: Expr) -> Shape:
        return tuple(node.shape[axis] for axis in self.order(node))

    def offset(self, node: Expr, at: Shape) -> Size:
        order = self.order(node)
        return flatten([at[axis] for axis in order], [node.shape[axis] for axis in order])

    def coordinates(self, node: Expr, axes: Sequence[Axis]) -> Shape:
        """The coordinates at which `axes` walk through `node` in memory order."""
        placed = reshape_coordinates(axes, tuple(a.extent for a in axes), self.extents(node))
        by_axis = dict(zip(self.order(node), placed, strict=True))
        return tuple(by_axis.get(axis, 0) for axis in range(len(node.shape)))
