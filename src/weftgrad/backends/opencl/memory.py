"""Gives addresses to OpenCL's buffers, which have none.

The upper bits of an address number a buffer, and the lower ones are an offset into it.
"""

from __future__ import annotations

import itertools

import pyopencl as cl

from weftgrad.backends.opencl.device import Connection
from weftgrad.runtime.garbage import Garbage
from weftgrad.support.locks import lock_that_forks_reset

OFFSET_BITS = 40
_lock = lock_that_forks_reset()


class Owner:
    """A buffer is freed some time after this is dropped."""


class Memory:
    """The `RawMemory` of a device."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._largest = min(connection.device.max_mem_alloc_size, (1 << OFFSET_BITS) - 1)
        self._buffers: dict[int, cl.Buffer] = {}
        self._garbage = Garbage()
        self._spare_numbers: list[int] = []
        self._new_numbers = itertools.count(1)

    def allocate(self, nbytes: int) -> tuple[int, Owner]:
        if nbytes > self._largest:
            raise MemoryError
        with self._connection.calls(f"allocating {nbytes:,} bytes"):
            self.free_dropped()
            try:
                buffer = cl.Buffer(
                    self._connection.context, cl.mem_flags.READ_WRITE, max(nbytes, 1)
                )
            except cl.MemoryError:
                raise MemoryError from None
        with _lock:
            number = self._spare_numbers.pop() if self._spare_numbers else next(self._new_numbers)
            self._buffers[number] = buffer
        self._garbage.release_with(owner := Owner(), lambda: self._free(number))
        return number << OFFSET_BITS, owner

    def free_dropped(self) -> None:
        """OpenCL itself keeps a buffer until the work that is queued on it is done."""
        self._garbage.collect()

    def _free(self, number: int) -> None:
        with _lock:
            del self._buffers[number]
            self._spare_numbers.append(number)

    def find(self, address: int) -> tuple[cl.Buffer, int]:
        number, offset = divmod(address, 1 << OFFSET_BITS)
        return self._buffers[number], offset

    def copy(self, *, source: int, to: int, nbytes: int) -> None:
        if nbytes and source != to:
            (origin, start), (destination, offset) = self.find(source), self.find(to)
            with self._connection.calls("a copy"):
                self._connection.last_event = cl.enqueue_copy(
                    self._connection.queue,
                    destination,
                    origin,
                    byte_count=nbytes,
                    src_offset=start,
                    dst_offset=offset,
                )

    def upload(self, *, source: memoryview, to: int) -> None:
        if source.nbytes:
            self._connection.wait()  # The copy would wait too, but could not be interrupted.
            buffer, offset = self.find(to)
            with self._connection.calls("an upload"):
                cl.enqueue_copy(self._connection.queue, buffer, source, dst_offset=offset)

    def download(self, *, source: int, to: memoryview) -> None:
        if to.nbytes:
            self._connection.wait()
            buffer, offset = self.find(source)
            with self._connection.calls("a download"):
                cl.enqueue_copy(self._connection.queue, to, buffer, src_offset=offset)
