"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.errors import ShapeError
from weftgrad.settings import TRAINING
from weftgrad.tensor import Tensor, dtypes


def _statistic(tensor: Tensor) -> Tensor:
    """State that is saved with the model, but not trained."""
    return tensor.requires_grad_(False).is_param_(False)


class BatchNorm:
    """Normalises each channel, on axis 1: by the batch in training, else by running averages."""

    def __init__(
        self,
        sz: int,
        eps: float = 1e-5,
        affine: bool = True,
        track_running_stats: bool = True,
        momentum: float = 0.1,
    ) -> None:
        self.channels, self.eps, self.momentum = sz, eps, momentum
        self.track_running_stats = track_running_stats
        self.weight = Tensor.ones(sz) if affine else None
        self.bias = Tensor.zeros(sz) if affine else None
        self.num_batches_tracked = _statistic(Tensor.zeros((), dtype=dtypes.int64))
        if track_running_stats:
            self.running_mean = _statistic(Tensor.zeros(sz))
            self.running_var = _statistic(Tensor.ones(sz))

    def __call__(self, x: Tensor) -> Tensor:
        if x.shape[1:2] != (self.channels,):
            raise ShapeError(
                f"this BatchNorm takes {self.channels} channels on axis 1, not shape {x.shape}"
            )
        if self.track_running_stats and not TRAINING:
            mean, var = self.running_mean, self.running_var
        else:
            wide = x if x.dtype is dtypes.float64 else x.float()
            var, mean = wide.var_mean((0, *range(2, x.ndim)), correction=0)
            if self.track_running_stats:
                self._track(mean.detach(), var.detach(), x)
        y = x.batchnorm(self.weight, self.bias, mean, (var + self.eps).rsqrt())
        return y.cast(x.dtype) if x.dtype.is_float else y

    def _track(self, mean: Tensor, var: Tensor, x: Tensor) -> None:
        count = x.numel() // self.channels
        if count in (0, 1):
            raise ShapeError(
                f"BatchNorm needs more than one value per channel to train, not {x.shape}"
            )
        self.running_mean += (mean - self.running_mean) * self.momentum
        self.running_var += (var * count / (count - 1) - self.running_var) * self.momentum
        self.num_batches_tracked += 1


BatchNorm2d = BatchNorm3d = BatchNorm


class LayerNorm:
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        is_sequence = isinstance(normalized_shape, Sequence)
        self.normalized_shape = tuple(normalized_shape) if is_sequence else (normalized_shape,)  # type: ignore[arg-type]
        self.eps = eps
        self.weight = Tensor.ones(self.normalized_shape) if elementwise_affine else None
        self.bias = Tensor.zeros(self.normalized_shape) if elementwise_affine else None

    def __call__(self, x: Tensor) -> Tensor:
        rank = len(self.normalized_shape)
        if x.shape[-rank:] != self.normalized_shape:
            raise ShapeError(
                f"this LayerNorm takes a shape that ends in {self.normalized_shape}, not {x.shape}"
            )
        x = x.layernorm(range(-rank, 0), self.eps)
        return x if self.weight is None or self.bias is None else x * self.weight + self.bias
