"""Layout assignment: chooses the order in memory of each tensor's axes.

    a = conv(x, w)     [N, C, H, W]        a   order N, H, W, C
    b = relu(a)                      ->    b   order N, H, W, C
    return conv(b, v)                      return contiguous(conv(b, v)), which is row-major

Inputs and outputs are row-major. A convolution wants channels last, so that they fill a vector.
Whatever is computed from a tensor follows its order, so that no kernel in between has to transpose.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from weftgrad.compiler.layout import Layout, long_axes
from weftgrad.compiler.module import Module
from weftgrad.ir.attention import Part
from weftgrad.ir.coordinates import matching_runs
from weftgrad.ir.expr import Const, Elementwise, Expr
from weftgrad.ir.graph.analysis import bytes_of, concatenating_writes
from weftgrad.ir.graph.attention import Attention
from weftgrad.ir.graph.control import ControlFlow
from weftgrad.ir.graph.custom import CustomKernel
from weftgrad.ir.graph.exchanges import Communication
from weftgrad.ir.graph.graph import Users
from weftgrad.ir.graph.primitives import (
    Contiguous,
    Contract,
    Empty,
    Gather,
    Overlap,
    Reduce,
    Slot,
    Update,
    Write,
)
from weftgrad.ir.graph.results import Result
from weftgrad.ir.graph.views import (
    After,
    Expand,
    Pad,
    Permute,
    Reshape,
    Slice,
    Strided,
    Unfold,
    View,
)
from weftgrad.ir.index import Shape, high, hint
from weftgrad.ir.target import FEWEST_CHANNELS

# For each axis, a number that orders it as its stride would. 0 for an axis that is only repeated.
Strides = tuple[float, ...]


def _dense(shape: Shape, order: Sequence[int]) -> Strides:
    strides, stride = [0.0] * len(shape), 1.0
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(high(shape[axis]), 2)
    return tuple(strides)


def assign_layouts(module: Module) -> Module:
    """Also makes each output a node of its own, whose buffer has the output's bytes."""
    module = module.with_outputs([bytes_of(node) for node in module.graph.outputs])
    users, row_major = module.graph.users, set(module.graph.outputs)
    parts = concatenating_writes(users)
    for node in users:  # These address memory directly.
        if isinstance(node, Write) and node not in parts:
            row_major.update((node, bytes_of(node.old)))
        elif isinstance(node, Communication):
            row_major.add(bytes_of(node.source))
        elif isinstance(node, CustomKernel | ControlFlow):
            row_major.update(map(bytes_of, node.operands))
    for node in reversed(parts):  # All the writes to one tensor must agree.
        if node in row_major:
            row_major.add(node.old)
    layout = _Propagation(users, row_major, module.is_for_gpus).layout
    outputs = _distinct_row_major(module.graph.outputs, layout)
    return replace(module.with_outputs(outputs), layout=layout)


def _distinct_row_major(outputs: Sequence[Expr], layout: Layout) -> list[Expr]:
    """Puts a copy for each output that cannot itself be that buffer."""
    taken: dict[Expr, None] = {}
    copies: dict[Expr, Expr] = {}  # The last copy of each, for the next to start from.
    for node in outputs:
        if (source := _with_same_bytes(node, layout)) and source not in taken:
            taken[source] = None
            continue
        unfit = isinstance(node, Slot | View | Const | Empty) or not layout.is_row_major(node)
        own = copies.get(node, node)
        while own in taken or (own is node and unfit):
            own = Contiguous(own)
        copies[node], taken[own] = own, None
    return list(taken)


def _with_same_bytes(output: Expr, layout: Layout) -> Expr | None:
    """For a permutation into the order that its source has anyway, such as to channels last."""
    if not isinstance(output, Permute):
        return None
    source = bytes_of(output.source)
    if isinstance(source, Slot | View | Const | Empty | Write | Result):
        return None
    own, seen = long_axes(source.shape), long_axes(output.source.shape)
    if [source.shape[axis] for axis in own] != [output.source.shape[axis] for axis in seen]:
        return None
    order = [own[seen.index(axis)] for axis in output.order if axis in seen]
    return source if order == layout.order(source) else None


class _Propagation:
    """Carries strides forward through the graph, and sorts each node's axes by them."""

    def __init__(self, users: Users, row_major: Collection[Expr], for_gpus: bool) -> None:
        """Contractions and reductions ignore `row_major`: a copy costs less than a bad order."""
        self._users, self._strides, self.layout = users, dict[Expr, Strides](), Layout()
        self.order, self._channel_axes = self.layout.order, {} if for_gpus else _channel_axes(users)
        for node in users:
            fixed = node in row_major and not isinstance(node, Contract | Reduce)
            axes, strides = long_axes(node.shape), None if fixed else self._infer(node)
            self._strides[node] = strides or _dense(node.shape, axes)
            if strides and all(strides[axis] for axis in axes):
                order = sorted(axes, key=strides.__getitem__, reverse=True)
                if order != axes:
                    self.layout.permuted[node] = order

    def _infer(self, node: Expr) -> Strides | None:
        if isinstance(node, Contract):
            return _dense(node.shape, self._contraction_order(node))
        if isinstance(node, Elementwise):
            model = next((x for x in node.inputs if not self.layout.is_row_major(x)), None)
            return None if model is None else _dense(node.shape, self.order(model))
        if isinstance(node, Gather) and self._is_bias_by_head(node):
            return _dense(node.shape, [len(node.shape) - 1, *range(len(node.shape) - 1)])
        if isinstance(node, Update):  # A concatenation is in the order of its first part.
            model = node.new if isinstance(node.old, Empty) else node.old
            is_alike = long_axes(model.shape) == long_axes(node.shape)
            return _dense(node.shape, self.order(model)) if is_alike else None
        if isinstance(node, Result):
            return self._like_its_operand(node)
        strides = self._strides[node.inputs[0]] if node.inputs else ()
        match node:
            case Contiguous(source) if (channel := self._channel_axes.get(node)) is not None:
                return _dense(node.shape, sorted(self.order(source), key=lambda x: x in channel))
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
            case Strided(_, _, own):
                return tuple(map(hint, own))
            case Reshape(source, shape):
                result = [0.0] * len(shape)
                for old, new in matching_runs(source.shape, shape):
                    for axis, stride in enumerate(_dense(shape, new)):
                        result[axis] += stride * strides[old[-1]]
                return tuple(result)
        return None

    def _is_bias_by_head(self, node: Expr) -> bool:
        """A table of relative positions is looked up with its heads last, and then transposed."""
        moves_last = False
        while len(users := self._users[node]) == 1 and not isinstance(users[0], Attention):
            if not isinstance(node := users[0], Reshape | Expand | Permute):
                return False
            moves_last |= isinstance(node, Permute) and node.order[-1] != len(node.shape) - 1
        return moves_last and any(
            isinstance(x, Attention) and node in x.operands[3:] for x in users
        )

    def _like_its_operand(self, node: Result) -> Strides | None:
        """Attention heads that were cut from one matrix's rows then join again without a copy."""
        if not isinstance(attention := node.operation, Attention):
            return None
        part = attention.parts[node.number]
        model = attention.operands[{Part.K_GRADIENT: 1, Part.V_GRADIENT: 2}.get(part, 0)]
        order, axes = self.order(model), long_axes(node.shape)
        is_alike = sorted(order) == axes and order[-1:] == [len(node.shape) - 1]
        return (
            _dense(node.shape, order) if is_alike and len(model.shape) == len(node.shape) else None
        )

    def _contraction_order(self, node: Contract) -> list[int]:
        """The last axis will be the one along a vector, so it should be on one operand only."""
        axes = long_axes(node.shape)
        if _is_unfolded(node.left):
            image_order = [node.left_labels[axis] for axis in self.order(node.left)]
            channels = [axis for axis in axes if node.labels[axis] not in node.left_labels]
            channels.sort(key=lambda axis: high(node.shape[axis]))
            rest = [axis for axis in axes if axis not in channels]
            rest.sort(key=lambda axis: image_order.index(node.labels[axis]))
            if not channels:
                return rest
            if high(node.shape[channels[-1]]) < FEWEST_CHANNELS:
                is_grouped = rest and node.labels[rest[-1]] in node.right_labels
                # Depthwise, with a few phases or outputs for each channel.
                return sorted(axes, key=rest[-1].__eq__) if is_grouped else axes
            # Groups go next to their channels, since the two are about to be reshaped into one.
            return sorted(rest, key=lambda axis: node.labels[axis] in node.right_labels) + channels
        match self._users[node]:
            case [Permute(_, order)] if wanted := [axis for axis in order if axis in axes]:
                last = node.labels[wanted[-1]]
                if (last in node.left_labels) != (last in node.right_labels):
                    return wanted  # As for the gradient of a weight that was used transposed.
        return axes


def _channel_axes(users: Users) -> dict[Expr, list[int]]:
    """For each padded image of 8 or 16 bits: the axes that must be last, to make up its words."""
    found = {}
    for node in users:
        if (
            isinstance(node, Contract)
            and _is_unfolded(image := node.left)
            and image.dtype.itemsize < 4
        ):
            while isinstance(image, Slice | Unfold):
                image = image.source
            own = node.left_labels[: len(image.shape)]
            found[image] = [i for i, label in enumerate(own) if label in node.right_labels]
    return found


def _is_unfolded(node: Expr) -> bool:
    while isinstance(node, Slice):
        node = node.source
    return isinstance(node, Unfold)
