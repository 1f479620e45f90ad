"""Checks a kernel. Expressions check their own operands as they are built; this checks the rest.

1. Every buffer and variable is declared, no name is declared twice, and a local is assigned
   before it is read.
2. Only the nodes of kernel IR occur: no axes, folds or tensor operations are left.
3. What is assigned or stored has the dtype and lanes of its destination.
4. Conditions, loop ends and atomic operands are scalars, and `break` is inside a loop.
   An atomic's result does not depend on order, and a switch's cases are distinct values.
5. A loop's variable has the bounds of its range, because simplification relies on them.
   The grid follows from the arguments alone.
6. An unconditional access is not provably outside its buffer.
7. A shuffle picks lanes that exist, and a matrix instruction's operands fill their tiles.
8. Roles end the kernel and take all its threads, and asynchronous statements have operands that the
   hardware accepts. Whether they are awaited in time is for the emulator to find.
9. An image is accessed only by texel, and is either read or written.
10. Tiles are configured, and their shapes fit each product. The processor would trap otherwise.
"""

from __future__ import annotations

from weftgrad.errors import CompilerError, ShapeError
from weftgrad.ir.dtype import bfloat16, bool_, float16, float32, uint64
from weftgrad.ir.expr import TRUE, Const, Elementwise, Expr, IndexValue, Negative, Op, common_shape
from weftgrad.ir.index import Axis, Bound, Index, Size, high, low, prod, symbols_of
from weftgrad.ir.kernel import asynchronous as async_ir
from weftgrad.ir.kernel import dots, raw
from weftgrad.ir.kernel.images import Image, StoreTexel, Texel
from weftgrad.ir.kernel.statements import (
    Assign,
    Atomic,
    Ballot,
    Barrier,
    Block,
    Break,
    Buffer,
    If,
    Kernel,
    Load,
    Local,
    Loop,
    MatrixMultiply,
    Shuffle,
    Space,
    Statement,
    Store,
    Switch,
    WarpShuffle,
    While,
    statements_in,
)
from weftgrad.ir.node import Node, Symbol, postorder

_ALLOWED = (
    Index
    | Buffer
    | Const
    | Elementwise
    | IndexValue
    | Negative
    | Local
    | Load
    | Shuffle
    | WarpShuffle
) | (
    Ballot
    | async_ir.LoadMatrices
    | async_ir.Descriptor
    | raw.AddressOf
    | raw.Peek
    | raw.LaneBits
    | Texel
    | dots.Words
)
_ATOMIC = (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR)


class _InvalidError(Exception):
    pass


def verify(kernel: Kernel, blame: str = "its author") -> None:
    """Raises a CompilerError that names the fault, its statement and the pass that made it."""
    checker = _Checker()
    try:
        scope: set[Node] = {raw.MEMORY}
        for symbol in (*kernel.buffers, *kernel.variables):
            checker.declare(symbol, scope)
        for var, extent in (*kernel.grid, *kernel.block):
            _require(var.low <= 0 and var.high >= high(extent) - 1, f"{var} has wrong bounds")
            is_known = symbols_of(extent) <= set(kernel.variables) and not common_shape(extent)
            _require(is_known, f"the extent of {var} is not a scalar known at launch")
            checker.declare(var, scope)
        checker.block(kernel.body, scope, in_loop=False)
        _check_roles(kernel)
        _require(not checker.tiles, "it does not release its tiles")
        for texel in (node for node in checker.seen if isinstance(node, Texel)):
            _require(texel.image not in kernel.writes, f"{texel.image.name} is read and written")
    except (_InvalidError, ShapeError) as fault:
        place = " > ".join(checker.path) or "its heading"
        raise CompilerError(f"{kernel.name}, after {blame}, at {place}: {fault}") from None


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _InvalidError(otherwise)


class _Checker:
    def __init__(self) -> None:
        self.path: list[str] = []
        self.seen: set[Node] = set()
        self.tiles: tuple[tuple[int, int], ...] = ()  # Their shapes, at this point of the text.

    def declare(self, symbol: Symbol, scope: set[Node]) -> None:
        taken = any(getattr(other, "name", None) == symbol.name for other in scope)
        _require(not taken, f"{symbol.name} is declared twice")
        scope.add(symbol)

    def block(self, block: Block, outer: set[Node], in_loop: bool) -> None:
        scope = set(outer)
        for number, statement in enumerate(block, 1):
            self.path.append(f"statement {number} ({type(statement).__name__})")
            self.statement(statement, scope, in_loop)
            self.path.pop()

    def statement(self, statement: Statement, scope: set[Node], in_loop: bool) -> None:
        for operand in statement.operands():
            self.expression(operand, scope)
        match statement:
            case Assign(local, value):
                _require(value.dtype is local.dtype, f"{local.name} cannot hold {value.dtype}")
                _require(value.shape in ((), local.shape), f"{local.name} has other lanes")
                if local not in scope:
                    self.declare(local, scope)
            case Store(buffer, offset, value) | Atomic(_, buffer, offset, value):
                mask = statement.mask if isinstance(statement, Store) else TRUE
                _require(buffer in scope, f"{buffer.name} is not declared")
                _require(value.dtype is buffer.dtype, f"{buffer.name} cannot hold {value.dtype}")
                lanes = common_shape(offset, value, mask)
                _require(lanes == common_shape(offset), "a vector is stored at a single offset")
                if isinstance(statement, Atomic):
                    _require(not lanes, "an atomic takes a scalar")
                    _require(statement.op in _ATOMIC, f"an atomic cannot {statement.op}")
                _check_access(buffer, offset, mask)
            case StoreTexel(image):
                _require(image in scope, f"{image.name} is not declared")
            case Barrier(buffers):
                _require(scope.issuperset(buffers), "a buffer is not declared")
            case Break():
                _require(in_loop, "break is outside a loop")
            case Loop(var, start, stop):
                _require(not common_shape(start, stop), "the ends of a loop must be scalars")
                covered = var.low <= low(start) and var.high >= high(stop) - 1
                _require(covered, f"{var} has bounds that its loop exceeds")
                self.declare(var, scope := set(scope))
            case If(condition) | While(condition):
                scalar = condition.dtype is bool_ and not condition.shape
                _require(scalar, "a condition must be a scalar bool")
            case Switch(value, cases):
                _require(value.dtype.is_int and not value.shape, "a switch takes a scalar integer")
                _require(len(dict(cases)) == len(cases), "a case occurs twice")
                fits = all(value.dtype.min <= number <= value.dtype.max for number, _ in cases)
                _require(fits, f"a case does not fit {value.dtype}")
            case dots.TileStatement():
                self.tile_statement(statement, scope)
            case _ if type(statement) in async_ir.NAMES:
                buffers = tuple(x for x in statement.children if isinstance(x, Buffer))
                _require(scope.issuperset(buffers), "a buffer is not declared")
                _check_asynchronous(statement)
        for block in statement.blocks():
            self.block(block, scope, in_loop or isinstance(statement, Loop | While))

    def tile_statement(self, statement: dots.TileStatement, scope: set[Node]) -> None:
        def shape_of(tile: int) -> tuple[int, int]:
            _require(0 <= tile < len(self.tiles), f"tile {tile} is not configured")
            return self.tiles[tile]

        match statement:
            case dots.ConfigureTiles(shapes):
                fit = all(0 < n <= dots.TILE_SIDE for shape in shapes for n in shape)
                _require(fit and len(shapes) <= dots.TILES, f"there are no tiles of {shapes}")
                self.tiles = shapes
            case dots.ClearTile(tile):
                shape_of(tile)
            case dots.LoadTile(tile, buffer) | dots.StoreTile(tile, buffer):
                shape_of(tile)
                _require(buffer in scope, f"{buffer.name} is not declared")
            case dots.MultiplyTiles(_, total, a, b):
                (m, n), (rows, k), (depth, columns) = map(shape_of, (total, a, b))
                _require(len({total, a, b}) == 3, "a product needs three different tiles")
                _require((m, n, k) == (rows, columns, depth), "the tiles' shapes do not fit")

    def expression(self, root: Node, scope: set[Node]) -> None:
        for symbol in root.symbols - scope:
            raise _InvalidError(f"{getattr(symbol, 'name', symbol)} is used but not declared")
        for node in postorder([root], lambda n: [c for c in n.children if c not in self.seen]):
            self.seen.add(node)
            match node:
                case Load(buffer, offset, mask):
                    _check_access(buffer, offset, mask)
                case Shuffle(a, _, picks):
                    lanes = 2 * high(a.shape[0])
                    _require(all(0 <= p < lanes for p in picks), "a shuffle picks a missing lane")
                case MatrixMultiply(a, b, c, m, n, k, warp):
                    for part, size in ((a, m * k), (b, k * n), (c, m * n)):
                        filled = high(prod(part.shape)) * warp % size == 0
                        _require(filled, f"{warp} x {part.shape} does not fill a tile of {size}")
                case async_ir.TensorMap():
                    _require(not node.flaw(), f"there is no such tensor map: {node.flaw()}")
                case _:
                    allowed = isinstance(node, _ALLOWED) and not isinstance(node, Axis | Bound)
                    _require(allowed, f"{type(node).__name__} does not belong in a kernel")


def _check_access(buffer: Buffer, offset: Size, mask: Expr) -> None:
    _require(mask.dtype is bool_, "a mask must be bool")
    _require(not isinstance(buffer, Image), f"{buffer.name} is an image, and so has only texels")
    outside = high(offset) < 0 or low(offset) >= buffer.max_size
    _require(mask is not TRUE or not outside, f"{offset} is outside {buffer.name}[{buffer.size}]")


def _check_roles(kernel: Kernel) -> None:
    roles = async_ir.roles_of(kernel)
    for statement in statements_in(kernel.body[:-1] if roles else kernel.body):
        if (name := async_ir.NAMES.get(type(statement))) is not None:
            is_plain = isinstance(statement, async_ir.AsyncCopy | async_ir.AwaitCopies)
            _require(is_plain, f"{name} belongs in the roles that end a kernel")
    if roles is None:
        return
    _require(all(isinstance(role, async_ir.Role) for role in roles.body), "a role is expected")
    for statement in (s for role in roles.body for s in statements_in(role.body)):
        meets_all = isinstance(statement, Barrier | async_ir.Role | async_ir.Roles)
        _require(not meets_all, f"a role cannot have a {type(statement).__name__}")
    threads, each = roles.threads, roles.registers
    block = [extent for _, extent in kernel.block]
    _require(block == [threads // 32, 32], f"its roles need a block of {threads // 32} x 32")
    # One that asks for more than the others have given up would wait for ever.
    wanted = sum(role.warpgroups * ((role.registers or each) - each) for role in roles.body)
    _require(wanted <= 0, f"its roles take more than the {each} registers that each thread has")


def _check_asynchronous(statement: Statement) -> None:
    match statement:
        case async_ir.Roles(barriers):
            fit = all(b.dtype is uint64 and b.space is Space.SHARED and n > 0 for b, n in barriers)
            _require(fit, "barriers are shared uint64, and count at least one arrival")
        case async_ir.Role(threads, registers):
            _require(threads == 1 or threads % 128 == 0, "a role has one thread, or warpgroups")
            _require(registers in (0, *range(24, 257, 8)), f"a role cannot have {registers=}")
        case async_ir.AsyncCopy(to, offset, source, source_offset, mask):
            spaces = to.space is Space.SHARED and source.space is Space.GLOBAL
            _require(spaces and to.dtype is source.dtype, "a copy is from global to shared memory")
            _require(not common_shape(offset, source_offset, mask), "a copy takes scalars")
        case async_ir.BulkLoad(tiles, _, map, corner) | async_ir.BulkStore(tiles, _, map, corner):
            _require(tiles.dtype is map.buffer.dtype, f"{tiles.name} is not {map.buffer.dtype}")
            _require(len(corner) == len(map.shape), "a corner has a coordinate for each axis")
        case async_ir.StoreMatrices(buffer, _, value):
            fits = value.dtype is buffer.dtype and value.shape == (8,)
            _require(fits and buffer.dtype.bitsize == 16, "matrices are 8 elements of 16 bits")
        case async_ir.GroupMultiply(sums, a, b, depth):
            dtype = a.dtype if isinstance(a, Local) else a.tiles.dtype
            fit = dtype is b.tiles.dtype and dtype in (float16, bfloat16) and sums.dtype is float32
            _require(fit, "a warpgroup multiplies float16 or bfloat16 into float32")
            is_whole = statement.columns in range(8, 257, 8) and depth > 0 and depth % 16 == 0
            _require(is_whole, f"there is no product of 64 x {statement.columns} x {depth}")
            _require(not isinstance(a, Local) or a.shape == (depth // 2,), "A has other lanes")
