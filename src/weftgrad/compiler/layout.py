"""Chooses the order in memory of each tensor's axes.

What the user sees is row-major. A convolution wants its output channels last, so that they fill
a vector, and whatever is computed from a tensor follows its order, so that no kernel in between
has to transpose.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from weftgrad.ir.attention import Part
from weftgrad.ir.coordinates import flatten, matching_runs, reshape_coordinates
from weftgrad.ir.expr import Elementwise, Expr
from weftgrad.ir.graph.attention import Attention
from weftgrad.ir.graph.primitives import Contiguous, Contract, Overlap, Reduce
from weftgrad.ir.graph.results import Result
from weftgrad.ir.graph.views import After, Expand, Pad, Permute, Reshape, Slice, Unfold
from weftgrad.ir.index import Axis, Shape, Size, high

# For each axis, a number that orders it as its stride would. 0 for an axis that is only repeated.
Strides = tuple[float, ...]
FEWEST_CHANNELS = 4  # Fewer would leave most of a vector empty.


def _dense(shape: Shape, order: Sequence[int]) -> Strides:
    strides, stride = [0.0] * len(shape), 1.0
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(high(shape[axis]), 2)
    return tuple(strides)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


class Layout:
    def __init__(self, users: Mapping[Expr, Sequence[Expr]], row_major: Collection[Expr]) -> None:
        """`users` lists the nodes, each after its inputs. Anchors ignore `row_major`."""
        self._users = users
        self._strides: dict[Expr, Strides] = {}
        self._orders: dict[Expr, list[int]] = {}
        for node in users:
            fixed = node in row_major and not isinstance(node, Contract | Reduce)
            strides = None if fixed else self._infer(node)
            self._strides[node] = strides or _dense(node.shape, _long_axes(node.shape))

    def order(self, node: Expr) -> list[int]:
        """The axes that are longer than one, outermost first."""
        if node not in self._orders:
            axes, strides = _long_axes(node.shape), self._strides.get(node)
            if strides is not None and all(strides[axis] for axis in axes):
                axes.sort(key=lambda axis: -strides[axis])
            self._orders[node] = axes
        return self._orders[node]

    def is_row_major(self, node: Expr) -> bool:
        return self.order(node) == _long_axes(node.shape)

    def extents(self, node: Expr) -> Shape:
        return tuple(node.shape[axis] for axis in self.order(node))

    def offset(self, node: Expr, at: Shape) -> Size:
        return flatten([at[axis] for axis in self.order(node)], self.extents(node))

    def coordinates(self, node: Expr, axes: Sequence[Axis]) -> Shape:
        """The coordinates at which `axes` walk through `node` in memory order."""
        placed = reshape_coordinates(axes, tuple(a.extent for a in axes), self.extents(node))
        by_axis = dict(zip(self.order(node), placed, strict=True))
        return tuple(by_axis.get(axis, 0) for axis in range(len(node.shape)))

    def _infer(self, node: Expr) -> Strides | None:
        if isinstance(node, Contract):
            return _dense(node.shape, self._contraction_order(node))
        if isinstance(node, Elementwise):
            model = next((x for x in node.inputs if not self.is_row_major(x)), None)
            return None if model is None else _dense(node.shape, self.order(model))
        if isinstance(node, Result):
            return self._like_its_operand(node)
        strides = self._strides[node.inputs[0]] if node.inputs else ()
        match node:
            case Reduce(source) | Contiguous(source):
                return _dense(node.shape, self.order(source))
            case Overlap(source):
                return strides[:-1]
            case Slice() | Pad() | After():
                return strides
            case Permute(_, order):
                return tuple(strides[axis] for axis in order)
            case Expand(source):
                return tuple(s * (n != 1) for s, n in zip(strides, source.shape, strict=True))
            case Unfold(_, axis):
                return (*strides, strides[axis] * 0.99)  # Just inside the axis that it came from.
            case Reshape(source, shape):
                result = [0.0] * len(shape)
                for old, new in matching_runs(source.shape, shape):
                    for axis, stride in enumerate(_dense(shape, new)):
                        result[axis] += stride * strides[old[-1]]
                return tuple(result)
        return None

    def _like_its_operand(self, node: Result) -> Strides | None:
        """Attention heads that were cut from one matrix's rows then join again without a copy."""
        if not isinstance(attention := node.operation, Attention):
            return None
        part = attention.parts[node.number]
        model = attention.operands[{Part.K_GRADIENT: 1, Part.V_GRADIENT: 2}.get(part, 0)]
        order, axes = self.order(model), _long_axes(node.shape)
        is_alike = sorted(order) == axes and order[-1:] == [len(node.shape) - 1]
        return (
            _dense(node.shape, order) if is_alike and len(model.shape) == len(node.shape) else None
        )

    def _contraction_order(self, node: Contract) -> list[int]:
        """The last axis will be the one along a vector, so it should be on one operand only."""
        axes = _long_axes(node.shape)
        if is_unfolded(node.left):
            image_order = [node.left_labels[axis] for axis in self.order(node.left)]
            channels = [axis for axis in axes if node.labels[axis] not in node.left_labels]
            channels.sort(key=lambda axis: high(node.shape[axis]))
            rest = [axis for axis in axes if axis not in channels]
            rest.sort(key=lambda axis: image_order.index(node.labels[axis]))
            if not channels:
                return rest
            if high(node.shape[channels[-1]]) < FEWEST_CHANNELS:
                return axes
            # Groups go next to their channels, since the two are about to be reshaped into one.
            return sorted(rest, key=lambda axis: node.labels[axis] in node.right_labels) + channels
        match self._users[node]:
            case [Permute(_, order)] if wanted := [axis for axis in order if axis in axes]:
                last = node.labels[wanted[-1]]
                if (last in node.left_labels) != (last in node.right_labels):
                    return wanted  # As for the gradient of a weight that was used transposed.
        return axes


def is_unfolded(node: Expr) -> bool:
    while isinstance(node, Slice):
        node = node.source
    return isinstance(node, Unfold)
