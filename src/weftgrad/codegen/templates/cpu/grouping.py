"""Takes a product of bytes or of bfloat16, and gives it in the form that a dot instruction has.

    # before
    sum(int32(a[i, k]) * int32(b[k, j]) for k in range(K))
    # after: the depth counts words, each a group of four members
    sum(dot(a[i, 4*k : 4*k + 4], b[4*k : 4*k + 4, j]) for k in range(K / 4))

A ragged depth is padded with zeros in both operands, since 0 times a stray NaN would be NaN.
"""

from __future__ import annotations

from dataclasses import replace

from weftgrad.codegen.loops import Strip, guarded
from weftgrad.codegen.nest import indices_in, merge_adjacent, typical
from weftgrad.codegen.templates.forms import Product, is_inflated
from weftgrad.ir.dtype import UNSIGNED, uint32
from weftgrad.ir.expr import TRUE, Cast, Expr, less
from weftgrad.ir.index import Axis, Lane, Size, ceil_div, known_factor
from weftgrad.ir.kernel.dots import TILE_SIDE, DotInstruction, Words
from weftgrad.ir.kernel.statements import Load
from weftgrad.ir.node import substitute
from weftgrad.ir.target import Target

FEWEST_ON_TILES = 4  # Rows, and words of depth. With fewer, loading the tiles takes too long.


def unwidened(operand: Expr) -> Expr:
    return operand.x if isinstance(operand, Cast) else operand


def in_words(p: Product, target: Target) -> Product | None:
    """None if no instruction takes these operands."""
    a, b = unwidened(p.a), unwidened(p.b)
    dots = [dot for dot in target.dots_for(a, b) if dot.accumulator is p.a.dtype]
    if not dots or is_inflated(b, (*p.batch, *p.depth, p.column)):
        return None
    depth, mapping = merge_adjacent(p.depth, indices_in(a))  # `b` will be packed in any case.
    p = replace(p, a=substitute(a, mapping), b=substitute(b, mapping), depth=depth)
    if not isinstance(p.a, Load) and is_inflated(p.a, (*p.batch, *p.rows, *depth)):
        return None
    for dot in dots:
        rows, words = max(typical([x]) for x in p.rows), typical(depth[-1:]) // dot.group
        if min(rows, words) >= (FEWEST_ON_TILES if dot.on_tiles else 1):
            return _grouped(p, dot)
    return None


def words_at_once(words: Size) -> int:
    """How deep a tile is: the most that divides the depth."""
    return max(n for n in range(1, TILE_SIDE + 1) if known_factor(words) % n == 0)


def _grouped(p: Product, dot: DotInstruction) -> Product:
    *outer, k = p.depth
    count = ceil_div(k.extent, dot.group)
    if dot.on_tiles and words_at_once(count) < min(typical([k]) // dot.group, TILE_SIDE // 2):
        count = ceil_div(count, TILE_SIDE) * TILE_SIDE
    word, member = Axis(k.name, count), Axis("member", dot.group)
    at = word * dot.group + member
    inside = TRUE if count * dot.group == k.extent else less(at, k.extent)

    def padded(operand: Expr) -> Expr:
        value = guarded(operand, {k: at}, inside)
        return value if isinstance(value, Load) or inside is TRUE else inside.where(value, 0)

    return replace(p, a=padded(p.a), b=padded(p.b), depth=(*outer, word), member=member, dot=dot)


def word_of(operand: Expr, member: Axis | None) -> Expr:
    """Its members shifted together, in a form that vectorises along any other axis."""
    if member is None:
        return operand
    bits = operand.dtype.bitsize
    first, *others = (
        substitute(operand, {member: i}).bitcast(UNSIGNED[bits]).cast(uint32)
        for i in range(typical([member]))
    )
    for i, other in enumerate(others, 1):
        first |= other << bits * i
    return first


def words_along(operand: Expr, strip: Strip, member: Axis) -> Expr:
    """A vector of its words, where they lie one after another."""
    members = Lane(strip.lanes * (group := typical([member])))
    at = {strip.axis: strip.start + members // group, member: members % group}
    inside = less(strip.start * group + members, strip.axis.extent * group)
    return Words(guarded(operand, at, TRUE if strip.axis.extent % strip.lanes == 0 else inside))
