"""Operators that draw numbers. Each has a key of its own, from `seeds.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from weftgrad.frontends.torch.operators.elementwise import operand
from weftgrad.frontends.torch.operators.table import F, Lowering, Type, UnsupportedError, lowers, to
from weftgrad.ir.dtype import float32, float64, int64, widened
from weftgrad.ir.index import Shape
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import to_int

DRAWS: set[Lowering] = set()


def draws(*names: str) -> Callable[[F], F]:
    def register(lowering: F) -> F:
        DRAWS.add(lowering)
        return lowers(*names)(lowering)

    return register


def _is_below(chance: Any, shape: Shape) -> Tensor:
    dtype = float64 if isinstance(chance, Tensor) and chance.dtype is float64 else float32
    return Tensor.rand(shape, dtype=dtype) < to(dtype, chance)


@draws("rand", "rand_like")
def rand(out: Type, _: Any) -> Tensor:
    return Tensor.rand(out.shape, dtype=out.dtype)


@draws("randn", "randn_like")
def randn(out: Type, _: Any) -> Tensor:
    return Tensor.randn(out.shape, dtype=out.dtype)


@draws("uniform")
def uniform(out: Type, _: Tensor, low: float, high: float) -> Tensor:
    return Tensor.uniform(out.shape, low=low, high=high, dtype=out.dtype)


@draws("normal")
def normal(out: Type, mean: Any, std: Any, _: Any = None) -> Any:
    std = operand(out.dtype, std)
    values = Tensor.randn(out.shape, dtype=std.dtype) * std + operand(out.dtype, mean)
    return values._refused_if(~(std >= 0), "normal expects std >= 0.0", RuntimeError)


@draws("normal_functional")
def normal_like(out: Type, _: Tensor, mean: float, std: float) -> Tensor:
    return Tensor.normal(out.shape, mean=mean, std=std, dtype=out.dtype)


@draws("exponential")
def exponential(out: Type, _: Tensor, rate: float) -> Tensor:
    """Never 0, since samplers divide by it."""
    dtype = widened(out.dtype)
    half_step = 2.0 ** -(dtype.mantissa + 2)
    return -(-Tensor.rand(out.shape, dtype=dtype).maximum(half_step)).log1p() / rate


@draws("geometric")
def geometric(out: Type, x: Tensor, chance: float) -> Tensor:
    return exponential(Type(float64, out.shape), x, -math.log1p(-chance)).ceil()


def _integers(out: Type, low: Any, high: Any) -> Any:
    if isinstance(low, int) and isinstance(high, int):
        return Tensor.randint(out.shape, low=low, high=high, dtype=int64)
    low, high = to(int64, low), to(int64, high)
    return Tensor.randint(out.shape, low=0, high=2**63, dtype=int64) % (high - low) + low


@draws("randint")
def randint(out: Type, *args: Any) -> Any:
    return _integers(out, *(0, *args)[-3:-1])


@draws("randint_like")
def randint_like(out: Type, _: Tensor, *bounds: Any) -> Any:
    return _integers(out, *(0, *bounds)[-2:])


@draws("randperm")
def randperm(out: Type, _: Any) -> Any:
    return _integers(out, int(int64.min), 2**63).argsort()


@draws("bernoulli")
def bernoulli(out: Type, x: Tensor, chance: Any = None) -> Tensor:
    drawn = _is_below(chance := x if chance is None else chance, out.shape)
    if isinstance(chance, float) and 0 <= chance <= 1:
        return drawn
    chance = to(float32, chance)
    is_bad = ~((chance >= 0) & (chance <= 1))
    return drawn._refused_if(is_bad, "bernoulli expects chances from 0 to 1", RuntimeError)


@draws("multinomial")
def multinomial(out: Type, weights: Tensor, count: Any, replacement: bool) -> Tensor:
    if not weights.dtype.is_float:
        raise UnsupportedError(f"of {weights.dtype}")
    return weights.multinomial(to_int(count), replacement)


@draws("rrelu_with_noise_functional")
def rrelu(outs: Any, x: Tensor, old: Tensor, low: float, high: float, training: bool) -> Any:
    if not training:
        return x.leaky_relu((low + high) / 2), old
    slopes = (x <= 0).where(uniform(outs[0], x, low, high), 1)
    return x * slopes, slopes


@draws("native_dropout")
def dropout(outs: list[Type], x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    kept = _is_below(1 - p, x._shape)
    return dropout_backward(outs[0], x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


@lowers("native_dropout_backward")
def dropout_backward(out: Type, g: Tensor, kept: Tensor, scale: float) -> Tensor:
    """A product, and no choice, since in torch a NaN that is dropped stays one."""
    return (g := operand(out.dtype, g)) * kept.where(to(g.dtype, scale), 0)
