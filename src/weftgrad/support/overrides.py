"""Dynamic scoping for settings: the overrides of the open `with` blocks, and of assignments.

Blocks belong to one thread or asyncio task. An assignment outside any block holds for its thread,
so that it outlasts the task in which a notebook runs a cell.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NamedTuple, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Values = dict[str, Any]  # Replaced and never changed, so that `is` tells whether any has changed.


class _Entered(NamedTuple):
    """One frame of the stack of open blocks, which is an immutable linked list."""

    block: OverrideBlock
    own: Values
    values: Values  # With those of the blocks around it.
    outer: _Entered | None


class _Assigned(threading.local):
    def __init__(self) -> None:
        self.values: Values = {}


assigned = _Assigned()
innermost: ContextVar[_Entered | None] = ContextVar("weftgrad.support.overrides", default=None)


def assign(name: str, value: Any) -> None:
    """Holds until the innermost block, if any, ends."""
    if entered := innermost.get():
        innermost.set(entered.outer)
        _enter(entered.block, entered.own | {name: value})
    else:
        assigned.values = assigned.values | {name: value}


def _enter(block: OverrideBlock, own: Values) -> None:
    outer = innermost.get()
    innermost.set(_Entered(block, own, (outer or assigned).values | own, outer))


def _leave(block: OverrideBlock) -> list[_Entered]:
    """Leaves this block and those inside it, and gives them, the outermost first."""
    left, entered = list[_Entered](), innermost.get()
    while entered:
        left.append(entered)
        if entered.block is block:
            innermost.set(entered.outer)
            return left[::-1]
        entered = entered.outer
    return []  # The generator that entered it is being closed by another thread or task.


class OverrideBlock:
    """Overrides values, as a `with` block or a decorator."""

    def __init__(self, values: Values) -> None:
        self._values = values

    def __enter__(self) -> None:
        outer = innermost.get()
        try:
            _enter(self, self._values)
        except BaseException:  # From a signal's handler. No `__exit__` will follow.
            innermost.set(outer)
            raise

    def __exit__(self, *_: object) -> None:
        try:
            left = _leave(self)
        except BaseException:  # From a signal's handler, which must not leave a mode on.
            _leave(self)
            raise
        for entered in left[1:]:  # A generator has yielded inside these.
            _enter(entered.block, entered.own)

    def __call__(self, function: F) -> F:
        """A generator or a coroutine is in the block whenever it runs, and its caller is not."""

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                result = function(*args, **kwargs)
            follow = _FOLLOWERS.get(type(result))
            return follow(self._values, result) if follow else result

        # Frameworks look at a function to learn how to call it, so the wrapper is of its kind.
        def generator(*args: Any, **kwargs: Any) -> Any:
            return (yield from plain(*args, **kwargs))

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            return await plain(*args, **kwargs)

        wrapper: Callable[..., Any] = plain
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isasyncgenfunction(function):
            wrapper = _async_generator(self._values, function)
        return cast(F, functools.wraps(function)(wrapper))


class _Resumed(OverrideBlock):
    """Entered on each resumption of a generator. It saves the blocks that are open at a `yield`."""

    def __init__(self, values: Values) -> None:
        self._waiting: list[tuple[OverrideBlock, Values]] = [(self, values)]

    def __enter__(self) -> None:
        for block, own in self._waiting:
            _enter(block, own)

    def __exit__(self, *_: object) -> None:
        self._waiting = [(entered.block, entered.own) for entered in _leave(self)]


def _generator(values: Values, inner: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    resumed = _Resumed(values)
    resume: Callable[[Any], Any] = inner.send
    message = None
    while True:
        try:
            with resumed:
                item = resume(message)
        except StopIteration as stop:
            return stop.value
        try:
            resume, message = inner.send, (yield item)
        except BaseException as error:  # GeneratorExit too, so that `finally` runs in the block.
            resume, message = inner.throw, error


async def _coroutine(values: Values, inner: Any) -> Any:
    with OverrideBlock(values):
        return await inner


def _async_generator(values: Values, start: Callable[..., Any]) -> Callable[..., Any]:
    async def run(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        resumed, inner = _Resumed(values), start(*args, **kwargs)
        resume, message = inner.asend, None
        while True:
            try:
                with resumed:
                    item = await resume(message)
            except StopAsyncIteration:
                return
            try:
                resume, message = inner.asend, (yield item)
            except BaseException as error:
                resume, message = inner.athrow, error

    return run


# For each kind of result whose code has yet to run: what runs that code under the values.
_FOLLOWERS: dict[type, Callable[[Values, Any], Any]] = {
    GeneratorType: _generator,
    CoroutineType: _coroutine,
    AsyncGeneratorType: lambda values, inner: _async_generator(values, lambda: inner)(),
}
