"""The JIT: takes a function of tensors, and gives one that replays its compiled trace.

`function` decides when to trace and when to replay, and is the place to start. `arguments` makes
its cache key and `signatures` its entries. `traced_call` runs a trace, and `capture` maps tensors
to the compiled function. `watch`, `walk` and `guard` find the Python state that a replay depends
on, and check it.
"""

from weftgrad.transforms.jit.function import TinyJit

__all__ = ["TinyJit"]
