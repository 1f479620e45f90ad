"""Coordinates in shapes: to and from row-major positions, and through a reshape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

from weftgrad.ir.index import Shape, Size, add, divide_exactly, prod


def flatten(coordinates: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of an element."""
    return _flatten(tuple(coordinates), tuple(shape))


@lru_cache(1024)  # A graph has few distinct shapes, so the same sums come up again and again.
def _flatten(coordinates: Shape, shape: Shape) -> Size:
    parts: list[Size] = []
    stride: Size = 1
    for coordinate, size in zip(reversed(coordinates), reversed(shape), strict=True):
        parts.append(coordinate * stride)
        stride = stride * size
    return add(*parts)


def unflatten(position: Size, shape: Sequence[Size]) -> Shape:
    """The coordinates of a row-major position. The first is not wrapped."""
    coordinates: list[Size] = []
    for size in reversed(shape[1:]):
        coordinates.append(position % size)
        position = position // size
    return (position, *reversed(coordinates)) if shape else ()


def matching_runs(a: Shape, b: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Cuts two shapes of equal size into the shortest runs of axes with equal products.

    A reshape only mixes axes within such a run. Axes of size one belong to no run.
    """
    left = [i for i, size in enumerate(a) if size != 1]
    right = [i for i, size in enumerate(b) if size != 1]
    while left and right:
        i = j = 1
        while (x := prod(a[k] for k in left[:i])) != (y := prod(b[k] for k in right[:j])):
            behind = x < y if isinstance(x, int) and isinstance(y, int) else _divides(x, y)
            if i < len(left) and (behind or j == len(right)):
                i += 1
            else:
                j += 1
        yield left[:i], right[:j]
        left, right = left[i:], right[j:]


def _divides(x: Size, y: Size) -> bool:
    return divide_exactly(y, x) is not None


def reshape_coordinates(coordinates: Sequence[Size], shape: Shape, to: Shape) -> Shape:
    """Where the element at `coordinates` of `shape` lies once reshaped to `to`."""
    return _reshape_coordinates(tuple(coordinates), shape, to)


@lru_cache(1024)
def _reshape_coordinates(coordinates: Shape, shape: Shape, to: Shape) -> Shape:
    result: list[Size] = [0] * len(to)
    for old, new in matching_runs(shape, to):
        position = flatten([coordinates[i] for i in old], [shape[i] for i in old])
        for i, coordinate in zip(new, unflatten(position, [to[i] for i in new]), strict=True):
            result[i] = coordinate
    return tuple(result)
