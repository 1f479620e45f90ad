"""A Plan: the compiler's result, and all that the runtime needs to know.

It names memory by region. The regions are the inputs, then the outputs that need memory of their
own, then one arena that holds every temporary.
"""

from __future__ import annotations

from dataclasses import dataclass

from weftgrad.ir.index import Var
from weftgrad.ir.kernel import Kernel


@dataclass(frozen=True)
class Access:
    """The bytes that one argument of a kernel stands for."""

    region: int
    offset: int
    nbytes: int
    written: bool


@dataclass(frozen=True)
class Step:
    kernel: int  # A position in `Plan.kernels`.
    accesses: tuple[Access, ...]
    variables: tuple[int, ...]  # Positions in `Plan.variables`.


@dataclass(frozen=True)
class Memory:
    inputs: int
    fresh: tuple[int, ...]  # Bytes of each region that the runtime allocates for a result.
    results: tuple[int, ...]  # The region of each output: a fresh one, or an input it overwrites.
    arena_bytes: int

    @property
    def arena(self) -> int:
        return self.inputs + len(self.fresh)


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]  # Each once, however many steps run it.
    steps: tuple[Step, ...]
    memory: Memory
    variables: tuple[Var, ...]
