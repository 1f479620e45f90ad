"""Counter-based random bits: element i of a draw is Threefry(start + i) under the seed.

A draw only reserves a range of counters, so it is lazy, fuses like any other map, and gives the
same numbers on any number of threads, with or without the JIT.
"""

from __future__ import annotations

import os
import struct

from weftgrad.graph.primitives import Hole, Iota
from weftgrad.ir.dtype import uint64
from weftgrad.ir.expr import Op
from weftgrad.ir.index import Shape, high, prod
from weftgrad.locks import lock_that_forks_reset
from weftgrad.runtime.buffer import Buffer
from weftgrad.runtime.device import Device
from weftgrad.tensor.record import Example, Record, stored
from weftgrad.tensor.tracing import Trace, current


class _Generator:
    def __init__(self) -> None:
        self._lock = lock_that_forks_reset()
        self._seed, self._counter = int.from_bytes(os.urandom(8)), 0

    def seed(self, seed: int, counter: int = 0) -> None:
        with self._lock:
            self._seed, self._counter = seed % 2**64, counter

    def state(self) -> tuple[int, int]:
        """What to give `seed` to repeat the draws from here on."""
        with self._lock:
            return self._seed, self._counter

    def reserve(self, count: int) -> tuple[int, int]:
        """The seed and the first of `count` counters that no other draw gets."""
        with self._lock:
            first, self._counter = self._counter, (self._counter + count) % 2**64
            return self._seed, first


generator = _Generator()


def _uploaded(seed: int, first: int, device: str) -> Buffer:
    return Device[device].allocator.from_host(memoryview(struct.pack("2Q", seed, first % 2**64)))


class _Round:
    """The counters of all the draws in a traced function, which each replay reserves as one."""

    def __init__(self) -> None:
        self.count, self.reserved = 0, (0, 0)
        self.served: set[_Redraw] = set()


class _Redraw:
    """A replay asks only for the draws that its plan reads, and in the plan's order.

    So each keeps its place within the round, and gets the counters that Python would give it.
    """

    def __init__(self, trace: Trace, count: int, device: str) -> None:
        earlier = next(iter(trace.draws.values()), None)
        self.round: _Round = earlier.round if isinstance(earlier, _Redraw) else _Round()
        self.place, self.device = self.round.count, device
        self.round.count += count

    def __call__(self) -> Buffer:
        if not self.round.served or self in self.round.served:  # A new replay has begun.
            self.round.reserved, self.round.served = generator.reserve(self.round.count), set()
        self.round.served.add(self)
        seed, first = self.round.reserved
        return _uploaded(seed, first + self.place, self.device)


def random_bits(shape: Shape, device: str) -> Record:
    """64 fresh bits for each element."""
    batches = [(scope, scope.examples) for scope in current.scopes if scope.examples is not None]
    shape = (*(examples for _, examples in batches), *shape)
    count = prod(shape)
    state = stored(_uploaded(*generator.reserve(high(count)), device), Hole(uint64, (2,)))
    if current.trace:
        current.trace.draws[state] = _Redraw(current.trace, high(count), device)
    seed, start = (state.slice(0, i, 1).reshape(()) for i in range(2))
    bits = (Record(Iota(count, uint64)).reshape(shape) + start).binary(Op.THREEFRY, seed)
    for scope, _ in batches:  # Under vmap, each example gets numbers of its own.
        example = Record(Example(uint64, bits.shape[1:]))
        scope.batched[example], bits = bits, example
    return bits
