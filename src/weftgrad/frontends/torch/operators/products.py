"""Matrix products and convolutions, which reach the compiler whole, as contractions."""

from __future__ import annotations

import math
import string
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


@lowers("_trilinear")
def trilinear(out: Type, *args: Any) -> Tensor:
    """Three tensors, the axes that each lacks, and those to sum over: for `bilinear`."""
    tensors, lacking, summed = args[:3], args[3:6], args[6]
    letters = string.ascii_letters[: tensors[0].ndim + len(lacking[0])]
    words = [
        "".join(x for i, x in enumerate(letters) if i not in own) for own in (*lacking, summed)
    ]
    return Tensor.einsum(f"{','.join(words[:3])}->{words[3]}", *tensors)


@lowers("_cdist_forward")
def distances(out: Type, a: Tensor, b: Tensor, p: float, _: Any) -> Tensor:
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p, -1)


@lowers("_cdist_backward")
def distances_backward(out: Type, g: Tensor, a: Tensor, b: Tensor, p: float, y: Tensor) -> Tensor:
    gaps, y = a.unsqueeze(-2) - b.unsqueeze(-3), y.unsqueeze(-1)
    if p in (0, 1, math.inf):
        slopes = gaps.sign() * (gaps.abs().eq(y) if p == math.inf else p)
    else:
        slopes = gaps.eq(0).where(0, gaps.sign() * (gaps.abs() / y) ** (p - 1))
    total = (g.unsqueeze(-1) * slopes).sum(-2)
    return total.sum(range(total.ndim - len(out.shape)))


# transformers has an operator of its own for its experts, since torch's traces only in bfloat16.
@lowers("_grouped_mm", "transformers.grouped_mm_fallback")
def grouped_product(out: Type, a: Tensor, b: Tensor, ends: Any, bias: Any = None) -> Tensor:
    return a.grouped_mm(b, offs=ends, bias=bias, out_dtype=out.dtype)


@lowers("transformers.grouped_mm_fallback_backward")
def grouped_product_backward(outs: Any, a: Tensor, b: Tensor, ends: Tensor, g: Tensor) -> Any:
    return vjp(lambda a, b: a.grouped_mm(b, offs=ends), [a, b], g)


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
    groups = to_int(groups)
    if transposed:
        return x.conv_transpose2d(weight, bias, groups, stride, dilation, padding, extra)
    return x.conv2d(weight, bias, groups, stride, dilation, padding)


@lowers("convolution_backward")
def convolution_backward(
    outs: list[Type | None], g: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any
) -> list[Any]:
    gradients = vjp(lambda x, w: convolution(None, x, w, None, *options[:-1]), [x, weight], g)
    return [*gradients, g.sum([0, *range(2, g.ndim)])]
