"""Thread-local tracing state: what the JIT and other transforms collect while a function runs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from weftgrad.errors import TransformError
from weftgrad.ir.index import Bound, Size
from weftgrad.lazy.record import Record, next_serial
from weftgrad.support.settings import Context
from weftgrad.support.weak import WeakSet


@dataclass(eq=False)
class Trace:
    """The effects of one call under the JIT. Nothing is computed, so the call becomes one graph.

    "Older" means made before the call began: the state that a replay must read and write.
    """

    start: int = field(default_factory=next_serial)  # Anything with a lower serial is older.
    written: dict[Any, Record] = field(default_factory=dict)  # Older Storage: its value before.
    realized: set[Record] = field(default_factory=set)  # What `realize` was called on.
    views: dict[tuple[Any, Record], Record] = field(default_factory=dict)  # See `value_in`.
    grads_read: dict[Any, Any] = field(default_factory=dict)  # Older cell: its `grad` before.
    grads_set: dict[Any, Any] = field(default_factory=dict)  # The same, where `grad` was set.
    draws: Any = None  # A `random.Draws`, if it has drawn any numbers.
    targets: set[Any] = field(default_factory=set)  # Older cells that a gradient was taken for.
    reached: set[Any] = field(default_factory=set)  # Older cells that a gradient reached.
    collective: Record | None = None  # The last collective, to order the next after it.
    checksums: dict[Record, int] | None = None  # Of shared memory at its first use, if wanted.
    made: list[weakref.ref[Any]] = field(default_factory=list)  # The tensors that the call made.
    # A hook before a backward pass. It takes the cells that the pass goes through, and its targets.
    # It gives True if it changed their records, so that the graph must be walked again.
    prepare_gradient: Callable[[Any, Any], bool] | None = None


@dataclass(eq=False)
class SizeGuards:
    """What a trace has relied on about its symbolic sizes. See `sizes.py`."""

    symbols: dict[Bound, None] = field(default_factory=dict)  # Those that it made by itself.
    gaps: dict[Size, None] = field(default_factory=dict)  # Each must be 0 or more.
    is_pinned: bool = False  # It holds for only one value of some symbol.


@dataclass
class Scope:
    """One call under `grad`, `vmap` or the like. Inside it, `realize` and the JIT do nothing."""

    start: int = field(default_factory=next_serial)
    written: dict[Any, Record] = field(default_factory=dict)  # As in Trace.
    examples: Size | None = None  # The batch size, for `vmap`.
    batched: dict[Record, Record] = field(default_factory=dict)  # Per-example record: its batch.
    is_body: bool = False  # Of a loop or a branch: it may run any number of times.
    iteration: Record | None = None  # Of a loop. It gives each its own random numbers.
    key: Record | None = None  # Of the next draw, if another library's generator is the source.

    def __enter__(self) -> Self:
        current.scopes += (self,)
        return self

    def __exit__(self, *_: object) -> None:
        current.scopes = current.scopes[:-1]


class Computations:
    count = 0  # How often records have been given their buffers, by any thread.


active_traces: list[Trace] = []  # Of all threads. It is quicker to test than `current.trace`.


class _Current(threading.local):
    """This thread's trace and open scopes."""

    trace: Trace | None = None
    guards: SizeGuards | None = None
    scopes: tuple[Scope, ...] = ()
    describe_place: Callable[[], str] | None = None  # For errors, in place of the user's line.

    def __init__(self) -> None:
        self.due: WeakSet[Any] = WeakSet()  # Storages: see `compute_soon`.


current = _Current()


@contextmanager
def apart_from_caller(device: str, guards: SizeGuards) -> Iterator[None]:
    """For a front end's own trace, which the calling program's transforms and modes must not reach.

    Within it, make the inputs, and then call `begin_trace`.
    """
    outer = current.trace, current.guards, current.scopes, current.describe_place
    current.trace, current.guards, current.scopes = None, guards, ()
    modes = {"AUTOCAST": "off", "NO_GRAD": 0, "TRAINING": 0}
    try:
        with Context(DEV=device, DEFAULT_FLOAT="float32", DEFAULT_INT="int32", **modes):
            yield
    finally:
        if current.trace:
            active_traces.remove(current.trace)
        current.trace, current.guards, current.scopes, current.describe_place = outer


def begin_trace() -> Trace:
    active_traces.append(trace := Trace())
    current.trace = trace
    return trace


def has_values() -> bool:
    """Whether tensors can be computed now. Under `vmap` and in a body they stand for many."""
    return all(scope.examples is None and not scope.is_body for scope in current.scopes)


def refuse_in_body(action: str, serial: int = -1) -> None:
    """Raises in the body of a loop or a branch, unless that made the thing with this serial."""
    if any(scope.is_body and serial < scope.start for scope in current.scopes):
        raise TransformError(
            f"a function under scan, while_loop or cond cannot {action}, since its Python runs "
            "only once, to record it. Return the tensor, and do that with the result."
        )
