"""weftgrad: lazy tensors with autograd, compiled to generated kernels.

Public are the names below and the modules `nn`, `helpers`, `errors`, `dtype`, `device` and
`engine.jit`, but for names that start with an underscore. Every other module is internal.
"""

from weftgrad import nn
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import Device
from weftgrad.settings import Context, getenv
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.arguments import Variable
from weftgrad.transforms.jit import TinyJit

__all__ = [
    "Context",
    "Device",
    "GlobalCounters",
    "Tensor",
    "TinyJit",
    "Variable",
    "dtypes",
    "getenv",
    "nn",
]
