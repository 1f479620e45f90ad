"""The bodies of requests. A field that is not listed here is refused, unless it is null."""

from __future__ import annotations

from dataclasses import fields
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from weftgrad.llm.options import Options
from weftgrad.serve.errors import ApiError

MOST_CHOICES, MOST_INPUTS, MOST_MESSAGES = 128, 2048, 4096
T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # Listing a million faults would take seconds.
Texts = str | Items[int] | Items[str] | Items[Items[int]]  # One or several, as text or as tokens.
_NO_LIMIT = 1 << 30


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: x for k, x in given.items() if x is not None} if type(given) is dict else given


class Body(_Object):
    model: str | None = None
    user: str = ""  # A label for a provider's own records. It asks for nothing.

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = pydantic_core.from_json(data, allow_inf_nan=False)  # It limits the nesting.
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _first_fault(error) from None


def _first_fault(error: ValidationError) -> ApiError:
    """Of a union's alternatives, the one that fitted furthest has the telling fault."""
    fault = max(error.errors(include_input=False), key=lambda x: len(x["loc"]))
    where = ".".join(str(x) for x in fault["loc"] if x != "str" and "[" not in str(x))[:200]
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{where} is not supported", "unsupported_parameter", where)
    return ApiError(400, f"{where or 'the body'}: {fault['msg']}", param=where or None)


def each_text(texts: Texts, most: int, param: str) -> list[Any]:
    is_one = isinstance(texts, str) or not texts or isinstance(texts[0], int)
    listed: list[Any] = [texts] if is_one else [*texts]
    if len(listed) > most:
        raise ApiError(400, f"{param} may have up to {most} texts here", param=param)
    return listed


# ---- What both kinds of completion have ----


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Sampling(Body):
    max_tokens: int | None = None
    temperature: Annotated[float, Field(le=2)] | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    seed: int | None = None
    stop: str | Items[str] = []
    response_format: dict[str, Any] | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    def options(self, **own: Any) -> Options:
        """Clients write top-k as 0 or -1 to turn it off, and top-p as 0 for the likeliest token."""
        given = {x.name: getattr(self, x.name) for x in fields(Options)}
        given["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        given["top_k"] = _NO_LIMIT if self.top_k in (0, -1) else self.top_k
        given["top_p"] = 1 / _NO_LIMIT if self.top_p == 0 else self.top_p
        return Options(**given | own)


class Completion(Sampling):
    prompt: Texts
    max_tokens: int | None = 16  # OpenAI's default.
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs is not supported")
        return self


# ---- Chat ----


class _Part(_Object):
    type: Literal["text"]
    text: str


class _Function(_Object):
    name: str
    arguments: str


class _Call(_Object):
    id: str
    type: Literal["function"] = "function"
    function: _Function
    index: int = 0  # A client may send back what it got from a stream.

    def for_template(self) -> dict[str, Any]:
        try:
            arguments = pydantic_core.from_json(self.function.arguments or "{}")
        except ValueError as error:
            raise ApiError(400, f"a tool call's arguments are not JSON: {error}") from None
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": self.type, "function": function}


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_Part] = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: Items[_Call] = []
    tool_call_id: str = ""
    annotations: list[Any] = Field([], max_length=0)

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ValueError("a message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        """As transformers' templates expect it."""
        parts = [self.content] if isinstance(self.content, str) else [x.text for x in self.content]
        others = self.model_dump(include={"name", "reasoning_content", "tool_call_id"})
        others["tool_calls"] = [call.for_template() for call in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(parts)} | {k: x for k, x in others.items() if x}


class Chat(Sampling):
    messages: Items[_Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: Items[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    # The template's own switches, of which two may also stand alone.
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    store: Literal[False] = False
    modalities: Items[Literal["text"]] = []

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        return self

    def options(self, **own: Any) -> Options:
        most = self.max_completion_tokens if self.max_tokens is None else self.max_tokens
        return super().options(
            max_tokens=most, logprobs=self.top_logprobs if self.logprobs else None
        )

    def switches(self) -> dict[str, Any]:
        alone = self.model_dump(include={"enable_thinking", "reasoning_effort"}, exclude_none=True)
        return self.chat_template_kwargs | alone


class Embeddings(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
