"""Buffer aliasing: a write reuses its old value's memory if that is dead, and else copies it first.

    b = a with row 2 set to 0; a is dead   ->   b reuses a; b[2] = 0
    b = a with row 2 set to 0; a is live   ->   b = copy(a); b[2] = 0

An output that is an input's next value must end up in that input's memory, which the caller has
donated. It is written there directly if it can be, and else copied there at the end.
"""

from __future__ import annotations

from dataclasses import replace

from weftgrad.codegen.nest import Anchor, Nest
from weftgrad.compiler.module import FusedOp, Module
from weftgrad.ir.index import Axis
from weftgrad.ir.kernel.statements import Buffer, Load, Store

_READS_ANYWHERE = Anchor.SCATTER, Anchor.ATTENTION, Anchor.PAGED, Anchor.CUSTOM


def copy_op(source: Buffer, to: Buffer, where: FusedOp) -> FusedOp:
    i = Axis("i0", to.size)
    return FusedOp(Nest(Anchor.MAP, (i,), (), (Store(to, i, Load(source, i)),)), where.devices)


def write_in_place(module: Module) -> Module:
    ops, inputs, outputs = module.ops, set(module.inputs), set(module.outputs)
    writer, readers = module.writers(), module.readers()

    def may_replace(new: Buffer, old: Buffer) -> bool:
        """Whether nothing reads an element of `old` once `new` has been stored over it."""
        op = ops[writer[new]]
        if old in outputs or max(readers[old], default=-1) > writer[new]:
            return False
        offsets = {load.offset for load in op.loads if load.buffer is old}
        if any(base is old and other is not new for other, base in op.bases.items()):
            return False
        if op.communication or op.nest.anchor in _READS_ANYWHERE:
            return not offsets
        return offsets <= {store.offset for store in op.nest.stores if store.buffer is new}

    replaces: dict[Buffer, Buffer] = {}
    for op in ops:
        for new, base in op.bases.items():
            if base not in inputs and may_replace(new, base):
                replaces[new] = base

    final_copies = []
    for output, old in module.overwrites.items():
        first = output
        while first in replaces:
            first = replaces[first]
        if first not in writer:
            continue  # It has no elements, or none that are defined.
        if ops[writer[first]].bases.get(first, old) is old and may_replace(first, old):
            replaces[first] = old
        else:
            final_copies.append(copy_op(output, old, ops[writer[first]]))

    result, aliases = [], dict[Buffer, Buffer]()
    for op in ops:
        result += [copy_op(base, to, op) for to, base in op.bases.items() if to not in replaces]
        result.append(op)
        for buffer in op.writes:
            if old_buffer := replaces.get(buffer):
                aliases[buffer] = aliases.get(old_buffer, old_buffer)
    return replace(module, ops=result + final_copies, aliases=aliases)
