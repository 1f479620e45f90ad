"""Takes a kernel, and gives what is left of it without its names and the numbers that may vary.

    for i in range(96): y[i] = x[i + 3] * 0.5    ->    for %0 in range(_): %1[%0] = %2[%0] * _

Kernels with one outline can share code: see `sharing.py`. A number that makes code faster by being
known stays in the outline: a step of 1 between lanes, a divisor in a short loop, the displacements
of a tall tile's rows, a mask that switches off whole registers, or an exponent.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from weftgrad.ir.dtype import float32, int32, int64, uint32, uint64
from weftgrad.ir.expr import (
    COMPARISONS,
    Binary,
    Const,
    Fma,
    Negative,
    Op,
    Where,
    common_shape,
)
from weftgrad.ir.index import (
    FloorDiv,
    Index,
    Lookup,
    Min,
    Mod,
    Product,
    Size,
    evaluate,
    high,
    hint,
    symbols_of,
    terms_of,
)
from weftgrad.ir.kernel.dots import WORD_BYTES
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Local, Loop, Statement, Store
from weftgrad.ir.node import Node, find
from weftgrad.ir.target import Target

LONG_TRIP = 48  # Operations. A division by a variable hides behind so many.
# A variable displacement takes a register, which is set up before the loop.
MOST_POINTERS, WORK_PER_POINTER = 8, 32
_SIZED = Load, Store, Loop, Kernel  # An int in their fields is a size.
_WORDS = float32, int32, uint32, int64, uint64  # The dtypes of constants that can be arguments.


class Outline:
    """`key` gives the outline. Kernels that have the same one list their parts in one order."""

    def __init__(self, nodes: Sequence[Any], target: Target, is_rare: bool) -> None:
        """`nodes` has all but the indices, children first."""
        self.nodes, self.kernel, self._target = nodes, nodes[-1], target
        self._is_rare = is_rare
        self.counters = [var for var, _ in self.kernel.grid]
        self.counters += [node.var for node in nodes if type(node) is Loop]
        self._texts: dict[Any, str] = {}
        self._sums: dict[Size, str] = {}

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
                fields = self._blanked((node.var, node.start, *limits(node.stop), node.body), True)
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
        if (text := self._sums.get(x)) is None:
            text = self._sums[x] = "+".join([text for text, _, _ in self.terms(x)])
        return text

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
        loops = (loop for loop in self._trips if loop.var in x.symbols)
        return not self._is_rare and any(self._body(loop) < LONG_TRIP for loop in loops)

    def _displacements(self, loop: Loop) -> list[int]:
        """The constants in an innermost loop's offsets, if it cannot afford a pointer for each."""
        if self._is_rare or any(statement.kinds & Loop.bit for statement in loop.body):
            return []
        accesses: list[Load | Store] = [*find(Load, loop), *find(Store, loop)]
        constants = [terms_of(access.offset)[1] for access in accesses]
        scalars = {terms_of(x.offset)[1] for x in accesses if _is_one_word(x)}
        outer = [n for other, n in self._trips.items() if loop in self._inner_loops[other]]
        pointers = math.prod(outer) * len(set(constants) - {0})  # That one task sets up.
        is_slower = pointers * WORK_PER_POINTER > self._body(self.kernel)
        return constants if is_slower or len(scalars) > MOST_POINTERS else []

    @cached_property
    def _trips(self) -> dict[Loop, int]:
        """Those of each loop in the first task, or 1 if they depend on data."""
        values = {v: hint(v) for v in self.kernel.variables} | {v: v.low for v in self.counters}
        lengths = {node: node.stop - node.start for node in self.nodes if type(node) is Loop}
        return {
            loop: max(evaluate(n, values), 1) if values.keys() >= symbols_of(n) else 1
            for loop, n in lengths.items()
        }

    @cached_property
    def _inner_loops(self) -> dict[Loop, list[Loop]]:
        return {loop: find(Loop, *loop.body) for loop in self._trips}

    @cached_property
    def _work(self) -> dict[Node, int]:
        """About how many operations each statement takes."""
        work, since_last = dict[Node, int](), 0
        for node in self.nodes:
            since_last += 1  # A statement's operations come just before it.
            if isinstance(node, Statement):
                inner = max((sum(map(work.__getitem__, x)) for x in node.blocks()), default=0)
                trips = self._trips[node] if isinstance(node, Loop) else 1
                work[node], since_last = since_last + inner * trips, 0
        return work

    def _body(self, owner: Loop | Kernel) -> int:
        return sum(map(self._work.__getitem__, owner.body))


def _is_one_word(access: Load | Store) -> bool:
    lanes = common_shape(access.offset)
    return not lanes or high(lanes[0]) * access.buffer.dtype.itemsize <= WORD_BYTES


def limits(stop: Size) -> tuple[Size, Size]:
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
