"""Counter-based random bits: element i of a draw is Threefry(start + i) under the seed.

A draw only reserves a range of counters, so it is lazy, fuses like any other map, and gives the
same numbers on any number of threads, with or without the JIT.
"""

from __future__ import annotations

import os
import struct
from functools import partial

from weftgrad.graph.primitives import Hole, Iota
from weftgrad.ir.dtype import uint64
from weftgrad.ir.expr import Op
from weftgrad.ir.index import Shape, high, prod
from weftgrad.locks import lock_that_forks_reset
from weftgrad.runtime.buffer import Buffer
from weftgrad.runtime.device import Device
from weftgrad.tensor.record import Example, Record, stored
from weftgrad.tensor.tracing import current


class _Generator:
    def __init__(self) -> None:
        self._lock = lock_that_forks_reset()
        self._seed, self._counter = int.from_bytes(os.urandom(8)), 0

    def seed(self, seed: int) -> None:
        with self._lock:
            self._seed, self._counter = seed % 2**64, 0

    def reserve(self, count: int, device: str) -> Buffer:
        """The seed and the first of `count` counters that no other draw gets."""
        with self._lock:
            state = struct.pack("2Q", self._seed, self._counter)
            self._counter = (self._counter + count) % 2**64
        return Device[device].allocator.from_host(memoryview(state))


generator = _Generator()


def random_bits(shape: Shape, device: str) -> Record:
    """64 fresh bits for each element."""
    batches = [(scope, scope.examples) for scope in current.scopes if scope.examples is not None]
    shape = (*(examples for _, examples in batches), *shape)
    count = prod(shape)
    reserve = partial(generator.reserve, high(count), device)
    state = stored(reserve(), Hole(uint64, (2,)))
    if current.trace:
        current.trace.draws[state] = reserve
    seed, start = (state.slice(0, i, 1).reshape(()) for i in range(2))
    bits = (Record(Iota(count, uint64)).reshape(shape) + start).binary(Op.THREEFRY, seed)
    for scope, _ in batches:  # Under vmap, each example gets numbers of its own.
        example = Record(Example(uint64, bits.shape[1:]))
        scope.batched[example], bits = bits, example
    return bits
