"""Validates and normalises the sizes, axes and paddings that users pass. Also defines Variable."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from weftgrad.errors import ShapeError
from weftgrad.ir.index import (
    UNBOUNDED,
    Bound,
    Index,
    Shape,
    Size,
    Var,
)
from weftgrad.ir.node import ir_node
from weftgrad.lazy.sizes import at_least, equal, pin, public, unwrapped, value_of

F = TypeVar("F", bound=Callable[..., Any])
Ints = int | Sequence[int]
Axes = Ints | None
Other = Any  # A Tensor, a number, a bound Variable, or what a Tensor can be made from.


@ir_node
class Variable(Var):
    """A size or position that may change without compiling again. Both bounds are inclusive.

    `Variable("n", 1, 128).bind(n)` can be used in slices, shapes and arithmetic. The bounds are
    optional, and memory follows the value.
    """

    name: str
    min_val: int = 0
    max_val: int = UNBOUNDED

    if TYPE_CHECKING:  # A checker would add the fields of Var to these.

        def __init__(self, name: str, min_val: int = 0, max_val: int = UNBOUNDED) -> None: ...

    def infer(self) -> None:
        least, most = self.min_val, self.max_val
        if not (isinstance(least, int) and isinstance(most, int) and least <= most):
            raise ShapeError(f"{self.name} needs integer bounds in order, not {least}, {most}")
        self.bounded(least, most)
        self.derive(typical=most)

    def bind(self, value: int) -> Any:
        """Gives it a value, within its bounds. The result acts as that int."""
        if not self.low <= (value := to_int(value)) <= self.high:
            bounds = f"[{self.low}, {self.high}]"
            raise ShapeError(f"cannot bind {self.name} to {value}: it is in {bounds}")
        return public(Bound(self, value))


class Selection(NamedTuple):
    """Elements, and where they were found."""

    values: Any
    indices: Any


def axis_or_dim(method: F) -> F:
    """Lets a method's `axis` be given as torch's `dim`, or its `dim` as `axis`."""
    own, other = (
        ("axis", "dim") if "axis" in inspect.signature(method).parameters else ("dim", "axis")
    )

    @functools.wraps(method)
    def either(*args: Any, **options: Any) -> Any:
        if other in options:
            if own in options:
                raise ShapeError(f"{method.__name__} takes one of axis and dim, not both")
            options[own] = options.pop(other)
        return method(*args, **options)

    return cast(F, either)


def to_int(value: Any) -> int:
    try:
        return pin(value) if isinstance(value, Index) else int(operator.index(value))
    except TypeError:
        raise ShapeError(f"expected an integer, not {value!r:.60}") from None


def to_size(value: Any) -> Size:
    if type(value) is int:
        return value
    if isinstance(value := unwrapped(value), Index):
        value_of(value)  # Raises for a variable that is not bound.
        return value
    return to_int(value)


def unpacked(first: Sequence[Any]) -> tuple[Any, ...]:
    """Accepts both `f(2, 3)` and `f((2, 3))`."""
    is_packed = len(first) == 1 and isinstance(first[0], list | tuple | range)
    return tuple(first[0] if is_packed else first)


def to_shape(sizes: Sequence[Any]) -> Shape:
    shape = tuple(map(to_size, unpacked(sizes)))
    if not all(at_least(size, 0) for size in shape):
        raise ShapeError(f"a shape cannot have a negative size: {shape}")
    return shape


def to_axis(axis: int, shape: Shape, extra: int = 0) -> int:
    """Counts from the end if negative. A scalar is treated as having one axis."""
    count, axis = max(1, len(shape) + extra), to_int(axis)
    if not -count <= axis < count:
        expected = f"expected {-count} to {count - 1}"
        raise ShapeError(f"axis {axis} is out of bounds for shape {shape}: {expected}")
    return axis % count


def to_axes(axes: Axes, shape: Shape) -> tuple[int, ...]:
    """Sorted. None stands for all axes."""
    if axes is None:
        return tuple(range(len(shape)))
    found = sorted(to_axis(axis, shape) for axis in unpacked([axes]))
    if len(set(found)) < len(found):
        raise ShapeError(f"axes {axes} of shape {shape} name an axis twice")
    return tuple(found) if shape else ()


def per_axis(value: Ints, count: int, name: str) -> tuple[int, ...]:
    """A positive number for each of `count` axes, from one number or from that many."""
    values = tuple(map(to_int, unpacked([value])))
    values = values * count if len(values) == 1 else values
    if len(values) != count or min(values, default=1) < 1:
        raise ShapeError(f"{name} must be one positive number or {count} of them, not {value}")
    return values


def padding_pairs(padding: Ints, rank: int) -> list[tuple[int, int]]:
    """(before, after) for each axis, from one number, one per axis, or pairs from the last axis."""
    if isinstance(padding, str):
        raise ShapeError(f"padding is given in numbers here, not as {padding!r}")
    amounts = list(map(to_int, unpacked([padding])))
    if len(amounts) in (1, rank):
        return [(n, n) for n in amounts] * (rank // len(amounts))
    if len(amounts) != 2 * rank:
        counts = f"1, {rank} or {2 * rank}"
        raise ShapeError(f"padding for {rank} axes has {counts} numbers, not {padding}")
    return list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


def check_choice(name: str, given: Any, choices: Collection[Any]) -> None:
    if given not in choices:
        raise ShapeError(f"{name} is one of {', '.join(map(repr, choices))}, not {given!r}")


def broadcast(*shapes: Shape) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            rank = max(len(result), len(shape))
            pairs = list(zip(*((1,) * (rank - len(s)) + s for s in (result, shape)), strict=True))
            sizes = [_broadcast_size(a, b) for a, b in pairs]
            if None in sizes:
                raise ShapeError(f"cannot broadcast shapes {result} and {shape} together")
            result = tuple(sizes)  # type: ignore[arg-type]
    return result


def _broadcast_size(a: Size, b: Size) -> Size | None:
    if a == 1 or a == b:
        return b
    if broadcasts_to((b,), (a,)):
        return b if isinstance(b, int) and b != 1 else a
    return b if broadcasts_to((a,), (b,)) else None


def is_repeated(size: Size, to: Size) -> bool:
    """Whether broadcasting repeats an axis of this size. A size that is always 1 needs no guard."""
    return size != to and (size == 1 or not equal(size, to))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether broadcasting the two gives `target`."""
    for n, wanted in zip(reversed(shape), reversed(target), strict=False):
        if n not in (1, wanted):
            goal = wanted if value_of(n) == value_of(wanted) else 1
            if value_of(n) != value_of(goal) or not equal(n, goal):
                return False
    return len(shape) <= len(target)
