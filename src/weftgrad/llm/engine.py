"""Makes a model's requests from what a caller asks, and refuses what the model cannot do.

The Python API and the server both come through here, and differ only in who steps the scheduler.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from weftgrad.llm.checkpoint import Checkpoint
from weftgrad.llm.embeddings import Embedding, Pooler
from weftgrad.llm.generation import Generation
from weftgrad.llm.grammars import Grammars, grammar_of
from weftgrad.llm.options import GenerationError, Options
from weftgrad.llm.prompts import Message, Prompt, Prompter
from weftgrad.llm.runner import Runner
from weftgrad.llm.sampling import Sampler
from weftgrad.llm.scheduler import Scheduler
from weftgrad.llm.tools import Toolbox, Tools


def split_options(given: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The options, and the rest, which can only be switches of a chat template."""
    names = {field.name for field in fields(Options)}
    options = Options.of({name: x for name, x in given.items() if name in names})
    return options, {name: x for name, x in given.items() if name not in names}


class Engine:
    """All the parts of one loaded model. Any thread may make requests."""

    def __init__(self, checkpoint: Checkpoint, runner: Runner) -> None:
        self.checkpoint, self.runner, self.scheduler = checkpoint, runner, Scheduler(runner)
        self.prompter = Prompter(checkpoint, runner.context, runner.vocabulary)
        self.pooler = Pooler(checkpoint.pooling, runner)
        self._sampler = Sampler(runner.vocabulary, runner.device)
        self.grammars = Grammars(checkpoint.tokenizer, runner.vocabulary, checkpoint.stop_tokens)

    def start(self) -> None:
        """Compiles all that any request can need, and commits the KV cache's memory."""
        self.runner.start(commit=True)
        self.scheduler.forget()
        if self.runner.is_encoder:
            self.pooler.start()
        else:
            self._sampler.start()
            self.grammars.start()

    def require(self, is_encoder: bool) -> None:
        if self.runner.is_encoder != is_encoder:
            does = "gives only embeddings" if self.runner.is_encoder else "gives no embeddings"
            kind = "an encoder" if self.runner.is_encoder else "a decoder"
            raise GenerationError(f"{self.checkpoint.name} is {kind}, which {does}")

    def generations(
        self, prompt: Prompt, options: Options, longest: int, toolbox: Toolbox | None, count: int
    ) -> list[Generation]:
        """Each has the next seed, and by default `longest` tokens unless the model says fewer."""
        self.require(is_encoder=False)
        tokens, defaults = self.prompter.tokens(prompt), self.checkpoint.decoding
        self.prompter.check_tokens(list(options.logit_bias))
        if (most := options.max_tokens) is None:
            room = max(defaults.max_length - len(tokens), 0) if defaults.max_length else longest
            most = min(defaults.max_tokens or room, longest)
        grammar = grammar_of(options.response_format)
        if grammar and toolbox:
            raise GenerationError('response_format goes with tools only if tool_choice is "none"')
        constraint = self.grammars.constraint(grammar) if grammar else None
        model, made = (self.checkpoint, self.runner.context, self._sampler), []
        for number in range(count):
            own = options if options.seed is None else replace(options, seed=options.seed + number)
            made.append(Generation(tokens, own, most, *model, constraint, toolbox))
        return made

    def chat_prompt(
        self, messages: Sequence[Message], tools: Tools | None, switches: Mapping[str, Any]
    ) -> list[int]:
        self.require(is_encoder=False)
        return self.prompter.chat(messages, tools, switches)

    def toolbox(
        self, tools: Tools | None, choice: str | Mapping[str, Any], is_parallel: bool
    ) -> Toolbox | None:
        template = self.checkpoint.chat_template or ""
        return Toolbox.of(tools or (), choice, is_parallel, template, self.grammars.constraint)

    def embedding(self, text: Prompt) -> Embedding:
        self.require(is_encoder=True)
        if isinstance(text, str) and self.checkpoint.pooling.is_lowercased:
            text = text.lower()
        return Embedding(self.prompter.tokens(text), self.pooler)
