"""The JIT: `function.py` decides when to trace and when to replay, and is the place to start."""

from weftgrad.transforms.jit.function import TinyJit

__all__ = ["TinyJit"]
