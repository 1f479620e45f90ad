"""A Plan: the compiler's result, and all that the runtime needs to know.

It names memory by region, and each region is on one device. The regions are the inputs, then the
outputs that need memory of their own, then the arenas, which hold the temporaries. A device has one
arena for those of fixed size, and more for those whose size is symbolic or that are swapped.
A tensor on several devices has a region on each.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from weftgrad.ir.index import Size, Var, low
from weftgrad.ir.kernel.statements import Kernel

ALIGNMENT = 64  # Of each temporary. A cache line, so that two cores never write to the same one.
SHARD = -1  # Among a step's variables, it stands for the step's `shard`.


class Placement(NamedTuple):
    """The devices that hold a tensor: equal parts of it along `axis`, or else all of it."""

    devices: tuple[str, ...]
    axis: int | None = None


class Access(NamedTuple):
    """The bytes that one argument of a step stands for."""

    region: int
    offset: int
    nbytes: Size
    written: bool

    @property
    def fixed_nbytes(self) -> int:
        """For a copy or a collective, whose sizes are never symbolic."""
        assert isinstance(self.nbytes, int), f"cannot copy {self.nbytes} bytes"
        return self.nbytes

    def part(self, offset: int, nbytes: int) -> Access:
        assert 0 <= offset <= offset + nbytes <= low(self.nbytes)
        return Access(self.region, self.offset + offset, nbytes, self.written)


class Execute(NamedTuple):
    """A kernel launch."""

    device: str
    accesses: tuple[Access, ...]
    kernel: int  # A position in `Plan.kernels`.
    variables: tuple[int, ...] = ()  # Positions in `Plan.variables`.
    shard: int = 0  # Which of a sharded tensor's devices this is. All of them run the same kernel.


class Copy(NamedTuple):
    """Done by the device that it writes to."""

    device: str
    accesses: tuple[Access, ...]  # From, and to.


class Collective(NamedTuple):
    """Every process of the job makes it, in the same order."""

    device: str
    accesses: tuple[Access, ...]  # From, and to.
    dtype: str
    root: int | None  # The process whose values all get. With None they get the sum.


class Repeat(NamedTuple):
    """The steps from here to the matching End run again and again, while both tests pass.

    A loop has one test, and a branch is two of these that run at most once, for opposite flags.
    """

    device: str
    accesses: tuple[Access, ...]  # Of a flag, if any: one byte, which must be as `wanted`.
    counter: int  # Starts at 0. To a kernel, counters are variables that follow the plan's own.
    trips: Size | None  # The counter must be below this.
    wanted: bool = True


class End(NamedTuple):
    """Adds one to the counter, and goes back to the tests of its Repeat."""

    device: str
    accesses: tuple[Access, ...]  # It has none.
    counter: int


class Swap(NamedTuple):
    """Double buffering: two arenas of one size change addresses, and no byte moves."""

    device: str
    accesses: tuple[Access, ...]


Control = Repeat | End | Swap  # These change only the runtime's own state.
Step = Execute | Copy | Collective | Control


@dataclass(frozen=True)
class Memory:
    """A plan's regions."""

    devices: tuple[str, ...]  # Of each region.
    fresh: tuple[Size, ...] = ()  # Bytes of each region that the runtime allocates for a result.
    arenas: tuple[Size, ...] = ()  # Bytes of each.
    results: tuple[int, ...] = ()  # Each output's regions: fresh ones, or inputs it overwrites.

    @property
    def inputs(self) -> int:
        return len(self.devices) - len(self.fresh) - len(self.arenas)


class Prepack(NamedTuple):
    """A small plan that packs weights, and need only run again when they change."""

    layout: str  # Equal for any two, of any plans, that make the same bytes from the same weights.
    weights: tuple[int, ...]  # Its inputs, as regions of the main plan.
    steps: tuple[Step, ...]  # Their kernels are among the main plan's.
    memory: Memory
    # If it only moves all of one weight, which the main plan does not read: the text of a kernel
    # that takes the packed copy and writes the weight again. The weight's memory can then be freed.
    inverse: str = ""


@dataclass(frozen=True)
class Plan:
    """Kernels, the steps that run them in order, and the memory that those need."""

    kernels: tuple[Kernel, ...]  # Each once, however many steps run it.
    steps: tuple[Step, ...]
    memory: Memory
    variables: tuple[Var, ...]
    placements: tuple[Placement, ...]  # Of each output.
    prepacks: tuple[Prepack, ...] = ()  # Their results, in order, are this plan's last inputs.

    @property
    def parts(self) -> list[tuple[tuple[Step, ...], Memory]]:
        """Its own steps and memory, and then those of each prepack."""
        return [(self.steps, self.memory), *((x.steps, x.memory) for x in self.prepacks)]
