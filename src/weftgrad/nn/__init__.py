"""Layers, optimisers and state. A layer is a plain class, and its attributes name its weights."""

from weftgrad.nn import datasets, optim, schedules, state
from weftgrad.nn.attention import MultiheadAttention
from weftgrad.nn.clipping import clip_grad_norm_, clip_grad_value_
from weftgrad.nn.layers import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Embedding,
    Linear,
    LSTMCell,
)
from weftgrad.nn.norms import (
    BatchNorm,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LayerNorm2d,
    RMSNorm,
)
from weftgrad.nn.recurrent import GRU, LSTM, RNN
from weftgrad.nn.resuming import load_training, save_training

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "GroupNorm",
    "InstanceNorm",
    "LSTMCell",
    "LayerNorm",
    "LayerNorm2d",
    "Linear",
    "MultiheadAttention",
    "RMSNorm",
    "clip_grad_norm_",
    "clip_grad_value_",
    "datasets",
    "load_training",
    "optim",
    "save_training",
    "schedules",
    "state",
]
