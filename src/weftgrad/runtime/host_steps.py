"""Runs the steps that no queue can take, on the host between batches.

Those are collectives, copies between families of devices, and the kernels of an `Immediate` device.
"""

from __future__ import annotations

import time

from weftgrad.ir.plan import Collective, Copy, Execute, Step
from weftgrad.runtime import processes
from weftgrad.runtime.backend import Immediate
from weftgrad.runtime.buffer import Mapped, RawMemory
from weftgrad.runtime.device import Device
from weftgrad.runtime.linking import Table, patched

PIECE_BYTES = 16 << 20  # Of a copy between two devices that the host can address neither of.


class HostStep:
    """One such step, as a Link, so that an executable is a uniform list of links."""

    def __init__(self, step: Step, table: Table, timed: bool) -> None:
        self._step, self._table, self._timed = step, table, timed
        self._backend, self._times = Device[step.device], [0.0, 0.0]
        if isinstance(step, Execute):
            assert isinstance(self._backend, Immediate)
            self._backend.prepare(table.programs[step.kernel])

    def reserve(self) -> None:
        if isinstance(self._step, Collective):
            processes.world().check()

    def submit(self, entries: list[int]) -> None:
        if self._timed:
            self._backend.synchronize()
        start = time.perf_counter()
        self._do(entries)
        if self._timed:
            self._backend.synchronize()
        self._times = [start, time.perf_counter()]

    def timestamps(self) -> list[float]:
        return self._times

    def _do(self, entries: list[int]) -> None:
        step, table, backend = self._step, self._table, self._backend
        if isinstance(step, Execute):
            assert isinstance(backend, Immediate)
            tasks, *arguments = patched(table.launch(step), entries)
            backend.launch(table.programs[step.kernel], tasks, arguments)
            return
        source, to = patched([table.address(access) for access in step.accesses], entries)
        if isinstance(step, Copy):
            origin = Device[table.devices[step.accesses[0].region]].allocator.raw
            _copy(origin, source, backend.allocator.raw, to, step.accesses[0].fixed_nbytes)
        else:
            assert isinstance(step, Collective)
            processes.world().run(step, backend, source, to)


def _copy(origin: RawMemory, source: int, destination: RawMemory, to: int, nbytes: int) -> None:
    if origin is destination:
        origin.copy(source=source, to=to, nbytes=nbytes)
    elif isinstance(origin, Mapped):
        destination.upload(source=origin.view(source, nbytes), to=to)
    elif isinstance(destination, Mapped):
        origin.download(source=source, to=destination.view(to, nbytes))
    else:
        room = memoryview(bytearray(min(nbytes, PIECE_BYTES)))
        for start in range(0, nbytes, PIECE_BYTES):
            piece = room[: nbytes - start]
            origin.download(source=source + start, to=piece)
            destination.upload(source=piece, to=to + start)
