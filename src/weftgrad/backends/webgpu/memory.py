"""Gives WebGPU's buffers addresses: a buffer's number, above an offset into it."""

from __future__ import annotations

import itertools
from typing import Any

from weftgrad.backends.webgpu.submission import Span, Submission, Supplies
from weftgrad.runtime.garbage import Garbage

OFFSET_BITS = 40
PIECE_BYTES = 16 << 20  # Of a transfer, which needs as much memory again on its way.


class Owner:
    """A buffer is freed some time after this is dropped."""


class Memory:
    """The `RawMemory` of a device."""

    def __init__(self, supplies: Supplies) -> None:
        self._supplies, self._gpu = supplies, supplies.gpu
        self._buffers: dict[int, Any] = {}
        self._numbers = itertools.count(1)
        self._garbage = Garbage()

    def span(self, address: int, nbytes: int) -> Span:
        number, start = divmod(address, 1 << OFFSET_BITS)
        return Span(self._buffers[number], start, nbytes)

    def free_dropped(self) -> None:
        """wgpu itself keeps a buffer for as long as queued work needs it."""
        if self._garbage:
            with self._gpu.using("freeing memory"):
                self._supplies.groups.clear()
                self._garbage.collect()

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        if nbytes > self._gpu.limits["max-buffer-size"] - 4:
            raise MemoryError
        self.free_dropped()
        self._buffers[number := next(self._numbers)] = self._supplies.storage(nbytes).buffer
        self._garbage.release_with(owner := Owner(), lambda: self._buffers.pop(number))
        return number << OFFSET_BITS, owner

    def copy(self, *, source: int, to: int, nbytes: int) -> None:
        submission = Submission(self._supplies)
        submission.copy(self.span(source, nbytes), self.span(to, nbytes))
        submission.submit()

    def upload(self, *, source: memoryview, to: int) -> None:
        for start in range(0, source.nbytes, PIECE_BYTES):
            data = source.cast("B")[start : start + PIECE_BYTES]
            span = self.span(to + start, data.nbytes)
            bulk = 0 if span.start % 4 else span.nbytes - span.nbytes % 4
            with self._gpu.using("an upload"):
                queue, submission = self._gpu.device.queue, Submission(self._supplies)
                if bulk:
                    queue.write_buffer(span.buffer, span.start, data[:bulk])
                if rest := bytes(data[bulk:]):
                    staged = submission.scratch(len(rest))
                    queue.write_buffer(staged.buffer, 0, rest + bytes(-len(rest) % 4))
                    submission.copy(staged, span.part(bulk, len(rest)))
                submission.submit()  # Even if empty: until then, wgpu holds what was written.

    def download(self, *, source: int, to: memoryview) -> None:
        for start in range(0, to.nbytes, PIECE_BYTES):
            room = to.cast("B")[start : start + PIECE_BYTES]
            span = self.span(source + start, room.nbytes)
            room[:] = self._gpu.read(*span.words())[span.start % 4 :][: span.nbytes]
