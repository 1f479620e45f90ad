"""Cost estimates, read off kernel IR.

Work is multiplied through loops and the launch grid. Estimates add up, and are symbolic where
extents are. Where trips differ, they are taken to change evenly, as under a causal mask, or only in
the last, as at a ragged edge. A branch on data counts as its costliest arm unless that is rare, a
`while` as one trip, and a size that is read from memory at its hint.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weftgrad.ir.expr import Binary, Expr, Fma, Negative, Op, Unary, Where, common_shape
from weftgrad.ir.index import (
    FloorDiv,
    Index,
    Lane,
    Min,
    Mod,
    Product,
    Size,
    Sum,
    Var,
    add,
    evaluate,
    high,
    hint,
    low,
    maximum,
    minimum,
    prod,
    symbols_of,
    weighted_sum,
)
from weftgrad.ir.kernel.asynchronous import (
    WARP,
    WARPGROUP,
    AsyncCopy,
    BulkLoad,
    BulkStore,
    GroupMultiply,
    Roles,
    roles_of,
)
from weftgrad.ir.kernel.available import Available
from weftgrad.ir.kernel.dots import DOTS, TILE_SIDE, WORD_BYTES, Dot, LoadTile, MultiplyTiles
from weftgrad.ir.kernel.images import CHANNELS, StoreTexel, Texel
from weftgrad.ir.kernel.statements import (
    Assign,
    Atomic,
    Block,
    Buffer,
    If,
    Kernel,
    Load,
    Loop,
    MatrixMultiply,
    Shuffle,
    Space,
    Statement,
    Store,
)
from weftgrad.ir.node import Node, postorder, substitute


@dataclass(frozen=True)
class Cost:
    """The work of one launch, for the counters and the profiler."""

    ops: Size = 0  # A multiply-add is two.
    moved: Size = 0  # Bytes loaded from and stored to global memory.
    touched: Size = 0  # The same, but at most each buffer's size.

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.ops + other.ops, self.moved + other.moved, self.touched + other.touched)

    @classmethod
    def total(cls, counts: Mapping[Cost, int]) -> Cost:
        """Of so many launches with each cost."""
        fields = "ops", "moved", "touched"
        return cls(*(weighted_sum((getattr(c, x), n) for c, n in counts.items()) for x in fields))

    def at(self, values: Mapping[Any, int]) -> Cost:
        """With these values for the variables."""
        return Cost(*(max(0, evaluate(x, values)) for x in (self.ops, self.moved, self.touched)))


_Tally = dict[Buffer | None, Size]  # Bytes by buffer, and operations under None.
_FREE = {Shuffle, Assign, Loop, If}  # The commonest nodes that cost nothing.


def estimate(kernel: Kernel, count_indexing: bool = False) -> Cost:
    tally = _count(kernel.body, Available(), count_indexing)
    for var, threads in reversed(kernel.block):
        tally = _repeat(tally, var, 0, threads)
    for role in roles.body if (roles := roles_of(kernel)) else ():
        first = dict.fromkeys(dict(kernel.block), 0)  # Its threads count as all alike.
        each = _count(role.body, Available(), count_indexing)
        _add_to(tally, {key: substitute(n, first) * role.threads for key, n in each.items()})
    for var, extent in reversed(kernel.grid):
        tally = _repeat(tally, var, 0, extent)
    touched = add(*(minimum(n, buffer.nbytes) for buffer, n in tally.items() if buffer))
    return Cost(tally.pop(None, 0), add(*tally.values()), touched)


def _is_static(x: Size) -> bool:
    """Whether `x` follows from counters and arguments, not from data."""
    return all(isinstance(symbol, Var) for symbol in symbols_of(x)) and not common_shape(x)


def _repeat(tally: _Tally, var: Var, start: Size, stop: Size) -> _Tally:
    if not (_is_static(start) and _is_static(stop)):
        start, stop = (hint(var), hint(var) + 1) if stop - start == 1 else (var.low, var.high + 1)
    trips = maximum(stop - start, 0)

    if all(var not in symbols_of(n) for n in tally.values()):
        return {key: n * trips for key, n in tally.items()}

    def total(first: Size, second: Size, last: Size) -> Size:
        if second != first and second != last:
            return (first + last) * trips // 2
        return first * trips + (last - first) * minimum(trips, 1)

    amounts = tuple(tally.values())  # Together, since they have most of their parts in common.
    firsts, lasts = (substitute(amounts, {var: i}) for i in (start, stop - 1))
    seconds = substitute(amounts, {var: start + 1}) if low(trips) > 2 else firsts
    return dict(zip(tally, map(total, firsts, seconds, lasts), strict=True))


def _count(block: Block, known: Available[None], count_indexing: bool) -> _Tally:
    """What one thread does. What is `known` has been computed already, and costs nothing."""
    kinds = Node.bit if count_indexing else Expr.bit

    def unknown(nodes: Sequence[Node]) -> list[Node]:
        return [
            node for node in nodes if node.children and node.kinds & kinds and node not in known
        ]

    def operands(node: Node) -> list[Node]:
        is_rare = type(node) is Where and node.rare
        return unknown((node.condition, node.no) if is_rare else node.children)  # type: ignore[attr-defined]

    tally: _Tally = {}
    active: dict[Size, Size] = {}  # Of vectors with so many lanes, how many a tail mask leaves on.
    with known.scope():
        for statement in block:
            if isinstance(statement, Roles):
                break
            nodes = postorder(unknown(statement.operands()), operands)
            active |= _tail_masks(nodes)
            for node in (*nodes, statement):
                if type(node) not in _FREE:
                    _add_to(tally, _single(node, active, count_indexing))
            for node in nodes:
                known[node] = None
            known.overwrite(statement.writes)
            if arms := [_count(inner, known, count_indexing) for inner in statement.blocks()]:
                _add_to(tally, _nested(statement, arms))
    return tally


def _tail_masks(nodes: list[Node]) -> dict[Size, Size]:
    found: dict[Size, Size] = {}
    for node in nodes:
        if isinstance(node, Negative) and node.shape:
            lanes = high(node.shape[0])
            if _is_static(room := Lane(lanes) - node.index):
                found[lanes] = maximum(minimum(room, lanes), 0)
    return found


def _nested(statement: Statement, arms: list[_Tally]) -> _Tally:
    match statement:
        case Loop(var, start, stop):
            return _repeat(arms[0], var, start, stop)
        case If(rare=True):
            return arms[1]
        case If(Negative(index)) if _is_static(index):
            taken, tally = maximum(minimum(-index, 1), 0), _Tally()
            for arm, times in zip(arms, (taken, 1 - taken), strict=False):
                _add_to(tally, {key: n * times for key, n in arm.items()})
            return tally
    return max(arms, key=lambda arm: sum(map(high, arm.values())))


def _single(node: Node, active: dict[Size, Size], count_indexing: bool) -> _Tally:
    shaped = node.offset if isinstance(node, Store) else node
    lanes = prod(shaped.shape) if isinstance(shaped, Expr | Index) else 1
    lanes = active.get(lanes, lanes)
    match node:
        case Fma():
            return {None: 2 * lanes}
        case Binary(Op.AND, Negative(), _) | Binary(Op.AND, _, Negative()) | Where(Negative()):
            return {None: lanes * count_indexing}
        case Unary() | Binary() | Where():
            return {None: lanes}
        case Load(buffer) | Store(buffer):
            return {buffer: lanes * buffer.dtype.itemsize} if buffer.space is Space.GLOBAL else {}
        case Texel(image) | StoreTexel(image):
            return {image: CHANNELS * image.dtype.itemsize}
        case Atomic(_, buffer):
            return {None: 1, buffer: 2 * buffer.dtype.itemsize * (buffer.space is Space.GLOBAL)}
        case MatrixMultiply(m=m, n=n, k=k, warp=warp):
            return {None: 2 * m * n * k // warp}
        case Dot(instruction):
            return {None: 2 * DOTS[instruction].group * lanes}
        case MultiplyTiles(instruction):  # Tiles count as full.
            return {None: 2 * DOTS[instruction].group * TILE_SIDE**3}
        case LoadTile(_, buffer) if buffer.space is Space.GLOBAL:
            return {buffer: WORD_BYTES * TILE_SIDE**2}
        case GroupMultiply():
            return {None: 2 * 64 * node.columns * node.depth // WARPGROUP}
        case AsyncCopy():
            return {node.source: 16}
        case BulkLoad():
            return {node.map.buffer: 2 * node.map.box_size}
        case BulkStore():
            return {node.map.buffer: 2 * node.map.box_size // WARP}
        case Sum(terms, constant) if count_indexing:
            return {None: lanes * (len(terms) - (constant == 0) + sum(c != 1 for _, c in terms))}
        case Product() | FloorDiv() | Mod() | Min() | Negative() if count_indexing:
            return {None: lanes}
    return {}


def _add_to(total: _Tally, more: _Tally) -> None:
    for key, amount in more.items():
        total[key] = total.get(key, 0) + amount
