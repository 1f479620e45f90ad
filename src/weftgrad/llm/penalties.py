"""Logit processors: penalties, biases and bans, as a factor and a shift for each token's logit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from weftgrad.llm.checkpoint import Decoding
from weftgrad.llm.compiled import Array
from weftgrad.llm.options import Options


def neutral(vocabulary: int) -> Array:
    return np.repeat(np.array([[1], [0]], np.float32), vocabulary, axis=1)


def adjustments(
    tokens: list[int],
    made: int,
    rules: Decoding,
    options: Options,
    stops: frozenset[int],
    allowed: Array | None,
    vocabulary: int,
) -> Array | None:
    """None if nothing changes. The last `made` tokens were generated, and the rest are the prompt.

    The repetition penalty counts them all, as in transformers. OpenAI's two count only the former.
    """
    banned = [x for x in _banned(tokens, made, rules, stops) if 0 <= x < vocabulary]
    is_counted = made and (options.presence_penalty or options.frequency_penalty)
    is_plain = rules.repetition_penalty == 1 and allowed is None
    if is_plain and not (banned or is_counted or options.logit_bias):
        return None
    factors, shifts = both = neutral(vocabulary)
    factors[tokens[-rules.penalty_window :]] = rules.repetition_penalty
    if is_counted:
        seen, counts = np.unique(tokens[-made:], return_counts=True)
        shifts[seen] -= options.presence_penalty + options.frequency_penalty * counts
    shifts[list(options.logit_bias)] += list(options.logit_bias.values())
    shifts[banned] = -np.inf
    if allowed is not None:
        shifts[~allowed] = -np.inf
    return both


def _banned(tokens: list[int], made: int, rules: Decoding, stops: frozenset[int]) -> Iterator[int]:
    if made < rules.min_tokens or len(tokens) < rules.min_length:
        yield from stops
    if not made:
        yield from rules.banned_first
    phrases = list(rules.banned_phrases)
    if n := rules.no_repeat_ngram:
        phrases += [tuple(tokens[i : i + n]) for i in range(len(tokens) - n + 1)]
    for *start, last in phrases:
        if not start or tokens[-len(start) :] == start:
            yield last
