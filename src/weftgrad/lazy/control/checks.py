"""Moves index checks out of a body, so that they fail only if the body really ran.

    loop: table[checked(i)]   ->   loop: table[i]; worst = max(worst, distance(i))
                                   checked(worst)

The host reads a check once for each run of a plan, so the body gives its worst index as a result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from weftgrad.ir.dtype import SIGNED
from weftgrad.ir.graph.primitives import Checked, Identity
from weftgrad.ir.index import low, maximum, minimum
from weftgrad.ir.node import postorder
from weftgrad.lazy.checks import largest_distance, located
from weftgrad.lazy.record import Record, scalar, with_custom_vjp

_EMPTY = "an index is out of bounds for an axis of size 0"


class InnerCheck(NamedTuple):
    """A check that was taken out of a body. A `distance` of 0 always passes."""

    op: Checked
    origin: str
    distance: Record

    @property
    def may_be_empty(self) -> bool:
        return low(self.op.size - self.op.low) <= 0

    def outside(self, worst: Record) -> list[Record]:
        """The checks to make after the run, given the largest distance."""
        op, checks = self.op, []
        if self.may_be_empty:
            is_empty = scalar(op.size - op.low, SIGNED[64]) <= 0
            ran = is_empty.where(worst, 0)
            checks.append(located(Checked(ran.placeholder, 0, 1, None, _EMPTY), ran, self.origin))
            worst = is_empty.where(0, worst)
        index = worst.cast(SIGNED[worst.dtype.bitsize]) + op.low if op.dtype.min < 0 else worst
        size = maximum(op.size, 1) if self.may_be_empty else op.size
        same = Checked(index.placeholder, minimum(op.low, 0), size, None, op.message, op.error)
        return [*checks, located(same, index, self.origin)]


def find_checks(start: int, outputs: Sequence[Record]) -> list[Record]:
    """Those that were recorded from the serial `start` on, and that the outputs depend on."""
    order = postorder(outputs, lambda record: record.inputs if record.serial > start else ())
    return [x for x in order if type(x.op) is Checked and x.serial > start and x.buffer is None]


def taken_out(record: Record) -> InnerCheck:
    """From now on the record itself checks nothing."""
    op = record.op
    assert isinstance(op, Checked)
    check = InnerCheck(op, getattr(record, "origin", ""), largest_distance(record, ()))
    record.op = Identity(op.source)
    if check.may_be_empty:  # Then even a distance of 0 is out of bounds.
        is_empty = scalar(op.size - op.low, SIGNED[64]) <= 0
        return check._replace(distance=is_empty.where(1, check.distance))
    return check


def with_checks(value: Record, checks: Sequence[Record]) -> Record:
    """The same value. Whichever plan computes it, or its gradient, makes the checks."""

    def pullback(gradients: Sequence[Record | None]) -> list[Record | None]:
        return [*(g and with_checks(g, checks) for g in gradients), *(None for _ in checks)]

    return with_custom_vjp([value], [value, *checks], pullback)[0] if checks else value
