"""Takes a kernel's code for an AMD GPU, and gives its control-flow graph for the viewer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weftgrad.runtime.program import Code
from weftgrad.viz.layout import Edge, Graphviz, Point

CHARACTER, LINE_HEIGHT = 7, 14  # Of the text in a block.
# A block is shortened to these, so that the graph's shape shows. The listing has all of it.
FIRST_LINES, LAST_LINES, LONGEST_LINE = 3, 3, 34
_STRAIGHT, _ROUND_THE_SIDE = {"weight": 8}, {"headport": "e", "tailport": "e"}
_AMD_ELF = b"\xe0\x00"  # The machine's number, at byte 18.


def _shortened(lines: Sequence[str]) -> list[str]:
    if (hidden := len(lines) - FIRST_LINES - LAST_LINES) > 1:
        lines = [*lines[:FIRST_LINES], f"… {hidden} more", *lines[-LAST_LINES:]]
    return [x if len(x) <= LONGEST_LINE else x[: LONGEST_LINE - 1] + "…" for x in lines]


def _size(lines: Sequence[str]) -> Point:
    return CHARACTER * max(map(len, lines)) + 14, LINE_HEIGHT * len(lines) + 8


def control_flow(code: Code, graphviz: Graphviz) -> dict[str, Any] | None:
    """None for any other device. Each exit of a conditional branch goes through a tag."""
    if code.image[:4] != b"\x7fELF" or code.image[18:20] != _AMD_ELF:
        return None
    from weftgrad import amd  # It needs an extra that other devices do not.

    blocks = amd.load(code.image, check=False)[code.entry].blocks()
    numbers = {offset: number for number, offset in enumerate(blocks)}
    boxes: list[dict[str, Any]] = [
        {"kind": "block", "lines": [f"{offset:#x}:", *_shortened(lines)], "listing": lines}
        for offset, (lines, _) in blocks.items()
    ]
    edges: list[tuple[Edge, str]] = []
    styles: dict[Edge, Any] = {}
    for offset, (lines, exits) in blocks.items():
        if not lines[-1].startswith("s_cbranch"):
            edges += [((numbers[offset], numbers[to]), "always") for to in exits]
            continue
        taken, not_taken = exits
        back = "taken, back" if taken <= offset else "taken"
        for to, kind, text in (not_taken, "not-taken", "not taken"), (taken, "taken", back):
            edges += ((numbers[offset], len(boxes)), kind), ((len(boxes), numbers[to]), kind)
            boxes.append({"kind": kind, "lines": [text]})
        if taken == offset:
            styles[edges[-1][0]] = _ROUND_THE_SIDE
    sizes = [_size(box["lines"]) for box in boxes]
    styles |= {ends: _STRAIGHT for ends, kind in edges if kind != "taken"}
    drawing = graphviz.draw(sizes, [ends for ends, _ in edges], styles)
    return {
        "boxes": [
            box | {"box": [*corner, *size]}
            for box, corner, size in zip(boxes, drawing.corners, sizes, strict=True)
        ],
        "edges": [
            {"ends": ends, "kind": kind, "route": route}
            for (ends, kind), route in zip(edges, drawing.routes, strict=True)
        ],
        "size": drawing.size,
    }
