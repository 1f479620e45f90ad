"""Running totals of the work done and the memory held."""

from __future__ import annotations

from collections import defaultdict
from typing import ClassVar


class _Counters:
    """The figures for work are estimates from kernel IR, summed over every kernel that ran."""

    mem_used_per_device: ClassVar[defaultdict[str, int]] = defaultdict(int)

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Zeroes the figures for work, and starts the peaks anew. The memory in use stays."""
        self.kernel_count = 0
        self.global_ops = 0
        self.global_mem = 0  # Distinct bytes touched, kernel by kernel.
        self.time_sum_s = 0.0
        # The most that tensors and a running plan's temporaries took together.
        self.mem_peak_per_device = defaultdict(int, self.mem_used_per_device)

    @property
    def mem_used(self) -> int:
        """Bytes that tensors hold."""
        return sum(self.mem_used_per_device.values())


GlobalCounters = _Counters()
