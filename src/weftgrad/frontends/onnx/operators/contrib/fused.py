"""Activations, products and convolutions that onnxruntime has fused. The compiler does so again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from weftgrad.errors import FormatError, ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.layers import gemm, matmul
from weftgrad.frontends.onnx.operators.table import choose, contrib, moved
from weftgrad.frontends.onnx.operators.windows import WINDOW_ATTRIBUTES, conv
from weftgrad.tensor import Tensor

# Each with the number of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "": (lambda x: x, 0),
    "Clip": (Tensor.clip, 2),
    "Elu": (Tensor.elu, 1),
    "HardSigmoid": (Tensor.hardsigmoid, 2),
    "HardSwish": (Tensor.hardswish, 0),
    "LeakyRelu": (Tensor.leaky_relu, 1),
    "ParametricSoftplus": (lambda x, alpha, beta: (x * beta).softplus() * alpha, 2),
    "Relu": (Tensor.relu, 0),
    "ScaledTanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, 2),
    "Selu": (Tensor.selu, 2),
    "Sigmoid": (Tensor.sigmoid, 0),
    "Softplus": (Tensor.softplus, 0),
    "Softsign": (Tensor.softsign, 0),
    "Tanh": (Tensor.tanh, 0),
    "ThresholdedRelu": (lambda x, alpha: (x > alpha).where(x, 0), 1),
}


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    function, count = choose("the activation", name, _ACTIVATIONS)
    if len(parameters) != count:
        raise FormatError(f"the activation {name} takes {count} parameters, not {len(parameters)}")
    return function(x, *parameters)


@contrib("Gelu")
def gelu(x: Tensor) -> Tensor:
    return x.gelu("none")


@contrib("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).gelu("none")


@contrib("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return (x if bias is None else x + bias).gelu("tanh")


@contrib("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x.silu() if alpha == 1 else x * (x * alpha).sigmoid()


@contrib("FusedMatMul", factors=2)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    transBatchA: int = 0,  # noqa: N803
    transBatchB: int = 0,  # noqa: N803
) -> Tensor:
    """With `transBatch`, an operand's rows are its first axis, before those of the batch."""
    if (transBatchA or transBatchB) and not 3 <= a.ndim == b.ndim:
        raise ShapeError(f"transBatch needs one rank of 3 or more, not {a.shape} and {b.shape}")

    def arranged(x: Tensor, has_rows_first: int, is_transposed: int) -> Tensor:
        x = moved(x, 0, -2) if has_rows_first else x
        return x.transpose(-1, -2) if is_transposed and x.ndim > 1 else x

    y = matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@contrib("FusedGemm", factors=2)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    parameters = activation_alpha, activation_beta, activation_gamma
    return _activated(y, activation, [x for x in parameters if x is not None])


@contrib("FusedConv", reads=WINDOW_ATTRIBUTES, factors=2)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    node: OnnxNode,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    y = conv(x, w, bias, node=node, group=group)
    return _activated(y if residual is None else y + residual, activation, activation_params)
