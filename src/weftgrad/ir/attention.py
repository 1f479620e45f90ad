"""The axes of attention's operands and results, which the graph and the templates agree on.

After any batch axes come some of: g, the query heads that share one key head; i, the queries;
j, the keys; d, the features of a query or key; and e, the features of a value.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import TypeVar

T = TypeVar("T")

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
    OUTPUT = auto()
    # A weight is exp(score - row_max) / row_sum. Joined into one logarithm, the two would round to
    # the row_max alone for a query whose keys are all masked with a huge number.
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
