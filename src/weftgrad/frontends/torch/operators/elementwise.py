"""Operators that work element by element, with torch's promotion."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from weftgrad.frontends.torch.operators.table import Type, UnsupportedError, lowers, scaled, to
from weftgrad.frontends.torch.tensors import DTYPES
from weftgrad.ir.dtype import SIGNED, DType, bool_, int64, widened
from weftgrad.ir.expr import Op
from weftgrad.tensor import Tensor

_TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def operand(dtype: DType, x: Any) -> Tensor:
    """Promoted to `dtype`, and widened. As in torch, a scalar is not rounded on the way."""
    is_array = isinstance(x, Tensor) and (x.ndim or not x.dtype.is_inexact)
    return to(widened(dtype), to(dtype, x) if is_array else x)


def pointwise(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A lowering for a function of operands that are promoted to the result's dtype."""

    def lowering(out: Type, *args: Any, **kwargs: Any) -> Tensor:
        return function(*(x if x is None else operand(out.dtype, x) for x in args), **kwargs)

    return lowering


def lowers_pointwise(*names: str) -> Callable[[Callable[..., Tensor]], Any]:
    return lambda function: lowers(*names)(pointwise(function))


def common_type(*operands: Any) -> DType:
    def example(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x if isinstance(x, bool | float | complex) else 0
        return torch.empty((1,) * min(x.ndim, 1), dtype=_TORCH_DTYPES[x.dtype], device="meta")

    with torch.utils._python_dispatch._disable_current_modes():
        dtype: DType = DTYPES[torch.result_type(*map(example, operands))]
    return dtype


# ---- What Tensor has under the same name ----

_SAME = """
    acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    copysign cos cosh digamma erf erfinv exp exp2 expm1 floor hardsigmoid hardswish hypot leaky_relu
    lerp lgamma log log10 log1p log2 logaddexp maximum minimum mish mul neg reciprocal relu rsqrt
    sgn sigmoid sign silu sin sinh sqrt tan tanh trunc
"""
_RENAMED = {"bitwise_left_shift": "lshift", "bitwise_right_shift": "rshift", "hardtanh": "clamp"}
_RENAMED |= {"__lshift__": "lshift", "__rshift__": "rshift", "clamp_min": "maximum"}
_RENAMED |= {"clamp_max": "minimum", "clamp": "clamp", "_conj": "conj", "_conj_physical": "conj"}
_RENAMED |= {"_neg_view": "neg", "round.default": "round", "_foreach_round": "round"}
for _name, _method in ({name: name for name in _SAME.split()} | _RENAMED).items():
    lowers_pointwise(_name)(getattr(Tensor, _method))


def _method_on_own_dtype(method: Callable[..., Tensor], out: Type, *args: Any) -> Tensor:
    if len({x.dtype for x in args}) > 1:
        raise UnsupportedError("of two dtypes")
    return method(*args)


_OF_OWN_DTYPE = "abs angle complex isinf isnan polar view_as_complex view_as_real"
for _name in _OF_OWN_DTYPE.split():
    lowers(_name)(functools.partial(_method_on_own_dtype, getattr(Tensor, _name)))

# ---- Comparisons and logic ----


def _compare(test: Callable[..., Tensor], out: Type, a: Tensor, b: Any) -> Tensor:
    dtype = a.dtype if isinstance(b, Tensor) and a.dtype is b.dtype else common_type(a, b)
    return test(to(dtype, a), to(dtype, b))


def _logical(combine: Callable[..., Tensor], out: Type, *args: Tensor) -> Tensor:
    return combine(*(to(bool_, x) for x in args))


for _name in ("lt", "le", "gt", "ge"):
    lowers(_name)(functools.partial(_compare, getattr(operator, _name)))
for _name in ("eq", "ne"):
    lowers(_name)(functools.partial(_compare, getattr(Tensor, _name)))
for _name in ("and", "or", "xor", "not"):
    lowers(f"logical_{_name}")(functools.partial(_logical, getattr(Tensor, f"bitwise_{_name}")))


@lowers("where")
def where(out: Type, condition: Tensor, a: Any, b: Any) -> Tensor:
    return condition.where(to(out.dtype, a), to(out.dtype, b))


@lowers("masked_fill")
def masked_fill(out: Type, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(out, mask, value, x)


@lowers("signbit")
def signbit(out: Type, x: Tensor) -> Tensor:
    return (x.bitcast(SIGNED[x.dtype.bitsize]) if x.dtype.is_float else to(int64, x)) < 0


# ---- Arithmetic ----


def _linear(
    combine: Callable[..., Tensor], swaps: bool, out: Type, a: Any, b: Any, alpha: Any = 1
) -> Tensor:
    a, b = (operand(out.dtype, x) for x in ((b, a) if swaps else (a, b)))
    return combine(a, scaled(b, alpha))


lowers("add")(functools.partial(_linear, operator.add, False))
lowers("sub")(functools.partial(_linear, operator.sub, False))
lowers("rsub")(functools.partial(_linear, operator.sub, True))


@lowers_pointwise("prims.fma")
def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return a * b + c


@lowers("addcmul")
def addcmul(out: Type, x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    x, a, b = (operand(out.dtype, each) for each in (x, a, b))
    return x + scaled(a, value) * b


@lowers("addcdiv")
def addcdiv(out: Type, x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
    x, a, b = (operand(out.dtype, each) for each in (x, a, b))
    return x + scaled(a, value) / b


def _divide(method: Callable[..., Tensor], out: Type, a: Any, b: Any, **options: Any) -> Tensor:
    divisor = operand(out.dtype, b)
    result = method(operand(out.dtype, a), divisor, **options)
    if out.dtype.is_inexact or (isinstance(b, int) and out.dtype.convert(b)):
        return result
    return result._refused_if(divisor.eq(0), "ZeroDivisionError", RuntimeError)


lowers("div")(functools.partial(_divide, Tensor.div))
lowers("floor_divide")(functools.partial(_divide, operator.floordiv))
lowers("remainder")(functools.partial(_divide, Tensor.mod))
lowers("fmod")(functools.partial(_divide, Tensor.fmod))


@lowers("pow")
def power(out: Type, base: Any, exponent: Any) -> Tensor:
    is_number = isinstance(exponent, int | float)
    return operand(out.dtype, base).pow(exponent if is_number else operand(out.dtype, exponent))


@lowers_pointwise("round.decimals")
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@lowers_pointwise("fmax")
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return (b.isnan() | (a > b)).where(a, b)


@lowers_pointwise("fmin")
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return (b.isnan() | (a < b)).where(a, b)


@lowers("nextafter")
def nextafter(out: Type, a: Tensor, b: Tensor) -> Tensor:
    a, b = to(out.dtype, a), to(out.dtype, b)
    bits = a.bitcast(signed := SIGNED[out.dtype.bitsize])
    least = (b < 0).where(to(signed, signed.min + 1), to(signed, 1))
    step = a.eq(0).where(least, (a < b).eq(a > 0).where(bits + 1, bits - 1)).bitcast(out.dtype)
    return (a.isnan() | b.isnan()).where(math.nan, a.eq(b).where(b, step))


# ---- Activations, and their gradients ----

lowers_pointwise("gelu")(Tensor.gelu)


@lowers_pointwise("elu")
def elu(x: Tensor, alpha: Tensor, scale: Tensor, input_scale: Tensor) -> Tensor:
    return (x > 0).where(x * scale, (x * input_scale).expm1() * (alpha * scale))


@lowers_pointwise("gelu_backward")
def gelu_backward(g: Tensor, x: Tensor, approximate: str) -> Any:
    if approximate == "none":
        density = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
        return g * (x._function(Op.NORMAL_CDF) + x * density)
    scale, square = 2 * math.sqrt(2 / math.pi), x * x
    gate = (x * (square * (0.044715 * scale) + scale)).sigmoid()
    return g * (gate + x * gate * (1 - gate) * (square * (3 * 0.044715 * scale) + scale))


@lowers_pointwise("silu_backward")
def silu_backward(g: Tensor, x: Tensor) -> Any:
    gate = x.sigmoid()
    return g * gate * (1 + x * (1 - gate))


@lowers_pointwise("sigmoid_backward")
def sigmoid_backward(g: Tensor, y: Tensor) -> Any:
    return g * ((1 - y) * y).conj()


@lowers_pointwise("tanh_backward")
def tanh_backward(g: Tensor, y: Tensor) -> Any:
    return g * (1 - y * y).conj()


@lowers_pointwise("threshold_backward")
def threshold_backward(g: Tensor, x: Tensor, threshold: Tensor) -> Tensor:
    return (x <= threshold).where(0, g)


@lowers_pointwise("hardtanh_backward")
def hardtanh_backward(g: Tensor, x: Tensor, least: Tensor, most: Tensor) -> Tensor:
    return ((x <= least) | (x >= most)).where(0, g)


@lowers_pointwise("hardsigmoid_backward")
def hardsigmoid_backward(g: Tensor, x: Tensor) -> Tensor:
    return ((x > -3) & (x < 3)).where(g * (1 / 6), 0)


@lowers_pointwise("hardswish_backward")
def hardswish_backward(g: Tensor, x: Tensor) -> Tensor:
    return (x <= -3).where(0, (x < 3).where(g * (x / 3 + 0.5), g))


@lowers_pointwise("hardshrink_backward", "softshrink_backward")
def shrink_backward(g: Tensor, x: Tensor, width: Tensor) -> Tensor:
    return (x.abs() <= width).where(0, g)
