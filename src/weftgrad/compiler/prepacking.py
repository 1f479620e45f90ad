"""Weight prepacking: picks the kernels that read only constant inputs, to run when those change.

each run: t = pack(w); y = x @ t   ->   when w changes: t = pack(w)
                                        each run:       y = x @ t
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from functools import lru_cache

from weftgrad.codegen.nest import Anchor, Fold
from weftgrad.compiler.module import FusedOp
from weftgrad.ir.expr import TRUE, all_of
from weftgrad.ir.index import Axis, Size, hint, terms_of
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store
from weftgrad.ir.node import Symbol, digest, find, substitute, walk
from weftgrad.ir.plan import Execute, Memory, Step

# What is prepacked is a second copy of the weights. For a large model, memory matters more.
MOST_BYTES = 256 << 20
PACKED_BYTES = 8  # For each weight, at worst: a float32, and room for Winograd's 16 values in 9.


class Prepacking:
    """Knows which buffers are constant so far, and how many more bytes may be kept."""

    def __init__(
        self,
        constant_inputs: Collection[Buffer],
        excluded: Collection[Buffer],
        replaceable: Collection[Buffer],
        folds_products: bool,
    ) -> None:
        """`excluded` has the buffers that each run must write anew.

        A `replaceable` weight is freed once it is packed, so that takes no room. `folds_products`
        also takes a product of weights, which pays if those can never change.
        """
        self._replaceable = replaceable
        self._anchors = {Anchor.MAP, Anchor.ROW, *[Anchor.CONTRACT] * folds_products}
        self._constant, self._excluded, self._room = set(constant_inputs), excluded, MOST_BYTES
        self.made: set[Buffer] = set()

    def worth_packing(self, op: FusedOp, invariant: Collection[Buffer] = ()) -> list[Buffer]:
        """What a contraction's template may count on being packed ahead of time.

        Those that are `invariant` in a loop are packed before it, on each run.
        """
        if op.nest.anchor is not Anchor.CONTRACT:
            return []
        invariant = [buffer for buffer in invariant if isinstance(buffer.size, int)]
        weights = [b for b in op.reads if b in self._constant or b in invariant]
        copied = [buffer for buffer in weights if not self._is_replaced(op, buffer)]
        return weights if PACKED_BYTES * sum(b.max_size for b in copied) <= self._room else []

    def _is_replaced(self, op: FusedOp, weight: Buffer) -> bool:
        """Whether a product takes it as it is, so that its packed form has the same elements."""
        factors = [x for fold in find(Fold, op.nest) for x in fold.body.inputs]
        is_factor = any(isinstance(x, Load) and x.buffer is weight for x in factors)
        return weight in self._replaceable and is_factor

    @staticmethod
    def packs(op: FusedOp, kernel: Kernel, buffers: Sequence[Buffer]) -> list[Buffer]:
        """What the kernel reads, if it only prepares an operand for the op's product."""
        pairs = list(zip(kernel.arguments, buffers, strict=True))
        is_final = any(buffer in op.writes for _, buffer in pairs)
        if op.nest.anchor is not Anchor.CONTRACT or is_final:
            return []
        return [buffer for argument, buffer in pairs if argument not in kernel.writes]

    def has_room_for(self, buffers: Collection[Buffer]) -> bool:
        """If so, they take that room."""
        nbytes = sum(hint(buffer.nbytes) for buffer in buffers)
        self._room -= nbytes * (fits := nbytes <= self._room)
        return fits

    def takes(self, op: FusedOp, kernel: Kernel, buffers: Sequence[Buffer]) -> bool:
        """Given what each of the kernel's arguments is part of."""
        if not self._constant or kernel.variables:
            return False
        pairs = list(zip(kernel.arguments, buffers, strict=True))
        reads = {buffer for argument, buffer in pairs if argument not in kernel.writes}
        writes = {buffer for argument, buffer in pairs if argument in kernel.writes}
        if not (op.nest.anchor in self._anchors or self.packs(op, kernel, buffers)):
            return False
        if not reads or not reads <= self._constant or any(b in self._excluded for b in writes):
            return False
        is_free = (
            len(reads) == 1 and self._is_replaced(op, *reads) and inverse_of(kernel, op, *reads)
        )
        if not (is_free or self.has_room_for(writes)):
            return False
        self._constant |= writes
        self.made |= writes
        return True


def inverse_of(kernel: Kernel, op: FusedOp, weight: Buffer) -> Kernel | None:
    """For a packing kernel that loses nothing of `weight`: the same with its copy turned round."""
    if [_reads_all(load) for load in op.loads if load.buffer is weight] != [True]:
        return None
    turned = {}
    for store in find(Store, kernel):
        if not isinstance(load := store.value, Load) or len(kernel.buffers) != 2:
            return None
        packed = Load(store.buffer, store.offset, store.mask)
        turned[store] = Store(load.buffer, load.offset, packed, all_of(load.mask, store.mask))
    buffers = sorted(kernel.buffers, key=lambda buffer: buffer not in kernel.writes)
    return substitute(kernel, turned).replace(buffers=tuple(buffers))


def _reads_all(load: Load) -> bool:
    """Whether it reads each element of its buffer exactly once."""
    terms, start = terms_of(load.offset)
    size: Size = 1
    for axis, stride in reversed(terms):
        if not isinstance(axis, Axis) or stride != size:
            return False
        size = size * axis.extent
    return load.mask is TRUE and start == 0 and size == load.buffer.size


def layout_digest(kernels: Sequence[Kernel], steps: Sequence[Step], memory: Memory) -> str:
    """Identifies what these steps compute from their inputs. See `Prepack.layout`."""
    work = [(_nameless(kernels[s.kernel]), s.accesses) if type(s) is Execute else s for s in steps]
    return hashlib.sha256(repr((work, memory)).encode()).hexdigest()


@lru_cache(maxsize=64)
def _nameless(kernel: Kernel) -> str:
    """A digest without names, which tell of the product that a weight is packed for."""
    named = [node for node in walk(kernel) if isinstance(node, Symbol)]
    numbered = {symbol: symbol.replace(name=f"_{i}") for i, symbol in enumerate(named)}
    return digest(substitute(kernel.replace(name=""), numbered))
