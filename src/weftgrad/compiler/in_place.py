"""Decides which buffers share memory, and adds a copy wherever sharing would lose a value.

Two things ask for it. A write changes part of a buffer and needs the rest as it was. An output
that is an input's next value has to end up in that input's memory.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from weftgrad.codegen.nest import Anchor, Nest
from weftgrad.compiler.fusion import FusedOp
from weftgrad.ir.index import Axis
from weftgrad.ir.kernel.statements import Buffer, Load, Store

_READS_ANYWHERE = Anchor.SCATTER, Anchor.ATTENTION, Anchor.CUSTOM


def _copy(source: Buffer, to: Buffer, where: FusedOp) -> FusedOp:
    i = Axis("i0", to.size)
    return FusedOp(Nest(Anchor.MAP, (i,), (), (Store(to, i, Load(source, i)),)), where.devices)


def share_memory(
    calls: Sequence[FusedOp],
    inputs: Collection[Buffer],
    outputs: Collection[Buffer],
    overwrites: Mapping[Buffer, Buffer],
) -> tuple[list[FusedOp], dict[Buffer, Buffer]]:
    """Gives the calls with copies added, and for a buffer that has moved, where it now lives."""
    writer = {buffer: i for i, call in enumerate(calls) for buffer in call.writes}
    last_read = {buffer: i for i, call in enumerate(calls) for buffer in call.reads}

    def may_replace(new: Buffer, old: Buffer) -> bool:
        """Whether nothing reads an element of `old` once `new` has been stored over it."""
        call = calls[writer[new]]
        if old in outputs or last_read.get(old, -1) > writer[new]:
            return False
        offsets = {load.offset for load in call.loads if load.buffer is old}
        if any(base is old and other is not new for other, base in call.bases.items()):
            return False
        if call.communication or call.nest.anchor in _READS_ANYWHERE:
            return not offsets
        return offsets <= {store.offset for store in call.nest.stores if store.buffer is new}

    replaces: dict[Buffer, Buffer] = {}
    for call in calls:
        for new, base in call.bases.items():
            if base not in inputs and may_replace(new, base):
                replaces[new] = base

    final_copies = []
    for output, old in overwrites.items():
        first = output
        while first in replaces:
            first = replaces[first]
        if first not in writer:
            continue  # It has no elements, or none that are defined.
        if calls[writer[first]].bases.get(first, old) is old and may_replace(first, old):
            replaces[first] = old
        else:
            final_copies.append(_copy(output, old, calls[writer[first]]))

    result, homes = [], dict[Buffer, Buffer]()
    for call in calls:
        result += [_copy(base, to, call) for to, base in call.bases.items() if to not in replaces]
        result.append(call)
        for buffer in call.writes:
            if old_buffer := replaces.get(buffer):
                homes[buffer] = homes.get(old_buffer, old_buffer)
    return result + final_copies, homes
