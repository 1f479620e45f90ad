"""Loads a language model, and continues text with it."""

from __future__ import annotations

import operator
import os
import re
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weftgrad.errors import DTypeError
from weftgrad.llm.checkpoint import Checkpoint
from weftgrad.llm.from_gguf import read_gguf_model
from weftgrad.llm.from_transformers import read_transformers
from weftgrad.llm.hub import Files
from weftgrad.llm.network import Network
from weftgrad.llm.penalties import penalized
from weftgrad.llm.sampling import GenerationError, Sampler
from weftgrad.llm.text import Message, chat_prompt, pieces
from weftgrad.runtime.device import Device
from weftgrad.support import settings
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.promotion import DTypeLike, to_dtype

DEFAULT_CONTEXT, DEFAULT_LENGTH = 4096, 256
Prompt = str | Sequence[int]


def load(
    model: str | os.PathLike[str],
    dtype: DTypeLike = "float32",
    context: int | None = None,
    *,
    mmap: bool = False,
    ignore: Collection[str] = (),
    exact: bool = False,
) -> LanguageModel:
    """`model` is a folder, a GGUF file, or on the Hub owner/model or owner/model/file.gguf.

    It computes in `dtype`, on the default device. `context` is the most tokens that it can hold: by
    default the model's own limit, up to 4,096. `mmap` is as in `safe_load`. `ignore` names keys of
    the model's files to skip, which would otherwise be followed or refused.

    On a CPU, products with quantised weights round their activations to bytes too, as llama.cpp
    does. `exact` keeps them as floats, which is slower. So does `mmap`, which copies no weight.
    """
    if (wanted := to_dtype(dtype)) not in (dtypes.float32, dtypes.float16, dtypes.bfloat16):
        raise DTypeError(f"a language model computes in float32, float16 or bfloat16, not {wanted}")
    name, ignored = os.path.expanduser(model), {ignore} if isinstance(ignore, str) else set(ignore)
    if os.path.exists(name) and not os.path.isdir(name):
        checkpoint = read_gguf_model(Path(name), mmap, ignored)
    elif on_hub := not os.path.exists(name) and re.fullmatch(
        r"([^/.][^/]*/[^/]+)/(.+\.gguf)", name
    ):
        checkpoint = read_gguf_model(Files(on_hub[1]).need(on_hub[2]), mmap, ignored)
    elif name.endswith(".gguf") and not os.path.exists(name):
        raise FileNotFoundError(f"there is no file {name}")
    else:
        checkpoint = read_transformers(Files(name, ignored), mmap)
    most = checkpoint.architecture.context
    if context is not None and not 1 < context <= most:
        raise GenerationError(f"the context of {name} can be from 2 to {most}, not {context}")
    return LanguageModel(
        checkpoint,
        Network(checkpoint, context or min(most, DEFAULT_CONTEXT), wanted, exact or mmap),
    )


@dataclass
class Report:
    """Counts and times of the latest generation. Times exclude the caller's work between tokens."""

    prompt_tokens: int
    tokens: int = 0
    first_seconds: float = 0  # Time to first token, which includes prefill.
    later_seconds: float = 0
    reason: str = ""  # Why it ended: "stop token", "max_tokens" or "context".


class LanguageModel:
    """Made by `load`. It reuses the KV cache for the prefix that a prompt shares with the last."""

    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        self._checkpoint, self._network, self._device = checkpoint, network, Device.DEFAULT
        self._cached: list[int] = []
        self._lock = threading.Lock()
        self.tokenizer: Any = checkpoint.tokenizer  # A `tokenizers.Tokenizer`.
        self.context, self.report = network.context, Report(0)

    def logits(self, prompt: Prompt) -> Tensor:
        """For the token after the prompt, which is text or tokens."""
        return self._logits(self._encoded(prompt))

    def tokens(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The tokens that follow, up to but without the stop token.

        An option that is not given comes from the model's files. Decoding is greedy if
        `temperature` is 0, or if neither those files nor an option such as `seed` ask for sampling.
        """
        tokens, defaults = self._encoded(prompt), self._checkpoint.decoding
        if max_tokens is None:
            room = (
                max(defaults.max_length - len(tokens), 0) if defaults.max_length else DEFAULT_LENGTH
            )
            max_tokens = min(defaults.max_tokens or room, DEFAULT_LENGTH)
        if operator.index(max_tokens) < 0:
            raise GenerationError(f"max_tokens cannot be {max_tokens}")
        sampler = Sampler(temperature, top_k, top_p, seed, min_p, repetition_penalty, defaults)
        return self._continued(tokens, max_tokens, sampler)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The text that follows, in pieces of whole characters. The options are `tokens`'s."""
        given = self._encoded(prompt)
        return pieces(self.tokenizer, given, self.tokens(given, **options))

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """All that `stream` gives, as one text."""
        return "".join(self.stream(prompt, **options))

    def chat_prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens of a conversation, after which it is the model's turn."""
        tokens = self._tokenized(chat_prompt(self._checkpoint, messages), is_whole=True)
        start = self._checkpoint.chat_start
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    def chat(self, messages: Sequence[Message], **options: Any) -> str:
        """The reply to a list like [{"role": "user", "content": "Hello"}]."""
        return self.generate(self.chat_prompt(messages), **options)

    def _tokenized(self, text: str, is_whole: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise GenerationError(f"the prompt is not valid Unicode at {error.start}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=not is_whole).ids)

    def _encoded(self, prompt: Prompt) -> list[int]:
        tokens = (
            self._tokenized(prompt) if isinstance(prompt, str) else [*map(operator.index, prompt)]
        )
        if not tokens:
            raise GenerationError("the prompt is empty")
        if len(tokens) > self.context:
            raise GenerationError(
                f"the prompt has {len(tokens)} tokens, and the context {self.context}"
            )
        for token in (t for t in tokens if not 0 <= t < self._network.vocabulary):
            raise GenerationError(
                f"there is no token {token}: the model has {self._network.vocabulary}"
            )
        return tokens

    def _logits(self, tokens: list[int]) -> Tensor:
        """Runs only the tokens past the cached prefix. So several generations may interleave."""
        with self._lock, settings.Context(DEV=self._device):
            same = min(len(self._cached), len(tokens) - 1)
            if self._cached[:same] != tokens[:same]:
                same = next(i for i in range(same) if self._cached[i] != tokens[i])
            del self._cached[same:]  # First, in case the run is interrupted.
            logits = self._network(tokens[same:], same)
            self._cached += tokens[same:]
            return logits

    def _continued(self, tokens: list[int], most: int, sampler: Sampler) -> Iterator[int]:
        self.report = report = Report(len(tokens))
        stops = self._checkpoint.stop_tokens
        while report.tokens < most and len(tokens) <= self.context:
            start = time.perf_counter()
            logits = penalized(self._logits(tokens), tokens, report.tokens, sampler.rules, stops)
            if (token := sampler(logits)) in stops:
                report.reason = "stop token"
                return
            if report.tokens:
                report.later_seconds += time.perf_counter() - start
            else:
                report.first_seconds = time.perf_counter() - start
            report.tokens += 1
            tokens.append(token)
            yield token
        report.reason = "max_tokens" if report.tokens == most else "context"
