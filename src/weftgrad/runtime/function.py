"""CompiledFunction: takes buffers and sizes, and gives buffers.

Eager evaluation, the JIT and the front ends all run their plans through it. They decide when to
make one and what to pass to it. It knows nothing of tensors, records, guards or Python state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weftgrad.errors import DeviceError, ShapeError
from weftgrad.runtime.buffer import Allocator, DeviceBuffer, Stored
from weftgrad.runtime.checks import Check, raise_failed_check, unread
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.runtime.prepacked import PrepackedWeights
from weftgrad.runtime.run import Addresses, Run


class CompiledFunction:
    """A compiled plan with all that it needs besides its arguments.

        outputs = function(inputs, sizes)

    `inputs` has a buffer for each of the graph's inputs, and `sizes` a value for each of its
    variables. The function adds the rest: inputs of its own, such as scalars that are not compiled
    in, prepacked weights, and memory for the outputs. Arguments that would take a kernel out of
    bounds are refused, and an index that is out of range raises IndexError after the run.

    No buffer that anyone else holds ever changes. Where the plan writes in place, it writes to a
    copy, unless the input is donated: `bind` it, drop every other reference, then advance the run.
    """

    __slots__ = ("_checks", "_known", "_only_packed", "_own", "_prepacked", "_tail", "executable")

    def __init__(
        self,
        executable: Executable,
        own: Sequence[DeviceBuffer] = (),
        checks: Sequence[Check] = (),
    ) -> None:
        """Its `own` inputs follow the caller's. The plan's last results belong to `checks`."""
        self.executable, self._own, self._checks = executable, own, checks
        self._prepacked = PrepackedWeights(executable.packers) if executable.packers else None
        self._only_packed = {x.weights[0] for x in executable.packers if x.inverse}
        # Its own inputs, and then any packed copies of those alone, as they were last checked.
        self._tail: list[DeviceBuffer] = []
        self._known: Addresses | None = None

    def with_last(self, inputs: Sequence[Stored]) -> CompiledFunction:
        """Partial application. Calls then take no time for these inputs, however many they are."""
        parts = [part for buffer in inputs for part in buffer.parts]
        return CompiledFunction(self.executable, [*parts, *self._own], self._checks)

    def __call__(self, inputs: Sequence[Stored], sizes: tuple[int, ...] = ()) -> list[Stored]:
        """Safe in any thread. If a signal stops the run early, the outputs are `pending`."""
        with deferred_if_needed(), LOCK:
            run = self.bind(inputs, sizes)
            run.advance()
            if unread:
                raise_failed_check()
            return run.results()

    def bind(self, inputs: Sequence[Stored], sizes: tuple[int, ...] = ()) -> Run:
        """The first half of a call: all that may fail or take long, and that changes nothing.

        A caller with state of its own to update does that between this and `Run.advance`. It must
        hold the devices' lock throughout, and call `raise_failed_check` afterwards.
        """
        executable = self.executable
        regions: list[Any] = []
        for buffer in inputs:
            if buffer.pending and len(regions) not in self._only_packed:
                buffer.pending()
            if isinstance(buffer, DeviceBuffer):
                regions.append(buffer)
            else:
                regions += buffer.parts
        if len(regions) != (wanted := len(executable.inputs) - len(self._own)):
            raise ShapeError(f"this function takes {wanted} buffers, not {len(regions)}")
        for number, region in enumerate(regions):
            allocator, nbytes = executable.inputs[number]
            if region.allocator is not allocator or region.nbytes < nbytes:
                raise _mismatch(number, allocator, nbytes, region)
        footprint = (
            executable.footprint(sizes) if sizes or not (fixed := executable.fixed) else fixed
        )
        if self._own and not (self._known and self._known.moves == DeviceBuffer.moves):
            self._prepare_own(regions)
        regions += self._tail
        for number, nbytes in footprint.inputs:
            if (region := regions[number]).nbytes < nbytes:
                raise _mismatch(number, region.allocator, nbytes, region)
        if self._prepacked and len(regions) == len(executable.inputs):
            regions += self._prepacked.made_from(regions)
        regions += executable.allocate(footprint)
        run = Run(executable, regions, footprint, self._checks, self._known)
        if executable.may_not_end:
            run.complete()
        return run

    def on_memory(self, inputs: list[int], outputs: list[int], sizes: tuple[int, ...]) -> None:
        """For a library that owns the memory, and answers for its size. It runs to the end.

        It takes the address of each input, and of each output that does not overwrite an input.
        The caller holds the devices' lock, and calls `raise_failed_check` afterwards.
        """
        executable, footprint = self.executable, self.executable.footprint(sizes)
        regions: list[Any] = [None] * len(inputs)
        if not (self._known and self._known.moves == DeviceBuffer.moves):
            self._prepare_own(regions)
        assert self._known and len(inputs) + len(self._tail) == executable.memory.inputs
        executable.reserve(footprint)
        checks = [allocator.allocate(n) for allocator, n in footprint.fresh[len(outputs) :]]
        run = Run(executable, regions + self._tail + outputs + checks, footprint, self._checks)
        run.begin(inputs + self._known.addresses + outputs + [x.address for x in checks])
        run.advance(may_stop=False)

    def _prepare_own(self, given: list[DeviceBuffer]) -> None:
        first, tail = len(given), list(self._own)
        for number, buffer in enumerate(tail, first):
            if number not in self._only_packed:
                buffer.wait()
            allocator, nbytes = self.executable.inputs[number]
            if buffer.allocator is not allocator or buffer.nbytes < nbytes:
                raise _mismatch(number, allocator, nbytes, buffer)
        packed = [number for packer in self.executable.packers for number in packer.weights]
        if self._prepacked and all(n >= first and not tail[n - first].is_shared for n in packed):
            tail += self._prepacked.made_from(given + tail)
        self._tail = tail
        self._known = Addresses(first, [x.address for x in tail], DeviceBuffer.moves)


def _mismatch(number: int, wanted: Allocator, nbytes: int, buffer: DeviceBuffer) -> Exception:
    name, given = f"buffer {number}", buffer.allocator
    if given is not wanted:
        return DeviceError(f"{name} must be on {wanted.device}, not on {given.device}")
    return ShapeError(f"{name} must have {nbytes:,} bytes, not {buffer.nbytes:,}")
