"""Snapshot isolation for memory that is shared through DLPack: an operation sees it as at its call.

    x = Tensor.from_dlpack(array)
    y = x[:2] + 1  # Copies array[:2] now, though the addition stays lazy.
    array[0] = 9   # x sees this, and y does not.

We cannot tell when the other library writes, so an operation reads a copy of just the part that it
uses. Views stay live. A jitted function needs no copy, since it has run by the time that it
returns. Checksums detect whether it writes to that memory itself, through the other library.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from weftgrad.ir.graph.complex import Component, Reinterpret
from weftgrad.ir.graph.primitives import Detach, Gather, Identity
from weftgrad.ir.graph.views import View
from weftgrad.ir.index import hint, prod
from weftgrad.ir.node import postorder
from weftgrad.lazy.realize import compute
from weftgrad.lazy.record import Record, apply, is_straight_through, straight_through
from weftgrad.lazy.storage import Storage, shared
from weftgrad.lazy.tracing import current
from weftgrad.runtime.buffer import DeviceBuffer

_MOST_REMEMBERED = 100_000
_isolated: set[int] = set()  # Serials of records that read no shared memory, to shorten searches.


def isolated(value: Record) -> Record:
    """The same value, reading snapshots in place of shared memory. It may rewire new records."""
    if not shared:
        return value
    if trace := current.trace:
        if trace.checksums is not None:
            for record in postorder([value], _unsearched):
                if _is_shared(record) and record not in trace.checksums:
                    trace.checksums[record] = checksum(record)
        return value
    if len(_isolated) > _MOST_REMEMBERED:
        _isolated.clear()
    live: set[Record] = set()
    copies: dict[Record, Record] = {}

    def copied(record: Record) -> Record:
        if record in live and record not in copies:
            copies[record] = _snapshot(record)
        return copies.get(record, record)

    for record in postorder([value], _unsearched):
        inputs = _unsearched(record)
        stays_live = bool(inputs) and inputs[0] in live and _only_selects(record)
        if not live.isdisjoint(inputs[stays_live:]):
            read, rest = inputs[stays_live:], record.inputs[len(inputs) :]
            record.inputs = (*inputs[:stays_live], *map(copied, read), *rest)
        if stays_live or _is_shared(record):
            live.add(record)
        else:
            _isolated.add(record.serial)
    return copied(value)


def checksum(record: Record) -> int:
    buffer = record.buffer
    assert isinstance(buffer, DeviceBuffer)
    buffer.read_into(memoryview(data := bytearray(buffer.nbytes)))
    return zlib.crc32(data)


def _unsearched(record: Record) -> Sequence[Record]:
    """The inputs that may still read shared memory."""
    is_known = record.buffer is not None or record.serial in _isolated
    if is_known or type(record.cell()) is Storage:
        return ()
    return record.inputs[:1] if is_straight_through(record) else record.inputs


def _is_shared(record: Record) -> bool:
    return (
        isinstance(record.buffer, DeviceBuffer) and record.buffer.is_shared and record.is_current()
    )


def _only_selects(record: Record) -> bool:
    """Whether it only selects elements. Under vmap, a gather's indices may have no values yet."""
    is_lookup = isinstance(record.op, Gather) and not current.scopes
    return is_lookup or isinstance(record.op, View | Identity | Detach | Component | Reinterpret)


def _snapshot(record: Record) -> Record:
    """Copies a chain of selections from shared memory, at the step where it is smallest."""
    steps = [record]
    while steps[0].buffer is None:
        steps.insert(0, steps[0].inputs[0])
    smallest = min(range(len(steps)), key=lambda i: hint(prod(steps[i].shape)))
    copy = apply(Detach, [steps[smallest]])
    compute({copy: steps[0].buffer.allocator.device}, realize=True)  # type: ignore[union-attr]
    for step in steps[smallest + 1 :]:
        copy = Record(step.op, (copy, *step.inputs[1:]))
    return straight_through(record, copy) if record.dtype.is_inexact else copy
