"""The JIT, under the module path that tinygrad programs import."""

from weftgrad.errors import JitError
from weftgrad.transforms.jit import TinyJit

__all__ = ["JitError", "TinyJit"]
