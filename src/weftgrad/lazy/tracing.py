"""What the JIT and the other transforms learn by watching a function run in the current thread."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from weftgrad.ir.index import Size
from weftgrad.lazy.record import Record, next_serial
from weftgrad.support.weak import WeakSet


@dataclass(eq=False)
class Trace:
    """While one is active, nothing is computed: the whole call becomes one graph."""

    start: int = field(default_factory=next_serial)  # Lower serials are older than the call.
    written: dict[Any, Record] = field(default_factory=dict)  # Older Storage: its value before.
    realized: set[Record] = field(default_factory=set)
    views: dict[tuple[Any, Record], Record] = field(default_factory=dict)  # See `View.value_in`.
    grads_read: dict[Any, Any] = field(default_factory=dict)  # Older cell: its `grad` before.
    grads_set: dict[Any, Any] = field(default_factory=dict)
    draws: Any = None  # A `random.Draws`, if it has drawn any numbers.
    targets: set[Any] = field(default_factory=set)  # Older cells that a gradient was taken for.
    reached: set[Any] = field(default_factory=set)  # Those that one was taken for or through.
    assumed: list[Size] = field(default_factory=list)  # Python branched on these being >= 0.
    collective: Record | None = None  # The last one made with other processes.
    checksums: dict[Record, int] | None = None  # Of shared memory at its first use, if wanted.
    made: list[weakref.ref[Any]] = field(default_factory=list)  # The tensors.
    # Told the cells that a gradient passes through, and those that it is for. True means that
    # the records behind them have changed.
    prepare_gradient: Callable[[Any, Any], bool] | None = None


@dataclass
class Scope:
    """A call under `grad`, `vmap` or the like. In it, `realize` and the JIT do nothing."""

    start: int = field(default_factory=next_serial)
    written: dict[Any, Record] = field(default_factory=dict)
    examples: Size | None = None  # For `vmap`, how many there are,
    batched: dict[Record, Record] = field(default_factory=dict)  # and each record for all of them.

    def __enter__(self) -> Scope:
        current.scopes += (self,)
        return self

    def __exit__(self, *_: object) -> None:
        current.scopes = current.scopes[:-1]


class Computations:
    count = 0  # How often records have been given their buffers, by any thread.


active_traces: list[Trace] = []  # Of all threads. It is quicker to test than `current.trace`.


class _Current(threading.local):
    trace: Trace | None = None
    scopes: tuple[Scope, ...] = ()
    describe_place: Callable[[], str] | None = None  # For errors, in place of the user's line.

    def __init__(self) -> None:
        self.due: WeakSet[Any] = WeakSet()  # Storages: see `compute_soon`.


current = _Current()
