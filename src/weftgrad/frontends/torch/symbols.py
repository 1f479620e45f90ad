"""Takes torch's symbolic sizes, which are SymPy expressions, and gives numbers or our own sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from operator import methodcaller
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy import functions

from weftgrad.ir.index import UNBOUNDED, Bound, Size, add, low, maximum, minimum, prod
from weftgrad.lazy.sizes import new_symbol

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
Numbers = Mapping[Any, Any]  # By SymPy's symbol.


def expression(x: Any) -> Any:
    """A number stays as it is."""
    if not isinstance(x, SYMBOLIC):
        return x
    return int(x.node.expr) if x.node.expr.is_Integer else x.node.expr


def evaluate(size: Any, numbers: Numbers) -> Any:
    if not isinstance(size, sympy.Basic):
        return size
    if size.is_Symbol:
        return numbers[size]
    return _evaluated(size, tuple([(x, numbers[x]) for x in size.free_symbols]))


@functools.lru_cache(maxsize=1 << 14)
def _evaluated(size: Any, numbers: tuple[tuple[Any, Any], ...]) -> int:
    return int(size.xreplace({symbol: sympy.sympify(number) for symbol, number in numbers}))


def symbols_used_by(fake: Any) -> set[Any]:
    """Those of its sizes. A float is passed as it is, so its symbol is never needed."""
    items = fake if isinstance(fake, list | tuple) else [fake]
    return set(free_symbols([x for x in items if isinstance(x, torch.Tensor | torch.SymInt)]))


def symbols_in(fake: Any) -> Iterator[tuple[Any, Any, Callable[[Any], Any]]]:
    """Each symbol that a value defines, its example's value, and how to read it off a real one."""
    readers: list[Callable[[Any], Any]] = [lambda x: x]
    if isinstance(fake, torch.Tensor) and fake.layout == torch.strided:
        readers = [methodcaller(name, i) for name in ("size", "stride") for i in range(fake.ndim)]
        readers.append(methodcaller("storage_offset"))
    for read in readers:
        if isinstance(size := read(fake), SYMBOLIC):
            for symbol in dict.fromkeys((size.node.expr, size.node._expr)):
                if symbol.is_Symbol:
                    yield symbol, size.node.hint, read


class Sizes:
    """Translates the sizes of one trace. A form that our algebra lacks becomes one symbol."""

    def __init__(self, numbers: Numbers) -> None:
        self._numbers = numbers
        self._known: dict[Any, Size] = {}
        self._atoms: dict[Any, tuple[int, Size]] = {}  # The sign of each, and its magnitude.

    def __call__(self, size: Any) -> Size:
        if type(size := expression(size)) is int:
            return size
        if size not in self._known:
            self._known[size] = self._translated(size)
        return self._known[size]

    def _translated(self, size: Any) -> Size:
        if size.is_Integer:
            return int(size)
        if size.args and all(x.is_integer for x in size.args):
            parts = [self(x) for x in size.args]
            if size.is_Add or size.is_Mul:
                return add(*parts) if size.is_Add else prod(parts)
            if isinstance(size, functions.Max | functions.Min | sympy.Max | sympy.Min):
                is_max = isinstance(size, functions.Max | sympy.Max)
                return functools.reduce(maximum if is_max else minimum, parts)
            if isinstance(size, functions.FloorDiv) and low(parts[1]) > 0:
                return parts[0] // parts[1]
            if isinstance(size, functions.Mod | functions.PythonMod) and low(parts[1]) > 0:
                return parts[0] % parts[1]
            if size.is_Pow and type(parts[1]) is int and parts[1] >= 0:
                return prod([parts[0]] * parts[1])
        number = evaluate(size, self._numbers)
        sign, magnitude = self._atoms[size] = -1 if number < 0 else 1, new_symbol(abs(number))
        return sign * magnitude

    def rebound(self, numbers: Numbers) -> dict[Bound, Size] | None:
        """Our symbols' values in another call. None if a size has changed its sign, or was 0."""
        found: dict[Bound, Size] = {}
        for size, (sign, magnitude) in self._atoms.items():
            number = sign * evaluate(size, numbers)
            if isinstance(magnitude, Bound) and 0 < number <= UNBOUNDED:
                found[magnitude] = number
            elif number != magnitude:
                return None
        return found
