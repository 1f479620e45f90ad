"""Takes a plan and the values of its variables, and gives the memory that one run needs.

Nothing is reserved for a variable's upper bound. A device's temporaries are one region for those of
fixed size, and then regions of symbolic size, which are laid end to end for each set of values.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from weftgrad.ir.index import Size, Var, evaluator
from weftgrad.ir.kernel.cost import Cost
from weftgrad.ir.plan import ALIGNMENT, Memory
from weftgrad.runtime.buffer import Allocator
from weftgrad.runtime.device import Device


@dataclass(frozen=True, slots=True)
class Footprint:
    """All the numbers of a run that follow from its sizes."""

    sizes: tuple[int, ...]
    inputs: list[tuple[int, int]]  # The number and least bytes of each, if that is symbolic.
    fresh: list[tuple[Allocator, int]]
    temporaries: list[tuple[Allocator, int, int]]  # Each region's offset in the arena, and bytes.
    arenas: list[tuple[Allocator, int]]  # The bytes of all those, on each device.
    entries: list[int]  # The last of the relocation table.
    ops: int
    touched: int


def footprint_of(
    memory: Memory,
    variables: Sequence[Var],
    sizes: tuple[int, ...],
    needed: Mapping[int, Iterable[Size]],
    entries: Sequence[Size],
    cost: Cost,
) -> Footprint:
    """`needed` has, by the number of an input, the ends of what the steps access."""
    value = evaluator(dict(zip(variables, sizes, strict=True)))
    own = [Device[name].allocator for name in memory.devices[memory.inputs :]]
    temporaries, ends = [], dict[Allocator, int]()
    for allocator, nbytes in zip(own[len(memory.fresh) :], map(value, memory.arenas), strict=True):
        start = ends.get(allocator, 0)
        start += -start % ALIGNMENT
        temporaries.append((allocator, start, nbytes))
        # A GPU may read the start of a buffer in place of a masked element, even of an empty one.
        ends[allocator] = start + (max(nbytes, ALIGNMENT) if sizes else nbytes)
    return Footprint(
        sizes,
        [(i, max(map(value, ends))) for i, ends in needed.items()],
        list(zip(own, map(value, memory.fresh), strict=False)),
        temporaries,
        list(ends.items()),
        list(map(value, entries)),
        max(0, value(cost.ops)),
        max(0, value(cost.touched)),
    )
