"""Decides, once a record is computed, whether it keeps the records that it came from.

History is what a gradient needs, and also what would make a loop's memory grow. So:

- It is kept while it leads to a tensor with `requires_grad=True`: after `realize`, until `backward`
  has run, and always only until that tensor is assigned. An unseen write (see `writes.py`) before
  any backward pass does not count, and the value that it overwrites stays *open*.
- Otherwise `realize` drops it. Reading a value (`numpy`, `item`) keeps it, through a chain of at
  most `MOST_GENERATIONS` computed values.

Either way the record's Provenance notes, weakly, which live tensors it depends on. A gradient that
would have to cross a dropped history can then raise, rather than silently be zero.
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
_MOST_COPIED = 256  # A longer list of sources is linked to, so that a long loop stays linear.
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

Line = tuple[str, int]
T = TypeVar("T")


def users_line(depth: int = 1) -> Line:
    """Where the program called into weftgrad, which is at least this many calls away."""
    frame = sys._getframe(depth)
    while frame.f_code.co_filename.startswith(_PACKAGE) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


class Provenance:
    __slots__ = (
        "earlier",
        "generation",
        "line",
        "owners",
        "realized",
        "serial",
        "sources",
        "spent",
    )

    def __init__(self, items: Iterable[Record | Provenance], line: Line, realized: bool) -> None:
        self.sources: list[weakref.ref[Record]] = []
        self.owners: list[weakref.ref[Cell] | None] = []  # Known also after they are written to.
        self.earlier: list[Provenance] = []
        for item in items:
            if isinstance(item, Provenance):
                self.earlier.append(item)
            else:
                self.sources.append(weakref.ref(item))
                self.owners.append(item.owner)
        self.line, self.realized, self.generation = line, realized, 0
        self.serial = next_serial()
        # Weights that had been overwritten by then, as a bit mask and what each bit stands for.
        self.spent: tuple[int, Sequence[weakref.ref[Cell] | None]] = 0, ()

    @classmethod
    def after(
        cls, inputs: Sequence[Record], others: Iterable[Record | Provenance], line: Line
    ) -> Provenance:
        """Of what a jitted function computes from the current values of these tensors."""
        items = dict.fromkeys(others)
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

    def nearest(self) -> list[Record]:
        return [r for ref in self.sources if (r := ref()) is not None and _is_open(r)]

    def everything(self) -> Iterator[Record]:
        for provenance in postorder([self], lambda provenance: provenance.earlier):
            yield from provenance.nearest()

    def overwritten(self) -> Iterator[Cell]:
        """The variables that it depends on by an earlier value, leaving out `earlier`."""
        pairs = zip(self.sources, self.owners, strict=True)
        gone = [owner for source, owner in pairs if (r := source()) is None or not _is_open(r)]
        for owner in (*gone, *_members(*self.spent)):
            if (cell := owner and owner()) and cell.storage.variable_since < self.serial:
                yield cell

    def involves(self, cell: Cell) -> bool:
        """Whether it depends on this cell's present value, or on one that it had."""
        provenances = postorder([self], lambda provenance: provenance.earlier)
        return any(weakref.ref(cell) in provenance.owners for provenance in provenances)


def _is_tracked(record: Record) -> bool:
    cell = record.cell()
    return cell is not None and cell.requires_grad is True


def _is_open(record: Record) -> bool:
    """Whether it is a tensor's value, or one whose gradient may still be added to that's."""
    if (cell := record.cell()) is None:
        return False
    if cell.holds(record):
        return True
    storage = cell.storage
    is_same = record.serial >= storage.open_since and record.serial >= storage.variable_since
    return is_same and cell.requires_grad is True


def is_written_weight(record: Record) -> bool:
    """However its value was found, the earlier values of weights get no gradient through it."""
    cell = record.cell()
    return type(cell) is Storage and cell.requires_grad is True and cell.version > 0


def inherited(leaf: Record, spare: int = 0) -> list[Record | Provenance]:
    """What a record that reads this computed one comes to depend on."""
    items: list[Record | Provenance] = [leaf] if _is_open(leaf) else []
    if (provenance := leaf.provenance) is not None:
        nearest = provenance.nearest()
        if len(nearest) > _MOST_COPIED + spare:
            return [*items, provenance, *filter(_is_tracked, nearest)]
        items += nearest + provenance.earlier
    return items


def sources_of(leaf: Record) -> list[Record | Provenance]:
    """What a computed record depends on."""
    return [item for item in inherited(leaf) if item is not leaf] if leaf.provenance else []


def settle(order: Sequence[Record], outputs: Mapping[Record, bool]) -> None:
    """Called before `outputs` get their buffers. Each maps to whether it is being realized.

    `order` is the graph being computed, inputs first. Sets of sources are bit masks, so that this
    stays cheap with hundreds of outputs.
    """
    if not any(record.dtype.is_float for record in outputs):
        for record in outputs:
            forget_history(record)
        return
    bits: dict[Record | Provenance | Cell, int] = {}
    behind: dict[Record, int] = {}
    spent = 1  # The first bit: it leads to a parameter that has since been assigned.
    of_cells = 0  # The bits that say which.
    generation = 0
    for record in order:
        mask = 0
        if not record.dtype.is_float:
            behind[record] = 0
            continue
        if record.buffer is None:
            if type(record.op) is not Detach:
                for x in record.inputs:
                    mask |= behind[x]
        else:
            for item in inherited(record, len(order)):
                mask |= bits.setdefault(item, 2 << len(bits))
            if record.inputs:
                generation = max(generation, record.provenance.generation + 1)
            for weight in record.provenance.overwritten() if record.provenance else ():
                if weight.requires_grad:
                    of_cells |= (bit := bits.setdefault(weight, 2 << len(bits)))
                    mask |= bit
        if of_cells and mask & of_cells and (record.differentiated or is_written_weight(record)):
            mask &= ~of_cells  # See `Backward._unspent`.
        if (owner := record.owner) is not None and (cell := owner()) is not None:
            if _is_open(record):
                mask |= bits.setdefault(record, 2 << len(bits))
            elif cell.requires_grad is True:
                mask |= spent
                if record.serial >= cell.storage.variable_since:
                    of_cells |= (bit := bits.setdefault(cell, 2 << len(bits)))
                    mask |= bit
        behind[record] = mask

    by_bit, line = list[Any](bits), users_line()
    cells = [weakref.ref(x) if isinstance(x, Cell) else None for x in by_bit] if of_cells else ()
    for record, realized in outputs.items():
        mask = behind.get(record, 0)
        items = [x for x in _members((mask & ~of_cells) >> 1, by_bit) if x is not record]
        record.provenance = Provenance(items, line, realized) if items or mask & of_cells else None
        if mask & of_cells:
            record.provenance.spent = (mask & of_cells) >> 1, cells
        readable = not realized and not mask & spent and generation < MOST_GENERATIONS
        if _keep_for_tracked(record, items) or (items and readable):
            record.provenance.generation = generation
        else:
            forget_history(record)


def _members(mask: int, by_bit: Sequence[T]) -> Iterator[T]:
    while mask:
        yield by_bit[(mask & -mask).bit_length() - 1]
        mask &= mask - 1


def _keep_for_tracked(record: Record, items: Iterable[Record | Provenance]) -> bool:
    tracked = [item for item in items if isinstance(item, Record) and _is_tracked(item)]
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
        return record.provenance.nearest() if record.provenance is not None else record.inputs

    return source in postorder([value], below)


def start_training(storage: Storage) -> None:
    """Makes it a leaf: a weight that began as a copy of another passes no gradient on to that."""
    storage.is_trained = True
    if storage.value.buffer is not None:
        forget_history(storage.value)
        storage.value.provenance = None


def realize_again(record: Record) -> None:
    """For `realize` on a record that an earlier read has computed."""
    if record.inputs:
        record.provenance.realized, record.provenance.line = True, users_line()
        if not any(map(_is_tracked, record.provenance.nearest())):
            forget_history(record)
