"""From a text or a conversation to tokens.

In a conversation, only the template may write special tokens. Otherwise a user who spelled one
could end their own turn, and go on as the system. So such a spelling is swapped for a placeholder
while the template runs, and is then tokenised as plain text.
"""

from __future__ import annotations

import operator
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from weftgrad.llm.checkpoint import Checkpoint
from weftgrad.llm.options import ContextError, GenerationError
from weftgrad.llm.templates import Template
from weftgrad.support.extras import optional

Prompt = str | Sequence[int]
Message = Mapping[str, Any]
CHARACTERS_PER_TOKEN, QUICK_TO_TOKENIZE = 64, 1 << 18
_OURS = {"messages", "tools", "add_generation_prompt"}  # Of a template's variables.


class Prompter:
    """One model's tokenizer and chat template."""

    def __init__(self, checkpoint: Checkpoint, context: int, vocabulary: int) -> None:
        self._checkpoint, self._tokenizer = checkpoint, checkpoint.tokenizer
        self._context, self._vocabulary = context, vocabulary
        self._mark = secrets.token_hex(12)  # Plain letters, which any filter leaves as they are.

    def tokens(self, prompt: Prompt) -> list[int]:
        """Checks that the model can take it. Here a special token's spelling is that token."""
        if isinstance(prompt, str):
            self._check_length(prompt)
            tokens = _encoded(self._tokenizer, prompt, add_special_tokens=True)
        else:
            tokens = [*map(operator.index, prompt)]
        if not tokens:
            raise GenerationError("the prompt is empty")
        if len(tokens) > self._context:
            raise ContextError(
                f"the prompt has {len(tokens)} tokens, and the context {self._context}"
            )
        self.check_tokens(tokens)
        return tokens

    def _check_length(self, text: str) -> None:
        """Refuses at once what could not fit, and would take long to tokenise."""
        if len(text) > max(self._context * CHARACTERS_PER_TOKEN, QUICK_TO_TOKENIZE):
            raise ContextError(
                f"the prompt has {len(text):,} characters, and the context {self._context} tokens"
            )

    def check_tokens(self, tokens: Sequence[int]) -> None:
        for token in (x for x in tokens if x not in range(self._vocabulary)):
            raise GenerationError(f"there is no token {token!r}: the model has {self._vocabulary}")

    def chat(
        self, messages: Sequence[Message], tools: Any, switches: Mapping[str, Any]
    ) -> list[int]:
        template, model = self.template, self._checkpoint
        if isinstance(messages, str) or not all(
            isinstance(m, Mapping) and "role" in m for m in messages
        ):
            raise GenerationError('messages are a list like [{"role": "user", "content": "Hello"}]')
        if tools and "tools" not in template.variables:
            raise GenerationError(f"the chat template of {model.name} does not take tools")
        own = sorted(template.variables - _OURS - model.special_tokens.keys())
        for name in switches.keys() - own:
            known = ", ".join(own) or "none"
            raise GenerationError(
                f"{name!r:.60} is no option, and no switch of the chat template, which has {known}"
            )
        given = self._escaped({"messages": messages, "tools": tools or None, **switches})
        fixed = {"add_generation_prompt": True, "documents": None, **model.special_tokens}
        self._check_length(text := template.render(fixed | given))
        tokens = self._unescaped(text) if self._mark in text else _encoded(self._tokenizer, text)
        start = model.chat_start
        return tokens if start is None or tokens[:1] == [start] else [start, *tokens]

    @cached_property
    def template(self) -> Template:
        if (source := self._checkpoint.chat_template) is None:
            raise GenerationError(f"{self._checkpoint.name} has no chat template: use generate")
        return Template(source, self._checkpoint.name)

    # ---- Special tokens in a conversation ----

    @cached_property
    def _specials(self) -> dict[int, Any]:
        return {n: x for n, x in self._tokenizer.get_added_tokens_decoder().items() if x.special}

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {token.content: number for number, token in self._specials.items()}

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        longest_first = sorted(self._numbers, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spellings.sub(lambda x: f"{self._mark}t{self._numbers[x[0]]}z", value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(x) for key, x in value.items()}
        return [*map(self._escaped, value)] if isinstance(value, list | tuple) else value

    def _unescaped(self, text: str) -> list[int]:
        """The spellings that are left are the template's. They become aliases, which are tokens."""
        if not self._tokenizer.encode_special_tokens:
            text = self._spellings.sub(lambda x: self._alias(self._numbers[x[0]]), text)
        text = re.sub(rf"{self._mark}t(\d+)z", lambda x: self._specials[int(x[1])].content, text)
        tokenizer, originals = self._with_aliases
        return [originals.get(token, token) for token in _encoded(tokenizer, text)]

    def _alias(self, number: int) -> str:
        return f"<{self._mark}s{number}>"

    @cached_property
    def _with_aliases(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer that takes special tokens for text, and each alias's original."""
        library = optional("tokenizers")
        copy = library.Tokenizer.from_str(self._tokenizer.to_str())
        copy.encode_special_tokens = True
        copy.add_tokens(
            [
                library.AddedToken(
                    self._alias(n), lstrip=x.lstrip, rstrip=x.rstrip, normalized=x.normalized
                )
                for n, x in self._specials.items()
            ]
        )
        return copy, {copy.token_to_id(self._alias(n)): n for n in self._specials}


def _encoded(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise GenerationError(f"the prompt is not valid Unicode at {error.start}") from None
    # Unlike `encode`, this lets go of the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
