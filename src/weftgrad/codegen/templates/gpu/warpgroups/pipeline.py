"""Warp specialisation: one producer, some consumers, and ring buffers of tiles between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.templates.gpu.threads import threads_of
from weftgrad.codegen.templates.gpu.warpgroups.matrices import Matrix
from weftgrad.ir.dtype import DType, int32, uint64
from weftgrad.ir.expr import const
from weftgrad.ir.index import Axis, Lane, Lookup, Size, ceil_div, minimum
from weftgrad.ir.kernel.asynchronous import (
    LINE,
    TILE_ALIGNMENT,
    WARP,
    WARPGROUP,
    Arrive,
    Await,
    BulkLoad,
    Descriptor,
    held_by,
)
from weftgrad.ir.target import Target

ROWS = 64  # Of a product, in each warpgroup.
STAGING = 2 * 16 * LINE  # Elements through which each warp stores its results.
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 24, 240


def room_for_tiles(target: Target, groups: int) -> int:
    """Elements of shared memory, after alignment, barriers and the results' staging."""
    return (threads_of(target).shared_bytes - TILE_ALIGNMENT - 512) // 2 - 4 * groups * STAGING


class PersistentBlock:
    """The threads of a task (a CTA) in a persistent kernel: a producer, and `groups` consumers.

    There are only as many tasks as cores, and each does several units of work in turn. That lets
    the producer start on the next unit while the consumers store the last one.
    """

    def __init__(self, b: Builder, groups: int, units: Size) -> None:
        self.b, self.groups, self.units, self.tasks = b, groups, units, b.target.cores
        if isinstance(units, int):  # The fewest that take no longer.
            self.tasks = ceil_div(units, ceil_div(units, self.tasks))
        self.task = b.task(minimum(units, self.tasks))
        self.warp, self.lane = b.thread(4 * groups + 4) % (4 * groups), b.thread(WARP)
        self.group = self.warp // 4

    def roles(self, *rings: Ring) -> AbstractContextManager[None]:
        counts = (((ring.full, 1), (ring.empty, 4 * self.groups)) for ring in rings)
        return self.b.roles(*(pair for pairs in counts for pair in pairs))

    def consumers(self) -> AbstractContextManager[None]:
        """They come first. A single one has enough registers as it is."""
        return self.b.role(WARPGROUP * self.groups, CONSUMER_REGISTERS * (self.groups > 1))

    def producer(self) -> AbstractContextManager[None]:
        return self.b.role(1, PRODUCER_REGISTERS * (self.groups > 1))

    @contextmanager
    def each_unit(self) -> Iterator[Size]:
        with self.b.loop(0, ceil_div(self.units - self.task, self.tasks), "trip") as trip:
            yield trip * self.tasks + self.task

    def rows(self) -> Size:
        """The two rows in which a thread has sums."""
        rows: Size = held_by(self.warp, self.lane, 2 * Lane(2))[0]
        return rows

    def held(self, columns: int) -> tuple[Size, Size]:
        """The row and the column of each of a thread's sums."""
        return held_by(self.warp, self.lane, Lane(columns // 2))


@dataclass(frozen=True)
class Tile:
    """Some lines of a matrix. Where they are longer than a tile's, they are cut into panels."""

    matrix: Matrix
    lines: int
    width: int

    @property
    def size(self) -> int:
        return self.lines * self.width


class Ring:
    """A ring buffer. Each slot holds one of each of `tiles`, with a full and an empty barrier."""

    def __init__(self, b: Builder, dtype: DType, slots: int, *tiles: Tile) -> None:
        self.b, self.slots, self.tiles = b, slots, tiles
        self.size = sum(tile.size for tile in tiles)
        self.memory = b.scratch(dtype, slots * self.size, "tiles")
        self.full, self.empty = (b.scratch(uint64, slots, hint) for hint in ("full", "empty"))


class Cursor:
    """A role's own place in a ring. It counts two laps, since a barrier knows only its parity."""

    def __init__(self, ring: Ring) -> None:
        self.ring, self.b = ring, ring.b
        self._count = ring.b.local(const(0, int32), hint="cursor")
        place = Lookup(self._count, 2 * ring.slots - 1)
        self.slot, self.lap = place % ring.slots, place // ring.slots

    def advance(self) -> None:
        is_last = self._count.eq(2 * self.ring.slots - 1)
        self.b.assign(self._count, is_last.where(0, self._count + 1))

    def start_of(self, number: int) -> Size:
        return self.slot * self.ring.size + sum(tile.size for tile in self.ring.tiles[:number])

    def fill(self, place: Mapping[Axis, Size]) -> None:
        """Starts to load the tiles whose corners are at `place`, and moves on."""
        b, ring = self.b, self.ring
        b.add(Await(ring.empty, self.slot, 1 - self.lap, ()))  # On the first lap, no wait at all.
        b.add(Arrive(ring.full, self.slot, 2 * ring.size))
        for number, tile in enumerate(ring.tiles):
            matrix = tile.matrix
            for left in range(0, tile.width, LINE):
                corner = matrix.corner({**place, matrix.fast: place[matrix.fast] + left})
                to, boxes = self.start_of(number) + left * tile.lines, matrix.boxes(tile.lines)
                b.add(BulkLoad(ring.memory, to, boxes, corner, ring.full, self.slot))
        self.advance()

    def wait(self) -> None:
        self.b.add(Await(self.ring.full, self.slot, self.lap, (self.ring.memory,)))

    def release(self, back: int = 0) -> None:
        self.b.add(Arrive(self.ring.empty, (self.slot - back) % self.ring.slots, 0))

    def pop(self) -> None:
        self.release()
        self.advance()

    def operand(self, number: int, depth: Axis, group: Size = 0) -> Descriptor:
        """A tile, for a sum over `depth`. With `group`, that warpgroup's rows of it."""
        tile = self.ring.tiles[number]
        is_transposed, panel = tile.matrix.slow is depth, tile.lines * LINE
        skipped = group * (panel if is_transposed else ROWS * LINE)
        return Descriptor(self.ring.memory, self.start_of(number) + skipped, is_transposed, panel)
