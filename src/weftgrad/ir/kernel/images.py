"""Kernel IR for images: 2-D textures of four floats a texel, which mobile GPUs read fastest.

An image is an argument like any buffer, and the planner gives it memory for its rows. But only
texel accesses touch it: one kernel writes it, and one other reads it. A back end whose textures
cannot lie in plain memory relies on that. It keeps textures of its own, and uses the bytes only
when the two kernels are in different batches.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import DType, float16, float32
from weftgrad.ir.expr import TRUE, Expr, all_of, common_shape, within
from weftgrad.ir.index import Lane, Size
from weftgrad.ir.kernel.statements import Buffer, Load, Space, Statement, Store
from weftgrad.ir.node import Node, ir_node
from weftgrad.ir.rewrite import RuleSet, rule

CHANNELS = 4


def dense_pitch(width: int, height: int, itemsize: int) -> int:
    return CHANNELS * width * itemsize


@dataclass(frozen=True, repr=False)
class Images:
    """What a target allows. `pitch` gives a row's bytes from the width, height and item size."""

    most_side: int
    pitch: Callable[[int, int, int], int] = dense_pitch

    def __repr__(self) -> str:  # It is part of cache keys.
        return f"Images({self.most_side}, {self.pitch.__name__})"


@ir_node
class Image(Buffer):
    name: str
    dtype: DType
    width: int
    height: int
    pitch: int  # In bytes, from one row to the next.
    if TYPE_CHECKING:  # These fields of a Buffer are derived here.
        size: int = field(init=False)
        space: Space = field(init=False)
        is_symmetric: bool = field(init=False)

    def infer(self) -> None:
        if self.dtype not in (float16, float32):
            raise DTypeError(f"an image holds float16 or float32, not {self.dtype}")
        row = dense_pitch(self.width, self.height, self.dtype.itemsize)
        if min(self.width, self.height) < 1 or self.pitch < row or self.pitch % (row // self.width):
            raise ShapeError(f"no image is {self.width} x {self.height} with pitch {self.pitch}")
        self.derive(size=self.height * self.pitch // self.dtype.itemsize, space=Space.GLOBAL)

    def offsets(self, x: Size, y: Size) -> Size:
        return y * (self.pitch // self.dtype.itemsize) + x * CHANNELS + Lane(CHANNELS)


@ir_node
class Texel(Expr):
    """Four float32s. They are 0 outside the border, and where `mask` is false."""

    image: Image
    x: Size
    y: Size
    mask: Expr = TRUE

    def infer(self) -> None:
        if common_shape(self.x, self.y, self.mask):
            raise ShapeError("a texel's place and mask are scalars")
        self.derive(dtype=float32, shape=(CHANNELS,))


@ir_node
class StoreTexel(Statement):
    """Within the border. An image of float16 is given only values that it holds exactly."""

    image: Image
    x: Size
    y: Size
    value: Expr

    def infer(self) -> None:
        if common_shape(self.x, self.y) or (self.value.dtype, self.value.shape) != (float32, (4,)):
            raise ShapeError("a texel is four float32s, at a scalar place")
        self.derive(writes=frozenset({self.image}))


@rule(Texel, StoreTexel)
def texels_as_plain_accesses(node: Texel | StoreTexel) -> Node:
    """What they mean, in terms of the image's rows."""
    image, x, y = node.image, node.x, node.y
    if isinstance(node, StoreTexel):
        # Beyond the width, it would hit the next row or a gap. This puts it outside the buffer.
        offsets = image.offsets(x, y) + x // image.width * image.size
        return Store(image, offsets, node.value.cast(image.dtype))
    inside = all_of(within(x, 0, image.width), within(y, 0, image.height), node.mask)
    return Load(image, image.offsets(x, y), inside).cast(float32)


WITHOUT_TEXELS = RuleSet(texels_as_plain_accesses)
IMAGE_NAMES: dict[type[Node], str] = {Texel: "texel", StoreTexel: "store_texel"}
