"""A compiled kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from weftgrad.ir.index import Size
from weftgrad.ir.kernel.cost import Cost


@dataclass(frozen=True)
class Code:
    """What a back end's compiler gives: the source, the binary, and how to launch it."""

    source: str
    image: bytes
    scratch_bytes: int  # Memory that each running task needs.
    entry: str = ""  # The function's name in the image, where that varies.
    threads: int = 1  # Of each task.
    sizes: Sequence[int] = ()  # Of its buffers in bytes, for a back end that checks accesses.
    maps: Sequence[Any] = ()  # Tensor maps or images, as JSON of the back end's own design.


@dataclass(frozen=True)
class Program:
    """All that running a kernel needs once its IR is gone."""

    key: str
    name: str
    tasks: Size
    cost: Cost
    code: Code
    numbers: Sequence[int] = ()  # Its last arguments, if it shares code: see `codegen/sharing.py`.
