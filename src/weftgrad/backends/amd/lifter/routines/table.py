"""What a routine is, and how one is declared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from weftgrad.backends.amd.lifter.state import HEADER, VECTORS
from weftgrad.codegen.builder import Builder
from weftgrad.ir.dtype import uint64
from weftgrad.ir.expr import Expr, IndexValue
from weftgrad.ir.index import Var
from weftgrad.ir.kernel.statements import Buffer, Kernel
from weftgrad.ir.target import Target


def number(name: str) -> Var:
    """An argument that is any 64 bits."""
    return Var(name, -(2**63), 2**63 - 1)


def register(name: str) -> Var:
    return Var(name, 0, 1023)


def value_of(argument: Var) -> Expr:
    return IndexValue(argument, uint64)


SITE = number("site")  # The offset of the instruction that calls.


@dataclass(frozen=True)
class Routine:
    name: str  # It tells routines apart, also in the compile cache.
    variables: tuple[Var, ...]
    write: Callable[[Builder], None] = field(compare=False)
    buffers: tuple[Buffer, ...] = (HEADER, VECTORS)

    def kernel(self, target: Target) -> Kernel:
        self.write(b := Builder(self.name, target))
        return b.finish().replace(buffers=self.buffers, variables=self.variables)
