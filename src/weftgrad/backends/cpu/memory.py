"""The host's memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

_FROM_MEMORY = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
_memory_view = _FROM_MEMORY(("PyMemoryView_FromMemory", ctypes.pythonapi))


class HostMemory:
    """The `RawMemory` of a CPU device. Allocations are aligned to 64 bytes."""

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        # NumPy only allocates here. Unlike malloc, it asks for huge pages where they pay.
        try:
            block = np.empty(nbytes + 64, np.uint8)
        except ValueError:
            raise MemoryError from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))
        return address + -address % 64, block

    def view(self, address: int, nbytes: int) -> memoryview:
        view: memoryview = _memory_view(address, nbytes, 0x200)  # PyBUF_WRITE
        return view

    def copy(self, *, source: int, to: int, nbytes: int) -> None:
        ctypes.memmove(to, source, nbytes)

    def upload(self, *, source: memoryview, to: int) -> None:
        self.view(to, source.nbytes)[:] = source

    def download(self, *, source: int, to: memoryview) -> None:
        to[:] = self.view(source, to.nbytes)
