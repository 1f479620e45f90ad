"""Fused attention: softmax(scale * q @ k.T + bias) @ v, without ever storing the scores.

Each result of the forward or the backward pass is a node of its own, so one that nobody needs is
simply absent. Fusion puts those with the same operands into one kernel. `lazy/attention.py` has
their definitions in simple operations.
"""

from __future__ import annotations

from weftgrad.errors import ShapeError
from weftgrad.ir.attention import OPERANDS, Part, shape_of
from weftgrad.ir.dtype import widened
from weftgrad.ir.expr import Expr
from weftgrad.ir.index import Shape
from weftgrad.ir.node import ir_node


@ir_node
class Attention(Expr):
    """`operands` are the first four of OPERANDS, or all of them for a gradient."""

    operands: tuple[Expr, ...]
    part: Part
    scale: float
    causal: bool  # Query i sees the keys up to i.

    def infer(self) -> None:
        q, (batch, sizes) = self.operands[0], self.extents
        for operand, letters in zip(self.operands, OPERANDS.values(), strict=False):
            if operand.shape not in ((), expected := shape_of(letters, batch, sizes)):
                raise ShapeError(f"an operand of attention is {operand.shape}, not {expected}")
        dtype = widened(q.dtype) if self.part in (Part.ROW_MAX, Part.ROW_SUM) else q.dtype
        self.derive(dtype=dtype, shape=shape_of(self.part.letters, batch, sizes))

    @property
    def extents(self) -> tuple[Shape, Shape]:
        """Those of the batch axes, and of the five in LETTERS."""
        q, k, v = self.operands[:3]
        return q.shape[:-3], (*q.shape[-3:-1], k.shape[-2], q.shape[-1], v.shape[-1])
