"""Traces a Tensor function once, with symbolic sizes, and calls its one plan on plain buffers.

`TinyJit` may compile again when sizes change. Here the same kernels serve every call, which is why
nothing compiles after start-up, and why a row's bits do not depend on the size of its batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from weftgrad.errors import CompilerError
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.ir.index import Bound, Var
from weftgrad.lazy.compiled_trace import CompiledTrace, TracedGraph
from weftgrad.lazy.record import Record
from weftgrad.lazy.tracing import SizeGuards, apart_from_caller, begin_trace
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.checks import raise_failed_check
from weftgrad.runtime.device import LOCK, Device
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.support.interpreter import tuned_for_long_work
from weftgrad.tensor import Tensor

Array = np.ndarray[Any, Any]


def size(name: str, most: int, usual: int, least: int = 1) -> Bound:
    """The kernels are scheduled for `usual`. That is never 1, which would broadcast."""
    usual = max(min(usual, most), 2)
    return Bound(Var(name, least, max(most, 2), usual), usual)


class Compiled:
    """`function` takes a tensor for each input. Its last `updates` results replace as many."""

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Placeholder],
        sizes: Sequence[Bound],
        device: str,
        updates: int = 0,
    ) -> None:
        self._sizes, self._allocator, guards = sizes, Device[device].allocator, SizeGuards()
        with tuned_for_long_work():
            with apart_from_caller(device, guards):
                tensors = [Tensor._of(Record(x), device) for x in inputs]
                trace = begin_trace()
                outputs = [x._value for x in function(*tensors)]
            graph, cells = TracedGraph(trace, outputs), [x._cell for x in tensors]
            weights = [cell for cell in graph.storages if cell not in cells]
            writes = tuple((len(outputs) - i, len(cells) - i) for i in range(updates, 0, -1))
            with deferred_if_needed(), LOCK:
                places = [device] * len(outputs)
                self._trace = CompiledTrace(graph, cells + weights, places, writes, guards=guards)
        buffers: list[Any] = [cell.value.buffer for cell in weights]
        self._function = self._trace.function_of_cells().with_last(buffers)

    def __call__(
        self,
        inputs: Sequence[DeviceBuffer | Array],
        sizes: Sequence[int],
        state: list[DeviceBuffer] | None = None,
    ) -> list[DeviceBuffer]:
        """`state` has the last inputs, which are updated: in place, if it alone holds them."""
        state = [] if state is None else state
        with deferred_if_needed(), LOCK:
            if (given := self._trace.sizes_for(dict(zip(self._sizes, sizes, strict=True)))) is None:
                raise CompilerError(f"the plan does not take the sizes {sizes}")
            run = self._function.bind([*map(self.upload, inputs), *state], given)
            updates = len(state)
            state.clear()
            run.advance(may_stop=False)
            results: list[Any] = run.results()
            state += results[len(results) - updates :]
            raise_failed_check()
        return results[: len(results) - updates]

    def upload(self, x: DeviceBuffer | Array) -> DeviceBuffer:
        return x if isinstance(x, DeviceBuffer) else self._allocator.from_host(x.data.cast("B"))


def download(buffer: DeviceBuffer, dtype: type[np.generic]) -> Array:
    data = np.empty(buffer.nbytes, np.uint8)
    with LOCK:
        buffer.read_into(data.data)
    return data.view(dtype)
