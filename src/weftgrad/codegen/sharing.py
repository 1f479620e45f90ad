"""Code sharing: takes kernels, and gives one for each set of them that differ only in numbers.

    # before: two kernels                  # after: one, launched with (96, 3) or with (144, 0)
    for i in range(96):                    for i in range(p0):
        y[i] = x[i + 3]                        y[i] = x[i + p1]
    for i in range(144):
        y[i] = x[i]

This is anti-unification: a number on which they disagree becomes a launch argument. It comes after
the templates, so each kernel keeps its own schedule, and gives the same bits as it would alone.
`outline.py` decides which numbers may differ.
"""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from weftgrad.codegen.outline import Outline, limits
from weftgrad.ir.dtype import int32, int64
from weftgrad.ir.expr import (
    Const,
    Expr,
    IndexValue,
)
from weftgrad.ir.index import (
    Index,
    Lane,
    Min,
    Product,
    Size,
    Var,
    add,
    maximum,
    minimum,
    prod,
    terms_of,
)
from weftgrad.ir.kernel.statements import Buffer, Kernel, Loop, Statement
from weftgrad.ir.node import Node, Symbol, walk
from weftgrad.ir.target import Target

_NOT_INDICES = Kernel.bit | Statement.bit | Expr.bit | Buffer.bit


class Family(NamedTuple):
    """A kernel that stands for several. Its last variables take each member's numbers."""

    kernel: Kernel
    members: dict[Kernel, tuple[int, ...]]

    @classmethod
    def of_one(cls, kernel: Kernel) -> Family:
        return cls(kernel, {kernel: ()})


def families(
    kernels: Iterable[Kernel], target: Target, rare: Container[Kernel] = ()
) -> Iterator[Family]:
    """Each kernel is a member of one. A kernel that is like no other stands for itself.

    `rare` has those that seldom run, for which sharing matters more than speed.
    """
    alike: defaultdict[Hashable, list[list[Node]]] = defaultdict(list)
    for kernel in kernels:
        nodes = [x for x in walk(kernel, kinds=_NOT_INDICES) if not isinstance(x, Index)]
        alike[tuple(map(type, nodes))].append(nodes)  # A quick test first.
    for walks in alike.values():
        groups: defaultdict[Hashable, list[Outline]] = defaultdict(list)
        for outline in (Outline(nodes, target, nodes[-1] in rare) for nodes in walks):
            groups[outline.key() if walks[1:] else None].append(outline)
        for group in groups.values():
            shared = _Unifier(group).family() if group[1:] else None
            if shared and len(shared.kernel.variables) <= (target.most_variables or math.inf):
                yield shared
            else:
                yield from (Family.of_one(outline.kernel) for outline in group)


class _Unifier:
    """Walks kernels of one outline in step, and builds what stands for all versions of a node."""

    def __init__(self, outlines: Sequence[Outline]) -> None:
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
                firsts, seconds = zip(*(limits(x.stop) for x in versions), strict=True)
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
            for terms in zip(*map(Outline.terms, self._outlines, versions), strict=True):
                _, factors, coefficients = zip(*terms, strict=True)
                parts.append(prod((self._term(factors), self._number(coefficients))))
            size = self._general[versions] = add(*parts)
        return size

    def _term(self, versions: Sequence[Any]) -> Any:
        if isinstance(first := versions[0], Var | Lane):
            return self._general.get(first, first)
        if isinstance(first, Product):
            factors = zip(*map(Outline.factors, self._outlines, versions), strict=True)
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
