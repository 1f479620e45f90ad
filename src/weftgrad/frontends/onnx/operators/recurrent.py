"""RNN, GRU and LSTM. They differ only in the cell, which makes one step's state from the last.

Each direction is a scan. The input's part of the gates is one large product before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx.graph import OnnxNode
from weftgrad.frontends.onnx.operators.quantization import centred, quantize_dynamically
from weftgrad.frontends.onnx.operators.table import choose, operator
from weftgrad.ir.index import Size
from weftgrad.tensor import Tensor
from weftgrad.transforms.control import scan

Activation = Callable[[Tensor], Tensor]

# Each with the defaults of the parameters that it takes: none, alpha, or alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (Tensor.relu, ()),
    "tanh": (Tensor.tanh, ()),
    "sigmoid": (Tensor.sigmoid, ()),
    "softsign": (Tensor.softsign, ()),
    "softplus": (Tensor.softplus, ()),
    "elu": (Tensor.elu, (1.0,)),
    "leakyrelu": (Tensor.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: (x > alpha).where(x, 0), (1.0,)),
    "hardsigmoid": (Tensor.hardsigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).tanh() * alpha, (1.0, 1.0)),
}
BLOCK = 64  # Of an LSTM's units.
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(node: OnnxNode, directions: int) -> list[Activation]:
    get = node.attributes.get
    supplies = iter(get("activation_alpha", ())), iter(get("activation_beta", ()))

    def make(name: str) -> Activation:
        function, defaults = choose("an activation", name.lower(), _ACTIVATIONS)
        parameters = list(map(next, supplies, defaults))
        return lambda x: function(x, *parameters)

    return list(map(make, get("activations") or _USUAL[node.operator] * directions))


def _gate_sums(formula: str, x: Tensor, weight: Tensor, scales: Tensor | None) -> Tensor:
    """An LSTM's product, as (..., block, example, gate and unit).

    With `scales`, one for each sum, the weight is integers, and `x` is quantised to bytes.
    """
    if scales is None:
        return Tensor.einsum(formula, x, weight)
    codes, scale, zero = quantize_dynamically(x)
    sums = Tensor.einsum(formula, centred(codes, zero, 0), weight)
    return sums * (scale * _by_block(scales, sums.shape[-3]).unsqueeze(1))


def _by_block(x: Tensor, blocks: Size) -> Tensor:
    """(gate and unit, ...) -> (block, gate and unit within it, ...)."""
    return x.unflatten(0, (4, blocks, x.shape[0] // 4 // blocks)).transpose(0, 1).flatten(1, 2)


class _Cell:
    """One direction's recurrent weights. A step takes the input's projection to the gates."""

    def __init__(
        self,
        node: OnnxNode,
        weight: Tensor,
        bias: Tensor,
        peepholes: Tensor | None,
        activations: Sequence[Activation],
        scales: Tensor | None,
    ) -> None:
        self.weight, self.bias, self.peepholes = weight.T, bias, peepholes
        self.activations, self.option, self.scales = activations, node.attributes.get, scales

    def gate(self, which: int, x: Tensor) -> Tensor:
        limit = self.option("clip")
        return self.activations[which](x if limit is None else x.clip(-limit, limit))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.gate(0, x + h @ self.weight)]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        n, is_one_product = 2 * h.shape[1], self.option("linear_before_reset")
        first = slice(None if is_one_product else n)
        own = h.linear(self.weight[:, first], self.bias[first])
        update, reset = (self.gate(0, part) for part in (x[:, :n] + own[:, :n]).chunk(2, 1))
        if is_one_product:
            recalled = reset * own[:, n:]
        else:
            recalled = (reset * h).linear(self.weight[:, n:], self.bias[n:])
        return [(1 - update) * self.gate(1, x[:, n:] + recalled) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        """The state is (block, example, unit), and `x` (block, example, gate and unit)."""
        blocks, _, units = h.shape
        weight = _by_block(self.weight.T, blocks).unflatten(2, (blocks, units))
        sums = x + _gate_sums("hbk,gnhk->gbn", h, weight, self.scales)
        admit, emit, keep, new = sums.chunk(4, 2)

        def peeping(gate: Tensor, which: int, memory: Tensor) -> Tensor:
            if self.peepholes is not None:
                gate = gate + self.peepholes.reshape(3, blocks, 1, units)[which] * memory
            return self.gate(0, gate)

        admit = peeping(admit, 0, c)
        keep = 1 - admit if self.option("input_forget") else peeping(keep, 2, c)
        c = keep * c + admit * self.gate(1, new)
        return [peeping(emit, 1, c) * self.activations[2](c), c]


def _in_blocks(state: Tensor) -> Tensor:
    """(example, unit) -> (block, example, unit within it).

    A step's product and its gates are then both shared out among the cores by block. So only the
    new state passes from one core to another, and not the sums, which are four times as large.
    """
    units = BLOCK if state.shape[1] % BLOCK == 0 else state.shape[1]
    return state.unflatten(1, (state.shape[1] // max(units, 1), units)).transpose(0, 1)


def _through_time(
    cell: Callable[..., list[Tensor]],
    projected: Tensor,
    state: list[Tensor],
    lengths: Tensor | None,
    is_reversed: bool,
) -> tuple[list[Tensor], Tensor]:
    """The last state, and the output at each time. Past its length, an example gives zeros."""

    def step(state: list[Tensor], item: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
        new = cell(item[0], *state)
        if lengths is None:
            return new, new[0]
        is_active = lengths.unsqueeze(1) > item[1]
        kept = [is_active.where(a, b) for a, b in zip(new, state, strict=True)]
        return kept, is_active.where(new[0], 0)

    times = None if lengths is None else Tensor.arange(projected.shape[0], dtype=lengths.dtype)
    return scan(step, state, (projected, times), reverse=is_reversed)


@operator(
    *_USUAL,
    reads=(
        *("activations", "activation_alpha", "activation_beta", "clip"),
        *("input_forget", "linear_before_reset", "output_sequence"),
    ),
)
def recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    node: OnnxNode,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    weight_scales: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """`weight_scales` is no attribute. A quantised LSTM passes it, with integers as `w` and `r`."""

    def swapped(y: Tensor) -> Tensor:
        return y.transpose(0, 1) if layout else y

    x, size, directions = swapped(x), r.shape[2], choose("direction", direction, _DIRECTIONS)
    if hidden_size not in (None, size) or len(directions) != r.shape[0]:
        raise ShapeError(f"{direction} weights {r.shape} do not fit {x.shape} and {hidden_size=}")
    zeros = Tensor.zeros(len(directions), x.shape[1], size, dtype=x.dtype)
    given = [initial_h, initial_c] if node.operator == "LSTM" else [initial_h]
    initial = [zeros if y is None else swapped(y) for y in given]
    bias = Tensor.zeros(len(directions), 2 * r.shape[1], dtype=x.dtype) if bias is None else bias
    activations, each = _activations(node, len(directions)), len(_USUAL[node.operator])

    results: list[list[Tensor]] = []
    for d, is_reversed in enumerate(directions):
        input_bias, own_bias = bias[d].chunk(2)
        if node.operator != "GRU":  # The two parts of the gates are only added, so do that once.
            input_bias = input_bias + own_bias
        own_peepholes = None if peepholes is None else peepholes[d]
        w_scales, r_scales = (y[d] for y in weight_scales) if weight_scales else (None, None)
        cell = _Cell(node, r[d], own_bias, own_peepholes, activations[d * each :], r_scales)
        step: Any = {"RNN": cell.rnn, "GRU": cell.gru, "LSTM": cell.lstm}[node.operator]
        first = [y[d] for y in initial]
        if node.operator == "LSTM":
            first = list(map(_in_blocks, first))
            blocks = first[0].shape[0]
            projected = _gate_sums("tbi,gni->tgbn", x, _by_block(w[d], blocks), w_scales)
            projected = projected + _by_block(input_bias, blocks).contiguous().unsqueeze(1)
            state, y = _through_time(step, projected, first, lengths, is_reversed)
            results.append([z.transpose(-3, -2).flatten(-2) for z in (y, *state)])
        else:
            projected = x.linear(w[d].T, input_bias)
            state, y = _through_time(step, projected, first, lengths, is_reversed)
            results.append([y, *state])
    y, *last = (Tensor.stack(*parts) for parts in zip(*results, strict=True))
    return y.permute(2, 1, 0, 3) if layout else y.transpose(0, 1), *map(swapped, last)
