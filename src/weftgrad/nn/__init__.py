"""Layers, optimisers and state. A layer is a plain class, and its attributes name its weights."""

from weftgrad.nn import datasets, optim, state
from weftgrad.nn.layers import Conv1d, Conv2d, Embedding, Linear
from weftgrad.nn.norms import BatchNorm, BatchNorm2d, BatchNorm3d, LayerNorm

__all__ = [
    "BatchNorm",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Embedding",
    "LayerNorm",
    "Linear",
    "datasets",
    "optim",
    "state",
]
