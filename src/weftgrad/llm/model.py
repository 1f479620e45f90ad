"""Loads a language model, and gives its Python API."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from weftgrad.errors import DTypeError
from weftgrad.llm.checkpoint import Checkpoint
from weftgrad.llm.compiled import Array, download
from weftgrad.llm.engine import Engine, split_options
from weftgrad.llm.from_gguf import read_gguf_model
from weftgrad.llm.from_transformers import read_transformers
from weftgrad.llm.generation import Generation, Piece, Reply
from weftgrad.llm.hub import Files
from weftgrad.llm.options import GenerationError, Options
from weftgrad.llm.prompts import Message, Prompt
from weftgrad.llm.runner import Runner
from weftgrad.llm.scheduler import Request
from weftgrad.llm.tools import Toolbox, Tools
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.promotion import DTypeLike, to_dtype

DEFAULT_CONTEXT, DEFAULT_LENGTH = 4096, 256


def load(
    model: str | os.PathLike[str],
    dtype: DTypeLike = "float32",
    context: int | None = None,
    *,
    cache: int | None = None,
    mmap: bool = False,
    ignore: Collection[str] = (),
    exact: bool = False,
) -> LanguageModel:
    """`model` is a folder, a GGUF file, or on the Hub owner/model or owner/model/file.gguf.

    It computes in `dtype`, on the default device. `context` is the most tokens in one sequence: by
    default the model's own limit, up to 4,096. `cache` is the most in all sequences together.
    `mmap` is as in `safe_load`. `ignore` names keys of the model's files to skip, which would
    otherwise be followed or refused.

    On a CPU, products with quantised weights round their activations to bytes too, as llama.cpp
    does. `exact` keeps them as floats, which is slower. So does `mmap`, which reads in place.
    """
    if (wanted := to_dtype(dtype)) not in (dtypes.float32, dtypes.float16, dtypes.bfloat16):
        raise DTypeError(f"a language model computes in float32, float16 or bfloat16, not {wanted}")
    name = os.path.expanduser(model)
    checkpoint = _read(name, mmap, {ignore} if isinstance(ignore, str) else set(ignore))
    most = checkpoint.architecture.context
    if context is not None and not 1 < context <= most:
        raise GenerationError(f"the context of {name} can be from 2 to {most}, not {context}")
    context = context or min(most, checkpoint.pooling.longest or DEFAULT_CONTEXT)
    if cache is not None and cache < context:
        raise GenerationError(f"a cache of {cache} tokens cannot hold a context of {context}")
    return LanguageModel(
        Engine(checkpoint, Runner(checkpoint, context, wanted, cache, exact, mmap))
    )


def _read(name: str, mmap: bool, ignored: set[str]) -> Checkpoint:
    if os.path.isdir(name):
        return read_transformers(Files(name, ignored), mmap)
    if os.path.exists(name):
        return read_gguf_model(name, Path, mmap, ignored)
    if on_hub := re.fullmatch(r"([^/.][^/]*/[^/]+)/(.+\.gguf)", name):
        return read_gguf_model(on_hub[2], Files(on_hub[1]).need, mmap, ignored)
    if name.endswith(".gguf"):
        raise FileNotFoundError(f"there is no file {name}")
    return read_transformers(Files(name, ignored), mmap)


class LanguageModel:
    """Made by `load`. Generations that are under way together, in any threads, share each step.

    [The manual](language.md#options) lists the options. The model's files give their defaults.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.tokenizer: Any = engine.checkpoint.tokenizer  # A `tokenizers.Tokenizer`.
        self.context, self.report = engine.runner.context, Reply(0)

    def logits(self, prompt: Prompt) -> Tensor:
        """For the token after the prompt, which is text or tokens."""
        self._engine.require(is_encoder=False)
        runner, tokens = self._engine.runner, self._engine.prompter.tokens(prompt)
        (logits,) = self._engine.scheduler.run(_Logits(tokens, runner.vocabulary))
        return Tensor(logits, runner.device)

    def tokens(self, prompt: Prompt, **options: Any) -> Iterator[int]:
        """The tokens that follow, up to but without the stop token."""
        pieces = self._pieces(self._generation(prompt, Options.of(options)))
        return (piece.token for piece in pieces if piece.token is not None)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The text that follows, in pieces of whole characters."""
        pieces = self._pieces(self._generation(prompt, Options.of(options)))
        return (piece.text for piece in pieces if piece.text)

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """All that `stream` gives, as one text."""
        return self.complete(prompt, **options).text

    def complete(self, prompt: Prompt, **options: Any) -> Reply:
        """The same text, with its counts, times and log-probabilities."""
        return self._finished(self._generation(prompt, Options.of(options)))

    def chat_prompt(
        self, messages: Sequence[Message], tools: Tools | None = None, **switches: Any
    ) -> list[int]:
        """The tokens of a conversation, after which it is the model's turn.

        `switches` are the template's own, such as `enable_thinking`.
        """
        return self._engine.chat_prompt(messages, tools, switches)

    def chat(self, messages: Sequence[Message], **options: Any) -> str:
        """The text of the `reply` to a list like [{"role": "user", "content": "Hello"}]."""
        return self.reply(messages, **options).text

    def reply(
        self,
        messages: Sequence[Message],
        *,
        tools: Tools | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        **options: Any,
    ) -> Reply:
        """With its tool calls. Tools are as in OpenAI's API. It takes a template's switches too."""
        known, switches = split_options(options)
        prompt = self.chat_prompt(messages, tools, **switches)
        toolbox = self._engine.toolbox(tools, tool_choice, parallel_tool_calls)
        return self._finished(self._generation(prompt, known, toolbox))

    def embed(self, texts: str | Sequence[Prompt]) -> Tensor:
        """An encoder's vector for a text, or a row for each of several."""
        engine = self._engine
        requests = [*map(engine.embedding, [texts] if isinstance(texts, str) else texts)]
        vectors = np.array([*engine.scheduler.run(*requests)], np.float32)
        shape = (engine.pooler.width,) if isinstance(texts, str) else (-1, engine.pooler.width)
        return Tensor(vectors.reshape(shape), engine.runner.device)

    def _generation(
        self, prompt: Prompt, options: Options, toolbox: Toolbox | None = None
    ) -> Generation:
        return self._engine.generations(prompt, options, DEFAULT_LENGTH, toolbox, 1)[0]

    def _finished(self, generation: Generation) -> Reply:
        for _ in self._pieces(generation, reply := Reply(generation.prompt_tokens)):
            pass
        return reply

    def _pieces(self, generation: Generation, reply: Reply | None = None) -> Iterator[Piece]:
        self.report = reply = reply or Reply(generation.prompt_tokens)
        start = time.perf_counter()
        with closing(self._engine.scheduler.run(generation)) as pieces:
            for piece in pieces:
                if not reply.tokens:
                    reply.first_seconds = time.perf_counter() - start
                elif piece.token is not None:
                    reply.later_seconds += time.perf_counter() - start
                reply.add(piece)
                reply.cached_tokens = generation.reused
                yield piece
                start = time.perf_counter()


class _Logits(Request[Array]):
    def __init__(self, tokens: list[int], vocabulary: int) -> None:
        super().__init__(tokens)
        self._vocabulary = vocabulary

    def take(self, outputs: DeviceBuffer, row: int) -> None:
        self.events.append(download(outputs, np.float32).reshape(-1, self._vocabulary)[row])
        self.is_done = True
