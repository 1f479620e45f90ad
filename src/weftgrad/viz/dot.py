"""A program that lays out graphs with Graphviz's `dot`, each from a line of JSON to another.

Graphviz gets a process to itself. Its wheels bring copies of system libraries, and with those
loaded, opening a Vulkan device crashes. It imports nothing of weftgrad, which VIZ=1 would watch.
"""

import json
import sys
from typing import Any

import pygraphviz

POINTS_PER_INCH = 72  # A point is drawn as a pixel.


def lay_out(gap: int, sizes: list[Any], edges: list[Any]) -> list[Any]:
    """Each edge is two boxes and its attributes. Gives the fields of a `layout.Drawing`."""
    graph = pygraphviz.AGraph(directed=True, strict=False)
    graph.graph_attr.update(nodesep=0.75 * gap / POINTS_PER_INCH, ranksep=gap / POINTS_PER_INCH)
    graph.node_attr.update(shape="box", fixedsize=True, label="")  # With no text, it needs no font.
    graph.edge_attr.update(dir="none")
    for box, (width, height) in enumerate(sizes):
        graph.add_node(box, width=width / POINTS_PER_INCH, height=height / POINTS_PER_INCH)
    for key, (source, to, style) in enumerate(edges):
        graph.add_edge(source, to, str(key), **style)
    graph.layout("dot")
    left, bottom, right, top = map(float, graph.graph_attr["bb"].split(","))

    def point(text: str, dx: float = 0, dy: float = 0) -> tuple[int, int]:
        x, y = map(float, text.split(","))
        return round(x - left + dx), round(top - y + dy)

    corners = [
        point(graph.get_node(box).attr["pos"], -width / 2, -height / 2)
        for box, (width, height) in enumerate(sizes)
    ]
    routes = [
        list(map(point, graph.get_edge(source, to, str(key)).attr["pos"].split()))
        for key, (source, to, _) in enumerate(edges)
    ]
    return [corners, routes, (round(right - left), round(top - bottom))]


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(lay_out(*json.loads(line))), flush=True)
