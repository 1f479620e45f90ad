"""Normalisation layers. Each works in at least float32, and rounds once at the end."""

from __future__ import annotations

import math
from collections.abc import Sequence

from weftgrad.errors import ShapeError
from weftgrad.lazy.moments import moments_of
from weftgrad.lazy.realize import compute_soon
from weftgrad.runtime.interrupts import Uninterrupted
from weftgrad.support.settings import TRAINING
from weftgrad.tensor import Tensor, dtypes


def _statistic(tensor: Tensor) -> Tensor:
    """State that is saved with the model, but not trained."""
    return tensor.requires_grad_(False).is_param_(False)


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype in (dtypes.float32, dtypes.float64) else x.float()


def _like(y: Tensor, x: Tensor) -> Tensor:
    """A layer's result `y` in the dtype of its input, whatever that of its weights."""
    return y.cast(x.dtype) if x.dtype.is_float and y.dtype is not x.dtype else y


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """x * weight + bias, where x has so many `trailing` axes after those of the weights."""
    if weight is not None:
        x = x * weight.reshape(weight.shape + (1,) * trailing)
    return x if bias is None else x + bias.reshape(bias.shape + (1,) * trailing)


def _check_channels(layer: object, channels: int, x: Tensor) -> None:
    if x.shape[1:2] != (channels,):
        name = type(layer).__name__
        raise ShapeError(f"this {name} takes {channels} channels on axis 1, not shape {x.shape}")


def _as_shape(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)


def _last_axes(layer: object, shape: tuple[int, ...], x: Tensor) -> tuple[int, ...]:
    """The axes of `x` that the layer normalises, which must have this shape."""
    if x.shape[-len(shape) :] != shape:
        name = type(layer).__name__
        raise ShapeError(f"this {name} takes a shape that ends in {shape}, not {x.shape}")
    return tuple(range(-len(shape), 0))


class BatchNorm:
    """Normalises each channel, on axis 1: by the batch in training, else by running averages."""

    def __init__(
        self,
        sz: int,
        eps: float = 1e-5,
        affine: bool = True,
        track_running_stats: bool = True,
        momentum: float | None = 0.1,
    ) -> None:
        """With a `momentum` of None, every batch so far counts equally in the averages."""
        self.channels, self.eps, self.momentum = sz, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight = Tensor.ones(sz) if affine else None
        self.bias = Tensor.zeros(sz) if affine else None
        self.num_batches_tracked = _statistic(Tensor.zeros((), dtype=dtypes.int64))
        if track_running_stats:
            self.running_mean = _statistic(Tensor.zeros(sz))
            self.running_var = _statistic(Tensor.ones(sz))

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(self, self.channels, x)
        wide = _wide(x)
        if self.track_running_stats and not TRAINING:
            mean, var = _wide(self.running_mean), _wide(self.running_var)
        else:
            moments = moments_of(wide._value, (0, *range(2, x.ndim)))
            wide, pivot, mean, var = map(x._result, moments)  # Now measured from the pivot.
            if self.track_running_stats:
                self._track((pivot + mean).detach().flatten(), var.detach().flatten(), x)
        return _like(wide.batchnorm(self.weight, self.bias, mean, (var + self.eps).rsqrt()), x)

    def _track(self, mean: Tensor, var: Tensor, x: Tensor) -> None:
        """Updates the running statistics from one batch's mean and biased variance."""
        count = math.prod((x.shape[0], *x.shape[2:]))
        if count in (0, 1):
            raise ShapeError(f"BatchNorm needs several values per channel to train, not {x.shape}")
        unbiased = var * count / (count - 1)
        with Uninterrupted():  # So that all three statistics count the same batches.
            batches = self.num_batches_tracked.assign(self.num_batches_tracked + 1)
            share = 1 / batches.cast(mean.dtype) if self.momentum is None else self.momentum
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.assign((running + (new - running) * share).cast(running.dtype))
        for statistic in (self.running_mean, self.running_var, self.num_batches_tracked):
            compute_soon(statistic._cell.storage)  # This layer may be in no optimiser.


BatchNorm2d = BatchNorm3d = BatchNorm


class LayerNorm:
    """Gives the last axes, of `normalized_shape`, a mean of 0 and a variance of 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        self.normalized_shape, self.eps = _as_shape(normalized_shape), eps
        self.weight = Tensor.ones(self.normalized_shape) if elementwise_affine else None
        self.bias = Tensor.zeros(self.normalized_shape) if elementwise_affine else None

    def __call__(self, x: Tensor) -> Tensor:
        y = _wide(x).layernorm(_last_axes(self, self.normalized_shape, x), self.eps)
        return _like(_affine(y, self.weight, self.bias), x)


class LayerNorm2d(LayerNorm):
    """Normalises the channels of each pixel of (batch, channels, height, width)."""

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1:2] != self.normalized_shape:
            wanted = f"4 axes, with {self.normalized_shape} channels"
            raise ShapeError(f"this LayerNorm2d takes {wanted}, not shape {x.shape}")
        return _like(_affine(_wide(x).layernorm(1, self.eps), self.weight, self.bias, 2), x)


class RMSNorm:
    """Divides the last axes, of shape `dim`, by their root mean square."""

    def __init__(
        self, dim: int | Sequence[int], eps: float = 1e-6, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape, self.eps = _as_shape(dim), eps
        self.weight = Tensor.ones(self.normalized_shape) if elementwise_affine else None

    def __call__(self, x: Tensor) -> Tensor:
        wide, axes = _wide(x), _last_axes(self, self.normalized_shape, x)
        y = wide * ((wide * wide).mean(axes, keepdim=True) + self.eps).rsqrt()
        return _like(_affine(y, self.weight, None), x)


class GroupNorm:
    """Normalises each group of channels, on axis 1, within each sample."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ShapeError(f"{num_channels} channels do not divide into {num_groups} groups")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight = Tensor.ones(num_channels) if affine else None
        self.bias = Tensor.zeros(num_channels) if affine else None

    def __call__(self, x: Tensor) -> Tensor:
        _check_channels(self, self.num_channels, x)
        batch, channels, *image = x.shape
        groups = _wide(x).reshape(batch, self.num_groups, channels // self.num_groups, *image)
        y = groups.layernorm(range(2, groups.ndim), self.eps).reshape(x.shape)
        return _like(_affine(y, self.weight, self.bias, len(image)), x)


class InstanceNorm(GroupNorm):
    """Normalises each channel, on axis 1, within each sample."""

    def __init__(self, num_features: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__(num_features, num_features, eps, affine)
        self.num_features = num_features
