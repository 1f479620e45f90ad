"""Rewrites a contraction with windows as a plain one over an Unfold view of the image.

The view is never stored: the contraction's inner loop reads the image through it. Only padding is
copied, which leaves that loop free of masks. The gradient of the weights has the same form as the
convolution. The gradient of the image is first turned into a convolution.
"""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.compiler.rewrites import sliced
from weftgrad.graph.primitives import Contiguous, Contract, Window
from weftgrad.graph.views import Pad, Permute, Reshape, Unfold, View
from weftgrad.ir.dtype import widened
from weftgrad.ir.expr import Expr
from weftgrad.ir.index import Size, ceil_div, high, maximum, minimum
from weftgrad.ir.rewrite import RuleSet, rule


def _part(x: Expr, axis: int, start: Size, count: Size) -> Expr:
    """`count` elements from `start` along `axis`, with zeros wherever that is outside `x`."""
    before, after = maximum(-start, 0), maximum(start + count - x.shape[axis], 0)
    widths = tuple((before, after) if i == axis else (0, 0) for i in range(len(x.shape)))
    return sliced(Pad(x, x.like(0), widths), axis, start + before, count)


def _split(x: Expr, axis: int, *sizes: Size) -> Expr:
    return Reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _merge(x: Expr, axis: int) -> Expr:
    """Joins `axis` and the one after it."""
    return Reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _swapped(node: Contract) -> Contract:
    return Contract(node.right, node.left, node.right_labels, node.left_labels, *node.fields[4:])


@rule(Contract)
def widen_convolution(node: Contract) -> Expr | None:
    """For a core, which reads the image in its inner loop and cannot afford to convert it there."""
    if not node.windows or (wide := widened(node.dtype)) is node.dtype:
        return None
    return node.with_inputs(x.cast(wide) for x in node.inputs).cast(node.dtype)


@rule(Contract)
def unfold_image(node: Contract) -> Expr | None:
    if not node.windows or node.windows[0].image in node.labels:
        return None
    if node.windows[0].image not in node.left_labels:
        return _swapped(node)
    image, labels, sizes = node.left, list(node.left_labels), node.sizes
    for w in node.windows:
        span = (sizes[w.position] - 1) * w.stride + (sizes[w.tap] - 1) * w.dilation + 1
        axis = labels.index(w.image)
        if w.padding != 0 or high(span - image.shape[axis]) > 0:
            image = _part(image, axis, -w.padding, span)
    if _is_irregular(image):
        image = Contiguous(image)
    for w in node.windows:
        axis = labels.index(w.image)
        image = sliced(
            Unfold(image, axis, sizes[w.tap], w.stride, w.dilation), axis, 0, sizes[w.position]
        )
        labels[axis] = w.position
        labels.append(w.tap)
    return Contract(image, node.right, tuple(labels), *node.fields[3:6])


def _is_irregular(image: Expr) -> bool:
    """Whether reading it could take a mask or a division."""
    while isinstance(image, Reshape | Permute):
        image = image.source
    return isinstance(image, View)


@rule(Contract)
def convolve_into_image(node: Contract) -> Expr | None:
    """A transposed convolution -> a convolution with the taps reversed.

    With stride s, image element s*q + r is reached only by the taps s*t + r. So each phase r is
    a convolution of stride one with its own taps, and the phases become extra output channels.
    """
    if not node.windows or node.windows[0].image not in node.labels:
        return None
    if node.windows[0].position not in node.left_labels:
        return _swapped(node)
    taps, sizes, windows = node.right, list(node.sizes), []
    tap_labels, labels = list(node.right_labels), list(node.labels)
    for w in node.windows:
        axis, dilation = tap_labels.index(w.tap), w.dilation
        if w.stride > 1 and dilation > 1:  # Spreads the taps out with zeros.
            taps, dilation = (
                _merge(_part(_split(taps, axis, sizes[w.tap], 1), axis + 1, 0, dilation), axis),
                1,
            )
        count, phases = ceil_div(taps.shape[axis], w.stride), minimum(taps.shape[axis], w.stride)
        taps = _split(_part(taps, axis, 0, count * phases), axis, count, phases)
        taps = sliced(taps, axis, count - 1, count, -1)
        first = w.padding // w.stride  # Earlier elements lie in the padding, and are not needed.
        sizes[w.image] = ceil_div(sizes[w.image] + w.padding, w.stride) - first
        sizes[w.tap] = count
        tap_labels.insert(axis + 1, len(sizes))
        labels.insert(labels.index(w.image) + 1, len(sizes))
        sizes.append(phases)
        windows.append(
            Window(w.position, w.image, w.tap, 1, dilation, high(count - 1) * dilation - first)
        )
    phased = Contract(
        node.left,
        taps,
        node.left_labels,
        tuple(tap_labels),
        tuple(labels),
        tuple(sizes),
        tuple(windows),
    )
    return _interleave(phased, node, node.windows)


def _interleave(phased: Expr, node: Contract, windows: Sequence[Window]) -> Expr:
    for w in sorted(windows, key=lambda w: node.labels.index(w.image)):
        axis = node.labels.index(w.image)
        phased = _merge(_part(phased, axis + 1, 0, w.stride), axis)
        phased = sliced(phased, axis, w.padding % w.stride, node.sizes[w.image])
    return phased


CONVOLUTION_RULES = RuleSet(convolve_into_image, unfold_image)
