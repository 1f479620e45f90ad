"""Mathematical functions and activations, element by element.

Integers become floats first. A narrow float is computed in float32 and rounded once.
"""

from __future__ import annotations

import math
from typing import Self

from weftgrad.graph.primitives import Detach
from weftgrad.ir.dtype import bool_
from weftgrad.ir.expr import Op
from weftgrad.tensor.elementwise import Elementwise
from weftgrad.tensor.record import Record, apply


class Functions(Elementwise):
    def _function(self, op: Op) -> Self:
        return self._float(lambda x: x.unary(op))

    def reciprocal(self) -> Self:
        return self._float(lambda x: x.like(1) / x)

    def sqrt(self) -> Self:
        return self._function(Op.SQRT)

    def rsqrt(self) -> Self:
        return self._float(lambda x: x.like(1) / x.unary(Op.SQRT))

    def exp(self) -> Self:
        return self._function(Op.EXP)

    def exp2(self) -> Self:
        return self._function(Op.EXP2)

    def log(self) -> Self:
        return self._function(Op.LOG)

    def log2(self) -> Self:
        return self._float(lambda x: _log_to_base(x, 2))

    def log10(self) -> Self:
        return self._float(lambda x: _log_to_base(x, 10))

    def sin(self) -> Self:
        return self._function(Op.SIN)

    def cos(self) -> Self:
        return self._function(Op.COS)

    def tan(self) -> Self:
        return self._float(lambda x: x.unary(Op.SIN) / x.unary(Op.COS))

    def tanh(self) -> Self:
        return self._function(Op.TANH)

    def erf(self) -> Self:
        return self._function(Op.ERF)

    def sigmoid(self) -> Self:
        return self._function(Op.SIGMOID)

    def relu(self) -> Self:
        return self.clone() if self.dtype is bool_ else self._unary(Op.RELU)

    def leaky_relu(self, neg_slope: float = 0.01) -> Self:
        return self._float(lambda x: (x > 0).where(x, x * neg_slope))

    def silu(self) -> Self:
        return self._float(lambda x: x * x.unary(Op.SIGMOID))

    swish = silu

    def quick_gelu(self) -> Self:
        return self._float(lambda x: x * (x * 1.702).unary(Op.SIGMOID))

    def gelu(self, approximate: str = "tanh") -> Self:
        """With "none", the exact form that torch uses by default."""
        if approximate == "none":
            return self._float(lambda x: x * 0.5 * ((x * math.sqrt(0.5)).unary(Op.ERF) + 1))
        if approximate != "tanh":
            raise ValueError(f"gelu's approximate is 'tanh' or 'none', not {approximate!r}")
        scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper.
        return self._float(
            lambda x: x * (x * (x * x * (0.044715 * scale) + scale)).unary(Op.SIGMOID)
        )


def _log_to_base(x: Record, base: int) -> Record:
    """Exact at whole powers of the base, which `floor(log2(x))` relies on."""
    result = x.unary(Op.LOG) / math.log(base)
    whole = result.unary(Op.ROUND)
    power = whole.unary(Op.EXP2) if base == 2 else x.like(base).binary(Op.POW, whole)
    correction = apply(Detach, [whole - result])
    return result + (power.eq(x) & (whole.unary(Op.ABS) < math.inf)).where(correction, 0)
