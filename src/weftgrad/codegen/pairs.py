"""Vector accesses to interleaved pairs, such as complex numbers, without gathers or scatters.

a, b = x[2*i], x[2*i + 1]        wide = x[2*i : 2*i + 2*lanes]; a, b = wide[0::2], wide[1::2]
y[2*i], y[2*i + 1] = b, a   ->   y[2*i : 2*i + 2*lanes] = interleave(b, a)
"""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.codegen.loops import Strip
from weftgrad.ir.expr import Expr, common_shape
from weftgrad.ir.index import Lane, high, known_factor, stride_of, terms_of
from weftgrad.ir.kernel.statements import Load, Shuffle, Store
from weftgrad.ir.rewrite import RuleSet, rule


def _doubled(mask: Expr) -> Expr:
    if not mask.shape:
        return mask
    return Shuffle(mask, mask, tuple(i // 2 for i in range(2 * high(mask.shape[0]))))


@rule(Load)
def load_whole_pairs(load: Load) -> Expr | None:
    """A pair lies within a buffer of even size if either of its halves does, so this is safe."""
    if not common_shape(load.offset) or known_factor(load.buffer.size) % 2:
        return None
    lanes, half = high(load.shape[0]), terms_of(load.offset)[1] % 2
    start = load.offset - 2 * Lane(lanes) - half
    if common_shape(start) or known_factor(start) % 2:
        return None
    wide = Load(load.buffer, start + Lane(2 * lanes), _doubled(load.mask))
    return Shuffle(wide, wide, tuple(range(half, 2 * lanes, 2)))


PAIRED_LOADS = RuleSet(load_whole_pairs)


def interleaved(halves: Sequence[Store], strip: Strip) -> list[Store]:
    """Vectorises two stores, as one if they are of the two halves of consecutive pairs."""
    first, second = strip.vectorize(tuple(halves))
    is_dense = stride_of(halves[0].offset, strip.axis) == 2 and second.offset == first.offset + 1
    if not (is_dense and first.mask is second.mask and first.value.shape and second.value.shape):
        return [first, second]
    lanes = strip.lanes
    picks = tuple(i // 2 + i % 2 * lanes for i in range(2 * lanes))
    offset = first.offset - 2 * Lane(lanes) + Lane(2 * lanes)
    value = Shuffle(first.value, second.value, picks)
    return [Store(first.buffer, offset, value, _doubled(first.mask))]
