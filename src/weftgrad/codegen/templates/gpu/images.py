"""Matrix products through textures, which mobile GPUs read faster than shared memory.

    # before
    out[i, j] = epilogue(sum(a[i, k] * b[k, j] for k))
    # after: two kernels fill the images, and then a thread has 4 rows by 4 columns
    for t in range(K / 4):
        pixels[row] = texel(image_a, t, row)  # For each of the rows.
        for c in range(4):
            sums[row] += pixels[row][c] * texel(image_b, columns, 4*t + c)
    out[row, columns] = epilogue(sums[row])

Each operand is first copied to an image, with four neighbours along one axis in a texel: the summed
channels for A, and the columns for B. A thread then keeps 4 x 4 sums, and takes 64 products from
every 8 texels. A convolution's image holds its source once, and not its windows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Place, loops, store_all
from weftgrad.codegen.nest import Axes, Fold, Nest, points
from weftgrad.codegen.templates.forms import Product
from weftgrad.codegen.templates.gpu.threads import each_thread, masked_at, masked_store_at, run_of
from weftgrad.ir.coordinates import flatten, unflatten
from weftgrad.ir.dtype import float16, float32
from weftgrad.ir.expr import TRUE, Cast, Expr, all_of, const, less, within
from weftgrad.ir.index import (
    Axis,
    Index,
    Size,
    Var,
    ceil_div,
    high,
    low,
    minimum,
    stride_of,
    terms_of,
    weighted_sum,
)
from weftgrad.ir.kernel.images import CHANNELS, Image, Images, StoreTexel, Texel
from weftgrad.ir.kernel.statements import Kernel, Load, Shuffle
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

ROWS = 4  # Of one thread.
LONGEST_SUM = 1 << 13  # One thread does all of a sum. A longer one is better split among many.
MOST_GROWTH = 8  # Of an image over the memory that it is made from.


@dataclass(frozen=True)
class _Source:
    """What an image holds: `value` over `axes` and the channel, and where an operand is in that."""

    value: Expr
    axes: Axes
    pixel: Size
    mask: Expr = TRUE


def _whole(value: Expr, channel: Axis, axes: Sequence[Axis]) -> _Source:
    own = tuple(axis for axis in axes if axis in value.symbols and axis is not channel)
    return _Source(value, own, flatten(own, [axis.extent for axis in own]))


def _without_repeats(load: Expr, channel: Axis) -> _Source | None:
    """Terms of the offset that reach the same elements, as a pixel and its window do, merge."""
    if not isinstance(load, Load) or channel in load.mask.symbols:
        return None
    if (stride := stride_of(load.offset, channel)) is None:
        return None
    terms, start = terms_of(load.offset - stride * channel)
    groups: list[list[tuple[Index, int]]] = []
    for term in sorted(terms, key=lambda pair: abs(pair[1])):
        so_far = weighted_sum(groups[-1]) if groups else 0
        if abs(term[1]) > high(so_far) - low(so_far):
            groups.append([])
        groups[-1].append(term)
    axes, places, offset = list[Axis](), [], stride * channel + start
    for group in reversed(groups):
        step = math.gcd(*(coefficient for _, coefficient in group))
        place = weighted_sum((term, coefficient // step) for term, coefficient in group)
        axes.append(Axis(f"pixel{len(axes)}", high(place) - low(place) + 1))
        places.append(place - low(place))
        offset += (axes[-1] + low(place)) * step
    value = Load(load.buffer, offset, within(offset, 0, load.buffer.size))
    return _Source(value, tuple(axes), flatten(places, [a.extent for a in axes]), load.mask)


class _Texture:
    """A pixel's texels lie side by side. Pixels share rows if they are too many for one each."""

    def __init__(self, operand: Expr, channel: Axis, axes: Axes, name: str, limits: Images) -> None:
        is_half = isinstance(operand, Cast) and operand.x.dtype is float16
        value = operand.inputs[0] if is_half else operand
        options = _whole(value, channel, axes), _without_repeats(value, channel)
        self.source = min(filter(None, options), key=lambda source: points(source.axes))
        self.channel, self.texels = channel, high(ceil_div(channel.extent, CHANNELS))
        pixels = points(self.source.axes)
        self.per_row = 1 << ((pixels - 1) // limits.most_side).bit_length()
        width, height = self.per_row * self.texels, -(-pixels // self.per_row)
        pitch = limits.pitch(width, height, value.dtype.itemsize)
        self.image = Image(name, value.dtype, width, height, pitch)
        origin = sum(low(load.buffer.size) for load in find(Load, value))
        self.fits = width <= limits.most_side and pixels * points([channel]) <= MOST_GROWTH * origin

    def _place(self, pixel: Size, texel: Size) -> tuple[Size, Size]:
        return pixel % self.per_row * self.texels + texel, pixel // self.per_row

    def filling(self, target: Target) -> Kernel:
        b = Builder(f"image_{self.image.width}_{self.image.height}", target)
        texels, axes = Axis("texel", self.texels), self.source.axes
        with each_thread(b, (*axes, texels)) as place:
            at, inside = run_of(self.channel, place[texels] * CHANNELS, CHANNELS)
            value = masked_at(substitute(self.source.value, place), self.channel, at, inside)
            value = b.local(inside.where(value.cast(float32), 0), (CHANNELS,))
            pixel = flatten([place[axis] for axis in axes], [axis.extent for axis in axes])
            b.add(StoreTexel(self.image, *self._place(pixel, place[texels]), value))
        return b.finish()

    def read(self, place: Place, texel: Size, wanted: Expr = TRUE) -> Expr:
        pixel, mask = substitute((self.source.pixel, self.source.mask), place)
        return Texel(self.image, *self._place(pixel, texel), all_of(mask, wanted))


def image_product(nest: Nest, fold: Fold, product: Product, target: Target) -> list[Kernel] | None:
    """None for a product that images do not suit."""
    assert target.images is not None
    axes = (*product.batch, *product.rows, *product.depth, product.column)
    is_static = not any(isinstance(symbol, Var) for symbol in nest.symbols)
    if fold.dtype is not float32 or not is_static or not 0 < points(product.depth) <= LONGEST_SUM:
        return None
    masks = [load.mask for load in find(Load, product.a)]
    channel = max(
        product.depth, key=lambda k: (all(k not in m.symbols for m in masks), points([k]))
    )
    a = _Texture(product.a, channel, axes, "image_a", target.images)
    b = _Texture(product.b, product.column, axes, "image_b", target.images)
    if not (a.fits and b.fits):
        return None
    return [a.filling(target), b.filling(target), _multiply(nest, fold, product, a, b, target)]


def _multiply(
    nest: Nest, fold: Fold, product: Product, left: _Texture, right: _Texture, target: Target
) -> Kernel:
    b, channel, count = Builder(nest.name, target), left.channel, points(product.rows)
    bands, panels = Axis("band", ceil_div(count, ROWS)), Axis("panel", right.texels)
    with each_thread(b, (*product.batch, bands, panels)) as place:
        numbers = [place[bands] * ROWS + i for i in range(min(ROWS, count))]
        extents = [axis.extent for axis in product.rows]
        rows = [
            dict(zip(product.rows, unflatten(minimum(number, count - 1), extents), strict=True))
            for number in numbers
        ]
        sums = [b.local(const(0, float32), (CHANNELS,), "sums") for _ in rows]
        window = [axis for axis in product.depth if axis is not channel]
        with loops(b, window, place) as here, b.loop(0, left.texels, "texel") as texel:
            pixels = [b.local(left.read({**here, **row}, texel)) for row in rows]
            for i in range(min(CHANNELS, points([channel]))):
                k = texel * CHANNELS + i
                weights = right.read({**here, channel: k}, place[panels], less(k, channel.extent))
                for total, pixel in zip(sums, pixels, strict=True):
                    b.assign(total, Shuffle(pixel, pixel, (i,)).fma(weights, total))
        run = run_of(product.column, place[panels] * CHANNELS, CHANNELS)
        for number, row, total in zip(numbers, rows, sums, strict=True):
            stores = substitute(substitute(nest.stores, {fold: total}), {**place, **row})
            with b.if_(less(number, count)):
                store_all(b, [masked_store_at(store, product.column, *run) for store in stores])
    return b.finish()
