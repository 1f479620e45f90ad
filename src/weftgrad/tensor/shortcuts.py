"""An inline cache for Tensor methods: a repeated call skips its shape checks and dtype promotion.

Those take several times as long as making the records does, and in a loop they always come out the
same. This is what keeps small eager operations near the speed of torch's.

    x + 1  # A miss: runs `add`, and saves the records that it made as a recipe.
    y + 1  # y has x's shape, dtype and device: makes the same records, straight from the recipe.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from weftgrad.ir.expr import Expr
from weftgrad.ir.node import postorder
from weftgrad.lazy.backlog import backlog
from weftgrad.lazy.record import Record, next_serial
from weftgrad.lazy.storage import Storage, shared
from weftgrad.lazy.transfers import Place
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.support import settings
from weftgrad.tensor.base import TensorBase

F = TypeVar("F", bound=Callable[..., Any])
MOST_RECIPES = 512  # For each method.
_NOTHING, _new = object(), object.__new__
_modes = settings.reader(
    settings.DEFAULT_FLOAT, settings.DEFAULT_INT, settings.AUTOCAST, settings.NO_GRAD
)


class _Recipe(NamedTuple):
    """The records that a call made, in topological order, and its result's device and weak type."""

    # Each step's op and Placeholder, and what picks its inputs from the operands and earlier steps.
    steps: list[tuple[Expr, Any, Callable[[tuple[Record, ...]], tuple[Record, ...]]]]
    device: Place | None
    is_weak: bool


def inline_cached(method: F) -> F:
    """Caches a method that only records, called with at most one more tensor or number.

    Other calls run the method as usual. It must not draw random numbers, read values, or depend on
    any setting but those in `_modes`.
    """
    recipes: dict[tuple[Any, ...], _Recipe] = {}

    @functools.wraps(method)
    def shortcut(self: TensorBase, other: Any = _NOTHING, /, *rest: Any, **options: Any) -> Any:
        cell = self._cell
        records: tuple[Record, ...] = (value := cell.value,)
        if GlobalCounters.bytes_ever_allocated > backlog.next_poll:
            backlog.poll()
        if value.serial < backlog.epoch_start and value.buffer is None:
            backlog.examine(cell)
        if rest or options or (shared and _is_any_shared(self, other)):
            return method(self, *([] if other is _NOTHING else [other]), *rest, **options)
        if isinstance(other, TensorBase):
            records += (theirs := other._cell.value,)
            if theirs.serial < backlog.epoch_start and theirs.buffer is None:
                backlog.examine(other._cell)
            other_key: Any = theirs.placeholder, other._weak, other._cell.device, theirs is value
        elif other is _NOTHING or type(other) is int:
            other_key = other
        elif type(other) is float:
            other_key = other.hex()  # As numbers, 0.0 and -0.0 are equal, and so are 1.0 and 1.
        else:
            return method(self, other)
        recipe = recipes.get(
            key := (value.placeholder, self._weak, cell.device, other_key, _modes())
        )
        if recipe is None:
            start = next_serial()
            result = method(self) if other is _NOTHING else method(self, other)
            if recipe := _recipe_of(result, records, start):
                if len(recipes) >= MOST_RECIPES:
                    recipes.clear()
                recipes[key] = recipe
            return result
        steps, device, is_weak = recipe
        for op, placeholder, pick in steps:
            # Calling a class goes through C and back, which takes a third longer than this.
            Record.__init__(value := _new(Record), op, pick(records), placeholder)
            records += (value,)
        Storage.__init__(storage := _new(Storage), value, device)
        result = _new(type(self))._attach(storage)
        if not value.shape:
            backlog.watch(storage)
        if is_weak:
            result._weak = True
        return result

    return cast(F, shortcut)


def _is_any_shared(*operands: Any) -> bool:
    return any(isinstance(x, TensorBase) and x._cell.storage.is_shared for x in operands)


def _recipe_of(result: TensorBase, operands: tuple[Record, ...], start: int) -> _Recipe | None:
    """None if the call did more than record, or may have assumed something of a symbolic size."""
    order = postorder([result._value], lambda x: x.inputs if x.serial > start else ())
    made = [record for record in order if record not in operands]
    if type(result._cell) is not Storage or not made or any(x.placeholder.free for x in operands):
        return None
    if any(type(x) is not Record or x.serial < start or x.buffer is not None for x in made):
        return None
    numbers = {record: i for i, record in enumerate([*operands, *made])}
    steps = [(x.op, x.placeholder, _picker([numbers[y] for y in x.inputs])) for x in made]
    return _Recipe(steps, result._cell.device, result._weak)


def _picker(positions: list[int]) -> Callable[[tuple[Record, ...]], tuple[Record, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    first = positions[0] if positions else 0  # With one position, it would not give a tuple.
    return operator.itemgetter(slice(first, first + len(positions)))
