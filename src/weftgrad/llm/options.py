"""What a caller may ask of one generation, checked, and joined with the model's own defaults."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

from weftgrad.errors import WeftgradError
from weftgrad.llm.checkpoint import Decoding

MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 20, 16, 256
_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "max_tokens": ("a whole number from 0", lambda x: x >= 0 and x == int(x)),
    "temperature": ("0 or more", lambda x: x >= 0),
    "top_k": ("a whole number from 1", lambda x: x >= 1 and x == int(x)),
    "top_p": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "min_p": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": ("from 1e-30 to 1e30", lambda x: 1e-30 <= x <= 1e30),
    "presence_penalty": ("from -2 to 2", lambda x: abs(x) <= 2),
    "frequency_penalty": ("from -2 to 2", lambda x: abs(x) <= 2),
    "logit_bias": ("from -100 to 100 for each token", lambda x: abs(x) <= 100),
    "logprobs": (f"from 0 to {MOST_LOGPROBS}", lambda x: x in range(MOST_LOGPROBS + 1)),
}


class GenerationError(WeftgradError, ValueError):
    """A prompt or an option that a model cannot work with."""


class ContextError(GenerationError):
    """A prompt that is longer than the context."""


class NumericError(GenerationError):
    """A model whose outputs are not finite, which is no fault of the prompt."""

    def __init__(self, outputs: str) -> None:
        advice = "its weights are damaged, or its dtype is too narrow"
        super().__init__(f"the model's {outputs} are not finite: {advice}")


@dataclass(frozen=True)
class Options:
    """One that is None comes from the model's files. docs/language.md describes them."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: str | Sequence[str] = ()
    logprobs: int | None = None  # How many alternatives to give with each token's own.
    response_format: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        numbers = [(name, getattr(self, name)) for name in _RANGES if name != "logit_bias"]
        for name, x in *numbers, *(("logit_bias", x) for x in self.logit_bias.values()):
            wanted, holds = _RANGES[name]
            if x is not None and not (isinstance(x, Real) and abs(x) != math.inf and holds(x)):
                raise GenerationError(f"{name} must be {wanted}, not {x!r:.60}")
        fits = all(isinstance(x, str) and 0 < len(x) <= LONGEST_STOP for x in self.stops)
        if not fits or len(self.stops) > MOST_STOPS:
            raise GenerationError(
                f"stop must be up to {MOST_STOPS} texts, each of 1 to {LONGEST_STOP} characters"
            )

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """Any may be None, which is to leave it out."""
        return cls(**{name: x for name, x in given.items() if x is not None})

    @property
    def stops(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def over(self, defaults: Decoding) -> Decoding:
        """It is greedy at temperature 0, or if neither these nor the defaults ask for sampling."""
        names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
        given = {name: x for name in names if (x := getattr(self, name)) is not None}
        rules = replace(defaults, **given)
        is_asked = self.seed is not None or bool(given.keys() - {"repetition_penalty"})
        return replace(
            rules, is_random=(rules.is_random or is_asked) and rules.temperature >= 1e-30
        )
