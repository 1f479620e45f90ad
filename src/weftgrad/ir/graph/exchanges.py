"""The primitives that move values between devices or processes. No kernel is built around them.

Each reads and writes dense, row-major memory.
"""

from __future__ import annotations

from enum import StrEnum, auto

from weftgrad.ir.expr import Expr
from weftgrad.ir.node import ir_node


class Pattern(StrEnum):
    """Where a pattern speaks of rows, they are the first axis, with one for each device."""

    COPY = auto()  # Every origin has the same values, and every destination gets them.
    SCATTER = auto()  # The same, but destination i gets only row i.
    GATHER = auto()  # Origin i's values become row i, at every destination.
    ALL_TO_ALL = auto()  # Row j of device i becomes row i of device j.
    REDUCE_SCATTER = auto()  # Device i gets the sum of all devices' row i.
    ALL_REDUCE = auto()  # Every device gets the sum of all.


class Communication(Expr):
    """A copy or a collective."""

    source: Expr


@ir_node
class Exchange(Communication):
    """A copy or a collective among devices. Sharding makes these, and shapes are of one shard."""

    source: Expr
    pattern: Pattern
    origin: tuple[str, ...]
    destination: tuple[str, ...]

    def infer(self) -> None:
        shape = self.source.shape
        if self.pattern in (Pattern.SCATTER, Pattern.REDUCE_SCATTER):
            shape = shape[1:]
        elif self.pattern is Pattern.GATHER:
            shape = (len(self.origin), *shape)
        self.derive(dtype=self.source.dtype, shape=shape)


@ir_node
class ProcessCollective(Communication):
    """The sum of `source` over all processes, or with a `root`, that process's.

    All processes must make these in the same order, so each has the one before it as `earlier`.
    """

    source: Expr
    earlier: tuple[Expr, ...]
    root: int | None
    device: str

    def infer(self) -> None:
        self.derive(dtype=self.source.dtype, shape=self.source.shape)
