"""Listens to the compiler and the runtime, and keeps what the profile and the viewer show."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from weftgrad.compiler.module import Module, Stage
from weftgrad.compiler.passes.planning import Draft
from weftgrad.ir import watching
from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.kernel.statements import Buffer, Kernel
from weftgrad.ir.plan import Control
from weftgrad.ir.rewrite import tracing_rules
from weftgrad.lazy import record
from weftgrad.lazy.graphs import Request
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.executable import Executable, Segment
from weftgrad.support import settings
from weftgrad.viz.attribution import attribute
from weftgrad.viz.compiled import (
    Asked,
    Compilation,
    GraphVersion,
    KernelVersion,
    Scope,
    Site,
    name_of,
)
from weftgrad.viz.lines import Line, Lines, Origin, Origins, caller, callers
from weftgrad.viz.memory import MemoryHistory, Temporaries
from weftgrad.viz.recompiles import Recompile, recompiles
from weftgrad.viz.timing import MOST_EVENTS, Timing

MOST_WAITING = 16  # Graphs that have been built, and may yet be compiled.


class Span(NamedTuple):
    name: str
    thread: int
    start: float
    end: float


class Miss(NamedTuple):
    """A kind of call of a jitted function that was not replayed."""

    function: str
    cause: str
    line: Line | None  # Of the cause if it has one, and else of the call.


@dataclass
class Tally:
    count: int = 0
    seconds: float = 0.0


class _Nesting(threading.local):
    def __init__(self) -> None:
        self.inner_seconds: list[float] = []  # For each open stage, of those within it.
        self.fired = Counter[str]()  # In the stage that ended last.
        self.last = ""
        self.scopes: list[Scope] = []  # The graph that is being compiled, and any bodies in it.


class Recording(watching.Watcher):
    """All that was compiled and run since `listen`. It can be read after `finish`."""

    is_on = True

    def __init__(self) -> None:
        self.start = self.end = time.perf_counter()
        self.compilations: list[Compilation] = []
        self.recompiles: dict[Compilation, Recompile] = {}
        self.plan_of: dict[Executable, Compilation] = {}  # Of a prepack too.
        self.versions: dict[str, list[KernelVersion]] = {}  # By a program's key.
        self.stage_seconds: defaultdict[str, float] = defaultdict(float)  # Without inner stages.
        self.spans: list[Span] = []
        self.memory = MemoryHistory()
        self.timing = Timing(self.memory)
        self.misses: defaultdict[Miss, Tally] = defaultdict(Tally)  # Their time in Python alone.
        self.missed_calls: list[tuple[Miss, Span]] = []
        self.replays = Counter[str]()
        self.compiling_seconds = 0.0  # On the clock, so that threads count once.
        self.own_seconds = 0.0  # In the hooks that are called most.

        self._lines, self._nesting = Lines(), _Nesting()
        self._made: Recent[Graph, tuple[Asked, Mapping[Expr, Origin]]] = Recent(MOST_WAITING)
        self._current: Compilation | None = None
        self._started = 0.0
        self._unclaimed: list[tuple[float, float]] = []  # Stages just before a compile or a run.
        self._placed: list[tuple[Sequence[Draft], Collection[tuple[str, Buffer]]]] = []
        self._versions: list[KernelVersion] = []

    def listen(self) -> None:
        """From now on, and in every thread."""
        watching.watcher, record.serial_for_record = self, self._serial_for_record

    def finish(self) -> None:
        self.end = time.perf_counter()
        self.timing.catch_up()
        for plan in self.compilations:
            attribute(plan, self.versions)
        self.recompiles = recompiles(self.compilations)

    @property
    def sites(self) -> list[Site]:
        return self.timing.sites

    @property
    def seconds_outside_python(self) -> float:
        return self.timing.seconds + self.compiling_seconds + self.own_seconds

    # ---- Tracing ----

    def _serial_for_record(self) -> int:
        start, serial = time.perf_counter(), self._lines.serial_for_record()
        self.own_seconds += time.perf_counter() - start
        return serial

    @contextmanager
    def not_replayed(
        self, function: object, cause: Callable[[], tuple[str, tuple[str, int] | None]]
    ) -> Iterator[None]:
        why, place = cause()
        miss = Miss(_function_name(function), why, Line(*place) if place else caller())
        start, elsewhere = time.perf_counter(), self.seconds_outside_python
        try:
            yield
        finally:
            end, tally = time.perf_counter(), self.misses[miss]
            elsewhere = self.seconds_outside_python - elsewhere
            tally.count += 1
            tally.seconds += max(end - start - elsewhere, 0)
            if len(self.missed_calls) < MOST_EVENTS:
                span = Span(miss.function, threading.get_ident(), start, end)
                self.missed_calls.append((miss, span))

    def replayed(self, function: object) -> None:
        self.replays[_function_name(function)] += 1

    def backwards(self, records: Sequence[Any]) -> Iterable[Any]:
        return self._lines.backwards(records)

    def in_place_of(self, record: Any) -> AbstractContextManager[object]:
        return self._lines.in_place_of(record)

    def written_at(self, line: tuple[str, int, bool] | None) -> None:
        self._lines.written_at(line)

    def made_body(self, body: Any, nodes: Mapping[Any, Expr]) -> None:
        self._lines.note_body(body, nodes)

    # ---- Compiling ----

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        nesting, start = self._nesting, time.perf_counter()
        nesting.inner_seconds.append(0.0)
        try:
            with tracing_rules() as fired:
                yield
        finally:
            end = time.perf_counter()
            self.stage_seconds[name] += end - start - nesting.inner_seconds.pop()
            if nesting.inner_seconds:
                nesting.inner_seconds[-1] += end - start
            elif not self._current:  # Or else it is a part of that plan's time.
                self.compiling_seconds += end - start
                self._unclaimed.append((start, end))
            nesting.last, nesting.fired = name, fired
            self.spans.append(Span(name, threading.get_ident(), start, end))

    def made_graph(self, graph: Graph, request: Request, nodes: Mapping[Any, Expr]) -> None:
        asked = Asked(
            callers(),
            [leaf.placeholder for leaf in request.leaves],
            [nodes[x] if isinstance(x.op, Const) else x.op for x in request.order],
            tuple((name_of(x.op), self._lines.of(x)) for x in request.order),
            {name: x.value for name, x in settings.SETTINGS.items() if x.affects_code},
        )
        self._made.put(graph, (asked, self._lines.origins(nodes)))

    def _start_plan(self, graph: Graph) -> None:
        asked, origins = self._made.get(graph) or (Asked(callers(), (), (), (), {}), {})
        self._nesting.scopes = [scope := Scope(Origins(origins))]
        self._current = Compilation(asked, [scope], self._unclaimed)
        self._unclaimed, self._placed, self._started = [], [], time.perf_counter()

    def replaced(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        if scopes := self._nesting.scopes:
            scopes[-1].origins.follow(list(pairs))

    def after_graph_pass(self, name: str, module: Module) -> None:
        fired = self._nesting.fired if module.stage <= Stage.LOWERED else Counter()
        if name == "recorded" and len(self._nesting.scopes) <= 1:
            self._start_plan(module.graph)
        scope = self._nesting.scopes[-1]
        scope.passes.append(GraphVersion(name, module, fired))
        scope.ops, scope.buffers = module.ops, module.buffers

    def kept_apart(self, node: Expr, member: Expr, reason: str) -> None:
        self._nesting.scopes[-1].obstacles[node, member] = reason

    @contextmanager
    def inside(self, node: Expr) -> Iterator[None]:
        outer = self._nesting.scopes
        assert self._current
        self._current.scopes.append(
            body := Scope(outer[-1].origins.inside(node), (outer[-1], node))
        )
        self._nesting.scopes = [*outer, body]
        try:
            yield
        finally:
            self._nesting.scopes = outer

    def inlined(self, ops: Sequence[Any], names: Mapping[Buffer, Buffer]) -> None:
        body = self._nesting.scopes[-1]
        body.ops, body.buffers = ops, {x: names[b] for x, b in body.buffers.items() if b in names}

    def placed(self, drafts: Sequence[Draft], lasting: Collection[tuple[str, Buffer]]) -> None:
        self._placed.append((drafts, lasting))

    def needs(self, key: str) -> bool:
        return key not in self.versions

    def lowering(self, key: str, kernel: Kernel) -> None:
        self.versions[key] = self._versions = [KernelVersion("template", kernel, Counter())]

    def passed(self, kernel: Kernel) -> None:
        if self._versions and self._versions[0].kernel.name == kernel.name:  # Not the lifter's.
            self._versions.append(KernelVersion(self._nesting.last, kernel, self._nesting.fired))

    def linked(self, executable: Executable) -> None:
        plan = self._current
        assert plan
        aliases = plan.scopes[0].module.aliases
        parts = [executable, *(packer.executable for packer in executable.packers)]
        main, *prepacks = zip(parts, self._placed, strict=True)
        for part, (drafts, lasting) in (*prepacks, main):
            self.plan_of[part] = plan
            for step, draft in zip(part.steps, drafts, strict=True):
                if isinstance(step, Control):
                    continue
                used = [(x.device, aliases.get(x.buffer, x.buffer)) for x in draft.spans]
                temporaries = [x for x in used if x not in lasting]
                plan.sites.append(site := Site(part, step, draft, temporaries))
                self.timing.expect(site)
        self._current, self._nesting.scopes = None, []
        plan.intervals.append((self._started, end := time.perf_counter()))
        self.compiling_seconds += end - self._started
        self.compilations.append(plan)

    # ---- Running ----

    def allocated(self, owner: object, device: str, address: int, nbytes: int) -> None:
        start = time.perf_counter()
        self.memory.allocated(owner, device, address, nbytes, caller())
        self.own_seconds += time.perf_counter() - start

    def ran(
        self,
        executable: Executable,
        part: Segment,
        times: Sequence[float],
        values: tuple[int, ...],
        entries: list[int],
    ) -> None:
        if self._nesting.inner_seconds:  # A trial of the search, which is a part of compiling.
            return
        called = time.perf_counter()
        if self._unclaimed and executable in self.plan_of:
            self.plan_of[executable].intervals += self._unclaimed
            self._unclaimed = []
        self.timing.add(Temporaries(executable, values), part, times, entries)
        self.own_seconds += time.perf_counter() - called


def _function_name(function: object) -> str:
    wrapped = getattr(function, "__wrapped__", function)
    name: str = getattr(wrapped, "__qualname__", type(wrapped).__qualname__)
    return name.rpartition("<locals>.")[2]
