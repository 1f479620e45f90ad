"""The endpoints. Each parses its body, makes the engine's requests, and sends what they give."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from weftgrad.ir.attention import PAGE_SIZE
from weftgrad.llm.embeddings import Embedding
from weftgrad.llm.engine import Engine
from weftgrad.llm.generation import Generation
from weftgrad.llm.tools import Toolbox
from weftgrad.serve import answers, protocol
from weftgrad.serve.answers import Answer, Json
from weftgrad.serve.errors import ApiError
from weftgrad.serve.guards import read_body
from weftgrad.serve.schemas import try_in_child
from weftgrad.serve.worker import Worker

B = TypeVar("B", bound=protocol.Body)
Result = Json | AsyncGenerator[Json, None]  # A whole body, or the chunks of a stream.
Handler = Callable[[bytes], Awaitable[Result]]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Service:
    """One model's endpoints. Parsing, templates and grammars run in threads, beside the loop."""

    def __init__(self, engine: Engine, names: Sequence[str], most_requests: int) -> None:
        """It answers to all of `names`, and calls itself by the first."""
        self.engine, self.worker = engine, Worker(engine.scheduler)
        engine.grammars.vet = try_in_child
        self.names, self.most_requests, self.requests = names, most_requests, 0
        self._card = {"id": names[0], "object": "model", "created": int(time.time())}
        self._card |= {"owned_by": "weftgrad", "max_model_len": engine.runner.context}

    def app(self) -> Starlette:
        routes = [
            Route("/health", self.health),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/v1/chat/completions", _Exchange(self, self.chat), methods=["POST"]),
            Route("/v1/completions", _Exchange(self, self.completions), methods=["POST"]),
            Route("/v1/embeddings", _Exchange(self, self.embeddings), methods=["POST"]),
        ]

        async def refuse(_: Request, error: Exception) -> Response:
            return ApiError.of(error).response()

        return Starlette(
            routes=routes, exception_handlers={HTTPException: refuse, ApiError: refuse}
        )

    async def health(self, request: Request) -> Response:
        """The load would tell of other users' texts, so it takes the key to see that."""
        pool = self.engine.scheduler.pool
        load = {
            "requests": self.requests,
            "cache_tokens": pool.count * PAGE_SIZE,
            "cache_tokens_in_use": (pool.count - pool.available) * PAGE_SIZE,
        }
        return JSONResponse({"status": "ok", **(load if request.auth else {})})

    async def models(self, _: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return JSONResponse(self._card)

    async def chat(self, data: bytes) -> Result:
        return await self._generated(*await asyncio.to_thread(self._chat, data))

    async def completions(self, data: bytes) -> Result:
        return await self._generated(*await asyncio.to_thread(self._completion, data))

    async def embeddings(self, data: bytes) -> Result:
        body, requests = await asyncio.to_thread(self._embeddings, data)
        async with aclosing(self.worker.events(requests)) as events:
            found = {index: vector async for index, vector in events}
        vectors = [found[index] for index in range(len(requests))]
        tokens = sum(len(request.tokens) for request in requests)
        return answers.embeddings(self.names[0], vectors, tokens, body.encoding_format == "base64")

    # ---- From a body to the engine's requests ----

    def _parsed(self, kind: type[B], data: bytes) -> B:
        if (body := kind.parse(data)).model is not None:
            self._check_name(body.model)
        return body

    def _check_name(self, name: str) -> None:
        if name not in self.names:
            why = f"there is no model {name!r:.200}: this server has {self.names[0]!r}"
            raise ApiError(404, why, "model_not_found", "model")

    def _chat(self, data: bytes) -> tuple[protocol.Sampling, Answer]:
        body, engine = self._parsed(protocol.Chat, data), self.engine
        messages = [message.for_template() for message in body.messages]
        prompt = engine.chat_prompt(messages, body.tools, body.switches())
        toolbox = engine.toolbox(body.tools, body.tool_choice, body.parallel_tool_calls)
        return body, answers.ChatAnswer(self.names[0], self._choices(body, prompt, toolbox), body.n)

    def _completion(self, data: bytes) -> tuple[protocol.Sampling, Answer]:
        body, tokenizer = self._parsed(protocol.Completion, data), self.engine.checkpoint.tokenizer
        prompts = protocol.each_text(body.prompt, protocol.MOST_CHOICES // body.n, "prompt")
        choices = [x for prompt in prompts for x in self._choices(body, prompt)]
        texts = [x if isinstance(x, str) else tokenizer.decode(x) for x in prompts]
        return body, answers.CompletionAnswer(self.names[0], choices, texts, body.echo)

    def _choices(
        self, body: protocol.Sampling, prompt: str | list[int], toolbox: Toolbox | None = None
    ) -> list[Generation]:
        return self.engine.generations(
            prompt, body.options(), self.engine.runner.context, toolbox, body.n
        )

    def _embeddings(self, data: bytes) -> tuple[protocol.Embeddings, list[Embedding]]:
        body = self._parsed(protocol.Embeddings, data)
        texts = protocol.each_text(body.input, protocol.MOST_INPUTS, "input")
        if "" in texts:
            raise ApiError(400, "an input is empty", param="input")
        requests = [*map(self.engine.embedding, texts)]
        if body.dimensions not in (None, width := self.engine.pooler.width):
            raise ApiError(400, f"this model's vectors have {width} dimensions", param="dimensions")
        return body, requests

    # ---- From their events to a response ----

    async def _generated(self, body: protocol.Sampling, answer: Answer) -> Result:
        if body.stream:
            return self._chunks(answer, body.stream_options.include_usage)
        async with aclosing(self.worker.events(answer.generations)) as events:
            async for index, piece in events:
                answer.replies[index].add(piece)
        return answer.whole()

    async def _chunks(self, answer: Answer, has_usage: bool) -> AsyncGenerator[Json, None]:
        for chunk in answer.first_chunks():
            yield chunk
        async with aclosing(self.worker.events(answer.generations)) as events:
            async for index, piece in events:
                answer.replies[index].add(piece)
                for chunk in answer.chunks(index, piece):
                    yield chunk
        if has_usage:
            yield answer.usage_chunk()


class _Exchange:
    """An ASGI endpoint. It holds a place in the queue, and gives up when its client leaves."""

    def __init__(self, service: Service, handler: Handler) -> None:
        self._service, self._handler = service, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        data, service = await read_body(Request(scope, receive)), self._service
        if service.requests >= service.most_requests:
            why = f"the server is busy with {service.requests} requests: try again soon"
            raise ApiError(429, why, "rate_limit_exceeded")
        service.requests += 1
        try:
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(data, scope, receive, send))
                await receive()  # Only a disconnect can follow the body, or the response's end.
                answering.cancel()
        finally:
            service.requests -= 1

    async def _answer(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            result = await self._handler(data)
        except Exception as error:
            await ApiError.of(error).response()(scope, receive, send)
            return
        if isinstance(result, dict):
            await JSONResponse(result)(scope, receive, send)
        else:
            await _stream(result, send)


async def _stream(chunks: AsyncGenerator[Json, None], send: Send) -> None:
    """Server-sent events. JSON in ASCII has nothing that a client could take for a line's end."""

    async def write(data: str, is_last: bool = False) -> None:
        body = f"data: {data}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})
        await asyncio.sleep(0)  # Or a backlog would keep the loop from seeing the client leave.

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async with aclosing(chunks):
            async for chunk in chunks:
                await write(json.dumps(chunk))
    except Exception as error:
        await write(json.dumps(ApiError.of(error).body()), is_last=True)
    else:
        await write("[DONE]", is_last=True)
