"""Takes frozen weights, and gives a function that holds them, and so may keep them prepacked.

Packed copies belong to a DeviceBuffer. A weight gets a new one when its address or its version
changes, so only a write that torch itself does not count, as through `.data`, goes unseen.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from weftgrad.runtime.buffer import Allocator, DeviceBuffer
from weftgrad.runtime.function import CompiledFunction

_address = torch.Tensor.data_ptr


class _Entry(NamedTuple):
    state: Any
    value: Any
    watchers: Any  # Weak references, which drop the entry when one of its tensors dies.


_buffers: dict[int, _Entry] = {}  # By the tensor's id, so that all graphs share its packed copies.


def _version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _entry(table: dict[Any, _Entry], key: Any, state: Any, value: Any, owners: Any) -> _Entry:
    drop = partial(table.pop, key)
    entry = table[key] = _Entry(state, value, [weakref.ref(x, drop) for x in owners])
    return entry


class FrozenWeights:
    """One graph may serve several modules, such as a model's layers, each with its own weights."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._applied: dict[tuple[int, ...], _Entry] = {}

    def known(self, weights: Sequence[Any]) -> CompiledFunction | None:
        """The function of the other inputs, if these weights are as they were."""
        entry = self._applied.get(tuple(map(id, weights)))
        is_current = entry and entry.state == [*map(_address, weights), *map(_version, weights)]
        return entry.value if entry and is_current else None

    def apply(self, function: CompiledFunction, weights: Sequence[Any]) -> CompiledFunction:
        """If one has changed, all count as new: a batch norm updates its statistics uncounted."""
        states = [(_address(x), _version(x)) for x in weights]
        entries = [_buffers.get(id(x)) for x in weights]
        if any(entry and entry.state != now for entry, now in zip(entries, states, strict=True)):
            entries = [None] * len(weights)
        buffers = [
            (entry or _entry(_buffers, id(x), state, self._buffer(x), [x])).value
            for x, state, entry in zip(weights, states, entries, strict=True)
        ]
        function = function.with_last(buffers)
        state = [*map(_address, weights), *map(_version, weights)]
        _entry(self._applied, tuple(map(id, weights)), state, function, weights)
        return function

    def _buffer(self, weight: Any) -> DeviceBuffer:
        """It holds the storage, so no other weight can come to have this address."""
        storage, address = weight.untyped_storage(), weight.data_ptr()
        nbytes = storage.data_ptr() + storage.nbytes() - address
        return self._allocator.adopt(address, nbytes, storage)
