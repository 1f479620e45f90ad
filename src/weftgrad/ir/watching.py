"""Instrumentation hooks: the compiler and the runtime tell `watcher` what they do.

The default watcher ignores it all, and no hook is called for each operation or each run. The one
that listens is in `viz/recording.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from weftgrad.ir.expr import Expr
from weftgrad.ir.kernel.statements import Kernel

T = TypeVar("T")


class Watcher:
    """Arguments that are typed `Any` belong to higher layers. The methods are in order of use."""

    is_on = False  # Then plans are compiled rather than loaded, and all their steps are timed.

    def stage(self, name: str) -> AbstractContextManager[object]:
        """A part of compiling. Stages may nest."""
        return nullcontext()

    def backwards(self, records: Sequence[T]) -> Iterable[T]:
        """In reverse. Until the next is taken, new records are part of the last one's gradient."""
        return reversed(records)

    def written_at(self, line: tuple[str, int, bool] | None) -> None:
        """New records are from this file and line, or its gradient, and not from the caller's."""

    def made_graph(self, nodes: Mapping[Any, Expr]) -> None:
        """With the node of each record."""

    def replaced(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """A pass over the graph has turned each node into another."""

    def after_graph_pass(self, name: str, module: Any) -> None:
        """With the Module that the pass has made."""

    def kept_apart(self, node: Expr, member: Expr, reason: str) -> None:
        """The node could not join the kernel that computes `member`."""

    def placed(self, ops: Sequence[Any]) -> None:
        """The FusedOp that each step of a plan comes from, or None. Again for each Prepack."""

    def needs(self, key: str) -> bool:
        """Whether it must see this program being compiled, even if a cache has it."""
        return False

    def lowering(self, key: str, kernel: Kernel) -> None:
        """The kernel of a program, as its template wrote it."""

    def passed(self, kernel: Kernel) -> None:
        """That kernel after the stage that has just ended."""

    def linked(self, executable: Any) -> None:
        """The plan is ready to run."""

    def ran(self, executable: Any, part: Any, times: Sequence[float], values: Any) -> None:
        """With the start and end of each of the part's steps, and the values of the variables."""


watcher = Watcher()
