"""Code sharing: takes kernels, and gives one for each set of them that differ only in numbers.

    # before: two kernels                  # after: one, launched with (96, 3) or with (144, 0)
    for i in range(96):                    for i in range(p0):
        y[i] = x[i + 3]                        y[i] = x[i + p1]
    for i in range(144):
        y[i] = x[i]

This is anti-unification: a number on which they disagree becomes a launch argument. It comes after
the templates, so each kernel keeps its own schedule, and gives the same bits as it would alone.

A number that makes code faster by being known must be equal in all: a step of 1 between lanes, a
divisor in a short loop, the rows' displacements in a tall tile, a mask that switches off whole
registers, or an exponent.
"""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from weftgrad.ir.dtype import float32, int32, int64, uint32, uint64
from weftgrad.ir.expr import (
    COMPARISONS,
    Binary,
    Const,
    Expr,
    Fma,
    IndexValue,
    Negative,
    Op,
    Where,
    common_shape,
)
from weftgrad.ir.index import (
    FloorDiv,
    Index,
    Lane,
    Lookup,
    Min,
    Mod,
    Product,
    Size,
    Var,
    add,
    evaluate,
    high,
    hint,
    maximum,
    minimum,
    prod,
    symbols_of,
    terms_of,
)
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Local, Loop, Statement, Store
from weftgrad.ir.node import Node, Symbol, find, postorder
from weftgrad.ir.target import Target

LONG_TRIP = 48  # Operations. A division by a variable hides behind so many.
# A variable displacement takes a register, which is set up before the loop.
MOST_POINTERS, WORK_PER_POINTER = 8, 16
_SIZED = Load, Store, Loop, Kernel  # An int in their fields is a size.
_WORDS = float32, int32, uint32, int64, uint64  # The dtypes of constants that can be arguments.
_NOT_INDICES = Expr.bit | Statement.bit | Buffer.bit


class Family(NamedTuple):
    """A kernel that stands for several. Its last variables take each member's numbers."""

    kernel: Kernel
    members: dict[Kernel, tuple[int, ...]]

    @classmethod
    def of_one(cls, kernel: Kernel) -> Family:
        return cls(kernel, {kernel: ()})


def families(kernels: Iterable[Kernel], target: Target) -> Iterator[Family]:
    """Each kernel is a member of one. A kernel that is like no other stands for itself."""
    alike: defaultdict[Hashable, list[list[Node]]] = defaultdict(list)
    for kernel in kernels:
        roots: list[Node] = [kernel]
        nodes = postorder(roots, lambda x: [y for y in x.children if y.kinds & _NOT_INDICES])
        nodes = [node for node in nodes if not isinstance(node, Index)]
        alike[tuple(map(type, nodes))].append(nodes)  # A quick test first.
    for walks in alike.values():
        groups: defaultdict[Hashable, list[_Outline]] = defaultdict(list)
        for outline in (_Outline(nodes, target) for nodes in walks):
            groups[outline.key() if walks[1:] else None].append(outline)
        for group in groups.values():
            yield _Unifier(group).family() if group[1:] else Family.of_one(group[0].kernel)


class _Outline:
    """What is left of a kernel without its names, and without the numbers that may differ."""

    def __init__(self, nodes: Sequence[Any], target: Target) -> None:
        """`nodes` has all but the indices, children first."""
        self.nodes, self.kernel, self._target = nodes, nodes[-1], target
        self.counters = [var for var, _ in self.kernel.grid]
        self.counters += [node.var for node in nodes if type(node) is Loop]
        self._texts: dict[Any, str] = {}

    def key(self) -> Hashable:
        """Equal for kernels that can share code."""
        named = (*self.nodes, *self.counters, *self.kernel.variables)
        self._texts = {node: f"%{i}" for i, node in enumerate(named)}
        parts: list[Any] = [self.kernel.variables]
        for node in self.nodes:
            kind, fields = type(node), node.fields
            if kind is Const:
                fields = node.dtype, node.dtype in _WORDS or node
            elif kind is Buffer:
                fields = node.dtype, node.space
            elif kind is Local or kind is Kernel:
                fields = self._blanked(fields[1:], kind is Kernel)
            elif kind is Loop:
                fields = self._blanked((node.var, node.start, *_limits(node.stop), node.body), True)
                parts += self._displacements(node)
            elif not self._is_known_mask(node):
                fields = self._blanked(fields, kind in _SIZED)
            parts.append(fields)
            for x in node.children:
                if type(x) is Const and not _is_plain_operand(x, node):
                    parts.append(x)
        return tuple(parts)

    def _blanked(self, values: tuple[Any, ...], has_sizes: bool) -> tuple[Any, ...]:
        blanked: list[Any] = []
        for value in values:
            if isinstance(value, Index) or (has_sizes and type(value) is int):
                blanked.append(self._text(value))
            elif type(value) is tuple:
                blanked.append(self._blanked(value, has_sizes))
            else:
                blanked.append(self._texts.get(value, value))
        return tuple(blanked)

    def _text(self, x: Size) -> str:
        """Tells a size's terms, in no order. Of its numbers, it has only a step between lanes."""
        return "+".join([text for text, _, _ in self.terms(x)])

    def terms(self, x: Size) -> list[tuple[str, Index, int]]:
        """With the text of each, and in the order of those."""
        terms = []
        for term, coefficient in terms_of(x)[0]:
            text = self._texts.get(term) or self._texts.setdefault(term, self._text_of_term(term))
            if term.shape and abs(coefficient) == 1:
                text += f"*{coefficient}"
            terms.append((text, term, coefficient))
        return sorted(terms, key=lambda term: term[0])

    def factors(self, product: Product) -> list[Index]:
        return sorted(product.factors, key=self._text)

    def _text_of_term(self, term: Index) -> str:
        match term:
            case FloorDiv(x, by) | Mod(x, by) if term.symbols:
                is_fixed = isinstance(by, int) and (term.shape or self._is_in_short_loop(term))
                return (
                    f"{type(term).__name__}({self._text(x)},{by if is_fixed else self._text(by)})"
                )
            case Min(a, b):
                return f"min({self._text(a)},{self._text(b)})"
            case Product():
                return f"product({','.join(map(self._text, self.factors(term)))})"
            case Lookup(value, most):
                return f"lookup({self._texts[value]},{most})"
        return str(term)

    def _is_known_mask(self, node: Node) -> bool:
        """A constant one, unless it is as quick in a register: then each register has work."""
        if type(node) is not Negative or node.symbols:
            return False
        return not self._target.masked_memory or high(node.index) >= self._target.lanes(float32)

    def _is_in_short_loop(self, x: Index) -> bool:
        return any(var in x.symbols for var, (trip, _) in self._work.items() if trip < LONG_TRIP)

    def _displacements(self, loop: Loop) -> list[int]:
        """The constants in an innermost loop's offsets, if it cannot afford a pointer for each."""
        if any(statement.kinds & Loop.bit for statement in loop.body):
            return []
        accesses: list[Load | Store] = [*find(Load, loop), *find(Store, loop)]
        constants = [terms_of(access.offset)[1] for access in accesses]
        scalars = {terms_of(x.offset)[1] for x in accesses if not common_shape(x.offset)}
        is_brief = self._work[loop.var][1] < WORK_PER_POINTER * len(set(constants) - {0})
        return constants if is_brief or len(scalars) > MOST_POINTERS else []

    @cached_property
    def _work(self) -> dict[Var, tuple[int, int]]:
        """By each loop's counter: about how many operations one trip takes, and all of them."""
        values = {v: hint(v) for v in self.kernel.variables} | {v: v.low for v in self.counters}
        work, since_last, loops = dict[Node, int](), 0, {}
        for node in self.nodes:
            since_last += 1  # A statement's operations come just before it.
            if isinstance(node, Statement):
                inner = max((sum(map(work.__getitem__, x)) for x in node.blocks()), default=0)
                if isinstance(node, Loop):
                    is_known = values.keys() >= symbols_of(trips := node.stop - node.start)
                    whole = inner * max(evaluate(trips, values), 0) if is_known else inner
                    loops[node.var], inner = (inner, whole), whole
                work[node], since_last = since_last + inner, 0
        return loops


def _limits(stop: Size) -> tuple[Size, Size]:
    """A loop's end as a minimum, which bounds may have folded for some sizes and not for others."""
    return (stop.a, stop.b) if isinstance(stop, Min) else (stop, high(stop))


def _is_plain_operand(x: Const, user: Node) -> bool:
    """Whether the user's instruction is the same for an operand in a register."""
    if not isinstance(user, Binary):
        return isinstance(user, Fma | Where | Store)
    if x.dtype is not float32:
        return user.op in (Op.ADD, Op.SUB)
    if user.op is Op.DIV:
        return abs(math.frexp(x.value)[0]) != 0.5  # By a power of two, it is a multiplication.
    return user.op in COMPARISONS or user.op in (Op.ADD, Op.SUB, Op.MUL, Op.MAX, Op.MIN)


class _Unifier:
    """Walks kernels of one outline in step, and builds what stands for all versions of a node."""

    def __init__(self, outlines: Sequence[_Outline]) -> None:
        self._outlines = outlines
        self._general: dict[Any, Any] = {}  # By the first kernel's node, or by all of a size's.
        self._parameters: dict[tuple[int, ...], Var] = {}  # By their value in each kernel.

    def family(self) -> Family:
        for versions in zip(*(outline.counters for outline in self._outlines), strict=True):
            low, most = min(x.low for x in versions), max(x.high for x in versions)
            self._general[versions[0]] = Var(versions[0].name, low, most)
        *nodes, kernels = zip(*(outline.nodes for outline in self._outlines), strict=True)
        for versions in nodes:
            self._general[versions[0]] = self._node(versions)
        buffers, variables, grid, *rest = self._fields([kernel.fields[1:] for kernel in kernels])
        grid = tuple((var, minimum(extent, var.high + 1)) for var, extent in grid)
        variables += tuple(self._parameters.values())
        kernel = Kernel(kernels[0].name, buffers, variables, grid, *rest)
        numbers = [tuple([x[i] for x in self._parameters]) for i in range(len(kernels))]
        return Family(kernel, dict(zip(kernels, numbers, strict=True)))

    def _node(self, versions: Sequence[Any]) -> Any:
        match first := versions[0]:
            case Buffer():
                return first.replace(size=max(x.max_size for x in versions))
            case Const() if len(set(versions)) > 1:
                return self._constant(versions)
            case Const() | Symbol():
                return first
            case Loop():
                var, start, body = self._fields([(x.var, x.start, x.body) for x in versions])
                firsts, seconds = zip(*(_limits(x.stop) for x in versions), strict=True)
                stop = self._size(firsts)
                if any(isinstance(x.stop, Min) for x in versions):
                    stop = minimum(stop, self._size(seconds))
                # These change no value. The parameters' bounds alone may not prove the counter's.
                return Loop(var, maximum(start, var.low), minimum(stop, var.high + 1), body)
        return first.make(*self._fields([x.fields for x in versions]))

    def _fields(self, versions: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        fields: list[Any] = []
        for values in zip(*versions, strict=True):
            if type(first := values[0]) is tuple:
                fields.append(self._fields(values))
            elif type(first) is int or isinstance(first, Index):
                fields.append(self._size(values))
            else:
                fields.append(self._general.get(first, first))
        return tuple(fields)

    def _size(self, versions: tuple[Size, ...]) -> Size:
        if (size := self._general.get(versions)) is None:
            parts = [self._number([terms_of(x)[1] for x in versions])]
            for terms in zip(*map(_Outline.terms, self._outlines, versions), strict=True):
                _, factors, coefficients = zip(*terms, strict=True)
                parts.append(prod((self._term(factors), self._number(coefficients))))
            size = self._general[versions] = add(*parts)
        return size

    def _term(self, versions: Sequence[Any]) -> Any:
        if isinstance(first := versions[0], Var | Lane):
            return self._general.get(first, first)
        if isinstance(first, Product):
            factors = zip(*map(_Outline.factors, self._outlines, versions), strict=True)
            return prod(map(self._size, factors))
        return first.make(*self._fields([x.fields for x in versions]))

    def _number(self, values: Sequence[int]) -> Size:
        """Numbers that keep one ratio, as a row's multiples do, take one argument between them."""
        if len(set(values)) == 1:
            return values[0]
        factor = math.gcd(*values) * (-1 if next(filter(None, values)) < 0 else 1)
        return factor * self._parameter(tuple([value // factor for value in values]))

    def _parameter(self, values: tuple[int, ...]) -> Var:
        new = Var(f"shared.{len(self._parameters)}", min(values), max(values))
        return self._parameters.setdefault(values, new)

    def _constant(self, versions: Sequence[Const]) -> Expr:
        """It is passed as its bits."""
        dtype = versions[0].dtype
        word = int32 if dtype.bitsize == 32 else int64
        data = struct.pack(f"={len(versions)}{dtype.fmt}", *(x.value for x in versions))
        bits = struct.unpack(f"={len(versions)}{word.fmt}", data)
        return IndexValue(self._parameter(bits), word).bitcast(dtype)
