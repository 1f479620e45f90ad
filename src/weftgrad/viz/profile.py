"""A finished recording as tables of text, and as a trace in Chrome's format, for Perfetto."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from weftgrad.viz import summary
from weftgrad.viz.compiled import Site
from weftgrad.viz.lines import Line
from weftgrad.viz.recording import Recording, Span


def report(recording: Recording, most_rows: int) -> str:
    parts = ", ".join(f"{seconds:.3f} s in {x}" for x, seconds in summary.clock(recording).items())
    lines = [
        f"{recording.end - recording.start:.3f} s in all: {parts}",
        *_kernels(recording, most_rows),
        *_stages(recording),
        *_repeats(recording, most_rows),
        *_misses(recording, most_rows),
    ]
    # No escape from the user's source or names reaches a terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in x.rstrip()) for x in lines)


def _place(line: Line | None) -> str:
    return f"{line}  {line.text[:60]}" if line else ""


def _kernels(recording: Recording, most_rows: int) -> Iterator[str]:
    if not (ranked := summary.hottest(recording)):
        return
    total = max(sum(site.seconds for site in recording.sites), 1e-9)
    figures = f"{'total ms':>10} {'share':>6} {'runs':>7} {'mean us':>9} {'GFLOP/s':>8} {'GB/s':>7}"
    yield from ("", f"{figures}  {'kernel':32} line")
    yield from (_row(sites, total) for sites in ranked[:most_rows])
    if rest := ranked[most_rows:]:
        seconds = sum(site.seconds for sites in rest for site in sites)
        yield f"{1e3 * seconds:10.2f} {seconds / total:6.1%}  in {len(rest)} others"


def _figure(amount: float) -> str:
    """It has at least two digits that count, so that only nothing reads as 0."""
    return f"{amount:.1f}" if amount >= 1 else f"{amount:.2g}"


def _row(sites: Sequence[Site], total: float) -> str:
    seconds, runs = max(sum(x.seconds for x in sites), 1e-9), sum(x.runs.total() for x in sites)
    ops, nbytes = (sum(amounts) for amounts in zip(*(site.work for site in sites), strict=True))
    times = (
        f"{1e3 * seconds:10.2f} {seconds / total:6.1%} {runs:7} {_figure(1e6 * seconds / runs):>9}"
    )
    rates = f"{_figure(ops / seconds / 1e9):>8} {_figure(nbytes / seconds / 1e9):>7}"
    return f"{times} {rates}  {sites[0].name:32} {_place(sites[0].line)}"


def _stages(recording: Recording) -> Iterator[str]:
    made = f"{len(recording.compilations)} plans with {len(recording.versions)} kernels"
    yield from ("", f"Compiling {made}, by stage, summed over threads:")
    for name, seconds in summary.stages(recording):
        yield f"{1e3 * seconds:10.2f} ms  {name}"


def _repeats(recording: Recording, most_rows: int) -> Iterator[str]:
    if rows := summary.repeats(recording)[:most_rows]:
        yield from ("", "Compiled again:")
    for row in rows:
        (what, detail, line), caller = row.first, row.plans[0].line
        cause = what + f" at {line}" * bool(line) + f": {detail}" * bool(detail)
        cause += " (in the first)" * (len(row.plans) > 1 and bool(detail or line))
        yield f"{1e3 * row.seconds:10.2f} ms {len(row.plans):6} x  {caller or ''}  {cause}"


def _misses(recording: Recording, most_rows: int) -> Iterator[str]:
    if rows := summary.misses(recording)[:most_rows]:
        yield from ("", "Jitted calls that were not replayed, and their time in Python:")
    for (function, cause, line), tally in rows:
        yield f"{1e3 * tally.seconds:10.2f} ms {tally.count:6} x  {line or ''}  {function}: {cause}"


def chrome_trace(recording: Recording) -> dict[str, Any]:
    """The compiler, the JIT and each device are processes. A device's queues are its threads."""
    events: list[dict[str, Any]] = []
    processes: dict[str, int] = {}
    threads: dict[tuple[str, str], int] = {}
    identities: dict[int, int] = {}

    def pid(process: str) -> int:
        return processes.setdefault(process, len(processes) + 1)

    def track(process: str, thread: str) -> dict[str, int]:
        return {
            "pid": pid(process),
            "tid": threads.setdefault((process, thread), 1000 + len(threads)),
        }

    def microseconds(moment: float) -> float:
        return round(1e6 * (moment - recording.start), 3)

    def add(name: str, start: float, end: float, **facts: Any) -> None:
        length = round(microseconds(end) - microseconds(start), 3)
        events.append({"name": name, "ph": "X", "ts": microseconds(start), "dur": length, **facts})

    def add_span(span: Span, process: str, **facts: Any) -> None:
        thread = f"thread {identities.setdefault(span.thread, len(identities))}"
        add(span.name, span.start, span.end, **facts, **track(process, thread))

    for span in recording.spans:
        add_span(span, "compiler", cat="compile")
    for miss, span in recording.missed_calls:
        add_span(
            span, "JIT", cat="not replayed", args={"cause": miss.cause, "line": str(miss.line)}
        )
    for site, queue, start, end in recording.timing.events:
        facts = {"line": str(site.line), "source": site.line.text} if site.line else {}
        facts |= {"from": site.source} if site.source else {}
        kind = "kernel" if site.is_kernel else "copy"
        add(site.name, start, end, cat=kind, args=facts, **track(site.step.device, queue))
    for device, usage in recording.memory.devices.items():
        counter = {"name": "memory", "ph": "C", "pid": pid(device)}
        events += [
            counter | {"ts": microseconds(t), "args": {"bytes": n}} for t, n in usage.samples
        ]
    for process, number in processes.items():
        events.append({"name": "process_name", "ph": "M", "pid": number, "args": {"name": process}})
    for process, name in threads:
        events.append(
            {"name": "thread_name", "ph": "M", "args": {"name": name}} | track(process, name)
        )
    return {"traceEvents": events, "displayTimeUnit": "ms"}
