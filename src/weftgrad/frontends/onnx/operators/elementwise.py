"""Arithmetic, comparisons, activations, casts and random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.table import Evaluation, along, choose, operator, wide
from weftgrad.frontends.onnx.values import Value, dtype_of, from_code, is_symbolic
from weftgrad.ir.dtype import FP8S, DType, float32, float64, fp8e4m3
from weftgrad.tensor import Tensor

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": Tensor.abs,
    "Acos": Tensor.acos,
    "Acosh": Tensor.acosh,
    "Asin": Tensor.asin,
    "Asinh": Tensor.asinh,
    "Atan": Tensor.atan,
    "Atanh": Tensor.atanh,
    "BitwiseNot": Tensor.bitwise_not,
    "Ceil": Tensor.ceil,
    "Cos": Tensor.cos,
    "Cosh": Tensor.cosh,
    "Erf": lambda x: x.erf().cast(x.dtype),
    "Exp": Tensor.exp,
    "Expm1": Tensor.expm1,
    "Floor": Tensor.floor,
    "HardSwish": Tensor.hardswish,
    "IsNaN": Tensor.isnan,
    "Log": Tensor.log,
    "Log1p": Tensor.log1p,
    "Mish": Tensor.mish,
    "Neg": Tensor.neg,
    "Not": Tensor.logical_not,
    "Reciprocal": Tensor.reciprocal,
    "Relu": Tensor.relu,
    "Round": Tensor.round,
    "Sigmoid": Tensor.sigmoid,
    "Sign": Tensor.sign,
    "Sin": Tensor.sin,
    "Sinh": Tensor.sinh,
    "Softplus": Tensor.softplus,
    "Softsign": Tensor.softsign,
    "Sqrt": Tensor.sqrt,
    "Tan": Tensor.tan,
    "Tanh": Tensor.tanh,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": Tensor.add,
    "And": Tensor.bitwise_and,
    "BitwiseAnd": Tensor.bitwise_and,
    "BitwiseOr": Tensor.bitwise_or,
    "BitwiseXor": Tensor.bitwise_xor,
    "Div": lambda a, b: a / b if a.dtype.is_float else a.idiv(b),
    "Equal": Tensor.eq,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Mul": Tensor.mul,
    "Or": Tensor.bitwise_or,
    "Sub": Tensor.sub,
    "Xor": Tensor.bitwise_xor,
}
_VARIADIC = {"Max": Tensor.maximum, "Min": Tensor.minimum, "Sum": Tensor.add}


@operator(*_UNARY)
def unary(x: Tensor, *, node: OnnxNode) -> Tensor:
    return _UNARY[node.operator](x)


@operator(*_BINARY)
def binary(
    a: Tensor, b: Tensor, *, node: OnnxNode, axis: int | None = None, broadcast: int = 0
) -> Tensor:
    return _BINARY[node.operator](a, _lined_up(b, a, axis if broadcast else None))


def _lined_up(b: Tensor, a: Tensor, axis: int | None) -> Tensor:
    """Before opset 7, a node could say at which axis of `a` those of `b` start."""
    return b if axis is None else b.reshape(*b.shape, *[1] * (a.ndim - axis % a.ndim - b.ndim))


@operator(*_VARIADIC)
def variadic(*inputs: Tensor, node: OnnxNode) -> Tensor:
    return functools.reduce(_VARIADIC[node.operator], inputs)


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return (functools.reduce(Tensor.add, map(wide, inputs)) / len(inputs)).cast(inputs[0].dtype)


@operator("Pow")
def power(
    x: Tensor, y: Value, *, run: Evaluation, axis: int | None = None, broadcast: int = 0
) -> Tensor:
    if x.dtype.is_float and isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim:
        return x.pow(y.item())  # A known exponent, such as 2, needs no logarithm.
    exponent = _lined_up(run.tensor(y), x, axis if broadcast else None)
    base = x.cast(float64) if x.dtype.is_int and exponent.dtype.is_float else x
    return wide(base).pow(exponent).cast(x.dtype)


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if fmod:
        return a.fmod(b)
    return a.mod(b).copysign(b) if a.dtype.is_float else a.mod(b)  # A zero has that sign too.


@operator("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return choose("direction", direction, {"LEFT": x.lshift, "RIGHT": x.rshift})(y)


@operator("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return condition.where(x, y)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf(bool(detect_positive), bool(detect_negative))


# ---- Activations ----


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.celu(alpha)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x.elu(alpha)


@operator("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.05070098735548
) -> Tensor:
    return x.selu(alpha, gamma)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x.gelu(approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return x.hardsigmoid(alpha, beta)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return x.leaky_relu(alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor, *, node: OnnxNode) -> Tensor:
    if node.version < 7 and slope.ndim == 1 and x.ndim > 1:  # Then it had one for each channel.
        slope = along(slope, 1, x.ndim)
    return (x < 0).where(x * slope, x)


# ---- Casts ----


def converted(x: Tensor, dtype: DType, saturate: int) -> Tensor:
    """A cast with ONNX's two rules for what overflows an 8-bit float."""
    if dtype not in FP8S:
        return x.cast(dtype)
    x = x.cast(float32)
    if saturate:
        return x.clip(-dtype.largest, dtype.largest).cast(dtype)
    if dtype is fp8e4m3:  # Our own cast saturates. Up to 464, a number rounds to the largest.
        x = (x.abs() > 464).where(math.nan, x)
    return x.cast(dtype)


@operator("Cast")
def cast(
    x: Tensor, *, node: OnnxNode, to: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    """`round_mode` concerns only float8e8m0, which is refused at load time."""
    if node.sub_byte_output:
        return node.sub_byte_output.cast(x)
    return converted(x, from_code(to), saturate)


@operator("CastLike")
def cast_like(
    x: Value,
    like: Value,
    *,
    run: Evaluation,
    node: OnnxNode,
    saturate: int = 1,
    round_mode: str = "up",
) -> Value:
    if node.sub_byte_output:
        return node.sub_byte_output.cast(run.tensor(x))
    if isinstance(x, np.ndarray) and not is_symbolic(x) and dtype_of(like).fmt:
        with np.errstate(all="ignore"):
            return x.astype(dtype_of(like).name)
    return converted(run.tensor(x), dtype_of(like), saturate)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.bitcast(from_code(to))


# ---- Random numbers. They follow `Tensor.manual_seed`, and not a node's own seed. ----


@operator("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random(
    like: Tensor | None = None,
    *,
    run: Evaluation,
    node: OnnxNode,
    shape: Sequence[int] = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float = 0.0,
) -> Tensor:
    shape, usual = (shape, float32) if like is None else (like.shape, like.dtype)
    options: dict[str, Any] = {"dtype": from_code(dtype) if dtype else usual, "device": run.device}
    if "Normal" in node.operator:
        return Tensor.normal(*shape, mean=mean, std=scale, **options)
    return Tensor.uniform(*shape, low=low, high=high, **options)


@operator("Bernoulli")
def bernoulli(chance: Tensor, *, dtype: int = 0, seed: float = 0.0) -> Tensor:
    drawn = wide(chance).rand_like() < chance
    return drawn.cast(from_code(dtype) if dtype else chance.dtype)


@operator("Dropout")
def dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0, is_test: int = 1
) -> tuple[Tensor, Tensor]:
    if not training_mode or ratio == 0:
        return x, x.full_like(True, dtype="bool")
    kept = x.rand_like(dtype=float32) >= ratio
    return kept.where(x / (1 - ratio), 0), kept
