"""Convolutions and pooling, over any number of axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.table import counting, one_of, operator, wide
from weftgrad.ir.dtype import int64
from weftgrad.tensor import Tensor

Pairs = list[tuple[int, int]]
WINDOW_ATTRIBUTES = "auto_pad", "dilations", "kernel_shape", "pads", "strides"


@dataclass
class SlidingWindow:
    taps: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pairs
    auto_pad: str

    @classmethod
    def of(cls, node: OnnxNode, taps: Sequence[int] | None = None) -> SlidingWindow:
        get = node.attributes.get
        taps = list(get("kernel_shape", ()) if taps is None else taps)
        if get("kernel_shape", taps) != taps:
            raise ShapeError(f"kernel_shape is {get('kernel_shape')}, but the filter's is {taps}")
        rank, auto_pad = len(taps), get("auto_pad") or "NOTSET"
        one_of("auto_pad", auto_pad, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        pads = (auto_pad == "NOTSET" and get("pads")) or [0] * 2 * rank
        pairs = list(zip(pads[:rank], pads[rank:], strict=True))
        return cls(
            taps, get("strides") or [1] * rank, get("dilations") or [1] * rank, pairs, auto_pad
        )

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True)]

    def share(self, totals: Sequence[int]) -> None:
        """Splits each axis's padding between its two ends."""
        halves = [(n // 2, n - n // 2) for n in totals]
        self.pads = halves if self.auto_pad == "SAME_UPPER" else [(b, a) for a, b in halves]

    def over(self, image: Sequence[int]) -> SlidingWindow:
        if len(image) != len(self.taps):
            raise ShapeError(f"a window of {self.taps} does not fit an image of {list(image)}")
        if self.auto_pad.startswith("SAME"):
            axes = zip(image, self.strides, self.spans, strict=True)
            self.share([max(span - 1 - (n - 1) % step, 0) for n, step, span in axes])
        return self

    @property
    def options(self) -> dict[str, Any]:
        """As Tensor's methods take them, with the padding of the last axis first."""
        padding = [n for pair in reversed(self.pads) for n in pair]
        return {"stride": self.strides, "dilation": self.dilations, "padding": padding}


@operator("Conv", reads=WINDOW_ATTRIBUTES, factors=2)
def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, node: OnnxNode, group: int = 1
) -> Tensor:
    return x.conv2d(w, bias, group, **SlidingWindow.of(node, w.shape[2:]).over(x.shape[2:]).options)


@operator("ConvTranspose", reads=WINDOW_ATTRIBUTES, factors=2)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    node: OnnxNode,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    window, image = SlidingWindow.of(node, w.shape[2:]), x.shape[2:]
    extras = output_padding or [0] * len(image)
    if not output_shape and window.auto_pad.startswith("SAME"):
        output_shape = [n * step for n, step in zip(image, window.strides, strict=True)]
    if output_shape:
        wanted = output_shape[-len(image) :]
        axes = zip(image, window.strides, window.spans, extras, wanted, strict=True)
        excess = [(n - 1) * step + span + extra - goal for n, step, span, extra, goal in axes]
        window.share([max(n, 0) for n in excess])
        extras = [extra - min(n, 0) for extra, n in zip(extras, excess, strict=True)]
    return x.conv_transpose2d(w, bias, group, output_padding=extras, **window.options)


def _pooling(x: Tensor, node: OnnxNode) -> tuple[SlidingWindow, dict[str, Any]]:
    window = SlidingWindow.of(node).over(x.shape[2:])
    rounds_up = bool(node.attributes.get("ceil_mode")) and window.auto_pad == "NOTSET"
    return window, {"kernel_size": window.taps, "ceil_mode": rounds_up, **window.options}


@operator("AveragePool", reads=(*WINDOW_ATTRIBUTES, "ceil_mode"))
def average_pool(x: Tensor, *, node: OnnxNode, count_include_pad: int = 0) -> Tensor:
    return x.avg_pool2d(count_include_pad=bool(count_include_pad), **_pooling(x, node)[1])


@operator("MaxPool", reads=(*WINDOW_ATTRIBUTES, "ceil_mode"))
def max_pool(x: Tensor, *, node: OnnxNode, storage_order: int = 0) -> tuple[Tensor, ...]:
    options, image = _pooling(x, node)[1], x.shape[2:]
    if not any(node.outputs[1:]):
        return (x.max_pool2d(**options),)
    best, places = x.max_pool2d(return_indices=True, **options)
    places = places.cast(int64)
    if storage_order:  # The image's first axis is then the fastest.
        places = sum(
            places // math.prod(image[i + 1 :]) % n * math.prod(image[:i])
            for i, n in enumerate(image)
        )
    planes = counting(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(image))
    return best, places + planes * math.prod(image)


@operator("LpPool", reads=(*WINDOW_ATTRIBUTES, "ceil_mode"))
def lp_pool(x: Tensor, *, node: OnnxNode, p: float = 2) -> Tensor:
    window, options = _pooling(x, node)
    counts = x.max_pool2d(**options).shape[2:]
    # With zeros as far as the last window reaches, every mean is over as many elements.
    axes = zip(x.shape[2:], counts, window.strides, window.spans, window.pads, strict=True)
    widths = [(a, (count - 1) * step + span - n - a) for n, count, step, span, (a, _) in axes]
    powers = wide(x).abs().pow(p).pad([(0, 0), (0, 0), *widths])
    means = powers.avg_pool2d(window.taps, window.strides, window.dilations)
    return (means * math.prod(window.taps)).pow(1 / p).cast(x.dtype)


@operator("MaxUnpool", reads=WINDOW_ATTRIBUTES)
def max_unpool(x: Tensor, places: Tensor, shape: Sequence[int] = (), *, node: OnnxNode) -> Tensor:
    window = SlidingWindow.of(node)
    axes = zip(x.shape[2:], window.strides, window.spans, window.pads, strict=True)
    shape = shape or [*x.shape[:2], *((n - 1) * s + span - sum(p) for n, s, span, p in axes)]
    zeros = Tensor.zeros(math.prod(shape), dtype=x.dtype)
    return zeros.scatter(0, places.flatten(), x.flatten()).reshape(shape)


@operator("Col2Im", reads=WINDOW_ATTRIBUTES)
def columns_to_image(
    columns: Tensor, image: Sequence[int], block: Sequence[int], *, node: OnnxNode
) -> Tensor:
    """A transposed convolution whose filters each put one tap in its place."""
    window, taps = SlidingWindow.of(node, block), math.prod(block)
    axes = zip(image, window.pads, window.spans, window.strides, strict=True)
    fits = [divmod(n + sum(pads) - span, step) for n, pads, span, step in axes]
    planes = columns.reshape(-1, taps, *(count + 1 for count, _ in fits))
    filters = Tensor.eye(taps, dtype=columns.dtype).reshape(taps, 1, *block)
    y = planes.conv_transpose2d(filters, output_padding=[n for _, n in fits], **window.options)
    return y.cast(columns.dtype).reshape(columns.shape[0], -1, *image)
