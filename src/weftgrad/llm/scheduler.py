"""Continuous batching: before each step, picks the tokens that run, and finds pages for them.

Every sequence that is decoding gets its one token, and prefill fills up the step in chunks. When
pages run out, the latest sequence is preempted, and is later computed again. None of this can
change a result, since a token's bits depend only on the tokens before it.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Generator
from typing import Any, Generic, TypeVar

from weftgrad.llm.pages import BlockTable, PagePool
from weftgrad.llm.runner import Chunk, Runner
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.interrupts import Uninterrupted

T = TypeVar("T")

MOST_SEQUENCES = 64  # In a step.
PREFILL_BESIDE_DECODING = 64  # Tokens. More would make the replies that are under way stutter.
LOOKAHEAD = 2  # A sequence waits once so many of its events are unread.


class Request(Generic[T]):
    """A sequence to run. A subclass says what becomes of the network's output."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens, self.table = tokens, BlockTable()
        self.events = deque[T | Exception]()
        self.reused = 0  # The tokens of its prompt that the cache already had.
        self.has_run = False
        # Any thread may set it, at any time, to cancel. The next step then frees its pages.
        self.is_done = False

    def take(self, outputs: DeviceBuffer, row: int) -> None:
        """Called once all its tokens have run. It adds an event, and a token unless it is done."""
        raise NotImplementedError

    @property
    def left(self) -> int:
        return len(self.tokens) - self.table.filled


class Scheduler:
    """It has no thread of its own: whoever wants a result calls `step`, which serves everyone."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.pool = runner, PagePool(runner.pages)
        self.most_sequences = MOST_SEQUENCES
        self._arrived = deque[Request[Any]]()
        self._requests: list[Request[Any]] = []  # The oldest first, which is their priority.
        self._lock = threading.RLock()

    def add(self, request: Request[Any]) -> None:
        self._arrived.append(request)

    def run(self, *requests: Request[T]) -> Generator[T]:
        """The events of each in turn. Those that the caller abandons are cancelled."""
        try:
            self._arrived.extend(requests)
            for request in requests:
                while event := self._next_event(request):
                    if isinstance(event[0], Exception):
                        raise event[0]
                    yield event[0]
        finally:
            for request in requests:
                request.is_done = True

    def _next_event(self, request: Request[T]) -> tuple[T | Exception, ...]:
        while not request.events:
            with self._lock:  # Meanwhile another thread's step may serve it.
                if not request.events and request.is_done:
                    return ()
                if not request.events:
                    self.step()
        return (request.events.popleft(),)

    def step(self) -> list[Request[Any]]:
        """Runs one batch, and gives the requests in it. An error goes to those that it concerns."""
        with self._lock:
            if not self.runner.has_cache:
                self.forget()
                self.runner.start()
            with Uninterrupted():
                while self._arrived:
                    self._requests.append(self._arrived.popleft())
                self._drop_done()
                batch = self._shares(self._with_pages())
            if batch:
                self._run(batch)
            return list(batch)

    def forget(self) -> None:
        """Empties the KV cache."""
        with self._lock:
            self.pool = PagePool(self.runner.pages)
            for request in self._requests:
                request.table = BlockTable()

    def _drop_done(self) -> None:
        for request in [x for x in self._requests if x.is_done]:
            self.pool.release(request.table)
            self._requests.remove(request)

    def _with_pages(self) -> list[Request[Any]]:
        """The oldest that are not waiting for their reader, as far as there are pages for them."""
        ready = [x for x in self._requests if len(x.events) < LOOKAHEAD][: self.most_sequences]
        paused = [x for x in self._requests if x.table.pages and x not in ready]
        for request in ready:  # Which preemption shortens.
            is_long = 0 < self.runner.longest_short < len(request.tokens)
            if request.table.salt != (salt := b"long" * is_long):  # LongRoPE changes all its keys.
                self.pool.release(request.table)
                request.table = BlockTable(salt)
            saved = self.pool.reuse(request.table, request.tokens)
            request.reused += 0 if request.has_run else saved
            while not self.pool.reserve(request.table, len(request.tokens)):
                self.pool.release((victim := (paused or ready).pop()).table)
                victim.reused *= victim.has_run
                if victim is request:
                    break
        return ready

    def _shares(self, ready: list[Request[Any]]) -> dict[Request[Any], int]:
        """How many tokens of each will run."""
        shares = {x: 1 for x in ready if x.left == 1}
        prompts = [x for x in ready if x.left > 1]
        room = self.runner.most_tokens - len(shares)
        if self.runner.is_encoder:  # A text runs whole, or not at all.
            shares, room = {}, self.runner.most_tokens
            for request in ready:
                if request.left <= room:
                    shares[request], room = request.left, room - request.left
            return shares
        room = min(room, PREFILL_BESIDE_DECODING) if shares else room
        # The oldest prompt gets half, so it never starves. Short ones then go ahead of long ones.
        for oldest in prompts[:1]:
            shares[oldest] = min(oldest.left, room // 2)
            room -= shares[oldest]
        for request in sorted(prompts, key=lambda x: x.left - shares.get(x, 0)):
            if more := min(request.left - shares.get(request, 0), room):
                shares[request], room = shares.get(request, 0) + more, room - more
        return shares

    def _run(self, batch: dict[Request[Any], int]) -> None:
        chunks = [
            Chunk(x.tokens, x.table.filled, x.table.filled + count, x.table.pages)
            for x, count in batch.items()
        ]
        try:
            outputs = self.runner(chunks)
        except Exception as error:
            for request in batch:
                _fail(request, error)
            return
        with Uninterrupted():  # Ctrl-C may stop the run itself, since nothing has counted it yet.
            self._deliver(dict(zip(batch, chunks, strict=True)), outputs)
            self._drop_done()

    def _deliver(self, batch: dict[Request[Any], Chunk], outputs: DeviceBuffer) -> None:
        row = 0
        for request, chunk in batch.items():
            if not self.runner.is_encoder:  # Whose keys depend on the tokens after them too.
                self.pool.publish(request.table, request.tokens, chunk.stop)
            if chunk.stop == len(request.tokens):
                request.has_run = True
                try:
                    request.take(outputs, row)
                except Exception as error:
                    _fail(request, error)
            row += chunk.stop - chunk.start if self.runner.is_encoder else 1


def _fail(request: Request[Any], error: Exception) -> None:
    request.events.append(error)
    request.is_done = True
