"""Takes a way to build a Plan, and gives its Executable, from the disk cache if it can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from functools import lru_cache, partial
from typing import Any

from weftgrad.codegen.passes import Options
from weftgrad.ir import watching
from weftgrad.ir.index import Index, Var
from weftgrad.ir.kernel.parser import parse_size
from weftgrad.ir.plan import (
    Access,
    Collective,
    Copy,
    End,
    Execute,
    Memory,
    Placement,
    Plan,
    Repeat,
    Step,
    Swap,
)
from weftgrad.ir.target import Target
from weftgrad.runtime import cache
from weftgrad.runtime.backend import Preloading
from weftgrad.runtime.compiling import compile_once
from weftgrad.runtime.copy_kernels import with_copy_kernels
from weftgrad.runtime.device import Device
from weftgrad.runtime.executable import Executable, Packer
from weftgrad.runtime.program import Program
from weftgrad.runtime.programs import compile_programs, find_program
from weftgrad.support import progress, settings

_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (Execute, Copy, Collective, Repeat, End, Swap)
}
Compiled = tuple[list[Program], list[Step], Memory]


def load_or_build(
    graph_digest: str, build: Callable[[], Plan], devices: Iterable[str], options: Options
) -> Executable:
    """Other threads may take the devices' lock meanwhile: see `compile_once`."""
    facts = [(Device[name].identity, Device[name].target) for name in devices]
    key = cache.make_key("plan", graph_digest, facts, options, settings.BEAM.value)
    work = partial(_load_or_build, key, build, options)
    # A search runs kernels, and the viewer follows one compile at a time.
    return work() if settings.BEAM or watching.watcher.is_on else compile_once(key, work)


def _load_or_build(key: str, build: Callable[[], Plan], options: Options) -> Executable:
    watcher = watching.watcher
    is_wanted = not (settings.DEBUG >= 5 or watcher.is_on or settings.IGNORE_BEAM_CACHE)
    if is_wanted and (stored := cache.load(key)) is not None and (executable := _restore(stored)):
        return executable
    with progress.shown_if_slow():
        with watcher.stage("compile the graph"):
            plan = with_copy_kernels(build())
        compiled = _compile(plan, options)
    layouts = [(p.layout, p.weights, p.inverse) for p in plan.prepacks]
    stored = {
        "parts": [
            (
                [p.key for p in programs],
                [(type(s).__name__, *_written(s)) for s in steps],
                _written(astuple(memory)),
            )
            for programs, steps, memory in compiled
        ],
        "layouts": layouts,
        "variables": [var.fields for var in plan.variables],
        "placements": plan.placements,
    }
    cache.save(key, stored)
    watcher.linked(executable := _link(compiled, layouts, plan.variables, plan.placements))
    return executable


def _written(item: Any) -> Any:
    """For JSON, with a symbolic size as its text."""
    if isinstance(item, tuple):
        return [*map(_written, item)]
    return str(item) if isinstance(item, Index) else item


def _link(
    parts: Sequence[Compiled],
    layouts: Sequence[tuple[str, Sequence[int], str]],
    variables: Sequence[Var],
    placements: Sequence[Placement],
) -> Executable:
    """`parts` has the plan, then its prepacks. `layouts` has the other fields of each Packer."""
    backends = {name: Device[name] for name in set(parts[0][2].devices)}
    loaders = {name: x for name, x in backends.items() if isinstance(x, Preloading)}
    for programs, steps, _ in parts:
        for step in steps:
            if isinstance(step, Execute) and (loader := loaders.get(step.device)):
                loader.preload(programs[step.kernel])
    pairs = zip(layouts, parts[1:], strict=True)
    packers = [Packer(*layout, Executable(*part)) for layout, part in pairs]
    return Executable(*parts[0], variables, placements, packers)


def _restore(stored: dict[str, Any]) -> Executable | None:
    variables = [Var(*fields) for fields in stored["variables"]]

    @lru_cache(None)
    def size(text: Any) -> Any:
        return parse_size(text, variables) if isinstance(text, str) else text

    parts: list[Compiled] = []
    for keys, steps, (devices, fresh, arenas, results) in stored["parts"]:
        programs = [program for key in keys if (program := find_program(key))]
        if len(programs) < len(keys):
            return None
        steps = [
            _KINDS[kind](
                device, tuple([Access(r, at, size(n), w) for r, at, n, w in accesses]), *rest
            )
            for kind, device, accesses, *rest in steps
        ]
        steps = [s._replace(trips=size(s.trips)) if type(s) is Repeat else s for s in steps]
        sizes = (tuple(map(size, texts)) for texts in (fresh, arenas))
        parts.append(
            (programs, steps, Memory(tuple(devices), next(sizes), next(sizes), tuple(results)))
        )
    placements = [Placement(tuple(devices), axis) for devices, axis in stored["placements"]]
    return _link(parts, stored["layouts"], variables, placements)


def _compile(plan: Plan, options: Options) -> list[Compiled]:
    """The plan, then its prepacks. A kernel is compiled once for each kind of device it runs on."""
    first_of_kind: dict[tuple[str, Target], str] = {}
    model = {
        name: first_of_kind.setdefault((Device[name].identity, Device[name].target), name)
        for name in dict.fromkeys(plan.memory.devices)
    }
    wanted: defaultdict[str, dict[int, None]] = defaultdict(dict)
    for step in (step for steps, _ in plan.parts for step in steps):
        if isinstance(step, Execute):
            wanted[model[step.device]][step.kernel] = None
    rare = {*plan.kernels} - {plan.kernels[s.kernel] for s in plan.steps if isinstance(s, Execute)}
    programs: dict[tuple[str, int], Program] = {}
    for name, kernels in wanted.items():
        compiled = compile_programs([plan.kernels[k] for k in kernels], Device[name], options, rare)
        programs |= zip([(name, kernel) for kernel in kernels], compiled, strict=True)

    def with_own_programs(steps: Sequence[Step], memory: Memory) -> Compiled:
        numbers: dict[tuple[str, int], int] = {}
        renumbered = [
            s._replace(kernel=numbers.setdefault((model[s.device], s.kernel), len(numbers)))
            if isinstance(s, Execute)
            else s
            for s in steps
        ]
        return [programs[key] for key in numbers], renumbered, memory

    return [with_own_programs(*part) for part in plan.parts]
