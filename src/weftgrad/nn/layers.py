"""Layers with weights: linear maps, convolutions and embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import per_axis

Ints = int | Sequence[int]


def _initial(fan_in: int, *shape: int) -> Tensor:
    bound = 1 / math.sqrt(max(fan_in, 1))
    return Tensor.uniform(*shape, low=-bound, high=bound)


class Linear:
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = _initial(in_features, out_features, in_features)
        self.bias = _initial(in_features, out_features) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.weight.shape[1:]:
            raise ShapeError(
                f"this Linear takes {self.weight.shape[1]} features, but the input is {x.shape}"
            )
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
            raise ShapeError(
                f"{in_channels} and {out_channels} channels do not divide into {groups} groups"
            )
        if isinstance(padding, str):
            padding = _same_padding(padding, self.kernel_size, stride, dilation)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        fan_in = in_channels // groups * math.prod(self.kernel_size)
        self.weight = _initial(fan_in, out_channels, in_channels // groups, *self.kernel_size)
        self.bias = _initial(fan_in, out_channels) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding
        )


class Conv1d(Conv2d):
    rank = 1


def _same_padding(name: str, taps: Sequence[int], stride: Ints, dilation: Ints) -> tuple[int, ...]:
    if name.lower() != "same" or max(per_axis(stride, len(taps), "stride")) != 1:
        raise ShapeError(f"padding is numbers, or 'same' with stride 1, not {name!r} with {stride}")
    spans = [
        d * (k - 1) for k, d in zip(taps, per_axis(dilation, len(taps), "dilation"), strict=True)
    ]
    return tuple(amount for span in reversed(spans) for amount in (span // 2, span - span // 2))


class Embedding:
    """Looks up a row for each integer. One outside [0, vocab_size) gives zeros."""

    def __init__(self, vocab_size: int, embed_size: int) -> None:
        self.weight = Tensor.glorot_uniform(vocab_size, embed_size)

    def __call__(self, ids: Tensor) -> Tensor:
        if not ids.dtype.is_int:
            raise DTypeError(f"an Embedding takes integers, not {ids.dtype}")
        width = self.weight.shape[1]
        rows = self.weight.gather(0, ids.reshape(ids.numel(), 1).expand(-1, width))
        return rows.reshape(*ids.shape, width)
