"""Mathematical functions and activations, element by element.

Integers become floats first. A narrow float is computed in float32 and rounded once.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import bool_
from weftgrad.ir.expr import Op
from weftgrad.lazy.record import Operand, Record
from weftgrad.tensor.arguments import Other
from weftgrad.tensor.shortcuts import inline_cached

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class FunctionMixin:
    def _function(self: Tensor, op: Op) -> Tensor:
        return self._float(lambda x: x.unary(op))

    @inline_cached
    def reciprocal(self: Tensor) -> Tensor:
        return self._float(lambda x: x.like(1) / x)

    @inline_cached
    def sqrt(self: Tensor) -> Tensor:
        return self._function(Op.SQRT)

    @inline_cached
    def rsqrt(self: Tensor) -> Tensor:
        return self._float(lambda x: x.like(1) / x.unary(Op.SQRT))

    @inline_cached
    def exp(self: Tensor) -> Tensor:
        return self._function(Op.EXP)

    def exp2(self: Tensor) -> Tensor:
        return self._function(Op.EXP2)

    def expm1(self: Tensor) -> Tensor:
        """exp(x) - 1, accurate near 0."""
        return self._function(Op.EXPM1)

    @inline_cached
    def log(self: Tensor) -> Tensor:
        return self._function(Op.LOG)

    def log2(self: Tensor) -> Tensor:
        return self._function(Op.LOG2)

    def log10(self: Tensor) -> Tensor:
        return self._function(Op.LOG10)

    def log1p(self: Tensor) -> Tensor:
        """log(1 + x), accurate near 0."""
        return self._function(Op.LOG1P)

    def logaddexp(self: Tensor, other: Other) -> Tensor:
        """log(exp(self) + exp(other)), without overflow."""
        return self._float(lambda a, b: a.binary(Op.LOGADDEXP, b), other)

    @inline_cached
    def sin(self: Tensor) -> Tensor:
        return self._function(Op.SIN)

    @inline_cached
    def cos(self: Tensor) -> Tensor:
        return self._function(Op.COS)

    def tan(self: Tensor) -> Tensor:
        return self._float(lambda x: x.unary(Op.SIN) / x.unary(Op.COS))

    def asin(self: Tensor) -> Tensor:
        return self._function(Op.ASIN)

    def acos(self: Tensor) -> Tensor:
        return self._function(Op.ACOS)

    def atan(self: Tensor) -> Tensor:
        return self._function(Op.ATAN)

    def atan2(self: Tensor, other: Other) -> Tensor:
        """The angle of the point (x, y) = (other, self), from -pi to pi."""
        return self._float(lambda y, x: y.binary(Op.ATAN2, x), other)

    def hypot(self: Tensor, other: Other) -> Tensor:
        """sqrt(self**2 + other**2), without overflow."""
        return self._float(lambda a, b: a.binary(Op.HYPOT, b), other)

    def sinh(self: Tensor) -> Tensor:
        return self._function(Op.SINH)

    def cosh(self: Tensor) -> Tensor:
        return self._function(Op.COSH)

    @inline_cached
    def tanh(self: Tensor) -> Tensor:
        return self._function(Op.TANH)

    def asinh(self: Tensor) -> Tensor:
        return self._function(Op.ASINH)

    def acosh(self: Tensor) -> Tensor:
        return self._function(Op.ACOSH)

    def atanh(self: Tensor) -> Tensor:
        return self._function(Op.ATANH)

    def erf(self: Tensor) -> Tensor:
        return self._function(Op.ERF)

    def erfinv(self: Tensor) -> Tensor:
        return self._function(Op.ERFINV)

    def lgamma(self: Tensor) -> Tensor:
        """log(|gamma(x)|)."""
        return self._function(Op.LGAMMA)

    def digamma(self: Tensor) -> Tensor:
        """The derivative of `lgamma`."""
        return self._function(Op.DIGAMMA)

    # ---- Activations ----

    @inline_cached
    def relu(self: Tensor) -> Tensor:
        return self.clone() if self.dtype is bool_ else self._unary(Op.RELU)

    def leaky_relu(self: Tensor, neg_slope: Other = 0.01) -> Tensor:
        """x where it is positive, and `neg_slope` * x elsewhere."""
        return self._float(lambda x, slope: (x > 0).where(x, x * slope), neg_slope)

    def hardtanh(self: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
        """Like `clamp`, but an element that equals a bound gets no gradient."""
        if min_val > max_val:
            raise ValueError(f"hardtanh needs min_val <= max_val, not {min_val} and {max_val}")
        inside = (self > min_val) & (self < max_val)
        return inside.where(self, self.detach().clamp(min_val, max_val))

    def relu6(self: Tensor) -> Tensor:
        return self.hardtanh(0, 6)

    def hardsigmoid(self: Tensor, alpha: float = 1 / 6, beta: float = 0.5) -> Tensor:
        """`alpha` * x + `beta`, held between 0 and 1."""
        return self._float(lambda x: _saturate(x * alpha + beta))

    def hardswish(self: Tensor) -> Tensor:
        """x * hardsigmoid(x)."""
        return self._float(lambda x: x * _saturate((x + 3) / 6))

    def elu(self: Tensor, alpha: Other = 1.0) -> Tensor:
        """x where it is positive, and `alpha` * (exp(x) - 1) elsewhere."""
        return self._float(_exponential_linear, alpha)

    def celu(self: Tensor, alpha: Other = 1.0) -> Tensor:
        """x where it is positive, and `alpha` * (exp(x / `alpha`) - 1) elsewhere."""
        if isinstance(alpha, int | float) and alpha == 0:
            raise ShapeError(f"celu divides by alpha, which cannot be {alpha}")
        return self._float(lambda x, a: _exponential_linear(x, a, width=a), alpha)

    def selu(self: Tensor, alpha: Other = 1.67326, gamma: Other = 1.0507) -> Tensor:
        """`gamma` * elu(x, `alpha`)."""
        return self._float(lambda x, a, scale: _exponential_linear(x, a) * scale, alpha, gamma)

    @inline_cached
    def sigmoid(self: Tensor) -> Tensor:
        return self._function(Op.SIGMOID)

    def logsigmoid(self: Tensor) -> Tensor:
        return self._float(lambda x: 0 - _softplus(-x))

    def softplus(self: Tensor, beta: float = 1.0) -> Tensor:
        """log(1 + exp(`beta` * x)) / `beta`."""

        def build(x: Record) -> Record:
            scaled = x * beta  # It may overflow, but long before that the result is x.
            return (scaled > 40).where(x, _softplus(scaled) / beta)

        return self._float(_softplus if beta == 1 else build)

    def softsign(self: Tensor) -> Tensor:
        """x / (1 + |x|)."""
        return self._float(lambda x: x / (x.unary(Op.ABS) + 1))

    def mish(self: Tensor) -> Tensor:
        """x * tanh(softplus(x))."""
        return self._float(lambda x: x * _softplus(x).unary(Op.TANH))

    @inline_cached
    def silu(self: Tensor) -> Tensor:
        """x * sigmoid(x)."""
        return self._float(lambda x: x * x.unary(Op.SIGMOID))

    swish = silu

    def quick_gelu(self: Tensor) -> Tensor:
        """x * sigmoid(1.702 * x)."""
        return self._float(lambda x: x * (x * 1.702).unary(Op.SIGMOID))

    @inline_cached
    def gelu(self: Tensor, approximate: str = "tanh") -> Tensor:
        """With "none", the exact form that torch uses by default."""
        if approximate not in ("tanh", "none"):
            raise ShapeError(f"gelu's approximate is 'tanh' or 'none', not {approximate!r}")
        return self._float(_tanh_gelu if approximate == "tanh" else _exact_gelu)


def _saturate(x: Record) -> Record:
    return (x <= 0).where(0, (x >= 1).where(1, x))


def _softplus(x: Record) -> Record:
    return x.binary(Op.LOGADDEXP, 0)


def _exponential_linear(x: Record, alpha: Record, width: Operand = 1) -> Record:
    # An exponential that overflowed in the branch not taken would make the gradient 0 * inf.
    negative = (x > 0).where(0, x)
    return (x > 0).where(x, (negative / width).unary(Op.EXPM1) * alpha)


def _exact_gelu(x: Record) -> Record:
    return x * x.unary(Op.NORMAL_CDF)


def _tanh_gelu(x: Record) -> Record:
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper.
    return x * (x * (x * x * (0.044715 * scale) + scale)).unary(Op.SIGMOID)
