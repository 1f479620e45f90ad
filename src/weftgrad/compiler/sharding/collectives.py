"""Builds the Exchanges that change how a tensor lies on devices, with the views around them.

An Exchange only moves rows of fixed length. So the axis in question is brought to the front, and a
row whose length is symbolic is padded to its upper bound.
"""

from __future__ import annotations

from weftgrad.compiler.module import Devices
from weftgrad.ir.dtype import widened
from weftgrad.ir.expr import Expr, Op
from weftgrad.ir.graph.exchanges import Exchange, Pattern
from weftgrad.ir.graph.primitives import Reduce
from weftgrad.ir.graph.views import Pad, Permute, Reshape, sliced, with_axis
from weftgrad.ir.index import Shape, high, prod

ROW_MULTIPLE = 16  # Elements. Kernels add rows in place, and a GPU needs them aligned.
# A ring moves the fewest bytes, but takes three times as many steps as a gather and a local sum.
SMALLEST_RING = 1 << 16  # In bytes.


def _flat(x: Expr, lead: Shape, multiple: int = 1) -> Expr:
    """With all axes after those of `lead` as one, of the fixed length that a copy needs."""
    rest = x.shape[len(lead) :]
    length, bound = prod(rest), high(prod(map(high, rest)))
    widths = (*((0, 0) for _ in lead), (0, bound + -bound % multiple - length))
    return Pad(Reshape(x, (*lead, length)), x.like(0), widths)


def _shaped(x: Expr, shape: Shape) -> Expr:
    """Undoes `_flat`. `shape` has the axes that were joined."""
    return Reshape(sliced(x, len(x.shape) - 1, 0, prod(shape)), (*x.shape[:-1], *shape))


def _parts_first(x: Expr, axis: int, count: int) -> Expr:
    """With a new first axis, which counts the parts of `axis`."""
    x = Reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return Permute(x, (axis, *(a for a in range(len(x.shape)) if a != axis)))


def _joined(parts: Expr, axis: int) -> Expr:
    """Undoes `_parts_first`."""
    count, *shape = parts.shape
    order = (*range(1, axis + 1), 0, *range(axis + 1, len(parts.shape)))
    return Reshape(Permute(parts, order), with_axis(tuple(shape), axis, count * shape[axis]))


def _stacked(x: Expr, origin: Devices, destination: Devices) -> Expr:
    return _shaped(Exchange(_flat(x, ()), Pattern.GATHER, origin, destination), x.shape)


def copy(x: Expr, origin: Devices, destination: Devices) -> Expr:
    if isinstance(prod(x.shape), int):
        return Exchange(x, Pattern.COPY, origin, destination)
    return _shaped(Exchange(_flat(x, ()), Pattern.COPY, origin, destination), x.shape)


def scatter(x: Expr, axis: int, origin: Devices, destination: Devices) -> Expr:
    parts = _parts_first(x, axis, len(destination))
    moved = Exchange(_flat(parts, parts.shape[:1]), Pattern.SCATTER, origin, destination)
    return _shaped(moved, parts.shape[1:])


def gather(x: Expr, axis: int, origin: Devices, destination: Devices) -> Expr:
    return _joined(_stacked(x, origin, destination), axis)


def all_to_all(x: Expr, axis: int, new_axis: int, devices: Devices) -> Expr:
    parts = _parts_first(x, new_axis, len(devices))
    moved = Exchange(_flat(parts, parts.shape[:1]), Pattern.ALL_TO_ALL, devices, devices)
    return _joined(_shaped(moved, parts.shape[1:]), axis)


def is_worth_a_ring(x: Expr, combiner: Op) -> bool:
    return combiner is Op.ADD and high(prod(x.shape)) * x.dtype.itemsize >= SMALLEST_RING


def reduce_scatter(x: Expr, axis: int, devices: Devices) -> Expr:
    parts = _parts_first(x, axis, len(devices))
    rows = _flat(parts, parts.shape[:1], ROW_MULTIPLE)
    return _shaped(Exchange(rows, Pattern.REDUCE_SCATTER, devices, devices), parts.shape[1:])


def all_reduce(x: Expr, combiner: Op, devices: Devices) -> Expr:
    """Every device gets the same bits, so copies of a weight never drift apart."""
    if is_worth_a_ring(x, combiner):
        return _shaped(Exchange(_flat(x, ()), Pattern.ALL_REDUCE, devices, devices), x.shape)
    wide = _stacked(x, devices, devices).cast(widened(x.dtype))
    return Reshape(Reduce(wide, combiner, (0,)), x.shape).cast(x.dtype)
