"""Parses the formulas that `einsum` and `rearrange` take into names for axes.

An ellipsis becomes one name for each axis that it covers. These count from the right, so that
ellipses of different lengths line up as broadcasting does.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from weftgrad.errors import ShapeError
from weftgrad.ir.index import Shape

Names = list[str]
ELLIPSIS = "..."


def _covered(count: int) -> Names:
    return [f"{ELLIPSIS}{i}" for i in range(-count, 0)]


def _spelled_out(names: Names, count: int) -> Names:
    """With the names of `count` axes in place of the ellipsis."""
    return [new for name in names for new in (_covered(count) if name == ELLIPSIS else [name])]


def _ellipsis_length(formula: str, named: int, has_ellipsis: bool, shape: Shape) -> int:
    if len(shape) < named or (len(shape) > named and not has_ellipsis):
        raise ShapeError(f"{formula!r} names {named} axes of a tensor of shape {shape}")
    return len(shape) - named


def parse_einsum(formula: str, shapes: Sequence[Shape]) -> tuple[list[Names], Names]:
    """The names of each operand's axes, and of the result's."""

    def letters(term: str) -> Names:
        if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term):
            raise ShapeError(f"{term!r} in {formula!r} must be letters and at most one ellipsis")
        return re.findall(r"\.\.\.|.", term)

    left, arrow, right = "".join(formula.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ShapeError(f"{formula!r} takes {len(terms)} operands, but got {len(shapes)}")
    inputs, longest = [], 0
    for names, shape in zip(map(letters, terms), shapes, strict=True):
        has_ellipsis = ELLIPSIS in names
        count = _ellipsis_length(formula, len(names) - has_ellipsis, has_ellipsis, shape)
        inputs.append(_spelled_out(names, count))
        longest = max(longest, count)

    once = sorted(name for name in left if name.isalpha() and left.count(name) == 1)
    output = _spelled_out(letters(right) if arrow else [ELLIPSIS, *once], longest)
    for name in output:
        if output.count(name) > 1 or not any(name in names for names in inputs):
            raise ShapeError(f"{formula!r} needs {name!r} in an operand, and once in the result")
    return inputs, output


def parse_rearrange(formula: str, shape: Shape) -> tuple[list[Names], list[Names]]:
    """For each axis before and after, the names that it is made of. A new axis of 1 has none."""
    if formula.count("->") != 1:
        raise ShapeError(f"{formula!r} needs one arrow, as in 'b (h w) -> h b w'")
    left, right = (_groups(side, formula) for side in formula.replace("…", ELLIPSIS).split("->"))
    before, after = (_names(side) for side in (left, right))
    if len(set(before)) < len(before) or sorted(before) != sorted(after):
        raise ShapeError(f"{formula!r} must have the same names on both sides, each once")
    has_ellipsis = ELLIPSIS in before
    if has_ellipsis and ELLIPSIS not in left:
        raise ShapeError(f"{formula!r} cannot split an axis into an ellipsis")
    count = _ellipsis_length(formula, len(left) - has_ellipsis, has_ellipsis, shape)

    def axes(side: list[str | Names]) -> list[Names]:
        found = []
        for item in side:
            if isinstance(item, list):
                found.append(_spelled_out(item, count))
            else:
                found += [[name] for name in _spelled_out([item], count)]
        return found

    return axes(left), axes(right)


def _groups(side: str, formula: str) -> list[str | Names]:
    """A bare name stays a string, and names in parentheses become a list."""
    items: list[str | Names] = []
    for token in re.findall(r"\([^()]*\)|[^\s()]+|\S", side):
        is_group = len(token) > 1 and token[0] == "("
        names = [name for name in (token[1:-1].split() if is_group else [token]) if name != "1"]
        for name in names:
            if name != ELLIPSIS and not name.isidentifier():
                raise ShapeError(f"{name!r} in {formula!r} is not a name, 1 or an ellipsis")
        items.append(names if is_group or not names else token)
    return items


def _names(side: list[str | Names]) -> Names:
    return [name for item in side for name in (item if isinstance(item, list) else [item])]
