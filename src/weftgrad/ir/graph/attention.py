"""Fused attention: softmax(scale * q @ k.T + bias) @ v, without ever storing the scores.

`ir/attention.py` names the axes, and `lazy/attention.py` defines both passes in simple operations.
"""

from __future__ import annotations

from typing import ClassVar

from weftgrad.errors import ShapeError
from weftgrad.ir.attention import OPERANDS, PAGE_SIZE, Part, ScoreModifier, shape_of
from weftgrad.ir.dtype import int32, widened
from weftgrad.ir.expr import Expr, require_real
from weftgrad.ir.graph.results import MultiResult
from weftgrad.ir.index import Shape
from weftgrad.ir.node import ir_node


class Attention(MultiResult):
    """What the forward and the backward pass have in common."""

    parts: ClassVar[tuple[Part, ...]]  # Its results.

    operands: tuple[Expr, ...]
    scale: float
    causal: bool  # Query i sees the keys up to i.
    modifier: ScoreModifier | None = None  # Then its arguments take the bias's place as operands.
    zero_if_masked: bool = True  # A query whose scores are all -inf gives zeros, and not NaN.

    def infer(self) -> None:
        (batch, sizes), dtype = self.extents, self.operands[0].dtype
        for operand, letters in zip(self.operands, self.operand_letters, strict=True):
            require_real(operand.dtype, "attention")
            if operand.shape not in ((), expected := shape_of(letters, batch, sizes)):
                raise ShapeError(f"an operand of attention is {operand.shape}, not {expected}")
        self.gives(
            (
                widened(dtype) if part in (Part.ROW_MAX, Part.ROW_SUM) else dtype,
                shape_of(part.letters, batch, sizes),
            )
            for part in self.parts
        )

    @property
    def operand_letters(self) -> list[str]:
        letters = list(OPERANDS.values())
        if self.modifier:
            letters[3:] = [OPERANDS["bias"]] * len(self.operands)
        return letters[: len(self.operands)]

    @property
    def extents(self) -> tuple[Shape, Shape]:
        """Those of the batch axes, and of the five in LETTERS."""
        q, k, v = self.operands[:3]
        return q.shape[:-3], (*q.shape[-3:-1], k.shape[-2], q.shape[-1], v.shape[-1])


@ir_node
class AttentionForward(Attention):
    """From q, k, v and the bias: the output, and the softmax's statistics for the backward pass."""

    parts = Part.OUTPUT, Part.ROW_MAX, Part.ROW_SUM

    operands: tuple[Expr, ...]
    scale: float
    causal: bool
    modifier: ScoreModifier | None = None
    zero_if_masked: bool = True


@ir_node
class AttentionBackward(Attention):
    """From all of OPERANDS: the gradients of q, k and v."""

    parts = Part.Q_GRADIENT, Part.K_GRADIENT, Part.V_GRADIENT

    operands: tuple[Expr, ...]
    scale: float
    causal: bool


@ir_node
class PagedAttention(MultiResult):
    """Each token attends to the first keys of its own sequence, which lie in pages of a cache.

    Key j of token t is in page `table[t, j // PAGE_SIZE]`. What lies beyond its length is not used,
    and may hold anything. The one result is like `q`. It has no gradient.
    """

    q: Expr  # (token, key head, query head of that, feature)
    keys: Expr  # (key head, page, feature, slot)
    values: Expr  # (key head, page, slot, feature)
    table: Expr  # (token, entry)
    lengths: Expr  # (token,)
    scale: float
    window: int  # A token sees only so many of its last keys, unless this is 0.
    softcap: float  # A score becomes softcap * tanh(score / softcap), unless this is 0.

    def infer(self) -> None:
        (tokens, heads, _, size), pages = self.q.shape, self.keys.shape[1]
        for operand, dtype, shape in (
            (self.keys, self.q.dtype, (heads, pages, size, PAGE_SIZE)),
            (self.values, self.q.dtype, (heads, pages, PAGE_SIZE, size)),
            (self.table, int32, (tokens, self.table.shape[-1])),
            (self.lengths, int32, (tokens,)),
        ):
            if (operand.dtype, operand.shape) != (dtype, shape):
                given = f"{operand.dtype.name} of {operand.shape}"
                raise ShapeError(f"paged attention takes {dtype.name} of {shape}, not {given}")
        self.gives([(self.q.dtype, self.q.shape)])
