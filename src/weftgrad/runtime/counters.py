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
        """Zeroes the figures for work. Those for memory stay."""
        self.kernel_count = 0
        self.global_ops = 0
        self.global_mem = 0  # Distinct bytes touched, kernel by kernel.
        self.time_sum_s = 0.0

    @property
    def mem_used(self) -> int:
        """Bytes that tensors hold."""
        return sum(self.mem_used_per_device.values())


GlobalCounters = _Counters()
