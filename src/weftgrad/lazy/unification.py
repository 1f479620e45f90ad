"""Takes operations over symbolic sizes, and gives the variables to compile them for.

    x: (a, 8), y: (b, 8), mask: (c,)        a = v0 + v1, b = v0, c = v0 + v1, ...
    y = concat(y, z: (d, 8)); x + y    ->   for any v0 and v1 from 1 to 32768

Sizes that were recorded as different symbols may have to be equal. The compiler compares sizes by
structure, so each such equation is solved for one symbol, which is then replaced everywhere. One
that cannot be solved fixes a symbol at its value, which is always right, and only less general.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.primitives import Contract
from weftgrad.ir.graph.views import Reshape
from weftgrad.ir.index import (
    UNBOUNDED,
    FloorDiv,
    Index,
    Mod,
    Shape,
    Size,
    Var,
    divide_exactly,
    evaluate,
    evaluator,
    factors_of,
    known_factor,
    low,
    prod,
    stride_of,
    symbols_of,
    terms_of,
)
from weftgrad.ir.node import substitute, walk

Edge = tuple[Expr, Expr]  # An operation, and the Placeholder that stands for it in a reader.
Headroom = Callable[[int], int]  # From a size: the largest to compile for.
MOST_ROUNDS = 8
# A user's own range may start at its least typical value, as a position in a cache does.
LEAST_HINT_OF_A_RANGE = 256


@dataclass(frozen=True)
class Binding:
    """How the symbols of a graph map to the variables of its plan."""

    symbols: Mapping[Var, Size]  # Each in terms of the variables,
    variables: Mapping[Var, Size]  # and each of those in terms of the symbols.

    def sizes(self, values: Sequence[int]) -> tuple[int, ...] | None:
        """The variables' values, given the symbols'. None if the plan does not hold for those."""
        value = evaluator(dict(zip(self.symbols, values, strict=True)))
        found = {var: value(size) for var, size in self.variables.items()}
        if not all(var.low <= number <= var.high for var, number in found.items()):
            return None
        fits = [*map(evaluator(found), self.symbols.values())] == [*values]
        return tuple(found.values()) if fits else None


def unify(edges: Collection[Edge], values: Mapping[Var, int], headroom: Headroom) -> Binding:
    """`edges` pairs each operation with itself too. `values` has those of this call."""
    solver = _Solver(values)
    edges = [edge for edge in edges if edge[0].free or edge[1].free]
    for _ in range(MOST_ROUNDS):
        current = substitute(tuple(edges), solver.symbols)
        if not (gaps := _gaps(current, solver.value)):
            binding = solver.binding(_axes(current), headroom)
            # Narrower bounds may simplify two equal sizes in different ways.
            if not _gaps(substitute(tuple(edges), binding.symbols), None):
                return binding
            break
        solver.solve_all(gaps)
    return Binding(dict(values), {})


def _axes(edges: Iterable[Edge]) -> list[Index]:
    return list({n: None for op, _ in edges for n in op.shape if isinstance(n, Index)})


# ---- The equations ----


def _gaps(edges: Iterable[Edge], value: Callable[[Size], int] | None) -> list[Size]:
    """What must be zero and is not so by its structure, in the order of the program."""
    gaps: list[Size] = []
    for op, seen in edges:
        if op is not seen:
            gaps += [a - b for a, b in zip(op.shape, seen.shape, strict=True)]
        elif isinstance(op, Reshape) and not op.is_exact:
            gaps += _reshape_gaps(op.source.shape, op.shape, value) if value else [1]
        elif isinstance(op, Contract) and value:
            gaps += _window_gaps(op, value)
    return [gap for gap in dict.fromkeys(gaps) if gap != 0]


def _reshape_gaps(old: Shape, new: Shape, value: Callable[[Size], int]) -> Iterator[Size]:
    """One for each run of axes whose values have equal products, as those are easier to solve."""
    left, right = [n for n in old if n != 1], [n for n in new if n != 1]
    for size in list(left):
        if size in right and value(size):
            left.remove(size)
            right.remove(size)
    while left or right:
        i = j = 1
        while (a := value(prod(left[:i]))) != (b := value(prod(right[:j]))):
            i, j = (i + 1, j) if i < len(left) and (a < b or j >= len(right)) else (i, j + 1)
        if not a or i >= len(left) or j >= len(right):
            i, j = len(left), len(right)
        yield prod(left[:i]) - prod(right[:j])
        left, right = left[i:], right[j:]


def _window_gaps(op: Contract, value: Callable[[Size], int]) -> Iterator[Size]:
    """A convolution is defined for any number of positions, but needs no mask for the usual."""
    for w in op.windows:
        image, positions = op.sizes[w.image], op.sizes[w.position]
        if isinstance(positions, Var) and positions not in symbols_of(image):
            span = (op.sizes[w.tap] - 1) * w.dilation + 1
            usual = (image + 2 * w.padding - span) // w.stride + 1
            if isinstance(image, Index) and value(usual) == value(positions):
                yield positions - usual


# ---- Solving them ----


class _Solver:
    """Gaussian elimination, as far as whole numbers allow."""

    def __init__(self, values: Mapping[Var, int]) -> None:
        self.symbols: dict[Var, Size] = {var: var for var in values}
        self._unknowns: dict[Var, Size] = dict(self.symbols)  # In terms of the symbols.
        self._values, self._pending = dict(values), list[Size]()

    def value(self, size: Size) -> int:
        return evaluate(size, self._values)

    def solve_all(self, gaps: Sequence[Size]) -> None:
        self._pending = list(gaps)
        while self._pending:
            if isinstance(self._pending[0], int):
                del self._pending[0]
            else:
                self._replace(*self._step(self._reduced(self._pending[0])))

    def _replace(self, var: Var, size: Size) -> None:
        del self._unknowns[var]
        self.symbols = {s: substitute(x, {var: size}) for s, x in self.symbols.items()}
        self._pending = [substitute(gap, {var: size}) for gap in self._pending]

    def _reduced(self, gap: Size) -> Size:
        """Without the factors that all its terms share."""
        gap //= known_factor(gap)
        for factor in factors_of(terms_of(gap)[0][0][0]):
            if self.value(factor) and isinstance(rest := divide_exactly(gap, factor), Index):
                gap = rest
        return gap

    def _step(self, gap: Size) -> tuple[Var, Size]:
        """An unknown, and what to put for it."""
        unknowns = [var for var in reversed(self._unknowns) if var in symbols_of(gap)]
        options = [
            (var, var - gap * sign)
            for var in unknowns
            if (sign := stride_of(gap, var)) in (1, -1) and sign is not None
        ]
        if options:  # A sum is best, since its bounds show that it is positive.
            return min(options, key=lambda option: low(option[1]) < 1)
        assert isinstance(gap, Index)
        for node in [x for x in walk(gap) if isinstance(x, FloorDiv | Mod)]:
            for var in unknowns:
                is_new = var in self.symbols and var not in symbols_of(node.by)
                if is_new and stride_of(node.x, var) == 1:
                    whole = self._new_unknown(node.x // node.by) * node.by
                    return var, whole + self.value(node.x % node.by) - (node.x - var)
        return unknowns[0], self._values[unknowns[0]]

    def _new_unknown(self, size: Size) -> Size:
        if (value := self.value(size)) < 1:
            return value
        var = Var(f"quotient{len(self._values)}", 1, UNBOUNDED)
        self._values[var], self._unknowns[var] = value, substitute(size, self._unknowns)
        return var

    def binding(self, axes: Sequence[Index], headroom: Headroom) -> Binding:
        """Makes a variable, with a range and a hint, of each unknown that is left."""
        final: dict[Var, Var] = {}
        for var in self._unknowns:
            value, least, most = self._values[var], var.low, var.high
            usual = _rounded(value)
            if most == UNBOUNDED:
                least, most = self._least(var, axes), min(most, headroom(max(value, usual)))
            else:
                usual = var.hint or max(usual, LEAST_HINT_OF_A_RANGE)
            final[var] = Var(f"v{len(final)}", least, most, max(least, min(usual, most)))
        return Binding(
            {symbol: substitute(size, final) for symbol, size in self.symbols.items()},
            {final[var]: size for var, size in self._unknowns.items()},
        )

    def _least(self, var: Var, axes: Sequence[Index]) -> int:
        """The least that leaves no axis empty, as knowing that simplifies most indices."""
        own = [x for x in axes if x.symbols == {var} and x.low < 1 <= self.value(x)]

        def is_enough(least: int, axes: Sequence[Index] = own) -> bool:
            return all(low(substitute(x, {var: var.replace(low=least)})) >= 1 for x in axes)

        own[:] = [x for x in own if var.low > 0 and is_enough(self._values[var], [x])]
        return (
            bisect.bisect_left(range(self._values[var]), True, var.low, key=is_enough)
            if own
            else var.low
        )


def _rounded(size: int) -> int:
    """A hint is part of a plan's key on disk, so near sizes get the same: a power of 2, or of 4."""
    if size <= 16:
        return 1 << max(size - 1, 0).bit_length()
    return 1 << 2 * round(math.log2(size) / 2)
