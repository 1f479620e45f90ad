"""The bodies of responses: whole, or as the chunks of a stream."""

from __future__ import annotations

import base64
import secrets
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from weftgrad.llm.compiled import Array
from weftgrad.llm.generation import Generation, Logprob, Piece, Reply
from weftgrad.llm.tools import ToolCall

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for what JSON cannot write.


class Answer:
    """The choices of one request, as they grow. A subclass has an endpoint's own forms."""

    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, model: str, generations: Sequence[Generation], n: int) -> None:
        """Each prompt has `n` generations in a row."""
        self.generations, self._n = generations, n
        self.replies = [Reply(x.prompt_tokens) for x in generations]
        name = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def opening(self, index: int) -> Json | None:
        """What a stream has for a choice before its first token."""
        raise NotImplementedError

    def change(self, index: int, piece: Piece) -> Json:
        raise NotImplementedError

    def content(self, index: int) -> Json:
        raise NotImplementedError

    def first_chunks(self) -> list[Json]:
        openings = enumerate(map(self.opening, range(len(self.replies))))
        return [self._chunk([self._choice(index, x)]) for index, x in openings if x]

    def chunks(self, index: int, piece: Piece) -> list[Json]:
        """For a piece that its reply already has."""
        has_news = piece.text or piece.tool_calls or piece.logprob or piece.reason
        return [self._chunk([self._choice(index, self.change(index, piece))])] if has_news else []

    def usage_chunk(self) -> Json:
        return self._chunk([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = [self._choice(i, self.content(i)) for i in range(len(self.replies))]
        return self._head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": choices}

    def _choice(self, index: int, own: Json) -> Json:
        reply, reason = self.replies[index], None
        if reply.reason in ("max_tokens", "context"):
            reason = "length"
        elif reply.reason:
            reason = "tool_calls" if reply.tool_calls else "stop"
        return {"index": index, "logprobs": None, "finish_reason": reason} | own

    def _usage(self) -> Json:
        prompts, made = self.generations[:: self._n], sum(x.tokens for x in self.replies)
        given = sum(x.prompt_tokens for x in prompts)
        return {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": sum(x.reused for x in prompts)},
        }


class ChatAnswer(Answer):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def change(self, index: int, piece: Piece) -> Json:
        delta: Json = {"content": piece.text} if piece.text else {}
        if calls := piece.tool_calls:
            first = len(self.replies[index].tool_calls) - len(calls)
            delta["tool_calls"] = [{"index": i} | _call(x) for i, x in enumerate(calls, first)]
        return {"delta": delta} | (_chat_logprobs([piece.logprob]) if piece.logprob else {})

    def content(self, index: int) -> Json:
        reply = self.replies[index]
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.tool_calls:
            message |= {
                "content": reply.text or None,
                "tool_calls": [*map(_call, reply.tool_calls)],
            }
        is_asked = self.generations[index].options.logprobs is not None
        return {"message": message} | (_chat_logprobs(reply.logprobs) if is_asked else {})


def _call(call: ToolCall) -> Json:
    """Mistral's templates refuse an id that is not 9 letters and digits."""
    function = {"name": call.name, "arguments": call.json}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


def _chat_logprobs(logprobs: Sequence[Logprob]) -> Json:
    def entry(x: Logprob) -> Json:
        return {"token": x.text, "logprob": max(x.logprob, LEAST_LOGPROB), "bytes": [*x.bytes]}

    entries = [entry(x) | {"top_logprobs": [*map(entry, x.alternatives)]} for x in logprobs]
    return {"logprobs": {"content": entries, "refusal": None}}


class CompletionAnswer(Answer):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, generations: Sequence[Generation], prompts: Sequence[str], echo: bool
    ) -> None:
        super().__init__(model, generations, n := len(generations) // len(prompts))
        self._echoes = [prompt * echo for prompt in prompts for _ in range(n)]
        self._offsets = [len(prompt) for prompt in prompts for _ in range(n)]

    def opening(self, index: int) -> Json | None:
        return {"text": self._echoes[index]} if self._echoes[index] else None

    def change(self, index: int, piece: Piece) -> Json:
        return {"text": piece.text} | (
            self._logprobs(index, [piece.logprob]) if piece.logprob else {}
        )

    def content(self, index: int) -> Json:
        reply, is_asked = self.replies[index], self.generations[index].options.logprobs is not None
        text = {"text": self._echoes[index] + reply.text}
        return text | (self._logprobs(index, reply.logprobs) if is_asked else {})

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json:
        """An offset counts characters from the prompt's start, and so skips continuation bytes."""
        lengths = (sum(byte >> 6 != 2 for byte in x.bytes) for x in logprobs)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        likeliest = [
            {y.text: max(y.logprob, LEAST_LOGPROB) for y in (*x.alternatives, x)} for x in logprobs
        ]
        return {
            "logprobs": {
                "tokens": [x.text for x in logprobs],
                "token_logprobs": [max(x.logprob, LEAST_LOGPROB) for x in logprobs],
                "top_logprobs": likeliest,
                "text_offset": offsets,
            }
        }


def embeddings(model: str, vectors: Sequence[Array], tokens: int, is_base64: bool) -> Json:
    def written(x: Array) -> Any:
        return base64.b64encode(x.astype("<f4").tobytes()).decode() if is_base64 else x.tolist()

    data = [
        {"object": "embedding", "index": i, "embedding": written(x)} for i, x in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}
