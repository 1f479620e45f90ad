"""Constrained decoding: llguidance says which tokens keep a reply within a JSON schema."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from weftgrad.llm.compiled import Array
from weftgrad.llm.options import GenerationError
from weftgrad.support.extras import optional

LONGEST_GRAMMAR = 1 << 17  # Characters.
TOKEN_SECONDS = 0.5  # Of the thread's own time. Every sequence of a batch waits for a mask.
# Given free white space, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Any, is_strict: bool = True) -> str:
    """In llguidance's Lark. If strict, a keyword that it cannot enforce is an error."""
    if not isinstance(schema, Mapping):
        raise GenerationError(f"a JSON schema is an object, not {schema!r:.60}")
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT | {"lenient": not is_strict}})


def grammar_of(response_format: Mapping[str, Any] | None) -> str | None:
    """It takes the forms that OpenAI's API does."""
    if response_format in (None, {"type": "text"}):
        return None
    if response_format == {"type": "json_object"}:
        return "start: " + json_rule({"type": "object"})
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": schema, **notes}, **rest}:
            if not rest and notes.keys() <= {"name", "description", "strict"}:
                return "start: " + json_rule(schema)
    raise GenerationError(
        'response_format is {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": ...}}'
    )


class Constraint:
    """How far one text has come in a grammar."""

    def __init__(self, matcher: Any, words: Any) -> None:
        self._matcher, self._words = matcher, words
        self._check()

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._words)

    def allowed(self) -> Array:
        start = time.thread_time()
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        if time.thread_time() - start > TOKEN_SECONDS:
            raise GenerationError(f"the schema takes more than {TOKEN_SECONDS} s for a token")
        allowed: Array = mask > 0
        return allowed

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def takes(self, text: str) -> bool:
        tokens = self._words.tokenize_str(text) if text else []
        return bool(self._matcher.try_consume_tokens(tokens) == len(tokens))

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow."""
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            why = re.sub(r"^at \S+: | \d+ \| .*", "", " ".join(self._matcher.get_error().split()))
            raise GenerationError(f"the schema cannot be followed: {why:.300}")


class Grammars:
    """Compiles them for one vocabulary."""

    def __init__(self, tokenizer: Any, vocabulary: int, stops: frozenset[int]) -> None:
        self._tokenizer, self._vocabulary, self._stops = tokenizer, vocabulary, stops
        self.vet: Callable[[str], None] = lambda grammar: None  # It may refuse one beforehand.

    def start(self) -> None:
        """Reads the vocabulary now. A model that llguidance cannot use still serves plain text."""
        with suppress(GenerationError):
            _ = self._words

    def constraint(self, grammar: str) -> Constraint:
        if len(grammar) > LONGEST_GRAMMAR:
            raise GenerationError(f"a schema may have up to {LONGEST_GRAMMAR:,} characters")
        library = optional("llguidance", "serve")
        self.vet(grammar)
        limits = library.LLParserLimits(verbose_errors=False)
        matcher = library.LLMatcher(self._words, grammar, log_level=0, limits=limits)
        constraint = Constraint(matcher, self._words)
        constraint.allowed()  # What fails on the first token is refused before anything runs.
        return constraint

    @cached_property
    def _words(self) -> Any:
        size = max(self._vocabulary, self._tokenizer.get_vocab_size())
        stops = sorted(token for token in self._stops if 0 <= token < size) or None
        try:
            return optional("llguidance", "serve").LLTokenizer(
                self._tokenizer.to_str(), size, stops
            )
        except ValueError as error:
            raise GenerationError(f"llguidance cannot use this tokenizer: {error}") from None
