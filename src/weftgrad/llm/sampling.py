"""Picks the next token. Its options are data to the kernels, so changing one compiles nothing."""

from __future__ import annotations

import math
import random

from weftgrad.errors import WeftgradError
from weftgrad.tensor import Tensor, dtypes
from weftgrad.transforms.jit import TinyJit


class GenerationError(WeftgradError, ValueError):
    """A prompt or an option that a model cannot work with."""


def _checked(token: Tensor, logits: Tensor) -> Tensor:
    return logits.max().isfinite().where(token, -1)  # A NaN wins a maximum.


@TinyJit
def _likeliest(logits: Tensor) -> Tensor:
    return _checked(logits.argmax(), logits)


@TinyJit
def _drawn(logits: Tensor, options: Tensor) -> Tensor:
    """Temperature comes first, then top-k, and then top-p on what is left, as in transformers."""
    temperature, top_k, top_p, uniform = options
    ordered, tokens = logits.sort(descending=True)
    rank = Tensor.arange(len(logits))
    weights = (rank < top_k).where(((ordered - ordered[0]) / temperature).exp(), 0)
    so_far = weights.cumsum(0)
    last = (so_far < top_p * so_far[-1]).sum()
    return _checked(tokens[(so_far < uniform * so_far[last]).sum()], logits)


class Sampler:
    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if temperature is None:
            temperature = float((top_k, top_p, seed) != (None, None, None))
        if not 0 <= temperature < math.inf:
            raise GenerationError(f"temperature must be 0 or more, not {temperature}")
        if top_k is not None and (top_k < 1 or top_k != int(top_k)):
            raise GenerationError(f"top-k must be a whole number from 1, not {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise GenerationError(f"top-p must be above 0 and at most 1, not {top_p}")
        self._options = [temperature, min(top_k or 2**30, 2**30), top_p or 1.0]
        self._random = random.Random(seed)

    def __call__(self, logits: Tensor) -> int:
        if self._options[0] < 1e-30:
            token = _likeliest(logits).item()
        else:
            options = Tensor([*self._options, self._random.random()], logits.device, dtypes.float32)
            token = _drawn(logits, options).item()
        if token < 0:
            advice = "its weights are damaged, or its dtype is too narrow"
            raise GenerationError(f"the model's logits are not finite: {advice}")
        return int(token)
