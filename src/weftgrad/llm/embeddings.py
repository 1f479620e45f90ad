"""Pools an encoder's outputs for one text into a vector, as sentence-transformers does."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from weftgrad.ir.dtype import float32
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.lazy.sizes import public
from weftgrad.llm.checkpoint import Pooling
from weftgrad.llm.compiled import Array, Compiled, download, size
from weftgrad.llm.options import NumericError
from weftgrad.llm.runner import Runner
from weftgrad.llm.scheduler import Request
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.tensor import Tensor

# From the outputs, and each one's number from 1, as a column.
_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, n: x[0],
    "lasttoken": lambda x, n: x[-1],
    "max": lambda x, n: x.max(0),
    "mean": lambda x, n: x.mean(0),
    "mean_sqrt_len_tokens": lambda x, n: x.sum(0) / n[-1].sqrt(),
    "weightedmean": lambda x, n: (x * n).sum(0) / n.sum(),
}


class Pooler:
    """Each call takes one text's rows of a batch, so no other text can matter."""

    def __init__(self, pooling: Pooling, runner: Runner) -> None:
        self._pooling, self._runner = pooling, runner
        self.width = runner.shape.width * len(pooling.modes)

    def start(self) -> None:
        _ = self._compiled

    def __call__(self, outputs: DeviceBuffer, first: int, count: int) -> Array:
        vector = download(self._compiled([outputs], [first, count])[0], np.float32)
        if not np.isfinite(vector).all():
            raise NumericError("embeddings")
        return vector

    @cached_property
    def _compiled(self) -> Compiled:
        most = self._runner.most_tokens
        first, count = size("first", most, 2, least=0), size("count", most, 32)

        def pooled(outputs: Tensor) -> list[Tensor]:
            x, numbers = outputs[public(first) :], Tensor.arange(public(count)).float()[:, None] + 1
            vector = Tensor.cat(*(_MODES[mode](x, numbers) for mode in self._pooling.modes))
            length = vector.square().sum().sqrt().maximum(1e-12)
            return [vector / length if self._pooling.is_normalized else vector]

        outputs = Placeholder(float32, (first + count, self._runner.shape.width))
        return Compiled(pooled, [outputs], [first, count], self._runner.device)


class Embedding(Request[Array]):
    def __init__(self, tokens: list[int], pooler: Pooler) -> None:
        super().__init__(tokens)
        self._pooler = pooler

    def take(self, outputs: DeviceBuffer, row: int) -> None:
        self.events.append(self._pooler(outputs, row, len(self.tokens)))
        self.is_done = True
