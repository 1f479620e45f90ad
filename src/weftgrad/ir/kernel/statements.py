"""Kernel IR: ordered, structured statements over pure expressions.

A statement evaluates its expressions when it runs, so a `Load` or a `Local` gives what memory or
the local holds at that moment. A kernel's body runs once for each point of its grid (a task), in
any order, and within a task once for each point of its block (a thread). A CPU's block is empty.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto

from weftgrad.errors import CompilerError, DTypeError, ShapeError
from weftgrad.ir.dtype import DType, float32, int32, uint32
from weftgrad.ir.expr import TRUE, Elementwise, Expr, Op, common_dtype, common_shape
from weftgrad.ir.index import Shape, Size, Var, high
from weftgrad.ir.kernel.matrix import MatrixInstruction
from weftgrad.ir.node import Node, Symbol, digest, ir_node, lazy


class Space(StrEnum):
    """Where a Buffer lives. On a CPU, the last two are both the running thread's scratch memory."""

    GLOBAL = auto()  # An argument of the kernel.
    SHARED = auto()  # Scratch that lives as long as one task.
    REGISTER = auto()  # A small array of one thread.


@ir_node
class Buffer(Symbol):
    """A flat array that a kernel names. It is a symbol, and holds no memory.

    At run time a global one stands for part of a `DeviceBuffer`.
    """

    name: str
    dtype: DType
    size: Size  # In elements. Only that of a global buffer may be symbolic.
    space: Space = Space.GLOBAL
    is_symmetric: bool = False  # Of int8: no element is -128.

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def max_size(self) -> int:
        return high(self.size)

    @property
    def max_nbytes(self) -> int:
        return high(self.size) * self.dtype.itemsize


# ---- Expressions that only kernels have ----


@ir_node
class Local(Expr, Symbol):
    """A mutable scalar or vector."""

    name: str
    dtype: DType
    shape: Shape = ()


@ir_node
class Load(Expr):
    """Reads an element, or one per lane of `offset`. Where `mask` is false it gives 0 instead."""

    buffer: Buffer
    offset: Size
    mask: Expr = TRUE

    def infer(self) -> None:
        common_dtype(self.mask, TRUE)
        self.derive(dtype=self.buffer.dtype, shape=common_shape(self.offset, self.mask))


@ir_node
class Shuffle(Expr):
    """Picks lanes from `a` followed by `b`. A single pick gives a scalar."""

    a: Expr
    b: Expr
    picks: tuple[int, ...]

    def infer(self) -> None:
        lanes = self.a.shape
        if not lanes or lanes != self.b.shape:
            raise ShapeError(f"cannot shuffle shapes {self.a.shape} and {self.b.shape}")
        shape = (len(self.picks),) if len(self.picks) > 1 else ()
        self.derive(dtype=common_dtype(self.a, self.b), shape=shape)


@ir_node
class WarpShuffle(Expr):
    """What the scalar `value` is in thread `lane` of this warp. The whole warp must take part."""

    value: Expr
    lane: Expr  # An int32 from 0 to the warp's size.

    def infer(self) -> None:
        if common_shape(self.value, self.lane) or self.lane.dtype is not int32:
            raise ShapeError("a warp shuffle takes a scalar, and an int32 for the lane")
        self.derive(dtype=self.value.dtype, shape=())


@ir_node
class Ballot(Expr):
    """Has a bit for each thread of a warp of 32 in which `condition` holds. All must take part."""

    condition: Expr

    def infer(self) -> None:
        common_dtype(self.condition, TRUE)
        if self.condition.shape:
            raise ShapeError("a ballot takes a scalar")
        self.derive(dtype=uint32, shape=())


class Special(StrEnum):
    """The operations of `Intrinsic`."""

    POPCOUNT = auto()  # Of a uint32. The others take float32.
    ROUGH_EXP2 = auto()  # Within 2 ulp, and 0 in place of a subnormal result.
    LARGER = auto()  # A NaN loses, and either zero may win.


@ir_node
class Intrinsic(Elementwise):
    """One instruction of a GPU. Only templates use these, and where the difference cannot show."""

    kind: Special
    operands: tuple[Expr, ...]

    def infer(self) -> None:
        dtype = uint32 if self.kind is Special.POPCOUNT else float32
        if [x.dtype for x in self.operands] != [dtype] * (1 + (self.kind is Special.LARGER)):
            raise DTypeError(f"{self.kind} does not take {[x.dtype for x in self.operands]}")
        self.derive(dtype=dtype, shape=common_shape(*self.operands))


@ir_node
class MatrixMultiply(Expr):
    """c + a @ b on an m x k and a k x n tile, whose elements the `warp` threads hold in parts.

    It is the target's instruction of this shape and dtype. The whole warp must take part.
    """

    a: Expr
    b: Expr
    c: Expr
    m: int
    n: int
    k: int
    warp: int

    def infer(self) -> None:
        common_dtype(self.a, self.b)
        self.derive(dtype=self.c.dtype, shape=self.c.shape)

    def instruction(self, among: Iterable[MatrixInstruction]) -> MatrixInstruction:
        wanted = self.m, self.n, self.k, self.warp, self.a.dtype
        for x in among:
            if (x.m, x.n, x.k, x.lanes, x.dtype) == wanted:
                return x
        raise CompilerError(
            f"there is no {self.m}x{self.n}x{self.k} instruction for {self.a.dtype}"
        )


# ---- Statements ----


class Statement(Node):
    """A node with an effect. Statements run in the order of their Block."""

    def blocks(self) -> tuple[Block, ...]:
        return ()

    def operands(self) -> list[Node]:
        """What this statement evaluates itself, outside its blocks."""
        return [c for c in self.children if not isinstance(c, Statement | Buffer)]

    @lazy
    def writes(self) -> frozenset[Node]:
        """The locals and buffers that running this statement may change."""
        return frozenset().union(*(inner.writes for block in self.blocks() for inner in block))


Block = tuple[Statement, ...]


@ir_node
class Assign(Statement):
    """The first assignment declares the local, until the end of the enclosing block."""

    local: Local
    value: Expr

    def infer(self) -> None:
        self.derive(writes=frozenset({self.local}))

    def operands(self) -> list[Node]:
        return [self.value]


@ir_node
class Store(Statement):
    """Writes where `mask` is true. Of lanes with the same offset, the last one wins."""

    buffer: Buffer
    offset: Size
    value: Expr
    mask: Expr = TRUE

    def infer(self) -> None:
        self.derive(writes=frozenset({self.buffer}))


@ir_node
class Atomic(Statement):
    """Combines a scalar of 32 or 64 bits into memory, safely against other threads and tasks."""

    op: Op
    buffer: Buffer
    offset: Size
    value: Expr

    def infer(self) -> None:
        self.derive(writes=frozenset({self.buffer}))


@ir_node
class Prefetch(Statement):
    """Asks a CPU to bring an element's line into its cache. It may lie outside the buffer."""

    buffer: Buffer
    offset: Size


@ir_node
class Barrier(Statement):
    """Waits for all threads of the task, whose writes to `buffers` are then visible."""

    buffers: tuple[Buffer, ...]

    def infer(self) -> None:
        self.derive(writes=frozenset(self.buffers))


@ir_node
class Require(Statement):
    """Stops the emulator with `message` unless all lanes hold. No real device is given one."""

    condition: Expr
    message: str


@ir_node
class Loop(Statement):
    """Counts `var` from `start` up to, but not including, `stop`."""

    var: Var
    start: Size
    stop: Size
    body: Block

    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    def operands(self) -> list[Node]:
        return [x for x in (self.start, self.stop) if isinstance(x, Node)]


@ir_node
class While(Statement):
    condition: Expr
    body: Block

    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@ir_node
class Break(Statement):
    """Leaves the innermost Loop or While."""


@ir_node
class If(Statement):
    condition: Expr
    yes: Block
    no: Block = ()
    rare: bool = False  # A hint that `yes` seldom runs, so that it gets no say in the registers.

    def blocks(self) -> tuple[Block, ...]:
        return self.yes, self.no


@ir_node
class Switch(Statement):
    """Runs the one case whose number equals `value`, or else `default`."""

    value: Expr
    cases: tuple[tuple[int, Block], ...]
    default: Block = ()

    def blocks(self) -> tuple[Block, ...]:
        return (*(block for _, block in self.cases), self.default)


@ir_node
class Kernel(Node):
    """One launch's code: `body` runs for each point of `grid`, and within that, of `block`.

    A task is what CUDA calls a block, and OpenCL a work-group. Each axis is a variable and its
    extent. `printer.py` writes a kernel as text, and the emulator defines what it means.
    """

    name: str
    buffers: tuple[Buffer, ...]  # The global ones are the arguments, in this order.
    variables: tuple[Var, ...]  # Integer arguments, which follow the buffers.
    grid: tuple[tuple[Var, Size], ...]
    block: tuple[tuple[Var, int], ...]
    body: Block

    @lazy
    def arguments(self) -> tuple[Buffer, ...]:
        return tuple(b for b in self.buffers if b.space is Space.GLOBAL)

    @lazy
    def writes(self) -> frozenset[Node]:
        return frozenset().union(*(statement.writes for statement in self.body))


@dataclass(frozen=True)
class Sealed:
    """A finished kernel as a field of another node, where walks and rewrites do not enter."""

    kernel: Kernel

    def __repr__(self) -> str:  # It is part of cache keys.
        return f"Sealed({digest(self.kernel)})"


def statements_in(block: Block) -> Iterator[Statement]:
    """Every statement, nested ones too, in the order of the text."""
    for statement in block:
        yield statement
        for inner in statement.blocks():
            yield from statements_in(inner)
