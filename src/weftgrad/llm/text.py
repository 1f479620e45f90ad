"""The text around a model: chat templates on the way in, and streaming detokenisation out."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from weftgrad.llm.checkpoint import Checkpoint
from weftgrad.llm.sampling import GenerationError
from weftgrad.support.extras import optional

Message = Mapping[str, Any]
LEAD_IN = 4  # Tokens. A character has up to four bytes, and a token's space depends on its place.
BROKEN = "\N{REPLACEMENT CHARACTER}"  # What a part of a character decodes to.


def chat_prompt(checkpoint: Checkpoint, messages: Sequence[Message]) -> str:
    """Renders the template. It comes from a file, so it runs in Jinja's sandbox.

    Messages are only its data.
    """
    if checkpoint.chat_template is None:
        raise GenerationError(f"{checkpoint.name} has no chat template: use generate")
    if isinstance(messages, str) or not all(
        isinstance(m, Mapping) and "role" in m for m in messages
    ):
        raise GenerationError('messages are a list like [{"role": "user", "content": "Hello"}]')
    jinja = optional("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )

    def refuse(why: str) -> NoReturn:
        raise ValueError(why)

    jinja.globals |= {"raise_exception": refuse, "strftime_now": time.strftime}
    jinja.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    # These tags mark text for training, and write nothing.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", checkpoint.chat_template)
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return str(jinja.from_string(source).render(checkpoint.special_tokens | given))
    except Exception as error:  # A template can raise whatever Python's operators do.
        why = " ".join(str(error).split())
        raise GenerationError(
            f"the chat template of {checkpoint.name} failed: {why:.200}"
        ) from None


def _lead_in(tokenizer: Any, prompt: Sequence[int]) -> list[int]:
    """The prompt's last tokens, from a character's start: a stray byte spoils those after it."""
    tails = [list(prompt[-count:]) for count in range(LEAD_IN, 2 * LEAD_IN)]
    return next((t for t in tails if not tokenizer.decode(t).startswith(BROKEN)), tails[0])


def pieces(tokenizer: Any, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text of the tokens as they come. One that ends within a character waits for the next."""
    shown, waiting = _lead_in(tokenizer, prompt), list[int]()

    def added() -> str:
        before, after = tokenizer.decode(shown), tokenizer.decode(shown + waiting)
        return str(after[len(before) :] if after.startswith(before) else tokenizer.decode(waiting))

    for token in tokens:
        waiting.append(token)
        if (text := added()) and not text.endswith(BROKEN):
            yield text
            shown, waiting = waiting, []
    if waiting and (text := added()):
        yield text
