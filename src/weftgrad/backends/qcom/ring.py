"""The ring buffer from which the GPU reads its packets and arguments."""

from __future__ import annotations

from typing import NamedTuple

from weftgrad.backends.qcom.ioctls import CACHEMODE_WRITECOMBINE
from weftgrad.backends.qcom.kgsl import Kgsl
from weftgrad.errors import DeviceError

RING_BYTES = 4 << 20
ALIGNMENT = 128
# The kernel queues 50 for a context. One more would block, beyond the reach of our time-outs.
MOST_IN_FLIGHT = 48


class Flight(NamedTuple):
    """A submission that may not be done yet, and the addresses that it reads."""

    number: int
    start: int
    end: int


class Ring:
    """Hands out room in the ring, and waits for the submissions that still read it."""

    def __init__(self, kgsl: Kgsl) -> None:
        self._kgsl, self.nbytes = kgsl, RING_BYTES
        self._start = self._head = kgsl.map(self.nbytes, CACHEMODE_WRITECOMBINE).address
        self._flights: list[Flight] = []  # They finish in this order.

    def make_room(self, nbytes: int) -> int:
        """The address of room that no work in flight reads. Fill it, then `submit`."""
        if nbytes > self.nbytes:
            raise DeviceError(f"{nbytes} bytes of commands do not fit a ring of {self.nbytes}")
        start = self._head if self._head + nbytes <= self._start + self.nbytes else self._start
        end = start + nbytes
        in_the_way = [
            i for i, flight in enumerate(self._flights) if flight.start < end and start < flight.end
        ]
        self._finish(max(in_the_way, default=-1) + 1)
        self._finish(len(self._flights) + 1 - MOST_IN_FLIGHT)
        return start

    def submit(self, start: int, packets: int, end: int) -> None:
        """Of the room from `start` to `end`, the GPU runs what lies from `packets` on."""
        self._flights.append(Flight(self._kgsl.submit(packets, end - packets), start, end))
        self._head = end + -end % ALIGNMENT

    def drain(self) -> None:
        self._kgsl.check()
        self._finish(len(self._flights))

    def _finish(self, count: int) -> None:
        if count > 0:
            self._kgsl.wait(self._flights[count - 1].number)
            del self._flights[:count]
