"""Places the boxes of a directed graph in rows, with igraph's Sugiyama layout."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from weftgrad.support.extras import optional

# An edge over more rows, as from a layer to its gradient, has no say in where boxes go. The layout
# puts a point in every row that an edge crosses, and those would far outnumber the boxes.
LONGEST_EDGE = 6
GAP = 24


def _rows(count: int, edges: Sequence[tuple[int, int]]) -> list[int]:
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


def arrange(
    sizes: Sequence[tuple[int, int]], edges: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """The middle of each box's top side. Edges that lead to an earlier box are left out."""
    if not sizes:
        return []
    forward = [(source, to) for source, to in edges if source < to]
    rows = _rows(len(sizes), forward)
    short = [(source, to) for source, to in forward if rows[to] - rows[source] <= LONGEST_EDGE]
    graph = optional("igraph", "viz").Graph(len(sizes), short, directed=True)
    columns = [x for x, _ in graph.layout_sugiyama(layers=rows, maxiter=20).coords[: len(sizes)]]

    # Boxes keep the layout's order, but parts of the graph that it has set far apart move together.
    by_row, width = defaultdict(list), max(w for w, _ in sizes) + GAP
    for box in sorted(range(len(sizes)), key=columns.__getitem__):
        by_row[rows[box]].append(box)
    above = defaultdict(list)
    for source, to in short:
        above[to].append(source)
    places, top = [(0, 0)] * len(sizes), 0
    for row in sorted(by_row):
        boxes = by_row[row]
        wanted = [places[x][0] - i * width for i, box in enumerate(boxes) for x in above[box]]
        centred = -(len(boxes) - 1) * width / 2
        left = (3 * sum(wanted) / len(wanted) + centred) / 4 if wanted else centred
        for i, box in enumerate(boxes):
            places[box] = round(left + i * width), top
        top += max(sizes[box][1] for box in boxes) + GAP
    return places
