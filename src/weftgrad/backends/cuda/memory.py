"""A GPU's memory, and copies to and from it, which pass through pinned host memory."""

from __future__ import annotations

import ctypes
import threading
from functools import cached_property
from typing import Any

from cuda.bindings import driver as cu

from weftgrad.backends.cuda.driver import Context, DriverError, call

SLOTS = 4
SLOT_BYTES = 4 << 20


class _Block:
    """The owner of an allocation."""


class Staging:
    """A ring of pinned slots. A slot is used again only when the copies through it are done.

    So the host fills one slot while the GPU drains another, and a small upload does not wait.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._start = int(call(cu.cuMemHostAlloc, SLOTS * SLOT_BYTES, 0))
        context.release_with(self, cu.cuMemFreeHost, self._start)
        pinned = (ctypes.c_char * (SLOTS * SLOT_BYTES)).from_address(self._start)
        self._bytes = memoryview(pinned).cast("B")
        self._drained = [context.event(self) for _ in range(SLOTS)]
        self._slot = self._used = 0

    def take(self, nbytes: int) -> tuple[int, memoryview]:
        """An address and its bytes, for a copy that is queued before the next `take`."""
        if self._used + nbytes > SLOT_BYTES:
            following = (self._slot + 1) % SLOTS
            call(cu.cuEventRecord, self._drained[self._slot], self._context.stream)
            self._context.wait_for(cu.cuEventQuery, self._drained[following])  # Done if unused.
            self._slot, self._used = following, 0
        offset = self._slot * SLOT_BYTES + self._used
        self._used += nbytes + -nbytes % 256
        return self._start + offset, self._bytes[offset : offset + nbytes]


class DeviceMemory:
    """The `RawMemory` of one GPU."""

    def __init__(self, context: Context, total_bytes: int) -> None:
        self._context, self._total_bytes = context, total_bytes
        self._lock = threading.Lock()

    @cached_property
    def _staging(self) -> Staging:
        with self._context:
            return Staging(self._context)

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        if nbytes > self._total_bytes:
            raise MemoryError
        with self._context:
            self._context.collect()
            try:
                address = int(call(cu.cuMemAlloc, max(nbytes, 1)))
            except DriverError as error:
                if error.status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                    raise MemoryError from None
                raise
        self._context.release_with(owner := _Block(), cu.cuMemFree, address)
        return address, owner

    def copy(self, *, source: int, to: int, nbytes: int) -> None:
        if nbytes and source != to:
            with self._context:
                call(cu.cuMemcpyDtoDAsync, to, source, nbytes, self._context.stream)

    def upload(self, *, source: memoryview, to: int) -> None:
        """Returns when `source` has been read, which may be long before the GPU has its bytes."""
        with self._context, self._lock:
            for start in range(0, source.nbytes, SLOT_BYTES):
                part = source.cast("B")[start : start + SLOT_BYTES]
                address, pinned = self._staging.take(len(part))
                pinned[:] = part
                call(cu.cuMemcpyHtoDAsync, to + start, address, len(part), self._context.stream)

    def download(self, *, source: int, to: memoryview) -> None:
        with self._context, self._lock:
            for start in range(0, to.nbytes, SLOT_BYTES):
                part = to.cast("B")[start : start + SLOT_BYTES]
                address, pinned = self._staging.take(len(part))
                call(cu.cuMemcpyDtoHAsync, address, source + start, len(part), self._context.stream)
                self._context.wait()
                part[:] = pinned
