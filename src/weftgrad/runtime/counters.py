"""Running totals of the work done and the memory held."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any


class _Counters:
    """Totals of work and memory. Work is estimated from the IR of every kernel that ran."""

    def __init__(self) -> None:
        self._used: defaultdict[str, int] = defaultdict(int)
        self._counted: dict[weakref.ref[Any], tuple[str, int]] = {}
        self._dead: list[weakref.ref[Any]] = []
        self.bytes_ever_allocated = 0
        self.reset()

    def reset(self) -> None:
        """Zeroes the figures for work, and starts the peaks anew. The memory in use stays."""
        self.kernel_count = 0
        self.global_ops = 0
        self.global_mem = 0  # Distinct bytes touched, kernel by kernel.
        self.time_sum_s = 0.0
        # The most that tensors and a running plan's temporaries took together.
        self.mem_peak_per_device = defaultdict(int, self.mem_used_per_device)

    def _count_memory(self, owner: object, device: str, nbytes: int) -> None:
        """Counts these bytes as used for as long as their owner lives."""
        used = self.mem_used_per_device
        self._counted[weakref.ref(owner, self._dead.append)] = device, nbytes
        used[device] += nbytes
        self.bytes_ever_allocated += nbytes

    @property
    def mem_used_per_device(self) -> defaultdict[str, int]:
        while True:  # Its body makes no call, so neither a thread nor a signal can split it.
            if not self._dead:  # As the loop's condition, this could be out of date by now.
                return self._used
            reference = self._dead[-1]
            device, nbytes = self._counted[reference]
            del self._dead[-1], self._counted[reference]
            self._used[device] -= nbytes

    @property
    def mem_used(self) -> int:
        """Bytes that tensors hold."""
        return sum(self.mem_used_per_device.values())


GlobalCounters = _Counters()
