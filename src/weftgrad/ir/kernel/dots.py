"""A CPU's dot-product and tile instructions, as data, and the kernel IR that uses them.

They all work on words: 32 bits that hold a group of four bytes, or of two 16-bit numbers. Each
multiplies the groups of two words member by member, and adds the products to a 32-bit sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import DType, bfloat16, float32, int8, int16, int32, uint8, uint32
from weftgrad.ir.expr import Elementwise, Expr, common_shape, const
from weftgrad.ir.index import Size, high
from weftgrad.ir.kernel.statements import Buffer, Load, Statement
from weftgrad.ir.node import ir_node
from weftgrad.ir.ranges import range_of, reads_as

WORD_BYTES = 4
TILES, TILE_SIDE = 8, 16  # The tile registers. Each has up to 16 rows of 16 words.


@dataclass(frozen=True, repr=False)
class DotInstruction:
    """Integer sums are exact, and wrap. Those of bfloat16 take subnormals for zero."""

    name: str
    a: DType
    b: DType
    on_tiles: bool = False  # Then it multiplies two matrices of words, and not two vectors.
    largest_pair: int | None = None  # It saturates if two neighbouring products add up to more.
    temporaries: int = 0  # The registers that it needs, if it takes several machine instructions.
    negates: bool = False  # It may negate the machine's first operand, which so cannot be -128.
    is_swapped: bool = False  # Then `a` is the machine's second operand.

    @property
    def group(self) -> int:
        return WORD_BYTES // self.a.itemsize

    @property
    def accumulator(self) -> DType:
        return float32 if self.a.is_float else int32

    def is_exact_for(self, a: Expr, b: Expr) -> bool:
        if not (reads_as(a, self.a) and reads_as(b, self.b)):
            return False
        if self.negates and not is_symmetric(b if self.is_swapped else a):
            return False
        return (
            self.largest_pair is None
            or 2 * range_of(a).magnitude * range_of(b).magnitude <= self.largest_pair
        )

    def swapped(self) -> DotInstruction:
        return replace(self, a=self.b, b=self.a, is_swapped=not self.is_swapped)

    def __call__(self, a: Expr, b: Expr, total: Expr) -> Expr:
        return Dot(self.name, b, a, total) if self.is_swapped else Dot(self.name, a, b, total)

    def longest_chain(self, a: Expr, b: Expr) -> int:
        """How many steps `chained` may take, without overflowing a sum of pairs."""
        pair = 2 * range_of(a).magnitude * range_of(b).magnitude
        return max((self.largest_pair or 0) // max(pair, 1), 1)

    def chained(self, a: Sequence[Expr], b: Sequence[Expr], total: Expr) -> Expr:
        """Several steps. Pairs are then added up in 16 bits, and widened only once."""
        if len(a) == 1:
            return self(a[0], b[0], total)
        pairs, step = total.like(0), PAIR_SUMS.swapped() if self.is_swapped else PAIR_SUMS
        for x, y in zip(a, b, strict=True):
            pairs = step(x, y, pairs)
        return PMADDWD(pairs.bitcast(uint32), const(0x10001, uint32), total)

    def __repr__(self) -> str:
        return self.name


def is_symmetric(x: Expr) -> bool:
    """Whether it is bytes that are known never to be -128, as symmetric quantisation gives."""
    if isinstance(x, Load):
        return x.buffer.is_symmetric
    return x.dtype is int8 and range_of(x).low > int8.min


VPDPBUSD = DotInstruction("vpdpbusd", uint8, int8)  # AVX-512 VNNI and AVX-VNNI.
PMADDUBSW = DotInstruction("pmaddubsw", uint8, int8, largest_pair=2**15 - 1, temporaries=2)
# Its first half: each 16 bits of the total get the sum of two products, and wrap.
PAIR_SUMS = replace(PMADDUBSW, name="pmaddubsw.pairs")
# `pmaddubsw` of |b|, and of `a` with the sign of `b`. No pair can then saturate.
PSIGNB = DotInstruction("psignb", int8, int8, negates=True, temporaries=3)
PMADDWD = DotInstruction("pmaddwd", int16, int16, temporaries=1)
VDPBF16PS = DotInstruction("vdpbf16ps", bfloat16, bfloat16)
SDOT = DotInstruction("sdot", int8, int8)
# Intel's AMX.
TDPBF16PS = DotInstruction("tdpbf16ps", bfloat16, bfloat16, on_tiles=True)
TDPB = tuple(
    DotInstruction(f"tdpb{s}{t}d", a, b, on_tiles=True)
    for s, a in (("u", uint8), ("s", int8))
    for t, b in (("s", int8), ("u", uint8))
)
DOTS = {
    x.name: x
    for x in (VPDPBUSD, PMADDUBSW, PAIR_SUMS, PSIGNB, PMADDWD, VDPBF16PS, SDOT, TDPBF16PS, *TDPB)
}


@ir_node
class Words(Expr):
    """The bytes of a vector of narrow numbers, as words. A group's first member is the lowest."""

    x: Expr

    def infer(self) -> None:
        count, rest = divmod(high(self.x.shape[0]) * self.x.dtype.itemsize, WORD_BYTES)
        if rest:
            raise ShapeError(f"{self.x.dtype.name}{list(self.x.shape)} does not fill whole words")
        self.derive(dtype=uint32, shape=(count,) if count > 1 else ())


@ir_node
class Dot(Elementwise):
    """total + the dot product of the groups in `a` and `b`, in each lane of one register."""

    instruction: str
    a: Expr
    b: Expr
    total: Expr

    def infer(self) -> None:
        wanted = [uint32, uint32, DOTS[self.instruction].accumulator]
        if [x.dtype for x in self.inputs] != wanted or DOTS[self.instruction].on_tiles:
            raise DTypeError(f"{self.instruction} does not take {[x.dtype for x in self.inputs]}")
        self.derive(dtype=self.total.dtype, shape=common_shape(*self.inputs))


class TileStatement(Statement):
    """Uses the tile registers, which it names by number."""


@ir_node
class ConfigureTiles(TileStatement):
    """Gives each tile its rows and the words in a row. With no shapes, it releases them all.

    A task that uses tiles starts and ends with one, since other libraries share its thread.
    """

    shapes: tuple[tuple[int, int], ...]


@ir_node
class ClearTile(TileStatement):
    tile: int


@ir_node
class LoadTile(TileStatement):
    """Reads rows that are `stride` elements apart. One that is `used_once` spares the L1 cache."""

    tile: int
    buffer: Buffer
    offset: Size
    stride: Size
    used_once: bool = False


@ir_node
class StoreTile(TileStatement):
    tile: int
    buffer: Buffer
    offset: Size
    stride: Size

    def infer(self) -> None:
        self.derive(writes=frozenset({self.buffer}))


@ir_node
class MultiplyTiles(TileStatement):
    """total[m, n] += the dot products of the words a[m, k] and b[k, n], for every k."""

    instruction: str
    total: int
    a: int
    b: int


DOT_NAMES: dict[type, str] = {
    Words: "words",
    Dot: "dot",
    ConfigureTiles: "configure_tiles",
    ClearTile: "clear_tile",
    LoadTile: "load_tile",
    StoreTile: "store_tile",
    MultiplyTiles: "multiply_tiles",
}
