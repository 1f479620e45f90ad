"""One text being generated: takes each step's logits, picks a token, and says what that adds."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from weftgrad.llm.checkpoint import Checkpoint
from weftgrad.llm.grammars import Constraint
from weftgrad.llm.options import Options
from weftgrad.llm.penalties import adjustments
from weftgrad.llm.sampling import Sampler
from weftgrad.llm.scheduler import Request
from weftgrad.llm.text import Detokenizer, Scanner, bytes_of
from weftgrad.llm.tools import CallFinder, Toolbox, ToolCall
from weftgrad.runtime.buffer import DeviceBuffer


class Logprob(NamedTuple):
    """A token's natural logarithm of probability, by the model's own logits."""

    token: int
    bytes: bytes
    logprob: float
    alternatives: tuple[Logprob, ...] = ()  # The likeliest first.

    @property
    def text(self) -> str:
        """A part of a character is escaped."""
        return self.bytes.decode(errors="backslashreplace")


class Piece(NamedTuple):
    """What one step adds to a reply. Text may come later than its token."""

    token: int | None  # None for a stop token.
    text: str
    tool_calls: list[ToolCall]
    logprob: Logprob | None
    reason: str  # Only the last has one.


@dataclass
class Reply:
    """A generation so far. Its times exclude the caller's work between tokens."""

    prompt_tokens: int
    cached_tokens: int = 0  # Those of the prompt that did not have to run.
    tokens: int = 0
    text: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    first_seconds: float = 0  # Time to first token, which includes prefill.
    later_seconds: float = 0
    # Why it ended: "stop token", "stop string", "complete" (its JSON), "max_tokens" or "context".
    reason: str = ""

    def add(self, piece: Piece) -> None:
        self.tokens += piece.token is not None
        self.text += piece.text
        self.tool_calls += piece.tool_calls
        self.logprobs += [piece.logprob] if piece.logprob else []
        self.reason = piece.reason


class Generation(Request[Piece]):
    """Its draws come from a generator of its own, so nothing else in a batch can change them."""

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        most: int,
        model: Checkpoint,
        context: int,
        sampler: Sampler,
        constraint: Constraint | None = None,
        toolbox: Toolbox | None = None,
    ) -> None:
        super().__init__(list(prompt))
        self.prompt_tokens, self._most, self._context = len(prompt), most, context
        self.options, self._rules = options, options.over(model.decoding)
        self._model, self._sampler = model, sampler
        self._constraint = constraint.copy() if constraint else None
        self._random = random.Random(options.seed)
        self._detokenizer = Detokenizer(model.tokenizer, prompt)
        self._stops = Scanner(options.stops)
        self._finder = CallFinder(toolbox) if toolbox else None
        # A marker may be a special token, which would otherwise give no text.
        markers = toolbox.syntax.markers if toolbox else ()
        self._markers = {model.tokenizer.token_to_id(marker): marker for marker in markers}
        if not most:
            self._emit(None, "", None, "max_tokens")

    def take(self, outputs: DeviceBuffer, row: int) -> None:
        constraint = self._finder.constraint if self._finder else self._constraint
        if (token := self._pick(outputs, row, constraint)) in self._model.stop_tokens:
            self._emit(None, "", None, "stop token")
            return
        self.tokens.append(token)
        if constraint:
            constraint.add(token)
        reason = ""
        if self._constraint and self._constraint.is_complete:
            reason = "complete"
        elif len(self.tokens) - self.prompt_tokens >= self._most:
            reason = "max_tokens"
        elif len(self.tokens) > self._context:
            reason = "context"
        if token in self._markers:
            text = self._detokenizer.rest() + self._markers[token]
        else:
            text = self._detokenizer.add(token)
        self._emit(token, text, self._logprob(outputs, row, token), reason)

    def _pick(self, logits: DeviceBuffer, row: int, constraint: Constraint | None) -> int:
        size, made = self._sampler.vocabulary, len(self.tokens) - self.prompt_tokens
        allowed = constraint.allowed()[:size] if constraint else None
        changes = adjustments(
            self.tokens, made, self._rules, self.options, self._model.stop_tokens, allowed, size
        )
        return self._sampler.pick(logits, row, changes, self._rules, self._random.random())

    def _logprob(self, logits: DeviceBuffer, row: int, token: int) -> Logprob | None:
        if self.options.logprobs is None:
            return None
        ranked = self._sampler.logprobs(logits, row, token)[: 1 + int(self.options.logprobs)]
        own, *others = (Logprob(n, bytes_of(self._model.tokenizer, n), x) for n, x in ranked)
        return own._replace(alternatives=tuple(others))

    def _emit(self, token: int | None, text: str, logprob: Logprob | None, reason: str) -> None:
        """Text passes the search for calls, and then that for stop strings. Each may hold some."""
        text, calls = text + (self._detokenizer.rest() if reason else ""), list[ToolCall]()
        if finder := self._finder:
            text, calls = finder.add(text)
            reason = "complete" if finder.is_done else reason
            text += finder.rest() if reason else ""
        text, stop, _ = self._stops.add(text)
        if stop is not None:
            reason = "stop string"
        elif reason:
            text += self._stops.held
        self.events.append(Piece(token, text, calls, logprob, reason))
        self.is_done |= bool(reason)
