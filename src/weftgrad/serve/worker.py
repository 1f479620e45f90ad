"""The thread that steps the scheduler, and hands each step's events to the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from weftgrad.llm.scheduler import Request, Scheduler

T = TypeVar("T")
_News = tuple[Request[Any], list[Any], bool]  # Its new events, and whether those are its last.


class Worker:
    """Only `_work` runs in the thread. A slow reader holds up nobody, as its events queue."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._wake, self._is_stopping = scheduler, threading.Event(), False
        self._queues: dict[Request[Any], asyncio.Queue[_News]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(
            target=self._work, args=[asyncio.get_running_loop()], name="steps"
        )
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self._wake.set()
            thread.join()

    async def events(self, requests: Sequence[Request[T]]) -> AsyncGenerator[tuple[int, T]]:
        """Each with its request's place. Closing this cancels what is left of them."""
        places, queue = {x: i for i, x in enumerate(requests)}, asyncio.Queue[_News]()
        try:
            for request in requests:
                self._queues[request] = queue
                if request.is_done:
                    queue.put_nowait(_news_of(request))
                else:
                    self._scheduler.add(request)
            self._wake.set()
            left = len(requests)
            while left:
                request, events, is_last = await queue.get()
                left -= is_last
                for event in events:
                    if isinstance(event, Exception):
                        raise event
                    yield places[request], event
        finally:
            for request in requests:
                request.is_done = True
                self._queues.pop(request, None)
            self._wake.set()

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_stopping:
            self._wake.clear()
            try:
                batch = self._scheduler.step()
            except Exception as error:  # It could not even make a batch, as when memory is full.
                batch = []
                loop.call_soon_threadsafe(self._fail_all, error)
            if news := [_news_of(request) for request in batch if request.events]:
                loop.call_soon_threadsafe(self._deliver, news)
            if not batch and not self._is_stopping:
                self._wake.wait()

    def _deliver(self, news: list[_News]) -> None:
        for item in news:
            if queue := self._queues.get(item[0]):
                queue.put_nowait(item)

    def _fail_all(self, error: Exception) -> None:
        self._deliver([(request, [error], True) for request in self._queues])


def _news_of(request: Request[Any]) -> _News:
    return request, [request.events.popleft() for _ in range(len(request.events))], request.is_done
