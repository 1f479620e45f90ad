"""One card: calls that go to it, waits for it, and its memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from weftgrad.backends.amd.hip.library import NOT_READY, OUT_OF_MEMORY, STREAM, Hip, HipError
from weftgrad.runtime.backend import AbsentError
from weftgrad.runtime.garbage import Garbage
from weftgrad.runtime.waiting import wait_until


class Handle:
    """An address, a module or an event, which is freed some time after this object is dropped."""

    def __init__(self, value: int) -> None:
        self.value = value


class Card:
    """A HIP device. It is also the `RawMemory` of its back end."""

    def __init__(self, hip: Hip, index: int) -> None:
        self.hip, self._index, self.name = hip, index, f"AMD:{index}" if index else "AMD"
        if index >= (count := hip.count_cards()):
            raise AbsentError(f"there is no {self.name}: the number of cards is {count}")
        self.properties = hip.properties(index)
        self.last_kernel = ""  # For errors, since a kernel's fault shows only in a later call.
        self._garbage = Garbage()

    @contextmanager
    def current(self) -> Iterator[Hip]:
        """The thread gets its own choice of card back, since other libraries share it."""
        before = self.hip.get("hipGetDevice")
        if before == self._index:
            yield self.hip
            return
        self.hip.call("hipSetDevice", self._index)
        try:
            yield self.hip
        finally:
            self.hip.call("hipSetDevice", before)

    def own(self, value: int, release: str, needs: object = None) -> Handle:
        """The first wait after the handle is dropped frees it, when no queued work can need it."""
        handle = Handle(value)
        self._garbage.release_with(handle, partial(self.hip.call, release, value), needs)
        return handle

    def wait(self) -> None:
        """Polls, since HIP's own waits have no time-out and do not end on Ctrl-C."""
        suspect = f"{self.name} (last kernel: {self.last_kernel or 'none'})"

        def is_done() -> bool:
            return not self.hip.call("hipStreamQuery", STREAM, about=suspect, allow=NOT_READY)

        with self.current():
            self._garbage.collect(lambda: wait_until(is_done, lambda: f"{suspect} is still busy"))

    def allocate(self, nbytes: int) -> tuple[int, Any]:
        if nbytes > self.properties.total_bytes:  # ctypes would even cut it to 64 bits.
            raise MemoryError
        if self._garbage:
            self.wait()
        with self.current() as hip:
            try:
                address = hip.get("hipMalloc", max(nbytes, 1))
            except HipError as error:
                if error.status == OUT_OF_MEMORY:
                    raise MemoryError from None
                raise
        return address, self.own(address, "hipFree")

    def copy(self, *, source: int, to: int, nbytes: int) -> None:
        if nbytes and source != to:
            with self.current() as hip:
                hip.call("hipMemcpyDtoDAsync", to, source, nbytes, STREAM)

    def upload(self, *, source: memoryview, to: int) -> None:
        if source.nbytes:
            self._transfer("hipMemcpyHtoD", to, _address(source), source.nbytes)

    def download(self, *, source: int, to: memoryview) -> None:
        if to.nbytes:
            self._transfer("hipMemcpyDtoH", _address(to), source, to.nbytes)

    def _transfer(self, name: str, to: int, source: int, nbytes: int) -> None:
        self.wait()  # The copy would wait too, but could not be interrupted.
        with self.current() as hip:
            hip.call(name, to, source, nbytes)


def _address(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data  # ctypes itself refuses read-only bytes.
