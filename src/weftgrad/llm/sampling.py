"""Picks the next token. Its options are kernel inputs, so changing one compiles nothing."""

from __future__ import annotations

import math
import random
from dataclasses import replace
from typing import Any

from weftgrad.errors import WeftgradError
from weftgrad.llm.checkpoint import Decoding
from weftgrad.tensor import Tensor, dtypes
from weftgrad.transforms.jit import TinyJit


class GenerationError(WeftgradError, ValueError):
    """A prompt or an option that a model cannot work with."""


def _checked(token: Tensor, logits: Tensor) -> Tensor:
    return logits.max().isfinite().where(token, -1)  # A maximum propagates NaN.


@TinyJit
def _greedy(logits: Tensor) -> Tensor:
    return _checked(logits.argmax(), logits)


@TinyJit
def _sampled(logits: Tensor, options: Tensor) -> Tensor:
    """Top-k, top-p and min-p each cut the tail off what is left, in that order.

    They see the logits at `early_temperature`: the temperature in transformers, and 1 in llama.cpp.
    """
    temperature, early_temperature, top_k, top_p, min_p, uniform = options
    ordered, tokens = logits.sort(descending=True)
    rank, gaps = Tensor.arange(len(logits)), ordered - ordered[0]
    weights = (rank < top_k).where((gaps / early_temperature).exp(), 0)
    cumulative = weights.cumsum(0)
    last = (cumulative < top_p * cumulative[-1]).sum()
    cumulative = (
        ((rank <= last) & (weights >= min_p)).where((gaps / temperature).exp(), 0).cumsum(0)
    )
    return _checked(tokens[(cumulative < uniform * cumulative[last]).sum()], logits)


class Sampler:
    """Picks tokens from logits. An option that is None comes from the model's `defaults`."""

    def __init__(
        self,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        defaults: Decoding | None = None,
    ) -> None:
        if top_k is not None and (top_k < 1 or top_k != int(top_k)):
            raise GenerationError(f"top-k must be a whole number from 1, not {top_k}")
        given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        given |= {"min_p": min_p, "repetition_penalty": repetition_penalty}
        changes = {name: value for name, value in given.items() if value is not None}
        self.rules = rules = replace(defaults or Decoding(), **changes)
        if not 0 <= rules.temperature < math.inf:
            raise GenerationError(f"temperature must be 0 or more, not {rules.temperature}")
        if not 0 < rules.top_p <= 1:
            raise GenerationError(f"top-p must be above 0 and at most 1, not {rules.top_p}")
        if not 0 <= rules.min_p <= 1:
            raise GenerationError(f"min-p must be from 0 to 1, not {rules.min_p}")
        if not 0 < (penalty := rules.repetition_penalty) < math.inf:
            raise GenerationError(f"the repetition penalty must be above 0, not {penalty}")
        is_asked = any(x is not None for x in (temperature, top_k, top_p, min_p, seed))
        self._is_random = (rules.is_random or is_asked) and rules.temperature >= 1e-30
        early = 1.0 if rules.is_temperature_last else rules.temperature
        top_k = min(rules.top_k or 2**30, 2**30)
        self._options = [rules.temperature, early, top_k, rules.top_p, rules.min_p]
        self._random = random.Random(seed)

    def __call__(self, logits: Tensor) -> int:
        if not self._is_random:
            token = _greedy(logits).item()
        else:
            options = Tensor([*self._options, self._random.random()], logits.device, dtypes.float32)
            token = _sampled(logits, options).item()
        if token < 0:
            advice = "its weights are damaged, or its dtype is too narrow"
            raise GenerationError(f"the model's logits are not finite: {advice}")
        return int(token)
