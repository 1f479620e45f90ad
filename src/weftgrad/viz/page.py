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
from pathlib import Path
from string import Template
from typing import Any

from weftgrad.compiler.printer import print_module
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.runtime.program import Program
from weftgrad.support.atomic import replacing
from weftgrad.viz.graphs import block_graph, tensor_graph
from weftgrad.viz.lines import Line
from weftgrad.viz.recording import Compilation, Recording, Site

CONTEXT_LINES = 6  # Of Python, on each side of a line.
_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = "helpers.js", "graph.js", "details.js", "charts.js", "main.js"


def _packed(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def _program(recording: Recording, program: Program) -> str:
    passes, last = list[dict[str, Any]](), None
    for name, kernel, rules in recording.versions.get(program.key, ()):
        passes.append(
            {"name": name, "rules": rules, "text": None if kernel is last else print_kernel(kernel)}
        )
        last = kernel
    code = program.code
    return _packed({"passes": passes, "source": code.source, "blocks": block_graph(code)})


def _graph_passes(plan: Compilation) -> str:
    passes, last = list[dict[str, Any]](), None
    for name, module, rules in plan.passes:
        text = print_module(module)
        passes.append({"name": name, "rules": rules, "text": None if text == last else text})
        last = text
    return _packed(passes)


def _line(line: Line) -> dict[str, Any]:
    first = max(line.number - CONTEXT_LINES, 1)
    context = linecache.getlines(line.file)[first - 1 : line.number + CONTEXT_LINES]
    facts = {"label": str(line), "file": line.file, "number": line.number, "first": first}
    return facts | {"context": [text.rstrip()[:300] for text in context]}


def _data(recording: Recording, title: str) -> dict[str, Any]:
    sites = {site: number for number, site in enumerate(recording.sites)}
    programs = {site.program.key: site.program for site in sites if site.program}
    program_numbers = {key: number for number, key in enumerate(programs)}
    lines: dict[Line | None, int] = {None: -1}

    def line_number(line: Line | None) -> int:
        return lines.setdefault(line, len(lines) - 1)

    def describe(site: Site) -> dict[str, Any]:
        (ops, nbytes), program = site.work, site.program
        return {
            "name": site.name,
            "device": site.step.device,
            "program": program_numbers[program.key] if program else None,
            "line": line_number(site.line),
            "runs": site.runs.total(),
            "seconds": site.seconds,
            "ops": ops,
            "bytes": nbytes,
        }

    def since_start(moment: float) -> float:
        return round(moment - recording.start, 8)

    tracks: dict[str, list[tuple[int, float, float]]] = {}
    for site, queue, start, end in recording.events:
        event = sites[site], since_start(start), since_start(end)
        tracks.setdefault(f"{site.step.device} {queue}", []).append(event)
    memory = {
        device: [(since_start(at), nbytes) for at, nbytes in samples]
        for device, samples in recording.memory.items()
    }
    graphs = [tensor_graph(plan, sites, line_number) for plan in recording.compilations]
    return {
        "title": title,
        "sites": list(map(describe, sites)),
        "plans": [
            {"sites": graph.pop("sites"), "graph": _packed(graph), "passes": _graph_passes(plan)}
            for graph, plan in zip(graphs, recording.compilations, strict=True)
        ],
        "programs": [_program(recording, program) for program in programs.values()],
        "lines": [_line(line) for line in lines if line],
        "history": _packed(
            {"tracks": tracks, "memory": memory, "leftOut": recording.events_left_out}
        ),
    }


def write_page(recording: Recording, title: str, path: str | os.PathLike[str]) -> None:
    recording.catch_up()
    script = "\n".join((_ASSETS / name).read_text("utf-8") for name in _SCRIPTS)
    page = Template((_ASSETS / "page.html").read_text("utf-8")).substitute(
        style=(_ASSETS / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=json.dumps(_data(recording, title)).replace("<", "\\u003c"),  # It cannot end its tag.
    )
    with replacing(path) as partial:
        partial.write_text(page, "utf-8")
