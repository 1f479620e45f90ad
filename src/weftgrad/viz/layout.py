"""Places the boxes of a directed graph, and routes its edges around them, with Graphviz's `dot`."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

from weftgrad.errors import WeftgradError

Point = tuple[int, int]  # In pixels, with y downwards. Also a width and a height.
Edge = tuple[int, int]

# An edge over more rows, as from a layer to its gradient, is too long to follow by eye.
LONGEST_EDGE = 8
# dot's time grows much faster than a graph, so a large one is drawn in bands, one below another.
LARGEST_BAND = 400
GAP = 24


class Drawing(NamedTuple):
    corners: list[Point]  # The top left one of each box.
    routes: list[list[Point]]  # For each edge: its start, and three points for each cubic curve.
    size: Point


class Graphviz:
    """The child process that runs `dot.py`, for as long as a `with` lasts."""

    def __enter__(self) -> Graphviz:
        command = [sys.executable, "-P", str(Path(__file__).with_name("dot.py"))]
        self._child: Any = Popen(command, stdin=PIPE, stdout=PIPE, text=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._child.communicate()

    def draw(
        self, sizes: Sequence[Point], edges: Sequence[Edge], styles: Mapping[Edge, Any]
    ) -> Drawing:
        """The graph may have cycles. `styles` has Graphviz's attributes for some of the edges."""
        question = GAP, sizes, [(*edge, styles.get(edge, {})) for edge in edges]
        with suppress(BrokenPipeError):
            print(json.dumps(question), file=self._child.stdin, flush=True)
        if not (answer := self._child.stdout.readline()):
            raise WeftgradError(f"Graphviz failed to lay out a graph of {len(sizes):,} boxes")
        return Drawing(*json.loads(answer))


def _rows(count: int, edges: Sequence[Edge]) -> list[int]:
    """Each box as high as its inputs allow, and then, if it only feeds others, down beside them."""
    rows, readers, inputs = [0] * count, defaultdict(list), [0] * count
    for source, to in sorted(edges, key=lambda edge: edge[1]):
        rows[to] = max(rows[to], rows[source] + 1)
        readers[source].append(to)
        inputs[to] += 1
    for box in reversed(range(count)):
        if readers[box] and inputs[box] <= max(len(readers[box]), 2):
            rows[box] = min(rows[reader] for reader in readers[box]) - 1
    return rows


def draw_dataflow(
    graphviz: Graphviz, count: int, size: Point, edges: Sequence[Edge], connector: Point
) -> tuple[Drawing, dict[Edge, Point]]:
    """For boxes in topological order. Also gives the corner of each long edge's connector.

    That is a small box beside the reader, which stands for the source. The edge starts there.
    """
    rows = _rows(count, edges)
    order = sorted(range(count), key=rows.__getitem__)
    bands = [order[start : start + LARGEST_BAND] for start in range(0, count, LARGEST_BAND)]
    corners, routes, connectors = [(0, 0)] * count, dict[Edge, list[Point]](), dict[Edge, Point]()
    width = top = 0
    for band in bands:
        numbers = {box: i for i, box in enumerate(sorted(band))}
        own = [edge for edge in edges if edge[1] in numbers]
        long = [(a, b) for a, b in own if a not in numbers or rows[b] - rows[a] > LONGEST_EDGE]
        starts = {edge: len(numbers) + i for i, edge in enumerate(long)}
        ends = [(starts.get((a, b)) or numbers[a], numbers[b]) for a, b in own]
        part = graphviz.draw([size] * len(numbers) + [connector] * len(long), ends, {})
        for box, number in numbers.items():
            (corners[box],) = _lowered([part.corners[number]], top)
        connectors |= zip(long, _lowered(part.corners[len(numbers) :], top), strict=True)
        routes |= {edge: _lowered(route, top) for edge, route in zip(own, part.routes, strict=True)}
        width, top = max(width, part.size[0]), top + part.size[1] + 2 * GAP
    return Drawing(corners, [routes[edge] for edge in edges], (width, top)), connectors


def _lowered(points: Sequence[Point], by: int) -> list[Point]:
    return [(x, y + by) for x, y in points]
