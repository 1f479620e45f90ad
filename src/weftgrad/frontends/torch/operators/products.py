"""Matrix products and convolutions, which reach the compiler whole, as contractions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weftgrad.frontends.torch.operators.table import Type, lowers, scaled, to, vjp, wide
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import to_int

Ints = Sequence[int]


@lowers("mm", "bmm", "mv", "dot", "_int_mm")
def product(out: Type, a: Tensor, b: Tensor) -> Tensor:
    return a.dot(b, None if a.dtype is out.dtype else out.dtype)


@lowers("addmm", "baddbmm", "addmv", "addbmm")
def added_product(out: Type, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    """As in BLAS, the sum is rounded once, and a `beta` of 0 ignores even NaNs."""
    total = wide(to(out.dtype, a)).dot(wide(to(out.dtype, b)))
    total = scaled(total.sum(0) if total.ndim > len(out.shape) else total, alpha)
    if not isinstance(beta, Tensor) and beta == 0:
        return total
    return total + scaled(to(total.dtype, bias), beta)


@lowers("_grouped_mm")
def grouped_product(out: Type, a: Tensor, b: Tensor, ends: Any, bias: Any) -> Tensor:
    return a.grouped_mm(b, offs=ends, bias=bias, out_dtype=out.dtype)


@lowers("convolution")
def convolution(
    out: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    extra: Ints,
    groups: int,
) -> Tensor:
    stride, padding, dilation, extra = (
        [*map(to_int, each)] * (x.ndim - 2 if len(each) == 1 else 1)
        for each in (stride, padding, dilation, extra)
    )
    if transposed:
        return x.conv_transpose2d(weight, bias, groups, stride, dilation, padding, extra)
    return x.conv2d(weight, bias, groups, stride, dilation, padding)


@lowers("convolution_backward")
def convolution_backward(
    outs: list[Type | None], g: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any
) -> list[Any]:
    gradients = vjp(lambda x, w: convolution(None, x, w, None, *options[:-1]), [x, weight], g)
    return [*gradients, g.sum([0, *range(2, g.ndim)])]
