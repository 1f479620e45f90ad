"""Takes weights and gives their prepacked copies, which all plans share.

A copy belongs to one version of its weights. A write always makes a new DeviceBuffer, so the
buffer's identity is that version, and a copy is freed when the buffer dies. It is also freed when
no function that used it is left, and when its weights have too many other layouts.
"""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial

from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.executable import Executable, Packer
from weftgrad.runtime.run import run

# Of one weight. A product's tile width depends on its rows, so other shapes may need another.
MOST_LAYOUTS = 3

Key = tuple[str, tuple[int, ...]]  # A layout, and the ids of the weights.
_next_use = itertools.count().__next__


class Lease:
    """Held by each function that uses a copy, in place of the copy, so that it can be evicted."""

    __slots__ = ("__weakref__",)


class _Copy:
    def __init__(self, key: Key, buffers: list[DeviceBuffer], owners: Sequence[object]) -> None:
        """It is dropped with the first of `owners` to die. The last of them is its Lease."""
        self.buffers, self.last_use = buffers, 0
        drop = partial(_copies.pop, key)  # It runs no Python code, which could swallow a Ctrl-C.
        self.owners = [weakref.ref(owner, drop) for owner in owners]


_copies: dict[Key, _Copy] = {}  # Added to under the devices' lock. An entry may go at any time.


def prepacked(
    packers: Sequence[Packer], inputs: Sequence[DeviceBuffer]
) -> tuple[list[DeviceBuffer], list[object]]:
    """The results of the packers, and the leases to hold. Only what is missing is packed."""
    sources = [[inputs[region] for region in packer.weights] for packer in packers]
    keys = [(p.layout, tuple(map(id, x))) for p, x in zip(packers, sources, strict=True)]
    if not all(map(_copies.__contains__, keys)):
        _evict_for(set(keys))
    buffers, leases, now = list[DeviceBuffer](), list[object](), _next_use()
    for packer, weights, key in zip(packers, sources, keys, strict=True):
        if True in [weight.is_shared for weight in weights]:  # Another library may have written.
            _copies.pop(key, None)
            buffers += _pack(packer.executable, weights)
            continue
        if (copy := _copies.get(key)) is None or (lease := copy.owners[-1]()) is None:
            lease = Lease()
            copy = _copies[key] = _Copy(key, _pack(packer.executable, weights), [*weights, lease])
        copy.last_use = now
        buffers += copy.buffers
        leases.append(lease)
    return buffers, leases


def _pack(executable: Executable, weights: list[DeviceBuffer]) -> list[DeviceBuffer]:
    run(executable, regions := weights + executable.allocate())
    return regions[len(weights) :]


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
