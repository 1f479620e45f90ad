"""Takes the key of a graph that has no plan, and gives a more general graph that may have one.

    exp(x: (3, 8)).sum(1), then exp(x: (5, 8)).sum(1)   ->   exp(x: (s0, 8)).sum(1), with s0 = 5

Graphs that differ only in their sizes are a family. From its second member on, each size that has
varied becomes a symbol. The user's Python has run with plain ints by then, so it needs no guards:
the general graph is used only where its symbols' values give back the graph that was asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from weftgrad.errors import CompilerError, ShapeError
from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.attention import Attention
from weftgrad.ir.graph.complex import Fourier
from weftgrad.ir.graph.control import Subgraph
from weftgrad.ir.graph.custom import CustomKernel
from weftgrad.ir.graph.exchanges import ProcessCollective
from weftgrad.ir.graph.primitives import Contract, GroupedProduct
from weftgrad.ir.graph.views import Unfold
from weftgrad.ir.index import UNBOUNDED, Size, Var
from weftgrad.ir.node import Node
from weftgrad.lazy.patterns import SizePattern
from weftgrad.runtime.cache import Recent

Key = tuple[Any, ...]  # Operations, among numbers and other things that say how they are joined.
MOST_FAMILIES, MOST_MEMBERS = 256, 32
# A member that is used this often, and for this share of its family's runs, gets a plan of its own.
HOT_USES, HOT_SHARE = 24, 1 / 8


@dataclass
class _Family:
    """What its members so far have in common."""

    pattern: SizePattern
    constants: Sequence[Const | None]  # None for a scalar that has varied.
    general: Key | None = None  # For the pattern, once that has been built.
    uses: int = 0


@dataclass
class Member:
    """A graph, as a general one and the values of its symbols."""

    key: Key
    values: dict[Var, int]
    family: _Family
    uses: int = 0


class Families:
    """The graphs that one caller has asked for. Each jitted function has its own."""

    def __init__(self) -> None:
        self._families: Recent[Key, _Family] = Recent(MOST_FAMILIES)
        self._members: Recent[Key, Member] = Recent(MOST_MEMBERS)

    def clear(self) -> None:
        self._families.clear()
        self._members.clear()

    def generalize(self, key: Key, constants: Sequence[Const]) -> Member | None:
        """None for a graph that is to be compiled for its own sizes."""
        if (member := self._members.get(key) or self._join(key, constants)) is None:
            return None
        member.uses += 1
        member.family.uses += 1
        return None if member.uses > max(HOT_USES, HOT_SHARE * member.family.uses) else member

    def _join(self, key: Key, constants: Sequence[Const]) -> Member | None:
        skeleton, sizes = list[Any](), list[int]()
        for item in key:
            if isinstance(item, Node):
                item, own = _taken_apart(item)
                sizes += own
            skeleton.append(item)
        if (family := self._families.get(frozen := tuple(skeleton))) is None:
            self._families.put(frozen, _Family(SizePattern.of(sizes), constants))
            return None
        pairs = zip(family.constants, constants, strict=True)
        family.constants = [old if old is new else None for old, new in pairs]
        if (pattern := family.pattern.widened(sizes)) is not family.pattern:
            family.pattern, family.general = pattern, None
        values = {Var(f"s{i}", 2, UNBOUNDED): n for i, n in enumerate(pattern.values(sizes))}
        if not values:
            return None
        if family.general is None:
            try:
                family.general = _put_together(key, iter(pattern.filled(list(values))))
            except (ShapeError, CompilerError):  # A loop's body, whose sizes depend on each other.
                return None
        return self._members.put(key, Member(family.general, values, family))


def _may_vary(size: Any) -> bool:
    """Sizes of 0 and 1 change what an operation does, so they are part of the family."""
    return type(size) is int and 1 < abs(size) <= UNBOUNDED


@lru_cache(4096)
def _taken_apart(op: Node) -> tuple[Any, list[int]]:
    """What it has in common with the rest of its family, and its sizes."""
    parts, sizes = list[Any](), list[int]()

    def take(size: int) -> str:
        sizes.append(abs(size))
        return "+" if size > 0 else "-"

    def note(node: Node, fields: tuple[Any, ...]) -> int:
        parts.append((type(node), fields, _kept(node)))
        return len(parts)

    _map_sizes(op, take, note)
    return tuple(parts), sizes


def _put_together(key: Key, sizes: Iterator[Size]) -> Key:
    def put(size: int) -> Size:
        return next(sizes) * (1 if size > 0 else -1)

    def build(node: Node, fields: tuple[Any, ...]) -> Node:
        return type(node)(*fields)

    return tuple([_map_sizes(x, put, build) if isinstance(x, Node) else x for x in key])


def _kept(op: Node) -> Any:
    """The sizes that are needed as numbers. Graphs that differ in them are not one family."""
    match op:
        case Contract(sizes=sizes, windows=windows) if windows:
            spatial = {label for w in windows for label in (w.image, w.position)}
            return tuple(n for i, n in enumerate(sizes) if i and i not in spatial)
        case Unfold(size=size):
            return size
        case Fourier():
            return op.length, op.count
        case GroupedProduct():
            return op.bounds.shape
        case Attention():
            return op.extents[1][0], *op.extents[1][3:]
        case CustomKernel() | ProcessCollective():
            return op
    return None


def _map_sizes(
    root: Node, change: Callable[[int], Any], build: Callable[[Node, tuple[Any, ...]], Any]
) -> Any:
    """Changes each size of an operation and of its operands' types, always in the same order."""

    def rebuilt(node: Node, done: Mapping[Node, Any]) -> Any:
        pairs = zip(node.fields, node.field_names, strict=True)
        return build(node, tuple([visit(x, name in node.size_fields, done) for x, name in pairs]))

    def visit(item: Any, is_size: bool, done: Mapping[Node, Any]) -> Any:
        if type(item) is tuple:
            return tuple([visit(part, is_size, done) for part in item])
        if isinstance(item, Subgraph):
            inner: dict[Node, Any] = {}
            for node in item.nodes:
                inner[node] = rebuilt(node, inner)
            return rebuilt(item, inner)
        if isinstance(item, Expr):
            return done[item] if item in done else rebuilt(item, done)
        return change(item) if is_size and _may_vary(item) else item

    return rebuilt(root, {})
