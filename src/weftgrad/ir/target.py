"""What the compiler may know about a device. Passes read these facts, never a device's name."""

from __future__ import annotations

from dataclasses import dataclass

from weftgrad.ir.dtype import DType


@dataclass(frozen=True)
class Target:
    vector_bytes: int
    vector_registers: int
    cores: int  # Tasks that run at the same time.
    l1_bytes: int  # Data cache of one core.
    l2_bytes: int
    masked_memory: bool  # A load or store under a lane mask costs no more than a plain one.
    converts_float16: bool  # It has instructions between float16 and float32.

    def lanes(self, dtype: DType) -> int:
        """Elements per register. Narrow types count as 32 bits, which they are widened to."""
        return self.vector_bytes // max(dtype.itemsize, 4)
