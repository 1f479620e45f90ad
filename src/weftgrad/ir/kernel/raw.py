"""Kernel IR for lifted machine code, on a CPU: raw pointers, and indirect calls.

Nothing here is checked, and the emulator does not run it. An address must not lead into a buffer
that the same kernel also reads or writes by name.
"""

from __future__ import annotations

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.dtype import DType, uint64
from weftgrad.ir.expr import TRUE, Expr, common_dtype
from weftgrad.ir.index import Size
from weftgrad.ir.kernel.statements import Buffer, Local, Statement
from weftgrad.ir.node import Node, Symbol, ir_node


@ir_node
class _Memory(Symbol):
    name: str


MEMORY = _Memory("memory")  # Stands for all that addresses reach, in `symbols` and `writes`.


def _check_address(address: Expr) -> None:
    if address.dtype is not uint64 or address.shape:
        raise DTypeError(f"an address is a scalar uint64, not {address.dtype} of {address.shape}")


@ir_node
class AddressOf(Expr):
    buffer: Buffer

    def infer(self) -> None:
        self.derive(dtype=uint64, shape=())


@ir_node
class Peek(Expr):
    """Reads a scalar, or if `lanes` is not 0, so many in a row. It need not be aligned."""

    address: Expr
    dtype: DType
    lanes: int = 0

    def infer(self) -> None:
        _check_address(self.address)
        self.derive(shape=(self.lanes,) if self.lanes else (), free=self.free | {MEMORY})


@ir_node
class LaneBits(Expr):
    """A uint64 with a bit for each lane of a vector in which `condition` holds."""

    condition: Expr

    def infer(self) -> None:
        common_dtype(self.condition, TRUE)
        if not self.condition.shape:
            raise ShapeError("only a vector has a bit for each lane")
        self.derive(dtype=uint64, shape=())


@ir_node
class Poke(Statement):
    address: Expr
    value: Expr

    def infer(self) -> None:
        _check_address(self.address)
        self.derive(writes=frozenset({MEMORY}))


@ir_node
class CompareSwap(Statement):
    """At once reads an aligned integer into `seen`, and if that is unchanged, writes `new`."""

    address: Expr
    seen: Local
    new: Expr

    def infer(self) -> None:
        _check_address(self.address)
        common_dtype(self.seen, self.new)
        self.derive(writes=frozenset({MEMORY, self.seen}))


@ir_node
class Fence(Statement):
    """Other threads see this one's earlier accesses before its later ones."""

    def infer(self) -> None:
        self.derive(writes=frozenset({MEMORY}))


@ir_node
class CallKernel(Statement):
    """Runs one task of the kernel whose code is at `address`. It gets no scratch.

    Each argument is a buffer, or an integer that is a variable or the address of a buffer.
    """

    name: str  # Only for the reader.
    address: Expr
    arguments: tuple[Buffer | Expr | Size, ...]

    def infer(self) -> None:
        _check_address(self.address)
        buffers = [x for x in self.arguments if isinstance(x, Buffer)]
        self.derive(writes=frozenset({MEMORY, *buffers}))


RAW_NAMES: dict[type[Node], str] = {
    AddressOf: "address_of",
    Peek: "peek",
    LaneBits: "lane_bits",
    Poke: "poke",
    CompareSwap: "compare_swap",
    Fence: "fence",
    CallKernel: "call",
}
