"""Takes weights and gives their prepacked copies, which all plans share.

A copy belongs to one version of its weights. A write always makes a new DeviceBuffer, so the
buffer's identity is that version, and a copy is freed when the buffer dies. It is also freed when
no function that used it is left, and when its weights have too many other layouts.

A private weight is instead freed as soon as it has been packed, so that a model is in memory once.
If anything then needs the weight itself, it is unpacked again, and from then on it stays.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from weftgrad.codegen.passes import Options
from weftgrad.ir.kernel.parser import parse_kernel
from weftgrad.ir.plan import Access, Execute, Memory
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.device import LOCK, Device
from weftgrad.runtime.executable import Executable, Packer
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.runtime.programs import compile_programs
from weftgrad.runtime.run import run

# Of one weight. A convolution's tiles depend on its image's size, so each may need another.
MOST_LAYOUTS = 3

Key = tuple[str, tuple[int, ...]]  # A layout, and the ids of the weights.
_next_use = itertools.count().__next__


class _Lease:
    """Held by each function that uses a copy, in place of the copy, so that it can be evicted."""

    __slots__ = ("__weakref__",)


class _PackedWeights:
    """The results of one packer, for one version of its weights."""

    def __init__(self, key: Key, buffers: list[DeviceBuffer], owners: Sequence[object]) -> None:
        """It is dropped with the first of `owners` to die. The last of them is its lease."""
        self.buffers, self.last_use = buffers, 0
        drop = partial(_copies.pop, key)  # It runs no Python code, which could swallow a Ctrl-C.
        self.owners = [weakref.ref(owner, drop) for owner in owners]


# Added to under the devices' lock. An entry may go at any time.
_copies: dict[Key, _PackedWeights] = {}


class PrepackedWeights:
    """One function's view of the shared copies. It remembers which it used last."""

    def __init__(self, packers: Sequence[Packer]) -> None:
        self._packers = packers
        self._regions = [region for packer in packers for region in packer.weights]
        self._ids: list[int] = []
        self._keys: list[Key] = []
        self._leases: list[object] = []

    def made_from(self, inputs: Sequence[DeviceBuffer]) -> list[DeviceBuffer]:
        """The results of the packers, in order. Only what is missing is packed."""
        ids = [id(inputs[region]) for region in self._regions]
        copies: list[Any] = [*map(_copies.get, self._keys)]
        if ids != self._ids or None in copies:
            copies, keys = self._find_or_pack(inputs)
            self._ids, self._keys = ids, keys
        buffers, now = list[DeviceBuffer](), _next_use()
        for copy in copies:
            copy.last_use = now
            buffers += copy.buffers
        return buffers

    def _find_or_pack(
        self, inputs: Sequence[DeviceBuffer]
    ) -> tuple[list[_PackedWeights], list[Key]]:
        sources = [[inputs[region] for region in packer.weights] for packer in self._packers]
        keys = [(p.layout, tuple(map(id, x))) for p, x in zip(self._packers, sources, strict=True)]
        if not all(map(_copies.__contains__, keys)):
            _evict_for(set(keys))
        copies, leases = list[_PackedWeights](), list[object]()
        readers = Counter(self._regions)
        for packer, weights, key in zip(self._packers, sources, keys, strict=True):
            if (copy := _copies.get(key)) is None or (lease := copy.owners[-1]()) is None:
                for weight in weights:
                    weight.wait()
                run(packer.executable, regions := weights + packer.executable.allocate())
                copy = _PackedWeights(key, regions[len(weights) :], [*weights, lease := _Lease()])
                # Another library may write to shared memory. A buffer is shared from its start.
                if not any(weight.is_shared for weight in weights):
                    _copies[key] = copy
                    if packer.inverse and readers[packer.weights[0]] == 1:
                        _replace_by_copy(weights[0], copy.buffers[0], packer.inverse)
            copies.append(copy)
            leases.append(lease)
        self._leases = leases
        return copies, keys


def _replace_by_copy(weight: DeviceBuffer, packed: DeviceBuffer, inverse: str) -> None:
    if not weight.is_private or weight.was_replaced:
        return
    unpack = partial(_unpack, weakref.ref(weight), packed, inverse)
    weight.become(weight.allocator.adopt(0, weight.nbytes, None))
    weight.pending, weight.was_replaced = unpack, True
    weight.allocator.free_cache()


def _unpack(owner: Callable[[], DeviceBuffer | None], packed: DeviceBuffer, inverse: str) -> None:
    with deferred_if_needed(), LOCK:
        if (weight := owner()) is None or not weight.pending:
            return
        device, sizes = weight.allocator.device, (packed.nbytes, weight.nbytes)
        programs = compile_programs([parse_kernel(inverse)], Device[device], Options())
        step = Execute(device, tuple([Access(i, 0, n, i == 1) for i, n in enumerate(sizes)]), 0)
        executable = Executable(programs, [step], Memory((device, device), sizes[1:], (), (1,)))
        run(executable, regions := [packed, *executable.allocate()])
        weight.become(regions[1])


def _evict_for(needed: set[Key]) -> None:
    """Drops the least recently used of these weights' other copies.

    One plan may pack several parts of a weight, so the limit is in multiples of what it needs.
    """
    counts = Counter(weights for _, weights in needed)
    room = {weights: count * (MOST_LAYOUTS - 1) for weights, count in counts.items()}
    copies = _copies.copy()
    others = [(c.last_use, k) for k, c in copies.items() if k[1] in room and k not in needed]
    for _, key in sorted(others, reverse=True):
        room[key[1]] -= 1
        if room[key[1]] < 0:
            _copies.pop(key, None)
