"""Convolution lowering: an implicit im2col. Windows become an Unfold view, under a plain product.

    y[o, p] = sum(x[c, 2*p + t - 1] * w[o, c, t])   ->   u = unfold(contiguous(pad(x)), 3, step=2)
                                                         y[o, p] = sum(u[c, p, t] * w[o, c, t])

The view is never stored: the contraction's inner loop reads the image through it. Only padding is
copied, which leaves that loop free of masks. A CPU's depthwise kernel can afford them, and not the
copy. The gradient of the weights has the same form as the convolution. The gradient of the image,
a transposed convolution, is first made an ordinary one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from weftgrad.compiler.module import Module
from weftgrad.compiler.passes.canonicalize import CANONICAL_RULES
from weftgrad.ir.dtype import widened
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.primitives import Contiguous, Contract, Window
from weftgrad.ir.graph.views import (
    Pad,
    Permute,
    Reshape,
    Unfold,
    View,
    sliced,
    window_count,
    with_axis,
)
from weftgrad.ir.index import Size, ceil_div, high, maximum, prod
from weftgrad.ir.kernel.dots import DotInstruction
from weftgrad.ir.rewrite import RuleSet, rule


def _part(x: Expr, axis: int, start: Size, count: Size, fill: Expr | None = None) -> Expr:
    """`count` elements from `start` along `axis`. Outside `x` they are `fill`, or zero."""
    before, after = maximum(-start, 0), maximum(start + count - x.shape[axis], 0)
    widths = tuple((before, after) if i == axis else (0, 0) for i in range(len(x.shape)))
    return sliced(Pad(x, fill or x.like(0), widths), axis, start + before, count)


def _split(x: Expr, axis: int, *sizes: Size) -> Expr:
    return Reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _merge(x: Expr, axis: int) -> Expr:
    """Joins `axis` and the one after it."""
    return Reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _swapped(node: Contract) -> Contract:
    return Contract(node.right, node.left, node.right_labels, node.left_labels, *node.fields[4:])


def image_first(node: Contract) -> Contract:
    return _swapped(node) if node.windows and node.windows[0].image in node.right_labels else node


def _channels(node: Contract) -> list[int]:
    """The summed labels that both operands have. Of a convolution, that is its input channels."""
    return [x for x in node.summed if x in node.left_labels and x in node.right_labels]


def is_depthwise(node: Contract) -> bool:
    """Whether each channel is convolved on its own, or this is the weights' gradient of that."""
    spatial = {label for w in node.windows for label in (w.image, w.position, w.tap)}
    shared = set(node.left_labels) & set(node.right_labels)
    groups = prod(node.sizes[x] for x in node.labels if x in shared)
    if not node.windows or groups == 1:
        return False
    if node.windows[0].tap in node.labels:
        return all(node.sizes[x] == 1 for x in node.labels if x not in shared | spatial)
    return all(node.sizes[label] == 1 for label in _channels(node))


def padded(node: Contract, fill: Expr) -> Contract:
    """The same convolution, of an image that has the padding as elements, each of them `fill`."""
    image, sizes, windows = node.left, list(node.sizes), []
    for w in node.windows:
        span = (sizes[w.position] - 1) * w.stride + (sizes[w.tap] - 1) * w.dilation + 1
        whole = window_count(sizes[w.image], sizes[w.tap], w.stride, w.dilation)
        if w.padding != 0 or (sizes[w.position] != whole and high(span - sizes[w.image]) > 0):
            axis, sizes[w.image] = node.left_labels.index(w.image), span
            image = _part(image, axis, -w.padding, span, fill.cast(image.dtype))
        windows.append(replace(w, padding=0))
    return node.replace(left=image, sizes=tuple(sizes), windows=tuple(windows))


def _unfolded(node: Contract, is_masked: bool = False) -> Expr | None:
    if not node.windows or is_transposed(node):
        return None
    node = image_first(node)
    if is_masked and _is_irregular(node.left):
        node = node.replace(left=Contiguous(node.left))
    node = padded(node, node.left.like(0))
    image, labels, sizes = node.left, list(node.left_labels), node.sizes
    if _is_irregular(image) and not is_masked:
        image = Contiguous(image)
    for w in node.windows:
        axis = labels.index(w.image)
        image = sliced(
            Unfold(image, axis, sizes[w.tap], w.stride, w.dilation), axis, 0, sizes[w.position]
        )
        labels[axis] = w.position
        labels.append(w.tap)
    return node.replace(left=image, left_labels=tuple(labels), windows=())


@rule(Contract)
def unfold_image(node: Contract) -> Expr | None:
    return _unfolded(node)


@rule(Contract)
def unfold_depthwise(node: Contract) -> Expr | None:
    """Padding that is not zero would take more than a mask, but only bytes have that."""
    return _unfolded(node, is_masked=node.dtype.is_float) if is_depthwise(node) else None


def _narrow_rules(dots: Sequence[DotInstruction]) -> RuleSet:
    """For a CPU, which reads the image in its inner loop and cannot afford to convert it there."""

    @rule(Contract)
    def fit_instruction(node: Contract) -> Expr | None:
        """Zeros fill up the channels to whole words. With no instruction, floats are widened."""
        if not node.windows or is_transposed(node):
            return None
        node = image_first(node)
        if not (group := next((x.group for x in dots if node.left.dtype in (x.a, x.b)), 0)):
            if (wide := widened(node.left.dtype)) is node.left.dtype:
                return None
            return node.with_inputs(x.cast(wide) for x in node.inputs).cast(node.dtype)
        label = next(iter(_channels(node)), None)
        if label is None or node.windows[0].tap in node.labels:
            return None
        if node.sizes[label] % group == 0:
            # What no convolution made needs a copy to have its channels last, as words must.
            is_fit = node.left.kinds & (Contract.bit | Contiguous.bit | Pad.bit)
            is_padded = any(w.padding != 0 for w in node.windows)
            return None if is_fit or is_padded else node.replace(left=Contiguous(node.left))
        count = ceil_div(node.sizes[label], group) * group
        left, right = (
            _part(x, labels.index(label), 0, count)
            for x, labels in ((node.left, node.left_labels), (node.right, node.right_labels))
        )
        return node.replace(left=left, right=right, sizes=with_axis(node.sizes, label, count))

    return RuleSet(unfold_depthwise, fit_instruction)


def _is_irregular(image: Expr) -> bool:
    """Whether reading it could take a mask or a division."""
    while isinstance(image, Reshape | Permute):
        image = image.source
    return isinstance(image, View)


@rule(Contract)
def split_dilated_taps(node: Contract) -> Expr | None:
    """A transposed convolution with both a stride and a dilation -> one for each phase.

    Every `period`-th tap reaches the same elements of the image, and no other tap does. Among
    those taps, the dilation is a multiple of the stride.
    """
    if not is_transposed(node) or node.windows[0].tap not in node.right_labels:
        return None
    w = next((w for w in node.windows if w.dilation > 1 and w.dilation % w.stride), None)
    if w is None:
        return None
    period, taps, parts = w.stride // math.gcd(w.stride, w.dilation), node.sizes[w.tap], []
    for first in range(min(period, high(taps))):
        count = ceil_div(taps - first, period)
        own = replace(w, dilation=w.dilation * period, padding=w.padding - first * w.dilation)
        right = sliced(node.right, node.right_labels.index(w.tap), first, count, period)
        windows = tuple(own if other is w else other for other in node.windows)
        sizes = with_axis(node.sizes, w.tap, count)
        parts.append(node.replace(right=right, sizes=sizes, windows=windows))
    return sum(parts[1:], parts[0])


def is_transposed(node: Contract) -> bool:
    return bool(node.windows) and node.windows[0].image in node.labels


class _Phases(NamedTuple):
    """Neighbouring phases of one axis, each of which is reached by so many taps."""

    first: int
    length: int
    taps: int


def _phases_of(w: Window, taps: int) -> list[_Phases]:
    """Filling up the shorter ones with zeros would turn an infinity in the input into NaN."""
    if w.dilation > 1:
        return [_Phases(0, 1, taps)]
    fewer, longer = divmod(taps, w.stride)
    runs = _Phases(0, longer, fewer + 1), _Phases(longer, w.stride - longer, fewer)
    return [run for run in runs if run.length and run.taps]


@rule(Contract)
def convolve_into_image(node: Contract) -> Expr | None:
    """A transposed convolution -> convolutions with the taps reversed.

    With stride s, image element s*q + r is reached only by the taps s*t + r. So each phase r is
    a convolution of stride one with its own taps, and the phases become extra output channels.
    """
    if not is_transposed(node):
        return None
    if node.windows[0].position not in node.left_labels:
        return _swapped(node)
    choices = [_phases_of(w, high(node.sizes[w.tap])) for w in node.windows]
    parts = [_convolve_phases(node, phases) for phases in itertools.product(*choices)]
    return _interleave(sum(parts[1:], parts[0]), node, node.windows)


def _convolve_phases(node: Contract, chosen: Sequence[_Phases]) -> Expr:
    """Each axis of the image is followed by one of all its phases, with zeros for the others."""
    taps, sizes, windows = node.right, list(node.sizes), []
    tap_labels, labels = list(node.right_labels), list(node.labels)
    for w, phases in zip(node.windows, chosen, strict=True):
        axis, count = tap_labels.index(w.tap), phases.taps
        step, dilation = (1, w.dilation // w.stride) if w.dilation > 1 else (w.stride, 1)
        taps = _split(_part(taps, axis, phases.first, count * step), axis, count, step)
        taps = sliced(sliced(taps, axis + 1, 0, phases.length), axis, count - 1, count, -1)
        first = w.padding // w.stride  # Earlier elements lie in the padding, and are not needed.
        sizes[w.image] = ceil_div(sizes[w.image] + w.padding, w.stride) - first
        sizes[w.tap] = count
        tap_labels.insert(axis + 1, len(sizes))
        labels.insert(labels.index(w.image) + 1, len(sizes))
        sizes.append(phases.length)
        windows.append(
            Window(w.position, w.image, w.tap, 1, dilation, (count - 1) * dilation - first)
        )
    rest = tuple(tap_labels), tuple(labels), tuple(sizes), tuple(windows), node.accumulator
    phased: Expr = Contract(node.left, taps, node.left_labels, *rest)
    for w, phases in zip(node.windows, chosen, strict=True):
        phased = _part(phased, labels.index(w.image) + 1, -phases.first, w.stride)
    return phased


def _interleave(phased: Expr, node: Contract, windows: Sequence[Window]) -> Expr:
    for w in sorted(windows, key=lambda w: node.labels.index(w.image)):
        axis = node.labels.index(w.image)
        phased = _merge(phased, axis)
        phased = sliced(phased, axis, w.padding % w.stride, node.sizes[w.image])
    return phased


_RULES = RuleSet(split_dilated_taps, convolve_into_image, unfold_image)


def lower_convolutions(module: Module) -> Module:
    if not any(isinstance(node, Contract) and node.windows for node in module.graph.users):
        return module
    first = RuleSet() if module.is_for_gpus else _narrow_rules(module.dots)
    return module.rewritten(CANONICAL_RULES + first + _RULES)
