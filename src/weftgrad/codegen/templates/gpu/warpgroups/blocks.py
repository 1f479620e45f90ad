"""What attention's forward and backward kernels share: operands, units of work, and masks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from weftgrad.codegen.builder import Builder
from weftgrad.codegen.loops import Place
from weftgrad.codegen.nest import Attend, Axes, Nest, points, typical, volume
from weftgrad.codegen.templates.gpu.packing import packed
from weftgrad.codegen.templates.gpu.threads import threads_of
from weftgrad.codegen.templates.gpu.warpgroups.epilogue import picked
from weftgrad.codegen.templates.gpu.warpgroups.matrices import Matrix, as_matrix
from weftgrad.codegen.templates.gpu.warpgroups.pipeline import (
    ROWS,
    Cursor,
    PersistentBlock,
    Ring,
    Tile,
    room_for_tiles,
)
from weftgrad.ir.attention import OPERANDS, Part
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.dtype import bfloat16, float16, float32
from weftgrad.ir.expr import FALSE, TRUE, Expr, all_of, const, is_const, less
from weftgrad.ir.index import Axis, Size, ceil_div, high, hint, known_factor, low, maximum, minimum
from weftgrad.ir.kernel.asynchronous import LINE, GroupMultiply
from weftgrad.ir.kernel.statements import Intrinsic, Kernel, Local, Special, Store
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

GROUPS = 2
OWN = GROUPS * ROWS  # Queries or keys in a unit of work.
WIDEST = 128  # Features. The sums for more would not fit in the registers.
LOG2_E = math.log2(math.e)


class Problem:
    """An attention nest, with its operands as matrices."""

    def __init__(self, nest: Nest, operands: dict[str, Expr], target: Target) -> None:
        self.nest, self.operands, self.target = nest, operands, target
        self.attend, self.dtype = find(Attend, nest)[0], operands["q"].dtype
        self.stores: dict[Part, Store] = {find(Attend, s)[0].part: s for s in nest.stores}
        self.g, self.i, self.j, self.d, self.e = nest.inner
        self.has_bias = self.attend.has_modifier or not is_const(operands["bias"], 0)
        self.matrices: dict[str, Matrix] = {}

    def is_suitable(self) -> bool:
        return (
            threads_of(self.target).attends_by_warpgroups
            and room_for_tiles(self.target, GROUPS) >= 5 * OWN * WIDEST
            and self.dtype in (float16, bfloat16)
            and all(1 < points([axis]) <= WIDEST for axis in (self.d, self.e))
            and min(points([self.i]), points([self.j])) > 1
            and min(low(axis.extent) for axis in self.nest.inner) > 0  # No tensor map is empty.
            and 2**-64 < self.attend.scale < 2**64  # The maximum is taken before scaling.
            and not self.stores.keys() <= {Part.ROW_MAX, Part.ROW_SUM}
        )

    def find_matrices(self) -> list[Kernel] | None:
        """Gives the kernels that copy whatever the copy engine cannot address."""
        kernels, axes = [], dict(zip("ijde", self.nest.inner[1:], strict=True))
        for name in (name for name in ("q", "k", "v", "upstream") if name in self.operands):
            value, (slow, fast) = self.operands[name], (axes[x] for x in OPERANDS[name][-2:])
            if (matrix := as_matrix(value, slow, fast)) is None:
                batch = (*self.nest.axes, self.g)
                kernel, value = packed(value, batch, slow, fast, f"packed_{name}", self.target)
                kernels.append(kernel)
            if (matrix := matrix or as_matrix(value, slow, fast)) is None:
                return None
            self.matrices[name] = matrix
        return kernels


def padded(features: Axis, to: int = LINE) -> int:
    return high(ceil_div(features.extent, to)) * to


def exp2(x: Expr) -> Expr:
    """Its result is about to be rounded to 16 bits."""
    return Intrinsic(Special.ROUGH_EXP2, (x,))


def by_row(pair: Expr, sums: Expr) -> Expr:
    """A value for each of a thread's two rows, repeated for each of its sums."""
    return picked(pair, [e // 2 % 2 for e in range(high(sums.shape[0]))])


class Blocks:
    """Writes one kernel. A unit owns a block of queries or keys, and takes `size` others a step."""

    def __init__(self, p: Problem, name: str, owns_keys: bool, size: int) -> None:
        self.p, self.owns_keys, self.size = p, owns_keys, size
        self.b = Builder(f"{name}_{p.nest.name}", p.target)
        self.own, self.other = (p.j, p.i) if owns_keys else (p.i, p.j)
        # With no bias to add, the scale goes into the factor that exp2 needs anyway.
        self.pending_scale = 1 if p.has_bias else p.attend.scale
        self.heads: Axes = p.nest.axes if owns_keys else (*p.nest.axes, p.g)
        self.blocks = ceil_div(self.own.extent, OWN)
        # Under a causal mask, a long block goes with a short one, so that all units cost the same.
        self.is_paired = (
            p.attend.causal and typical(self.heads) * hint(self.blocks) > p.target.cores
        )
        self.each_head = ceil_div(self.blocks, 2) if self.is_paired else self.blocks
        self.cta = PersistentBlock(self.b, GROUPS, volume(self.heads) * self.each_head)

    def ring(self, slots: int, lines: int, *names: str) -> Ring:
        matrices = [self.p.matrices[name] for name in names]
        tiles = (Tile(matrix, lines, padded(matrix.fast)) for matrix in matrices)
        return Ring(self.b, self.p.dtype, slots, *tiles)

    @contextmanager
    def each_block(self) -> Iterator[Place]:
        with self.cta.each_unit() as unit:
            extents = [axis.extent for axis in self.heads]
            heads = unflatten(unit // self.each_head % volume(self.heads), extents)
            place = dict(zip(self.heads, heads, strict=True)) | {self.p.d: 0, self.p.e: 0}
            near = unit % self.each_head
            far = self.blocks - 1 - near
            halves = minimum(2, far - near + 1) if self.is_paired else 1
            with self.b.loop(0, halves, "half") as half:
                block = maximum(minimum(far - half * (far - near), self.blocks - 1), 0)
                yield place | {self.own: block * OWN}

    def others(self, place: Place) -> tuple[Size, Size]:
        """The range of blocks on the other side that are not masked whole."""
        count = ceil_div(self.other.extent, self.size)
        if not self.p.attend.causal:
            return 0, count
        if self.owns_keys:
            return place[self.own] // self.size, count
        return 0, minimum(count, (place[self.own] + OWN) // self.size)

    def sums(self, columns: int, hint: str) -> Local:
        return self.b.local(const(0, float32), (columns // 2,), hint)

    def start_dots(self, sums: Local, own: Cursor, other: Cursor, number: int) -> None:
        """Starts the dot products of each line of the owned tile with each of the other's."""
        depth = own.ring.tiles[number].matrix.fast
        operands = own.operand(number, depth, self.cta.group), other.operand(number, depth)
        # Tiles are padded with zeros. After a lone instruction, ptxas may add a wait of its own.
        self.b.add(GroupMultiply(sums, *operands, max(padded(depth, 16), 32), FALSE))

    def start_weighted_sum(self, sums: Local, factors: Local, other: Cursor, number: int) -> None:
        """Starts `factors @ other`. Rounded accumulators already have a left operand's layout."""
        self.b.add(GroupMultiply(sums, factors, other.operand(number, self.other), self.size, TRUE))

    def held(self, place: Place, block: Size) -> Place:
        """The query and the key of each of a thread's scores. Either may be past the end."""
        row, column = self.cta.held(self.size)
        return {self.own: place[self.own] + row, self.other: block * self.size + column}

    def add_bias(self, scores: Local, place: Place, block: Size) -> None:
        """Scales the scores, and adds an explicit mask to them or applies a modifier."""
        p, at = self.p, self.held(place, block)
        inside = {axis: minimum(i, axis.extent - 1) for axis, i in at.items()}
        bias = substitute(p.operands["bias"], place | inside)
        self.b.assign(scores, p.attend.biased(scores * p.attend.scale, bias))

    def mask(self, scores: Local, place: Place, block: Size) -> None:
        """Only a warp that is on the diagonal or at the last keys has anything to do."""
        p, at = self.p, self.held(place, block)
        top, left = place[self.own] + 16 * self.cta.warp, block * self.size
        last_key, first_query = (top + 15, left) if self.owns_keys else (left + self.size - 1, top)
        counts, all_count = [], []
        if p.attend.causal:
            counts.append(less(at[p.j] - 1, at[p.i]))
            all_count.append(less(last_key - 1, first_query))
        if not self.owns_keys and known_factor(p.j.extent) % self.size:
            counts.append(less(at[p.j], p.j.extent))
            all_count.append(less(last_key, p.j.extent))
        if counts:
            with self.b.if_(~all_of(*all_count)):
                self.b.assign(scores, all_of(*counts).where(scores, -math.inf))
