"""Instrumentation hooks: the compiler and the runtime tell `watcher` what they do.

The default watcher ignores it all. An eager operation calls no hook, and an allocation or a replay
calls one only if `is_on`. The watcher that listens is in `viz/recording.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from weftgrad.ir.expr import Expr
from weftgrad.ir.kernel.statements import Buffer, Kernel

T = TypeVar("T")


class Watcher:
    """Arguments that are typed `Any` belong to higher layers. The methods are in order of use."""

    is_on = False  # Then plans are compiled rather than loaded, and all their steps are timed.

    def stage(self, name: str) -> AbstractContextManager[object]:
        """A part of compiling. Stages may nest."""
        return nullcontext()

    def not_replayed(
        self, function: object, cause: Callable[[], tuple[str, tuple[str, int] | None]]
    ) -> AbstractContextManager[object]:
        """A call of a jitted function that runs its Python. The cause may have a file and line."""
        return nullcontext()

    def replayed(self, function: object) -> None:
        """One that does not."""

    def backwards(self, records: Sequence[T]) -> Iterable[T]:
        """In reverse. Until the next is taken, new records are part of the last one's gradient."""
        return reversed(records)

    def in_place_of(self, record: object) -> AbstractContextManager[object]:
        """New records do that one's work, so they come from its line."""
        return nullcontext()

    def written_at(self, line: tuple[str, int, bool] | None) -> None:
        """New records are from this file and line, or its gradient, and not from the caller's."""

    def made_body(self, body: object, nodes: Mapping[Any, Expr]) -> None:
        """Of a loop or a branch, with the node of each record."""

    def made_graph(self, graph: Any, request: Any, nodes: Mapping[Any, Expr]) -> None:
        """The same for a plan."""

    def replaced(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """A pass over the graph has turned each node into another."""

    def after_graph_pass(self, name: str, module: Any) -> None:
        """With the Module that the pass has made."""

    def kept_apart(self, node: Expr, member: Expr, reason: str) -> None:
        """The node could not join the kernel that computes `member`."""

    def inside(self, node: Expr) -> AbstractContextManager[object]:
        """The next body of this loop or branch is compiled, as a graph of its own."""
        return nullcontext()

    def inlined(self, ops: Sequence[Any], names: Mapping[Buffer, Buffer]) -> None:
        """That body's FusedOps, and what its buffers are called in the plan."""

    def placed(self, drafts: Sequence[Any], lasting: Collection[tuple[str, Buffer]]) -> None:
        """The Draft of each step, and the inputs and results. Again for each Prepack."""

    def needs(self, key: str) -> bool:
        """Whether it must see this program being compiled, even if a cache has it."""
        return False

    def lowering(self, key: str, kernel: Kernel) -> None:
        """The kernel of a program, as its template wrote it."""

    def passed(self, kernel: Kernel) -> None:
        """That kernel after the stage that has just ended."""

    def linked(self, executable: Any) -> None:
        """The plan is ready to run."""

    def allocated(self, owner: object, device: str, address: int, nbytes: int) -> None:
        """The memory is in use for as long as its owner lives."""

    def ran(
        self, executable: Any, part: Any, times: Sequence[float], values: Any, entries: list[int]
    ) -> None:
        """With each step's start and end, the variables' values and the run's relocation table."""


watcher = Watcher()
