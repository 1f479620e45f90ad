"""Kernel IR for NVIDIA's asynchronous instructions: `cp.async`, `mbarrier`, TMA and `wgmma`.

Whatever a statement here starts must be awaited before anyone touches what it reads or writes.
Offsets and strides count elements, which have 16 bits everywhere but in `AsyncCopy`.

A *tile* is shared memory in lines of 64 elements. So that a column lies in many banks, the
16-byte chunks of each line are permuted: see `swizzle`. Bulk copies and warpgroup products do that
by themselves. All other accesses see the memory as it is.
"""

from __future__ import annotations

import math
from typing import Any

from weftgrad.ir.expr import TRUE, Expr
from weftgrad.ir.index import Size, high, known_factor, low, prod
from weftgrad.ir.kernel.statements import Block, Buffer, Kernel, Local, Space, Statement
from weftgrad.ir.node import Node, find, ir_node, walk

WARP, WARPGROUP = 32, 128  # Threads.
CHUNK, LINE = 8, 64  # Elements.
TILE_ALIGNMENT = 1024  # Bytes, after which the permutation repeats.
LONGEST_SIDE = 2**31 - 1  # Of a tensor map, since a copy's coordinates have 32 bits.


def swizzle(offset: Any) -> Any:
    """Where an element of a tile really lies."""
    return offset ^ offset // LINE % 8 * CHUNK


# ---- From sm_80 on ----


@ir_node
class AsyncCopy(Statement):
    """Starts to copy 16 aligned bytes from global to shared memory, or zeros if `mask` is false."""

    buffer: Buffer
    offset: Size
    source: Buffer
    source_offset: Size
    mask: Expr = TRUE

    def infer(self) -> None:
        self.derive(writes=frozenset({self.buffer}))


@ir_node
class AwaitCopies(Statement):
    """Ends a group of this thread's copies, and waits for all but the last `pending` groups."""

    pending: int
    buffers: tuple[Buffer, ...]

    def infer(self) -> None:
        self.derive(writes=frozenset(self.buffers))


@ir_node
class LoadMatrices(Expr):
    """A warp reads four 8 x 8 matrices, at whose rows its lanes point.

    Each four lanes get a row of each, or if `is_transposed` a column, at two elements to a lane.
    """

    buffer: Buffer
    offset: Size
    is_transposed: bool

    def infer(self) -> None:
        self.derive(dtype=self.buffer.dtype, shape=(8,))


# ---- Hopper: warp specialisation (roles), and the mbarriers between roles ----


@ir_node
class Role(Statement):
    """What some threads do: whole warpgroups, or a single thread that has one to itself."""

    threads: int
    registers: int  # That each of its threads keeps or takes. 0 leaves them as they are.
    body: Block

    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    @property
    def warpgroups(self) -> int:
        return -(-self.threads // WARPGROUP)


@ir_node
class Roles(Statement):
    """Ends a kernel: after a last barrier, its warpgroups are assigned to the roles in order.

    From then on they synchronise only at `barriers`: shared arrays of uint64, each with a count. A
    barrier's phase ends once it has had that many arrivals, and all the bytes that they announced.
    """

    barriers: tuple[tuple[Buffer, int], ...]
    body: tuple[Role, ...]

    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    @property
    def threads(self) -> int:
        return WARPGROUP * sum(role.warpgroups for role in self.body)

    @property
    def registers(self) -> int:
        """What each thread has at launch, of a core's 65,536."""
        return min(65536 // self.threads // 8 * 8, 255)


@ir_node
class Arrive(Statement):
    """Each warp arrives once, and announces that bulk loads will bring `nbytes`."""

    barriers: Buffer
    index: Size
    nbytes: int


@ir_node
class Await(Statement):
    """Waits while a barrier's phase has this parity. The first phase is even."""

    barriers: Buffer
    index: Size
    parity: Size
    buffers: tuple[Buffer, ...]  # What others may have changed by then.

    def infer(self) -> None:
        self.derive(writes=frozenset(self.buffers))


# ---- Hopper: bulk copies, by the copy engine (TMA) ----


@ir_node
class TensorMap(Node):
    """Global memory as the copy engine sees it, and the `box` of it that one copy moves.

    The host works out symbolic sizes before each launch. None may be zero if any task runs.
    """

    buffer: Buffer
    start: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[int, ...]

    @property
    def box_size(self) -> int:
        return math.prod(self.box)

    def flaw(self) -> str | None:
        """Why the driver would refuse it, or a copy would leave the buffer."""
        shape, strides, box = self.shape, self.strides, self.box
        if not 2 <= len(shape) == len(strides) == len(box) <= 5:
            return "it must have from 2 to 5 axes"
        if self.buffer.dtype.bitsize != 16 or strides[-1] != 1 or box[-1] != LINE:
            return f"a box must have lines of {LINE} adjacent 16-bit elements"
        if any(known_factor(x) % CHUNK for x in (self.start, *strides[:-1])):
            return "its start and strides must be multiples of 16 bytes"
        if (
            min(*map(high, shape), *box) < 1
            or max(box) > 256
            or max(map(low, shape)) > LONGEST_SIDE
        ):
            return "a side is empty or too long"
        spans = [n * stride for n, stride in zip(shape, strides, strict=True)]
        if any(low(outer - span) < 0 for outer, span in zip(strides, spans[1:], strict=False)):
            return "its axes overlap"
        last = self.start + sum(spans) - sum(strides)
        is_inside = high(self.start) >= 0 and low(last) < self.buffer.max_size
        return None if is_inside else "it exceeds its buffer"


@ir_node
class BulkLoad(Statement):
    """A single thread starts to copy a box to a tile, with zeros for what is outside the map."""

    tiles: Buffer
    offset: Size
    map: TensorMap
    corner: tuple[Size, ...]
    barriers: Buffer  # The whole box counts towards the bytes that this one expects.
    index: Size

    def infer(self) -> None:
        self.derive(writes=frozenset({self.tiles}))


@ir_node
class BulkStore(Statement):
    """Each warp starts to copy out a tile that it wrote. A map's lines count in whole chunks."""

    tiles: Buffer
    offset: Size
    map: TensorMap
    corner: tuple[Size, ...]

    def infer(self) -> None:
        self.derive(writes=frozenset({self.map.buffer}))


@ir_node
class AwaitStores(Statement):
    """Waits until all but the last `pending` of this warp's bulk stores have read their tiles."""

    pending: int


@ir_node
class StoreMatrices(Statement):
    """The reverse of `LoadMatrices`."""

    buffer: Buffer
    offset: Size
    value: Expr

    def infer(self) -> None:
        self.derive(writes=frozenset({self.buffer}))


# ---- Hopper: warpgroup products (wgmma) ----


@ir_node
class Descriptor(Node):
    """An operand in a tile. Its lines run along the sum, or if it `is_transposed`, across it."""

    tiles: Buffer
    offset: Size
    is_transposed: bool
    panel: int  # From a line to its continuation, where the operand is wider than one.
    stride: int = 8 * LINE  # From eight lines to the next eight.

    def advance(self, depth: Any) -> Any:
        """How far from `offset` the operand is at this depth of the sum."""
        if self.is_transposed:
            return depth // 8 * self.stride + depth % 8 * LINE
        return depth // LINE * self.panel + depth % LINE


@ir_node
class GroupMultiply(Statement):
    """A warpgroup starts `sums = a @ b`, or `+=` if it `adds`, with 64 rows and float32 sums.

    `sums`, and `a` if that is in registers, are laid out as `held_by` says.
    """

    sums: Local
    a: Descriptor | Local
    b: Descriptor
    depth: int  # A multiple of 16.
    adds: Expr

    def infer(self) -> None:
        self.derive(writes=frozenset({self.sums}))

    @property
    def columns(self) -> int:
        return 2 * high(prod(self.sums.shape))


@ir_node
class AwaitProducts(Statement):
    """Waits for all but the last `pending` products, and frees those of their `locals`."""

    pending: int
    locals: tuple[Local, ...]

    def infer(self) -> None:
        self.derive(writes=frozenset(self.locals))


def held_by(warp: Any, lane: Any, element: Any) -> tuple[Any, Any]:
    """The row and column of an element in registers. Each warp has 16 whole rows."""
    row = 16 * warp + lane // 4 + 8 * (element // 2 % 2)
    return row, 8 * (element // 4) + 2 * (lane % 4) + element % 2


# In text, each of these is a call with its fields as the arguments.
NAMES: dict[type[Node], str] = {
    AsyncCopy: "async_copy",
    AwaitCopies: "await_copies",
    LoadMatrices: "ldmatrix",
    Role: "role",
    Roles: "roles",
    Arrive: "arrive",
    Await: "await_phase",
    TensorMap: "tensor_map",
    BulkLoad: "bulk_load",
    BulkStore: "bulk_store",
    AwaitStores: "await_stores",
    StoreMatrices: "stmatrix",
    Descriptor: "descriptor",
    GroupMultiply: "wgmma",
    AwaitProducts: "await_products",
}


def roles_of(kernel: Kernel) -> Roles | None:
    return kernel.body[-1] if kernel.body and isinstance(kernel.body[-1], Roles) else None


def maps_of(kernel: Kernel) -> list[TensorMap]:
    """They are passed after the variables, in this order."""
    return find(TensorMap, kernel) if roles_of(kernel) else []


def shared_layout(kernel: Kernel) -> tuple[dict[Buffer, int], int]:
    """Where each shared buffer starts, and how many bytes a launch must ask for.

    With roles, offsets count from the first multiple of TILE_ALIGNMENT in those bytes.
    """
    nodes = walk(roles) if (roles := roles_of(kernel)) else []
    tiles = {node.tiles for node in nodes if isinstance(node, BulkLoad | BulkStore | Descriptor)}
    offsets, size = {}, 0
    for buffer in sorted(kernel.buffers, key=lambda buffer: buffer not in tiles):
        if buffer.space is Space.SHARED:
            offsets[buffer] = size + -size % (TILE_ALIGNMENT if buffer in tiles else 16)
            size = offsets[buffer] + buffer.max_nbytes
    return offsets, size + TILE_ALIGNMENT * bool(roles)
