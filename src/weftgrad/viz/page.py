"""A recording as one HTML file, which needs no server and no network.

The page gets its data as JSON, and puts that on the screen only as text. What is long, such as a
kernel's source, is compressed on its own, and unpacked when it is first looked at.
"""

from __future__ import annotations

import base64
import hashlib
import json
import linecache
import os
import zlib
from collections import Counter, defaultdict
from pathlib import Path
from string import Template
from typing import Any

from weftgrad.compiler.printer import print_module
from weftgrad.ir.graph.control import Conditional
from weftgrad.ir.graph.printer import operation_of
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.runtime.program import Program
from weftgrad.support.atomic import replacing
from weftgrad.viz import summary
from weftgrad.viz.blocks import control_flow
from weftgrad.viz.compiled import Compilation, Scope, Site
from weftgrad.viz.graphs import tensor_graph
from weftgrad.viz.layout import Graphviz
from weftgrad.viz.lines import Line
from weftgrad.viz.recompiles import Change
from weftgrad.viz.recording import Recording

CONTEXT_LINES = 3  # Of Python, on each side of a line.
_ASSETS = Path(__file__).with_name("assets")
_VIEWS = "summary", "graph", "timeline", "memory", "roofline"
_SCRIPTS = "helpers", "time", "list", "details", *_VIEWS, "main"


def _packed(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def _line(line: Line) -> dict[str, Any]:
    first = max(line.number - CONTEXT_LINES, 1)
    context = linecache.getlines(line.file)[first - 1 : line.number + CONTEXT_LINES]
    facts = {"label": str(line), "file": line.file, "number": line.number, "first": first}
    return facts | {"context": [text.rstrip()[:300] for text in context]}


def _graph_passes(scope: Scope) -> list[dict[str, Any]]:
    passes, last = list[dict[str, Any]](), None
    for name, module, rules in scope.passes:
        text = print_module(module)
        passes.append({"name": name, "rules": rules, "text": None if text == last else text})
        last = text
    return passes


class _Tables:
    """The page's data. Sites, plans, scopes, programs and lines refer to each other by number."""

    def __init__(self, recording: Recording, graphviz: Graphviz) -> None:
        self._graphviz = graphviz
        self._recording, plans = recording, recording.compilations
        self._plan_of = {scope: plan for plan in plans for scope in plan.scopes}
        self._scope_of = {op: scope for scope in self._plan_of for op in scope.ops}
        self._programs = {x.program.key: x.program for x in recording.sites if x.program}
        tables = recording.sites, plans, self._plan_of, self._programs
        self._numbers: dict[Any, int] = {x: i for table in tables for i, x in enumerate(table)}
        self._lines: dict[Line, int] = {}
        self._twins: dict[Any, int] = {}

    def number(self, thing: Any) -> int | None:
        if isinstance(thing, Line):
            return self._lines.setdefault(thing, len(self._lines))
        return None if thing is None else self._numbers[thing]

    def data(self) -> dict[str, Any]:
        recording = self._recording
        return {
            "sites": list(map(self._site, recording.sites)),
            "plans": list(map(self._plan, recording.compilations)),
            "scopes": list(map(self._scope, self._plan_of)),
            "programs": list(map(self._program, self._programs.values())),
            "summary": self._summary(),
            "timeline": _packed(self._timeline()),
            "memory": _packed(self._memory()),
            "lines": list(map(_line, self._lines)),  # Last, since the others number them.
        }

    def _since_start(self, moment: float) -> float:
        return round(moment - self._recording.start, 9)

    def _site(self, site: Site) -> dict[str, Any]:
        (ops, nbytes), program = site.work, site.program
        return {
            "name": site.name,
            "isKernel": site.is_kernel,
            "device": site.step.device,
            "source": site.source,
            "colour": self._twins.setdefault((site.op, site.name), len(self._twins)),
            "scope": self.number(self._scope_of.get(site.op) if site.op else None),
            "program": self.number(program and program.key),
            "line": self.number(site.line),
            "runs": site.runs.total(),
            "seconds": site.seconds,
            "fastest": min(site.fastest, site.seconds),
            "ops": ops,
            "bytes": nbytes,
        }

    def _change(self, change: Change) -> dict[str, Any]:
        return change._asdict() | {"line": self.number(change.line)}

    def _plan(self, plan: Compilation) -> dict[str, Any]:
        runs = self._recording.timing.runs.get(plan.sites[-1].executable, []) if plan.sites else []
        typical = sorted(runs, key=lambda run: run[1] - run[0])[len(runs) // 2] if runs else None
        again = self._recording.recompiles.get(plan)
        return {
            "sites": list(map(self.number, plan.sites)),
            "scope": self.number(plan.scopes[0]),
            "line": self.number(plan.line),
            "compiled": [list(map(self._since_start, interval)) for interval in plan.intervals],
            "typicalRun": typical and list(map(self._since_start, typical)),
            "again": again and self._change(again.change) | {"of": self.number(again.earlier)},
        }

    def _scope(self, scope: Scope) -> dict[str, Any]:
        plan, name = self._plan_of[scope], None
        if scope.parent:
            name = f"body of {operation_of(scope.parent[1])}"
            if isinstance(scope.parent[1], Conditional):
                first = next(x for x in plan.scopes if x.parent == scope.parent)
                name = "branch if true" if scope is first else "branch if false"
        bodies = [x for x in plan.scopes if x.parent and x.parent[0] is scope]
        rules = sum((version.rules for version in scope.passes), Counter[str]())
        graph = tensor_graph(scope, bodies, self.number, self._graphviz)
        return {
            "name": name,
            "plan": self.number(plan),
            "parent": self.number(scope.parent and scope.parent[0]),
            "graph": _packed(graph),
            "passes": _packed({"passes": _graph_passes(scope), "rules": rules}),
        }

    def _program(self, program: Program) -> str:
        passes, last = list[dict[str, Any]](), None
        for name, kernel, rules in self._recording.versions.get(program.key, ()):
            text = None if kernel is last else print_kernel(kernel)
            passes.append({"name": name, "rules": rules, "text": text})
            last = kernel
        flow = control_flow(program.code, self._graphviz)
        return _packed({"passes": passes, "source": program.code.source, "flow": flow})

    def _summary(self) -> dict[str, Any]:
        recording = self._recording
        return {
            "clock": list(summary.clock(recording).items()),
            "hottest": [list(map(self.number, sites)) for sites in summary.hottest(recording)],
            "stages": summary.stages(recording),
            "repeats": [
                self._change(row.first)
                | {"plans": list(map(self.number, row.plans)), "seconds": row.seconds}
                for row in summary.repeats(recording)
            ],
            "misses": [
                miss._asdict() | vars(tally) | {"line": self.number(miss.line)}
                for miss, tally in summary.misses(recording)
            ],
            "replays": list(recording.replays.items()),
        }

    def _timeline(self) -> dict[str, Any]:
        recording, since = self._recording, self._since_start
        tracks: defaultdict[tuple[str, str], list[Any]] = defaultdict(list)
        for site, queue, start, end in recording.timing.events:
            tracks[site.step.device, queue].append((self.number(site), since(start), since(end)))
        misses = {miss: i for i, (miss, _) in enumerate(summary.misses(recording))}
        return {
            "tracks": [
                {"device": device, "queue": queue, "events": sorted(events, key=lambda x: x[1])}
                for (device, queue), events in tracks.items()
            ],
            "misses": [
                (misses[x], since(s.start), since(s.end)) for x, s in recording.missed_calls
            ],
            "end": since(recording.end),
            "leftOut": recording.timing.events_left_out,
        }

    def _holding(self, holding: summary.Holding) -> dict[str, Any]:
        return {
            "bytes": holding.nbytes,
            "line": self.number(holding.line),
            "makers": list(map(self.number, holding.makers)),
            "plan": self.number(holding.plan),
            "parts": list(map(self._holding, holding.parts)),
        }

    def _memory(self) -> dict[str, Any]:
        recording, since = self._recording, self._since_start
        devices = [
            {
                "device": device,
                "samples": [(since(at), nbytes) for at, nbytes in usage.samples],
                "peak": (since(usage.peak[0]), usage.peak[1]),
                "held": list(map(self._holding, summary.at_peak(recording, device, usage))),
            }
            for device, usage in recording.memory.devices.items()
        ]
        return {"devices": devices, "end": since(recording.end)}


def write_page(recording: Recording, title: str, path: str | os.PathLike[str]) -> None:
    recording.finish()
    with Graphviz() as graphviz:
        data = _Tables(recording, graphviz).data() | {"title": title}
    script = "\n".join((_ASSETS / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    page = Template((_ASSETS / "page.html").read_text("utf-8")).substitute(
        style=(_ASSETS / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(data).replace("<", "\\u003c"),  # It cannot end its tag.
    )
    with replacing(path) as partial:
        partial.write_text(page, "utf-8")
