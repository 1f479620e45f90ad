"""Picks a token from a row of logits. Options are inputs, so changing one compiles nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from weftgrad.ir.dtype import float32, int32
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.lazy.sizes import public
from weftgrad.llm.checkpoint import Decoding
from weftgrad.llm.compiled import Array, Compiled, download, size
from weftgrad.llm.options import MOST_LOGPROBS, GenerationError, NumericError
from weftgrad.llm.penalties import neutral
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.device import Device
from weftgrad.tensor import Tensor

_NOT_FINITE, _ALL_BANNED, _TOO_FEW = -1, -2, -3
SHORTLIST = 64  # Most draws are among so many, and finding those is much faster than a sort.
_MOST_ROWS = 1024


def _adjusted(logits: Tensor, adjustments: Tensor) -> Tensor:
    factors, shifts = adjustments
    return (logits < 0).where(logits * factors, logits / factors) + shifts


def _checked(token: Tensor, logits: Tensor, best: Tensor) -> list[Tensor]:
    """A maximum propagates NaN."""
    token = best.isfinite().where(token, _ALL_BANNED)
    return [logits.max().isfinite().where(token, _NOT_FINITE).cast(int32)]


def _greedy(logits: Tensor, adjustments: Tensor) -> list[Tensor]:
    scores = _adjusted(logits, adjustments)
    return _checked(scores.argmax(), logits, scores.max())


def _sampled(logits: Tensor, adjustments: Tensor, options: Tensor, count: int) -> list[Tensor]:
    """Top-k, top-p and min-p each cut the tail off what is left, in that order.

    They see the logits at `early_temperature`: the temperature in transformers, and 1 in llama.cpp.
    Only the `count` likeliest are sorted, so the answer may be that those are too few to tell.
    """
    temperature, early_temperature, top_k, top_p, min_p, uniform = options
    scores = _adjusted(logits, adjustments)
    ordered, tokens = scores.topk(count)
    rank, gaps, is_whole = Tensor.arange(count), ordered - ordered[0], count == len(logits)

    def total(sums: Tensor, is_closed: Tensor, temperature: Tensor) -> Tensor:
        """Of the weights, with those of the unsorted tokens unless all of them have been cut."""
        everything = ((scores - ordered[0]) / temperature).exp().sum()
        return sums[-1] if is_whole else is_closed.where(sums[-1], everything)

    weights = (rank < top_k).where((gaps / early_temperature).exp(), 0)
    sums = weights.cumsum(0)
    last = (sums < top_p * total(sums, top_k <= count, early_temperature)).sum()
    kept = ((rank <= last) | top_p.eq(1)) & (weights >= min_p) & (weights > 0)
    is_closed = (top_k <= count) | ~kept[-1]
    sums = kept.where((gaps / temperature).exp(), 0).cumsum(0)
    place = (sums < uniform * total(sums, is_closed, temperature)).sum()
    is_uncut = top_p.eq(1) & min_p.eq(0)
    is_known = (top_k <= count) | (
        (top_k >= len(logits)) & (is_closed | is_uncut & (place < count))
    )
    # Rounding may leave a later sum a little below the last, but must never pick a banned token.
    token = tokens._taken(0, place.minimum(kept.sum() - 1).maximum(0).reshape(1))[0]
    return _checked(is_known.where(token, _TOO_FEW), logits, ordered[0])


def _ranked(logits: Tensor, token: Tensor) -> list[Tensor]:
    """The token and then the likeliest, with their log-probabilities."""
    tokens = token.cat(logits.topk(min(MOST_LOGPROBS, len(logits)))[1].cast(int32))
    return [tokens, logits.log_softmax()._taken(0, tokens)]


class Sampler:
    """The kernels for one vocabulary. Each call takes one row, so no other row can matter."""

    def __init__(self, vocabulary: int, device: str) -> None:
        self.vocabulary, self._device = vocabulary, device

    def start(self) -> None:
        """Compiles now what would otherwise be compiled on its first use."""
        _ = self._greedy, self._sampled, self._ranked

    def pick(
        self,
        logits: DeviceBuffer,
        row: int,
        adjustments: Array | None,
        rules: Decoding,
        uniform: float,
    ) -> int:
        inputs = [logits, self._neutral if adjustments is None else adjustments]
        if rules.is_random:
            temperature = min(rules.temperature, 1e30)
            early = 1.0 if rules.is_temperature_last else temperature
            top_k = min(rules.top_k or self.vocabulary, self.vocabulary)
            options = np.array([temperature, early, top_k, rules.top_p, rules.min_p, uniform], "f4")
            inputs.append(options)
        for function in self._sampled if rules.is_random else [self._greedy]:
            if (token := int(download(function(inputs, [row])[0], np.int32)[0])) != _TOO_FEW:
                break
        if token == _NOT_FINITE:
            raise NumericError("logits")
        if token == _ALL_BANNED:
            raise GenerationError("the options, and the model's own bans, leave no token to pick")
        return token

    def logprobs(self, logits: DeviceBuffer, row: int, token: int) -> list[tuple[int, float]]:
        """Of the token and then of the likeliest, by the model alone, without any options."""
        tokens, values = self._ranked([logits, np.array([token], np.int32)], [row])
        pairs = download(tokens, np.int32).tolist(), download(values, np.float32).tolist()
        return list(zip(*pairs, strict=True))

    @cached_property
    def _neutral(self) -> DeviceBuffer:
        return Device[self._device].allocator.from_host(neutral(self.vocabulary).data.cast("B"))

    @cached_property
    def _greedy(self) -> Compiled:
        return self._for_a_row(_greedy, Placeholder(float32, (2, self.vocabulary)))

    @cached_property
    def _sampled(self) -> list[Compiled]:
        inputs = [Placeholder(float32, shape) for shape in ((2, self.vocabulary), (6,))]
        counts = sorted({min(SHORTLIST, self.vocabulary), self.vocabulary})
        return [self._for_a_row(partial(_sampled, count=count), *inputs) for count in counts]

    @cached_property
    def _ranked(self) -> Compiled:
        return self._for_a_row(_ranked, Placeholder(int32, (1,)))

    def _for_a_row(self, function: Callable[..., list[Tensor]], *others: Placeholder) -> Compiled:
        row = size("row", _MOST_ROWS, 2, least=0)
        logits = Placeholder(float32, (row + 1, self.vocabulary))  # Any later rows are not read.

        def on_row(logits: Tensor, *others: Tensor) -> list[Tensor]:
            return function(logits[public(row)], *others)

        return Compiled(on_row, [logits, *others], [row], self._device)
