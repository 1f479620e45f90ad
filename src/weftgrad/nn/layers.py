"""Layers with weights: linear maps, convolutions, embeddings and a recurrent cell."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import Ints, per_axis


def _initial(fan_in: int, *shape: int) -> Tensor:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Tensor.uniform(*shape, low=-bound, high=bound)


class Linear:
    """`x @ weight.T + bias`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = _initial(in_features, out_features, in_features)
        self.bias = _initial(in_features, out_features) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.weight.shape[1:]:
            features = self.weight.shape[1]
            raise ShapeError(f"this Linear takes {features} features, but the input is {x.shape}")
        return x.linear(self.weight.T, self.bias)


class Conv2d:
    """A `kernel_size` of three numbers makes it three-dimensional. `padding` may be "same"."""

    rank = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        rank = len(kernel_size) if isinstance(kernel_size, Sequence) else self.rank
        self.kernel_size = per_axis(kernel_size, rank, "kernel_size")
        if groups < 1 or in_channels % groups or out_channels % groups:
            channels = f"{in_channels} and {out_channels} channels"
            raise ShapeError(f"{channels} do not divide into {groups} groups")
        if isinstance(padding, str):
            padding = _named_padding(padding, self.kernel_size, stride, dilation)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        fan_in = in_channels // groups * math.prod(self.kernel_size)
        first, second = self._weight_axes(in_channels, out_channels)
        self.weight = _initial(fan_in, first, second // groups, *self.kernel_size)
        self.bias = _initial(fan_in, out_channels) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        geometry = self.groups, self.stride, self.dilation, self.padding
        return x.conv2d(self.weight, self.bias, *geometry)

    def _weight_axes(self, in_channels: int, out_channels: int) -> tuple[int, int]:
        return out_channels, in_channels


class Conv1d(Conv2d):
    """Conv2d along one axis."""

    rank = 1


class Conv3d(Conv2d):
    """Conv2d along three axes."""

    rank = 3


class ConvTranspose2d(Conv2d):
    """The gradient of a convolution for its input, which enlarges an image by `stride`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if isinstance(padding, str):
            raise ShapeError(f"a transposed convolution's padding is numbers, not {padding!r}")
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias)
        self.output_padding = output_padding

    def __call__(self, x: Tensor) -> Tensor:
        geometry = self.groups, self.stride, self.dilation, self.padding, self.output_padding
        return x.conv_transpose2d(self.weight, self.bias, *geometry)

    def _weight_axes(self, in_channels: int, out_channels: int) -> tuple[int, int]:
        return in_channels, out_channels


class ConvTranspose1d(ConvTranspose2d):
    """ConvTranspose2d along one axis."""

    rank = 1


class ConvTranspose3d(ConvTranspose2d):
    """ConvTranspose2d along three axes."""

    rank = 3


def _named_padding(name: str, taps: Sequence[int], stride: Ints, dilation: Ints) -> Ints:
    if name.lower() == "valid":
        return 0
    if name.lower() != "same" or max(per_axis(stride, len(taps), "stride")) != 1:
        raise ShapeError(f"padding is numbers, or 'same' with stride 1, not {name!r} with {stride}")
    gaps = per_axis(dilation, len(taps), "dilation")
    spans = [gap * (count - 1) for count, gap in zip(taps, gaps, strict=True)]
    return tuple(amount for span in reversed(spans) for amount in (span // 2, span - span // 2))


class Embedding:
    """Looks up a row for each integer. One outside [0, vocab_size) raises IndexError.

    The row `padding_idx` starts as zeros, and gets no gradient.
    """

    padding_idx: int | None = None

    def __init__(self, vocab_size: int, embed_size: int, padding_idx: int | None = None) -> None:
        self.weight = Tensor.glorot_uniform(vocab_size, embed_size)
        if padding_idx is not None:
            if not -vocab_size <= padding_idx < vocab_size:
                raise ShapeError(f"padding_idx {padding_idx} is not one of {vocab_size} rows")
            self.padding_idx = padding_idx % vocab_size
            is_padding = Tensor.arange(vocab_size).eq(self.padding_idx).unsqueeze(1)
            self.weight = is_padding.where(0, self.weight)

    def __call__(self, ids: Tensor) -> Tensor:
        if not ids.dtype.is_int:
            raise DTypeError(f"an Embedding takes integers, not {ids.dtype}")
        width = self.weight.shape[1]
        rows = self.weight.gather(0, ids.reshape(ids.numel(), 1).expand(-1, width))
        if self.padding_idx is not None:
            rows = ids.reshape(ids.numel(), 1).eq(self.padding_idx).where(rows.detach(), rows)
        return rows.reshape(*ids.shape, width)


class LSTMCell:
    """One step of an LSTM. The weights stack the input, forget, cell and output gates."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.weight_ih = _initial(hidden_size, 4 * hidden_size, input_size)
        self.weight_hh = _initial(hidden_size, 4 * hidden_size, hidden_size)
        self.bias_ih = _initial(hidden_size, 4 * hidden_size) if bias else None
        self.bias_hh = _initial(hidden_size, 4 * hidden_size) if bias else None

    def __call__(self, x: Tensor, hc: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The next hidden and cell states, from the last ones or from zeros."""
        features, shape = self.weight_ih.shape[1], (*x.shape[:-1], self.weight_hh.shape[1])
        if x.shape[-1:] != (features,):
            raise ShapeError(f"this LSTMCell takes {features} features, but the input is {x.shape}")
        h, c = [Tensor.zeros(shape, dtype=x.dtype)] * 2 if hc is None else hc
        if h.shape != shape or c.shape != shape:
            raise ShapeError(f"input {x.shape} needs states of {shape}, not {h.shape}, {c.shape}")
        gates = x.linear(self.weight_ih.T, self.bias_ih) + h.linear(self.weight_hh.T, self.bias_hh)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
        c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * c.tanh(), c
