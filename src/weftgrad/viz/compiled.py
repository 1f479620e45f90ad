"""What a recording keeps of each plan: its graphs, its steps, and what it was asked to compute."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from weftgrad.compiler.module import FusedOp, Module
from weftgrad.compiler.passes.planning import Draft
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.printer import operation_of
from weftgrad.ir.index import high
from weftgrad.ir.kernel.cost import Cost
from weftgrad.ir.kernel.statements import Buffer, Kernel
from weftgrad.ir.plan import Copy, Execute, Step
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.program import Program
from weftgrad.viz.lines import Line, Origins


def name_of(node: Expr) -> str:
    combiner = getattr(node, "combiner", None)
    return f"{operation_of(node)} {combiner}" if combiner else operation_of(node)


class KernelVersion(NamedTuple):
    """A kernel after a pass, and the rules that fired in that."""

    name: str
    kernel: Kernel
    rules: Counter[str]


class GraphVersion(NamedTuple):
    """The same for a graph pass."""

    name: str
    module: Module
    rules: Counter[str]


@dataclass(eq=False)
class Site:
    """One step of one plan, and how long its runs took."""

    executable: Executable
    step: Step
    draft: Draft | None = None  # Unpacking a weight has none, as it is in no plan.
    temporaries: Sequence[tuple[str, Buffer]] = ()  # Those that it uses, with their devices.
    line: Line | None = None
    seconds: float = 0.0
    fastest: float = math.inf
    runs: Counter[tuple[int, ...]] = field(default_factory=Counter)  # By the variables' values.

    @property
    def name(self) -> str:
        return self.executable.name_of(self.step)

    @property
    def program(self) -> Program | None:
        step = self.step
        return self.executable.programs[step.kernel] if isinstance(step, Execute) else None

    @property
    def op(self) -> FusedOp | None:
        return self.draft.op if self.draft else None

    @property
    def is_kernel(self) -> bool:
        """False for a copy, even if a kernel makes it, and for a collective."""
        return isinstance(self.draft.step if self.draft else self.step, Execute)

    @property
    def source(self) -> str | None:
        """The device that it copies from."""
        draft = self.draft
        return draft.spans[0].device if draft and isinstance(draft.step, Copy) else None

    def buffers(self, written: bool) -> set[Buffer]:
        pairs = zip(self.draft.spans, self.draft.written, strict=True) if self.draft else ()
        return {span.buffer for span, is_written in pairs if is_written == written}

    @property
    def work(self) -> tuple[int, int]:
        """Operations and bytes, over all its runs."""
        costs = Counter[Cost]()
        for values, count in self.runs.items():
            costs[self.executable.cost_of(self.step, values)] += count
        total = Cost.total(costs)
        return high(total.ops), high(total.touched)


@dataclass(eq=False)
class Scope:
    """A graph that went through the passes: a plan's own, or the body of a loop or a branch."""

    origins: Origins
    parent: tuple[Scope, Expr] | None = None  # For a body: its operation, and where that is.
    passes: list[GraphVersion] = field(default_factory=list)
    obstacles: dict[tuple[Expr, Expr], str] = field(default_factory=dict)
    ops: Sequence[FusedOp] = ()
    buffers: Mapping[Expr, Buffer] = field(default_factory=dict)  # As the plan names them.
    # For each node: the steps that compute it, the chief one first, and those that only assist.
    sites: dict[Expr, list[Site]] = field(default_factory=dict)
    helpers: dict[Expr, list[Site]] = field(default_factory=dict)

    @property
    def module(self) -> Module:
        return self.passes[-1].module

    def line_of(self, node: Expr) -> Line | None:
        """In a body, that of the loop or the branch if no better one is known."""
        return self.origins.line_of(node) or (
            self.parent and self.parent[0].line_of(self.parent[1])
        )


class Asked(NamedTuple):
    """A plan's graph as the program made it."""

    stack: tuple[Line, ...]  # Of the call that had it compiled.
    inputs: Sequence[Expr]
    ops: Sequence[Expr]  # A number is a Const only if it is compiled in.
    operations: tuple[tuple[str, Line | None], ...]  # The name and line of each of those.
    settings: Mapping[str, object]


@dataclass(eq=False)
class Compilation:
    """One plan, from its graph to its steps."""

    asked: Asked
    scopes: list[Scope]  # Its own first, and a body after the one that holds it.
    intervals: list[tuple[float, float]]  # In which it was built, compiled and linked.
    sites: list[Site] = field(default_factory=list)  # In running order, so prepacks first.

    @property
    def line(self) -> Line | None:
        return next(iter(self.asked.stack), None)

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.intervals)
