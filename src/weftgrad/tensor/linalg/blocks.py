"""What the factorisations are made of: slices at a loop's counter, and custom gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from weftgrad.ir.dtype import int32, real_of
from weftgrad.ir.graph.primitives import Placeholder, Update
from weftgrad.ir.graph.views import Slice, with_axis
from weftgrad.ir.index import Size, ceil_div
from weftgrad.lazy.record import Record, apply, with_custom_vjp
from weftgrad.lazy.sizes import at_least, pin
from weftgrad.support.settings import Context

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

BLOCK, WIDE_BLOCK, WIDE_FROM = 32, 64, 1024
MOST_STAGES, FEWEST_BLOCKS = 4, 4

full_precision = Context(AUTOCAST="off")


def blocking(n: Size) -> tuple[Size, int]:
    """How many blocks cover n columns, and their width."""
    if not at_least(n, BLOCK + 1):
        return 1, max(pin(n), 1)
    width = WIDE_BLOCK if at_least(n, WIDE_FROM + 1) else BLOCK
    return ceil_div(n, width), width


def stages(count: Size) -> list[Size]:
    """Shares blocks among a few loops. Shapes are fixed within one, and can shrink between two."""
    if not isinstance(count, int) or count < 2 * FEWEST_BLOCKS:
        return [count]
    loops = min(MOST_STAGES, count // FEWEST_BLOCKS)
    return [(count + i) // loops for i in range(loops)]


def _part(x: Record, axis: int, number: Record, width: int) -> Record:
    axis %= len(x.shape)
    cut = x.reshape((*x.shape[:axis], x.shape[axis] // width, width, *x.shape[axis + 1 :]))
    one = apply(Slice, [cut, number], axis, 1, 1)
    return one.reshape(with_axis(x.shape, axis, width))


def part(x: Tensor, axis: int, number: Tensor, width: int = 1) -> Tensor:
    """The block with this number, of those that are `width` wide along an axis."""
    return x._result(_part(x._value, axis, number._value, width))


def with_part(x: Tensor, axis: int, number: Tensor, new: Tensor) -> Tensor:
    """`x`, with `new` in place of that block."""
    whole = Record(Placeholder(x.dtype, x._shape))
    region = _part(whole, axis, number._value, pin(new._shape[axis]))
    return x._result(apply(Update, [x._value, region, new._value.fitted(region.shape)]))


def joined(stack: Tensor) -> Tensor:
    """From blocks of rows along a first axis, the matrices."""
    return stack._move_axis(0, -3).flatten(-3, -2)


def numbers(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along one of the last axes, in a shape that broadcasts against `x`."""
    return x.arange(n := x._shape[axis], dtype=int32).reshape(n, *[1] * (-1 - axis))


def identity(x: Tensor, rows: Size, columns: Size) -> Tensor:
    """One for each matrix of `x`."""
    return x.eye(rows, columns, x.dtype).expand(*x._shape[:-2], rows, columns)  # type: ignore[arg-type]


def on_diagonal(x: Tensor) -> Tensor:
    return numbers(x, -2).eq(numbers(x, -1))


def diagonal(x: Tensor) -> Tensor:
    """Of square matrices, whose size may be symbolic."""
    return x._taken(-1, numbers(x, -2).expand(*x._shape[:-1], 1)).squeeze(-1)


def with_identity(x: Tensor, size: Size) -> Tensor:
    """A square matrix, continued along its diagonal by ones."""
    if (n := x._shape[-1]) == size:
        return x
    x = x.pad((0, size - n, 0, size - n))
    is_new: Tensor = on_diagonal(x) & (numbers(x, -1) >= n)
    return is_new.where(1, x)


def epsilon(x: Tensor) -> float:
    return float(2.0 ** -real_of(x.dtype).mantissa)


def scaled(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each matrix over its largest magnitude, so that no square overflows, and that divisor."""
    largest = x.norm(float("inf"), (-2, -1), keepdim=True)
    scale = largest.eq(0).where(1, largest)
    return x.div(scale), scale


def with_gradient(
    values: Sequence[Tensor], arguments: Sequence[Tensor], rule: Callable[..., Sequence[Any]]
) -> list[Tensor]:
    """The same values, whose gradients `rule(*arguments, *values, *gradients)` passes on.

    The values that it gets have this same VJP, so that what it gives can be differentiated again.
    A gradient is None where there is none.
    """
    records, inputs = ([x._value for x in group] for group in (values, arguments))
    wrap = partial(type(values[0])._of, device=values[0]._cell.device)
    return [*map(wrap, _Pullback(records, inputs, rule, wrap).attached())]


@dataclass(frozen=True)
class _Pullback:
    """It makes its results anew for the rule. Holding them would be a cycle, and keep buffers."""

    values: Sequence[Record]
    arguments: Sequence[Record]
    rule: Callable[..., Sequence[Any]]
    wrap: Callable[[Record], Tensor]

    def attached(self) -> list[Record]:
        return with_custom_vjp(self.values, self.arguments, self)

    def __call__(self, gradients: Sequence[Record | None]) -> list[Record | None]:
        given = *self.arguments, *self.attached(), *gradients
        with full_precision:
            parts = self.rule(*(x and self.wrap(x) for x in given))
        pairs = zip(parts, self.arguments, strict=True)
        return [None if g is None else g._value.fitted(x.shape) for g, x in pairs]
