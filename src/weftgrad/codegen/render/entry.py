"""What every GPU renderer reads off a kernel: its symbol, its block size, the loops to unroll."""

from __future__ import annotations

import math
import re

from weftgrad.ir.index import symbols_of
from weftgrad.ir.kernel.statements import Kernel, Load, Space, Store
from weftgrad.ir.node import Node, walk


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def entry_of(kernel: Kernel) -> str:
    """The symbol by which a back end finds the compiled function."""
    return f"kernel_{identifier(kernel.name)}"


def block_size(kernel: Kernel) -> int:
    """The threads in one task."""
    return math.prod(extent for _, extent in kernel.block)


def register_indices(kernel: Kernel) -> set[Node]:
    """A small array stays in registers only if the loops over these variables are unrolled."""
    accesses = [node for node in walk(kernel) if isinstance(node, Load | Store)]
    offsets = [access.offset for access in accesses if access.buffer.space is Space.REGISTER]
    return {symbol for offset in offsets for symbol in symbols_of(offset)}
