"""A kernel pass: a costly function from one byte to another becomes a lookup table.

    # before
    for i in ...:
        y[i] = quantize(sigmoid(dequantize(x[i])))
    # after: each task fills a table of its own
    for byte in range(256):
        table[byte] = quantize(sigmoid(dequantize(byte)))
    for i in ...:
        y[i] = table[x[i]]

It keeps every bit. A quantised model's activation functions all have this form, and a byte shuffle
looks up four times as many lanes as a register has floats. A function of a nibble, such as the
levels of a 4-bit weight, takes a single shuffle.
"""

from __future__ import annotations

from typing import Any

from weftgrad.ir.dtype import float32, int8, uint8
from weftgrad.ir.expr import Const, Elementwise, Expr, IndexValue, effort
from weftgrad.ir.index import Lane, Lookup, counter, high
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Loop, Space, Statement, Store
from weftgrad.ir.node import Node, postorder, substitute, walk
from weftgrad.ir.ranges import range_of
from weftgrad.ir.target import Target

BYTE, NIBBLE = 256, 16  # The entries of a table.


def is_table_lookup(load: Load) -> bool:
    at, buffer = load.offset, load.buffer
    is_table = (
        buffer.size in (BYTE, NIBBLE)
        and buffer.dtype.itemsize == 1
        and buffer.space is Space.SHARED
    )
    return is_table and isinstance(at, Lookup) and bool(at.shape) and at.value.dtype is uint8


def tabulate_byte_functions(kernel: Kernel, target: Target) -> Kernel:
    if not target.shuffle_reach or not any(x.dtype in (int8, uint8) for x in kernel.buffers):
        return kernel
    lanes, arguments = target.lanes(float32), _arguments(kernel)
    tables: dict[Expr, Buffer] = {}  # By their function of `every`.
    vectors = {n: counter(f"table_vector_{n}", 0, n // lanes) for n in (BYTE, NIBBLE)}
    every = {n: IndexValue(vector * lanes + Lane(lanes), uint8) for n, vector in vectors.items()}
    lookups: dict[Node, Load] = {}
    for node in postorder(list[Any](kernel.body), lambda x: arguments.get(x, x.children)):
        for x in arguments.get(node, ()):
            cone = postorder([node], lambda y: () if y is x else y.inputs)  # noqa: B023
            entries = NIBBLE if _is_nibble(x) else BYTE
            if sum(effort(y) for y in cone if y is not x) >= 8 + entries // target.shuffle_reach:
                function = substitute(node, {x: every[entries].bitcast(x.dtype)})
                new = Buffer(f"table_{len(tables)}", node.dtype, entries, Space.SHARED)
                index = substitute(x, lookups).bitcast(uint8)
                lookups[node] = Load(tables.setdefault(function, new), Lookup(index, entries - 1))
    if not tables:
        return kernel
    fills: list[Statement] = []
    for n, vector in vectors.items():
        stores = tuple(
            Store(x, every[n].index, value) for value, x in tables.items() if x.size == n
        )
        fills += [Loop(vector, 0, n // lanes, stores)] if stores else []
    body = *fills, *substitute(kernel.body, lookups)
    return kernel.replace(buffers=(*kernel.buffers, *tables.values()), body=body)


def _is_nibble(x: Expr) -> bool:
    return (known := range_of(x)).low >= 0 and known.high < NIBBLE


def _arguments(kernel: Kernel) -> dict[Node, tuple[Expr]]:
    """The vectors of bytes that are a function of another alone, and the earliest such other.

    A nibble goes before any byte.
    """
    fixed: set[Node] = set()  # What is the same throughout a launch.
    sources: dict[Node, list[Expr]] = {}  # The bytes that each is a function of, earliest first.
    for node in walk(kernel):
        if not isinstance(node, Expr):
            continue
        varying = [x for x in node.inputs if x not in fixed]
        if not node.shape:
            is_leaf = isinstance(node, Const | IndexValue) and node.symbols <= {*kernel.variables}
            if is_leaf or (isinstance(node, Elementwise) and not varying):
                fixed.add(node)
            continue
        found = sources[node] = []
        if isinstance(node, Elementwise):
            first, *others = (sources.get(x, []) for x in varying)
            found += [x for x in first if all(x in other for other in others)]
        if node.dtype in (int8, uint8) and high(node.shape[0]).bit_count() == 1:
            found.append(node)
    return {
        x: (next(filter(_is_nibble, found[:-1]), found[0]),)
        for x, found in sources.items()
        if found[1:] and found[-1] is x
    }
