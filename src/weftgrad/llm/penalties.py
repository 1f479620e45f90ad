"""Logit processors: the repetition penalty, and bans on tokens, phrases and repeated n-grams."""

from __future__ import annotations

import math
from collections.abc import Iterator

from weftgrad.llm.checkpoint import Decoding
from weftgrad.tensor import Tensor, dtypes
from weftgrad.transforms.jit import TinyJit

_REPEATED, _BANNED = 1, 2


def penalized(
    logits: Tensor, tokens: list[int], made: int, rules: Decoding, stops: frozenset[int]
) -> Tensor:
    """The last `made` of the tokens were generated, and the rest are the prompt."""
    marked = dict.fromkeys(_repeated(tokens, rules), _REPEATED)
    marked |= dict.fromkeys(_banned(tokens, made, rules, stops), _BANNED)
    if not marked:
        return logits
    marks = bytearray(len(logits))
    for token, mark in marked.items():
        if 0 <= token < len(marks):
            marks[token] = mark
    penalty = Tensor([rules.repetition_penalty], logits.device, dtypes.float32)
    return _applied(logits, Tensor(marks, logits.device), penalty)


@TinyJit
def _applied(logits: Tensor, marks: Tensor, penalty: Tensor) -> Tensor:
    lowered = (logits < 0).where(logits * penalty, logits / penalty)
    return marks.eq(_BANNED).where(-math.inf, marks.eq(_REPEATED).where(lowered, logits))


def _repeated(tokens: list[int], rules: Decoding) -> list[int]:
    if rules.repetition_penalty == 1:
        return []
    return tokens[-rules.penalty_window :] if rules.penalty_window else tokens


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
