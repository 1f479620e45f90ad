"""Keeps what a plan has made from its weights, for as long as they stay the same."""

from __future__ import annotations

import weakref

from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.run import run


class Prepared:
    def __init__(self, prepare: Executable) -> None:
        self._prepare, inputs = prepare, prepare.memory.inputs
        self._read = sorted(
            {a.region for s in prepare.steps for a in s.accesses if a.region < inputs}
        )
        self._sources: list[weakref.ref[DeviceBuffer]] = []
        self._results: list[DeviceBuffer] = []

    def made_from(self, inputs: list[DeviceBuffer]) -> list[DeviceBuffer]:
        """A write always makes a new Buffer, unless another library does it behind our back."""
        sources = [inputs[region] for region in self._read]
        is_same = [reference() for reference in self._sources] == sources
        if not is_same or any(buffer.is_shared for buffer in sources):
            self._sources, self._results = [], []
            run(self._prepare, regions := inputs + self._prepare.allocate())
            self._results = regions[len(inputs) :]
            self._sources = list(map(weakref.ref, sources))
        return self._results
