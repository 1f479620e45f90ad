"""Saves the few elements that are still to be read, so that a small write can be done in place.

`x[5] += x[7]` reads `x` at other places than it writes, so `in_place.py` would copy all of `x` to
keep the old values. Here the loads that stand in the way are done first, into small buffers:

    new = x; new[5, i] = x[5, i] + x[7, i]    ->    saved[i] = x[7, i]
                                                    new = x; new[5, i] = x[5, i] + saved[i]
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from weftgrad.codegen.nest import (
    Anchor,
    Axes,
    Nest,
    is_contiguous,
    position,
    typical,
    volume,
)
from weftgrad.compiler.module import FusedOp, Module
from weftgrad.ir.index import Axis, hint
from weftgrad.ir.kernel.statements import Buffer, Load, Store
from weftgrad.ir.node import Node, find, substitute


def save_overwritten_reads(module: Module) -> Module:
    # These must keep their values, so no write can be done in them anyway.
    kept = {*module.inputs, *module.outputs} - {*module.overwrites.values()}
    ops, result, numbers = list(module.ops), list[FusedOp](), itertools.count()
    writer, readers = module.writers(), module.readers()

    for i in range(len(ops)):
        for new, old in ops[i].bases.items():
            late = {j: _loads_in_the_way(ops[j], old, new) for j in readers[old] if j >= i}
            if old in kept or not all(_takes_other_loads(ops[j], old, new) for j in late):
                continue
            loads = [load for own in late.values() for load in own]
            is_ready = all(writer.get(buffer, -1) < i for buffer in find(Buffer, *loads))
            if not is_ready or sum(typical(_axes_of(x)) for x in loads) >= hint(old.size):
                continue
            for j, own in late.items():
                saved: dict[Node, Load] = {}
                for load in own:
                    axes = _axes_of(load)
                    buffer = Buffer(f"saved{next(numbers)}", load.dtype, volume(axes))
                    nest = Nest(Anchor.MAP, axes, (), (Store(buffer, position(axes), load),))
                    result.append(FusedOp(nest, ops[j].devices))
                    saved[load], writer[buffer] = Load(buffer, position(axes)), i - 1
                ops[j] = replace(ops[j], nest=substitute(ops[j].nest, saved))
        result.append(ops[i])
    return replace(module, ops=result)


def _takes_other_loads(op: FusedOp, old: Buffer, new: Buffer) -> bool:
    """False if it needs `old` as a whole buffer."""
    is_base = any(base is old and other is not new for other, base in op.bases.items())
    return not (is_base or op.communication or op.nest.anchor is Anchor.CUSTOM)


def _loads_in_the_way(op: FusedOp, old: Buffer, new: Buffer) -> list[Load]:
    """All loads of `old`, except where a map reads just the element that it replaces."""
    stores = op.nest.stores if op.nest.anchor is Anchor.MAP else ()
    replaced = {store.offset for store in stores if store.buffer is new}
    return [load for load in op.loads if load.buffer is old and load.offset not in replaced]


def _axes_of(load: Load) -> Axes:
    """Those that it varies along, with any that is contiguous in memory last."""
    return tuple(sorted(find(Axis, load), key=lambda axis: (is_contiguous(load, axis), axis.name)))
