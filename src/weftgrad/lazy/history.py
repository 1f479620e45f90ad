"""Decides how long autograd's tape is kept. A record's *history* is its edges to its inputs.

A gradient needs the history, but a loop that kept all of it would never free anything. So when a
record is computed, it either keeps its inputs or becomes a leaf:

- History is kept while it leads to a tensor with `requires_grad=True`: after `realize`, until
  `backward` has run, and in any case only until that tensor is assigned. An untracked write (see
  `writes.py`) before any backward pass does not count. The value that it overwrites stays *open*: a
  gradient that reaches that value still counts towards the tensor's.
- Otherwise `realize` drops it. A read (`numpy`, `item`) keeps it, through a chain of at most
  `MOST_GENERATIONS` computed values.

Either way the record's Provenance notes which live tensors it depends on, so that a gradient that
would cross a dropped history raises, and is not silently zero:

    y = (x * 2).realize()  # x does not require a gradient, so y becomes a leaf.
    y.sum().gradient(x)    # GradientError, which names the line above.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.node import postorder
from weftgrad.lazy.record import Record, next_serial
from weftgrad.lazy.storage import Cell, Storage, forget_history
from weftgrad.support.weak import WeakSet

MOST_GENERATIONS = 32
_MOST_COPIED = 256  # A longer list of sources is linked, not copied, to keep long loops linear.
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

Line = tuple[str, int]
T = TypeVar("T")


def users_line(depth: int = 1) -> Line:
    """The file and line of the first frame outside weftgrad, searching from `depth` frames up."""
    frame = sys._getframe(depth)
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Provenance:
    """Weak references to the tensors that a computed record depends on, and its source line.

    It outlives the record's history, and keeps no buffer alive. `sources` are the values that were
    read, and `owners` their cells. `earlier` links to other Provenances, whose sources count too.
    `generation` is the length of the chain of computed records with history that leads to it.
    """

    __slots__ = (
        "earlier",
        "generation",
        "line",
        "owners",
        "realized",
        "serial",
        "sources",
        "stale_weights",
    )

    def __init__(self, items: Iterable[Record | Provenance], line: Line, realized: bool) -> None:
        self.sources: list[weakref.ref[Record]] = []
        self.owners: list[weakref.ref[Cell] | None] = []  # These outlast a write to the source.
        self.earlier: list[Provenance] = []
        for item in items:
            if isinstance(item, Provenance):
                self.earlier.append(item)
            else:
                self.sources.append(weakref.ref(item))
                self.owners.append(item.owner)
        self.line, self.realized, self.generation = line, realized, 0
        self.serial = next_serial()
        # Weights that it depends on by an overwritten value: a bit mask, and each bit's cell.
        self.stale_weights: tuple[int, Sequence[weakref.ref[Cell] | None]] = 0, ()

    @classmethod
    def after(
        cls, inputs: Sequence[Record], others: Iterable[Record | Provenance], line: Line
    ) -> Provenance:
        """The provenance of a jitted call's results, given the records that the call reads."""
        items = dict.fromkeys(others) if others else {}
        for record in inputs:
            if (provenance := record.provenance) is None:
                items[record] = None
                continue
            items.update(dict.fromkeys(inherited(record)))
            if not (
                record.inputs
                or provenance.earlier
                or any(cell and cell() for cell in provenance.owners)
            ):
                record.provenance = None  # All that it came from is gone, as is usual for a weight.
        return cls(items, line, realized=True)

    def direct_sources(self) -> list[Record]:
        """The sources that are still open, leaving out those of `earlier`."""
        return [r for ref in self.sources if (r := ref()) is not None and _is_open(r)]

    def all_sources(self) -> Iterator[Record]:
        """The sources that are still open, including those of `earlier`."""
        for provenance in postorder([self], lambda provenance: provenance.earlier):
            yield from provenance.direct_sources()

    def overwritten(self) -> Iterator[Cell]:
        """The cells that it depends on through a value since overwritten, leaving out `earlier`."""
        pairs = zip(self.sources, self.owners, strict=True)
        gone = [owner for source, owner in pairs if (r := source()) is None or not _is_open(r)]
        for owner in (*gone, *_members(*self.stale_weights)):
            if (cell := owner and owner()) and cell.storage.variable_since < self.serial:
                yield cell

    def involves(self, cell: Cell) -> bool:
        """Whether it depends on this cell's present value, or on one that it had."""
        provenances = postorder([self], lambda provenance: provenance.earlier)
        return any(weakref.ref(cell) in provenance.owners for provenance in provenances)


def _requires_grad(record: Record) -> bool:
    cell = record.cell()
    return cell is not None and cell.requires_grad is True


def _is_open(record: Record) -> bool:
    """Whether it is a tensor's current value, or an old one whose gradient still counts for it."""
    if (cell := record.cell()) is None:
        return False
    if cell.holds(record):
        return True
    storage = cell.storage
    is_same = record.serial >= storage.open_since and record.serial >= storage.variable_since
    return is_same and cell.requires_grad is True


def is_written_weight(record: Record) -> bool:
    """Whether it is the result of a write to a weight. No gradient crosses it to older weights."""
    cell = record.cell()
    return type(cell) is Storage and cell.requires_grad is True and cell.version > 0


def inherited(leaf: Record, spare: int = 0) -> list[Record | Provenance]:
    """The dependencies that a reader of this computed record inherits, with the record itself."""
    items: list[Record | Provenance] = [leaf] if _is_open(leaf) else []
    if (provenance := leaf.provenance) is not None:
        direct = provenance.direct_sources()
        if len(direct) > _MOST_COPIED + spare:
            return [*items, provenance, *filter(_requires_grad, direct)]
        items += direct + provenance.earlier
    return items


def sources_of(leaf: Record) -> list[Record | Provenance]:
    """What a computed record depends on."""
    return [item for item in inherited(leaf) if item is not leaf] if leaf.provenance else []


def settle(order: Sequence[Record], outputs: Mapping[Record, bool]) -> None:
    """Gives each of `outputs` a Provenance, and keeps or drops its history by the rules above.

    It runs just before they get their buffers. Each maps to whether it is being realized, rather
    than read. `order` is the graph being computed, in topological order. This is a forward dataflow
    analysis over bit sets, so that it stays cheap with hundreds of outputs.
    """
    if not any(record.dtype.is_inexact for record in outputs):
        for record in outputs:
            forget_history(record)
        return
    bits: dict[Record | Provenance | Cell, int] = {}
    depends_on: dict[Record, int] = {}  # For each record, the bit set of what it depends on.
    stale = 1  # Bit 0: it depends on a parameter that has since been assigned.
    stale_cells = 0  # The bits that stand for those parameters.
    generation = 0
    for record in order:
        mask = 0
        if not record.dtype.is_inexact:
            depends_on[record] = 0
            continue
        if record.buffer is None:
            if type(record.op) is not Detach:
                for x in record.inputs:
                    mask |= depends_on[x]
        else:
            for item in inherited(record, len(order)):
                mask |= bits.setdefault(item, 2 << len(bits))
            if record.inputs:
                generation = max(generation, record.provenance.generation + 1)
            for weight in record.provenance.overwritten() if record.provenance else ():
                if weight.requires_grad:
                    stale_cells |= (bit := bits.setdefault(weight, 2 << len(bits)))
                    mask |= bit
        if (
            stale_cells
            and mask & stale_cells
            and (record.differentiated or is_written_weight(record))
        ):
            mask &= ~stale_cells  # See `Backward._unspent`.
        if (owner := record.owner) is not None and (cell := owner()) is not None:
            if _is_open(record):
                mask |= bits.setdefault(record, 2 << len(bits))
            elif cell.requires_grad is True:
                mask |= stale
                if record.serial >= cell.storage.variable_since:
                    stale_cells |= (bit := bits.setdefault(cell, 2 << len(bits)))
                    mask |= bit
        depends_on[record] = mask

    by_bit, line = list[Any](bits), users_line()
    cells = [weakref.ref(x) if isinstance(x, Cell) else None for x in by_bit] if stale_cells else ()
    for record, realized in outputs.items():
        mask = depends_on.get(record, 0)
        items = [x for x in _members((mask & ~stale_cells) >> 1, by_bit) if x is not record]
        record.provenance = (
            Provenance(items, line, realized) if items or mask & stale_cells else None
        )
        if mask & stale_cells:
            record.provenance.stale_weights = (mask & stale_cells) >> 1, cells
        readable = not realized and not mask & stale and generation < MOST_GENERATIONS
        if _keep_for_gradient(record, items) or (items and readable):
            record.provenance.generation = generation
        else:
            forget_history(record)


def _members(mask: int, by_bit: Sequence[T]) -> Iterator[T]:
    while mask:
        yield by_bit[(mask & -mask).bit_length() - 1]
        mask &= mask - 1


def _keep_for_gradient(record: Record, items: Iterable[Record | Provenance]) -> bool:
    """Whether any of `items` requires a gradient. If so, a write to it will drop this history."""
    tracked = [item for item in items if isinstance(item, Record) and _requires_grad(item)]
    for source in tracked:
        storage = source.cell().storage
        if storage.dependents is None:
            storage.dependents = WeakSet()
        storage.dependents.add(record)
    return bool(tracked)


def reads(value: Record, source: Record) -> bool:
    """Whether a gradient of `value` could reach `source`, which is some tensor's current value."""

    def below(record: Record) -> Sequence[Record]:
        if record.serial <= source.serial or type(record.op) is Detach:
            return ()
        return (
            record.provenance.direct_sources() if record.provenance is not None else record.inputs
        )

    return source in postorder([value], below)


def start_training(storage: Storage) -> None:
    """Makes it a leaf: a weight that began as a copy of another passes no gradient on to that."""
    storage.is_trained = True
    if storage.value.buffer is not None:
        forget_history(storage.value)
        storage.value.provenance = None


def realize_again(record: Record) -> None:
    """Applies `realize`'s rule to a record that an earlier read computed, with its history."""
    if record.inputs:
        record.provenance.realized, record.provenance.line = True, users_line()
        if not any(map(_requires_grad, record.provenance.direct_sources())):
            forget_history(record)
