"""Operators on bytes. Products are summed in int32, and the rest is computed on real values."""

from __future__ import annotations

from dataclasses import replace

from weftgrad.errors import FormatError, ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.quantization import (
    centred,
    matmul_integer,
    quantize_dynamically,
    quantized_conv,
    spread,
    to_codes,
)
from weftgrad.frontends.onnx.operators.recurrent import recurrent
from weftgrad.frontends.onnx.operators.table import axis_of, contrib, moved, wide
from weftgrad.frontends.onnx.operators.windows import WINDOW_ATTRIBUTES, average_pool
from weftgrad.ir.dtype import DType
from weftgrad.tensor import Tensor


def _scalar(parameter: Tensor) -> Tensor:
    if parameter.numel() != 1:
        raise ShapeError(f"a scale or zero point must be one number here, not {parameter.shape}")
    return parameter.reshape(())


def _real(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return centred(codes, None if zero is None else _scalar(zero), 0) * _scalar(scale)


def _codes(y: Tensor, scale: Tensor, zero: Tensor | None, usual: DType) -> Tensor:
    if zero is None:
        return to_codes(y / _scalar(scale), None, usual)
    return to_codes(y / _scalar(scale), _scalar(zero), zero.dtype)


# ---- Products ----


@contrib("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    # A vector of scales is for the columns even as `a_scale`: the optimiser may swap the two.
    y = matmul_integer(a, b, a_zero, b_zero) * (wide(a_scale) * wide(b_scale))
    return (y if bias is None else y + bias).cast(a_scale.dtype)


@contrib("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = quantize_dynamically(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@contrib("QGemm")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,  # noqa: N803
    transB: int = 0,  # noqa: N803
) -> Tensor:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, _scalar(a_zero), b_zero)
    sums = sums if c is None else sums + c
    factor = _scalar(a_scale) * alpha * spread(b_scale, sums, -1)
    if y_scale is None and y_zero is None:
        return sums * factor
    if y_scale is None or y_zero is None:
        raise ShapeError("it needs both y_scale and y_zero_point, or neither")
    return to_codes(sums * (factor / _scalar(y_scale)), _scalar(y_zero), y_zero.dtype)


@contrib("QLinearConv", reads=WINDOW_ATTRIBUTES)
def quantized_conv_in_any_layout(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    node: OnnxNode,
    group: int = 1,
    channels_last: int = 0,
) -> Tensor:
    x = moved(x, -1, 1) if channels_last else x
    y = quantized_conv(
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias, node=node, group=group
    )
    return moved(y, 1, -1) if channels_last else y


@contrib(
    "DynamicQuantizeLSTM",
    reads=("activations", "activation_alpha", "activation_beta", "clip", "input_forget"),
)
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    node: OnnxNode,
    direction: str = "forward",
    hidden_size: int | None = None,
) -> tuple[Tensor, ...]:
    """The weights are LSTM's transposed, with a scale for each direction or each of its columns."""

    def by_gate(parameter: Tensor) -> Tensor:
        return parameter.reshape(len(r), -1).expand(len(r), r.shape[2])

    w, own = (
        centred(codes.transpose(1, 2), by_gate(zero).unsqueeze(2), 1)
        for codes, zero in ((w, w_zero), (r, r_zero))
    )
    return recurrent(
        *(x, w, own, bias, lengths, initial_h, initial_c, peepholes),
        node=replace(node, operator="LSTM"),
        direction=direction,
        hidden_size=hidden_size,
        weight_scales=(by_gate(w_scale), by_gate(r_scale)),
    )


# ---- Elementwise ----


@contrib("QLinearAdd", "QLinearMul")
def quantized_binary(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    node: OnnxNode,
) -> Tensor:
    combine = Tensor.add if node.operator.endswith("Add") else Tensor.mul
    y = combine(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _codes(y, y_scale, y_zero, a.dtype)


@contrib("QLinearSigmoid")
def quantized_sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    return _codes(_real(x, x_scale, x_zero).sigmoid(), y_scale, y_zero, x.dtype)


@contrib("QLinearLeakyRelu")
def quantized_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _codes(_real(x, x_scale, x_zero).leaky_relu(alpha), y_scale, y_zero, x.dtype)


@contrib("QLinearWhere")
def quantized_where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = condition.where(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _codes(y, y_scale, y_zero, a.dtype)


@contrib("QLinearConcat")
def quantized_concat(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3 or any(x is None for x in triples):
        raise FormatError("each of its parts needs a tensor, a scale and a zero point")
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return Tensor.cat(*(_codes(x, y_scale, y_zero, y_zero.dtype) for x in parts), dim=axis)


# ---- Reductions ----


@contrib("QLinearSoftmax")
def quantized_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """`opset` is that of the Softmax that it replaces. Before 13, that took all later axes too."""
    real, axis = _real(x, x_scale, x_zero), axis_of(axis, x.ndim)
    y = (real.flatten(axis) if opset < 13 else real).softmax(axis).reshape(x.shape)
    steps = _scalar(y_scale).reciprocal().floor()  # onnxruntime multiplies by a whole number.
    return to_codes(y * steps, _scalar(y_zero), y_zero.dtype)


@contrib("QLinearAveragePool", reads=(*WINDOW_ATTRIBUTES, "ceil_mode"))
def quantized_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    node: OnnxNode,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Tensor:
    real = _real(moved(x, -1, 1) if channels_last else x, x_scale, x_zero)
    y = average_pool(real, node=node, count_include_pad=count_include_pad)
    return _codes(moved(y, 1, -1) if channels_last else y, y_scale, y_zero, x.dtype)


@contrib("QLinearGlobalAveragePool")
def quantized_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: int = 0,
) -> Tensor:
    image = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    y = _real(x, x_scale, x_zero).mean(tuple(image), keepdim=True)
    return _codes(y, y_scale, y_zero, x.dtype)
