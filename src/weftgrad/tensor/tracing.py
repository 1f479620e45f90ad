"""What the JIT learns by watching a function run. Tensors report to the current thread's Trace."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from weftgrad.ir.index import Size
from weftgrad.runtime.buffer import Buffer
from weftgrad.tensor.record import Record, next_serial


@dataclass(frozen=True)
class Feed:
    """Makes an input anew for every replay: random state, or an array's current contents."""

    make: Callable[[], Buffer]
    is_random: bool


@dataclass
class Trace:
    """While one is active, nothing is computed: the whole call becomes one graph."""

    start: int = field(default_factory=next_serial)  # Lower serials are older than the call.
    written: dict[Any, Record] = field(default_factory=dict)  # Older Storage: its value before.
    realized: set[Record] = field(default_factory=set)
    grads_read: dict[Any, Any] = field(default_factory=dict)  # Older cell: its `grad` before.
    grads_set: dict[Any, Any] = field(default_factory=dict)
    feeds: dict[Record, Feed] = field(default_factory=dict)
    assumed: list[Size] = field(default_factory=list)  # Python branched on these being >= 0.


class _Current(threading.local):
    trace: Trace | None = None


current = _Current()
