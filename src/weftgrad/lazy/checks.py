"""Bounds checks on tensors of indices.

`checked` marks the indices. The plan that computes them gets one more output, `largest_distance`,
which the host compares with the size after the run.
"""

from __future__ import annotations

from collections.abc import Collection

from weftgrad.ir.dtype import int32, int64, uint32, uint64
from weftgrad.ir.expr import Op
from weftgrad.ir.graph.primitives import Checked, Detach, Identity
from weftgrad.ir.graph.views import Expand, Permute, Reshape
from weftgrad.ir.index import Size, high, low, prod
from weftgrad.lazy.history import users_line
from weftgrad.lazy.record import Record, positions
from weftgrad.lazy.sizes import at_least
from weftgrad.lazy.tracing import current
from weftgrad.runtime.checks import Check
from weftgrad.support.settings import CHECK

OUT_OF_BOUNDS = "index {index} is out of bounds for an axis of size {size}"
BAD_CLASS = "the class index {index} is out of bounds for {size} classes"


class _Located(Record):
    """A check with its source line. The error is deferred to the run, so it must name that line."""

    __slots__ = ("origin",)
    origin: str


def checked(
    index: Record,
    size: Size,
    wraps: bool = False,
    ignored: int | None = None,
    message: str = OUT_OF_BOUNDS,
) -> Record:
    """The same values. Computing them raises if one is outside [0, size), or [-size, size)."""
    dtype = index.dtype
    first = -size if wraps and dtype.min < 0 else 0
    always_fits = dtype.min >= high(first) and dtype.max < low(size)
    if not CHECK.value or always_fits or not at_least(prod(index.shape), 1):
        return index
    ignored = ignored if ignored is not None and dtype.min <= ignored <= dtype.max else None
    return located(Checked(index.placeholder, first, size, ignored, message), index, _origin())


def none_of(faults: Record, message: str, error: type[Exception]) -> list[Record]:
    """A check that no element is true. The message's {index} is the flat position of the first."""
    if not CHECK.value or not at_least(count := prod(faults.shape), 1):
        return []
    first = (
        faults.reshape((count,)).where(positions((count,), 0, int32), count).reduce(Op.MIN, (0,))
    )
    first = (first < count).where(first, -1)
    return [located(Checked(first.placeholder, -1, 0, None, message, error), first, _origin())]


def _origin() -> str:
    place = current.describe_place() if current.describe_place else "{}:{}".format(*users_line())
    return f", at {place}"


def located(op: Checked, index: Record, origin: str) -> Record:
    record = _Located(op, (index,))
    record.origin = origin
    return record


def check_of(record: Record, op: Checked) -> Check:
    """`op` is the record's, with a Var for each bound variable."""
    origin = getattr(record, "origin", "")
    return Check(op.low, op.size, op.dtype.min < 0, op.message, origin, op.error)


def distinct_indices(record: Record, leaves: Collection[Record]) -> Record:
    """What has the same values as the checked indices, and perhaps far fewer."""
    (index,) = record.inputs
    while index not in leaves and isinstance(
        index.op, Expand | Reshape | Permute | Identity | Detach
    ):
        (index,) = index.inputs
    return index


def largest_distance(record: Record, leaves: Collection[Record]) -> Record:
    """max(index - low) as an unsigned number, so that one comparison tests both bounds."""
    op, index = record.op, distinct_indices(record, leaves)
    assert isinstance(op, Checked)
    is_narrow = index.dtype.bitsize <= 32 and high(op.size) < 1 << 30
    signed, unsigned = (int32, uint32) if is_narrow else (int64, uint64)
    distance = (index.cast(signed) - op.low if op.dtype.min < 0 else index).cast(unsigned)
    if op.ignored is not None:
        distance = index.eq(op.ignored).where(0, distance)
    axes = tuple(range(len(index.shape)))
    return (distance.reduce(Op.MAX, axes) if axes else distance).reshape(())
