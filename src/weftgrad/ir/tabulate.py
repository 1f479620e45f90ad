"""Takes sizes and gives a table for JSON, with a row for each distinct part, and back.

    [n*n + 1, min(n*n, 9)]  ->  rows: Var n; Product "0", "0"; Sum "1", 1; Min "1", 9

Written out as text, a part that is used many times would make a kernel's cost kilobytes long.
Reading a table also needs no algebra, since each row is in normal form already.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weftgrad.ir.index import FloorDiv, Index, Min, Mod, Product, Size, Sum, Var
from weftgrad.ir.node import replaced, walk

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Sum, Product, FloorDiv, Mod, Min)}


def tabulated(sizes: Sequence[Size]) -> Any:
    """A string stands for the row with that number."""
    nodes = walk(*(size for size in sizes if isinstance(size, Index)))
    row_of: dict[Any, str] = {node: str(i) for i, node in enumerate(nodes)}
    rows = [(type(node).__name__, replaced(node.fields, row_of.get)) for node in nodes]
    return rows, replaced(tuple(sizes), row_of.get)


def from_table(table: Any) -> tuple[Size, ...]:
    rows, sizes = table
    nodes: list[Size] = []

    def read(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            [x if type(x) is int else nodes[int(x)] if type(x) is str else read(x) for x in items]
        )

    for kind, fields in rows:
        nodes.append(Var(*fields) if kind == "Var" else _KINDS[kind](*read(fields)))
    return read(sizes)
