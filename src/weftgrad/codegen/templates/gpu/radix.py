"""A stable LSD radix sort of long rows, for `sort.py`.

    # before
    order[i, rank] = Ranked(k, key[i, k], rank)
    # after: three steps for each byte of the keys, from the lowest
    counts[digit, tile] = the histogram of each tile of 2048 keys
    ends = the scan of counts
    move each key and its origin to (ends - counts)[digit, tile] + its rank among the tile's equals

A task sorts its tile in shared memory first, so that the writes coalesce.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.nest import Anchor, Nest, Ranked, Running, points, position, volume
from weftgrad.codegen.templates.gpu.scan import scan_stages
from weftgrad.codegen.templates.gpu.threads import each_task, lane_of, masked_at, threads_of
from weftgrad.ir.dtype import int32, uint32
from weftgrad.ir.expr import Expr, IndexValue, Op, const, less
from weftgrad.ir.index import Axis, Lookup, Size
from weftgrad.ir.kernel.statements import (
    Ballot,
    Buffer,
    Intrinsic,
    Kernel,
    Load,
    Local,
    Special,
    Store,
    WarpShuffle,
)
from weftgrad.ir.node import substitute
from weftgrad.ir.target import Target

DIGITS = 256  # And threads in a task, so that each can look after one digit.
WARP, WARPS = 32, DIGITS // 32
ITEMS = 8  # Of each thread.
TILE = DIGITS * ITEMS

Pair = tuple[Buffer, Buffer]  # Keys, and the positions that they came from.


def is_quicker(ranked: Ranked, merges: int, target: Target) -> bool:
    """Whether a radix sort applies, and beats so many rounds of merging."""
    limits, length = threads_of(target), points([ranked.axis])
    fits = limits.warp == WARP and limits.shared_bytes >= 48 << 10 and length < 2**31 - TILE
    return fits and ranked.key.dtype.kind == "uint" and merges > ranked.key.dtype.itemsize


def radix_sort(
    nest: Nest, ranked: Ranked, pairs: list[Pair], target: Target
) -> tuple[list[Kernel], Buffer]:
    """Also gives the buffer that has the positions in the end."""
    kernels, key, origin = [], ranked.key, IndexValue.make(ranked.axis, ranked.dtype)
    for byte in range(key.dtype.itemsize):
        step, out = _DigitPass(nest, ranked.axis, key, byte, target), pairs[byte % 2]
        kernels += [step.count(), *step.scan(), step.move(origin, out)]
        key, origin = (
            Load(buffer, position(nest.axes) * points([ranked.axis]) + ranked.axis)
            for buffer in out
        )
    return kernels, out[1]


def _ones(bits: Expr) -> Expr:
    return Intrinsic(Special.POPCOUNT, (bits,)).cast(int32)


class _DigitPass:
    """Writes the kernels that sort by one byte."""

    def __init__(self, nest: Nest, axis: Axis, key: Expr, byte: int, target: Target) -> None:
        self.nest, self.axis, self.key, self.byte, self.target = nest, axis, key, byte, target
        self.tile = Axis("tile", -(-points([axis]) // TILE))
        self.cell = Axis("cell", DIGITS * self.tile.extent)  # By digit, and then by tile.
        axes = (*nest.axes, self.cell)
        self.counts, self.ends = (
            Load(Buffer(name, int32, volume(axes)), position(axes)) for name in ("counts", "ends")
        )

    def begin(self, verb: str) -> Builder:
        b = Builder(f"{verb}{self.byte}_{self.nest.name}", self.target)
        self.place, self.thread = each_task(b, (*self.nest.axes, self.tile)), b.thread(DIGITS)
        self.first = self.place[self.tile] * TILE
        self.place[self.cell] = self.thread * self.tile.extent + self.place[self.tile]
        return b

    def digit(self, key: Expr) -> Size:
        return Lookup((key >> 8 * self.byte).cast(int32) & DIGITS - 1, DIGITS - 1)

    def items(self, value: Expr) -> Iterator[tuple[Expr, Expr]]:
        """A warp has a run of the tile. Also gives whether each is inside the row."""
        for item in range(ITEMS):
            at = self.first + (self.thread // WARP * ITEMS + item) * WARP + self.thread % WARP
            inside = less(at, self.axis.extent)
            yield masked_at(substitute(value, self.place), self.axis, at, inside), inside

    def count(self) -> Kernel:
        b = self.begin("count")
        counts, mine = b.scratch(int32, DIGITS, "counts"), substitute(self.counts, self.place)
        b.store(counts, self.thread, const(0, int32))
        keys = [(b.local(key), inside) for key, inside in self.items(self.key)]
        b.barrier(counts)
        for key, inside in keys:
            with b.if_(inside):
                b.atomic(Op.ADD, counts, self.digit(key), const(1, int32))
        b.barrier(counts)
        b.store(mine.buffer, mine.offset, Load(counts, self.thread))
        return b.finish()

    def scan(self) -> list[Kernel]:
        store = Store(self.ends.buffer, self.ends.offset, Running(Op.ADD, self.counts))
        return scan_stages(Nest(Anchor.SCAN, self.nest.axes, (self.cell,), (store,)), self.target)

    def move(self, origin: Expr, out: Pair) -> Kernel:
        b = self.begin("move")
        # Padding has the largest key and comes last, so it stays there.
        keys = [
            b.local(inside.where(k, k.dtype.max), hint="key") for k, inside in self.items(self.key)
        ]
        origins = [b.local(x, hint="origin") for x, _ in self.items(origin)]
        table, mine = b.scratch(int32, WARPS * DIGITS, "table"), self.thread // WARP * DIGITS
        for warp in range(WARPS):
            b.store(table, warp * DIGITS + self.thread, const(0, int32))
        b.barrier(table)
        ranks = [self.rank(b, table, mine, self.digit(key)) for key in keys]

        shifts = b.scratch(int32, DIGITS, "shifts")  # From a place in the tile to one in the row.
        before = substitute(self.ends - self.counts, self.place)
        b.store(shifts, self.thread, before - self.starts(b, table))
        staged = [b.scratch(buffer.dtype, TILE, "staged") for buffer in out]
        b.barrier(table, shifts)
        for key, came_from, rank in zip(keys, origins, ranks, strict=True):
            slot: Size = Lookup(Load(table, mine + self.digit(key)) + rank, TILE - 1)
            b.store(staged[0], slot, key)
            b.store(staged[1], slot, came_from)
        b.barrier(*staged)

        length, is_last = points([self.axis]), self.byte == self.key.dtype.itemsize - 1
        row = substitute(position(self.nest.axes), self.place) * length
        for slot in (item * DIGITS + self.thread for item in range(ITEMS)):
            shift = Load(shifts, self.digit(Load(staged[0], slot)))
            to = row + Lookup(shift + IndexValue.make(slot, int32), length - 1)
            for buffer, source in list(zip(out, staged, strict=True))[is_last:]:
                b.store(buffer, to, Load(source, slot), less(self.first + slot, self.axis.extent))
        return b.finish()

    def rank(self, b: Builder, table: Buffer, mine: Size, digit: Size) -> Local:
        """How many of this warp's elements with the same digit come before it."""
        value, lane = IndexValue.make(digit, int32), lane_of(b, self.thread)
        bits = [(value & 1 << bit).ne(0) for bit in range(8)]
        peers = b.local(reduce(Expr.__and__, (x.where(Ballot(x), ~Ballot(x)) for x in bits)))
        earlier = b.local(_ones(peers & (const(1, uint32) << lane.cast(uint32)) - 1))
        so_far = b.local(const(0, int32))
        with b.if_(earlier.eq(0)):  # The first of them keeps the count.
            b.assign(so_far, Load(table, mine + digit))
            b.store(table, mine + digit, so_far + _ones(peers))
        b.barrier(table)
        return b.local(WarpShuffle(so_far, _ones(~peers & peers - 1)) + earlier, hint="rank")

    def starts(self, b: Builder, table: Buffer) -> Expr:
        """Turns each warp's counts into places in the tile. Gives the first of a thread's digit."""
        counts = [b.local(Load(table, warp * DIGITS + self.thread)) for warp in range(WARPS)]
        own, lane = b.local(sum(counts[1:], counts[0])), lane_of(b, self.thread)
        end, of_warps = b.local(own), b.scratch(int32, WARPS, "warps")
        for distance in (1, 2, 4, 8, 16):
            earlier = WarpShuffle(end, lane - distance & WARP - 1)
            b.assign(end, end + (lane >= distance).where(earlier, 0))
        b.store(of_warps, self.thread // WARP, end, less(WARP - 2, self.thread % WARP))
        b.barrier(of_warps)
        others = (
            Load(of_warps, warp, less(warp, self.thread // WARP)) for warp in range(WARPS - 1)
        )
        start = b.local(sum(others, end - own), hint="start")
        for warp in range(WARPS):
            b.store(table, warp * DIGITS + self.thread, sum(counts[:warp], start))
        return start
