"""The axes of attention's operands and results, which the graph and the templates agree on.

After any batch axes come some of: g, the query heads that share one key head; i, the queries;
j, the keys; d, the features of a query or key; and e, the features of a value.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import TypeVar

from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import Expr
from weftgrad.ir.node import Node, ir_node, substitute

T = TypeVar("T")

# Fewer would leave most lanes of the fused kernel idle, and their scores take little memory.
FEWEST_FUSED_QUERIES = 8

PAGE_SIZE = 16  # The keys in a page of paged attention. They fill the widest vector.

LETTERS = "gijde"
OPERANDS = {
    "q": "gid",
    "k": "jd",
    "v": "je",
    "bias": "gij",  # Or a scalar.
    "upstream": "gie",  # The gradient of the output.
    "row_max": "gi",
    "row_sum": "gi",
    "delta": "gi",  # The sum over e of upstream * output.
}


class Part(StrEnum):
    """One of the results of the forward or the backward pass."""

    OUTPUT = auto()
    # A weight is exp(score - row_max) / row_sum. Joined into one logarithm, the two would round to
    # row_max alone for a query whose keys are all masked with a huge number.
    ROW_MAX = auto()  # Each query's largest score, or 0 if it sees no key.
    ROW_SUM = auto()  # 1 if it sees no key.
    Q_GRADIENT = auto()
    K_GRADIENT = auto()
    V_GRADIENT = auto()

    @property
    def letters(self) -> str:
        return OPERANDS["upstream" if self is Part.OUTPUT else self.removesuffix("_gradient")]


def shape_of(letters: str, batch: Sequence[T], five: Sequence[T]) -> tuple[T, ...]:
    """Picks sizes, or coordinates, for a tensor from those of all five LETTERS."""
    return (*batch, *(five[LETTERS.index(letter)] for letter in letters))


@ir_node
class Argument(Expr):
    """A parameter of a ScoreModifier. Number 0 is the score, scale * q . k."""

    number: int
    dtype: DType

    def infer(self) -> None:
        self.derive(shape=())


@ir_node
class ScoreModifier(Node):
    """A scalar function that is applied to each score, in place of adding a bias."""

    body: Expr

    def bound(self, extras: Sequence[Expr]) -> Expr:
        """With values for Arguments 1, 2 and so on. Only the score is then left open."""
        return substitute(self.body, {Argument(i, x.dtype): x for i, x in enumerate(extras, 1)})
