"""Takes a way to build a Plan, and gives its Executable, from the disk cache if it can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from typing import Any

from weftgrad import settings
from weftgrad.ir.dtype import uint8, uint16, uint32
from weftgrad.ir.index import Axis, Var, high
from weftgrad.ir.kernel import Buffer, Kernel, Load, Store
from weftgrad.ir.plan import Access, Collective, Copy, Execute, Memory, Placement, Plan, Step
from weftgrad.ir.target import Target
from weftgrad.kernel.nest import Anchor, Nest
from weftgrad.kernel.passes import Options
from weftgrad.kernel.templates import generate
from weftgrad.runtime import cache
from weftgrad.runtime.device import Device
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.program import Program
from weftgrad.runtime.programs import compile_programs, find_program
from weftgrad.runtime.scheduler import family_of

_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Execute, Copy, Collective)}


def load_or_build(
    graph_digest: str, build: Callable[[], Plan], devices: Iterable[str], options: Options
) -> Executable:
    facts = [(Device[name].identity, Device[name].target) for name in devices]
    key = cache.make_key("plan", graph_digest, facts, options)
    stored = None if settings.DEBUG >= 5 else cache.load(key)  # That level prints the kernels' IR.
    if stored is not None and (executable := _restore(stored)):
        return executable
    plan = with_copy_kernels(build())
    programs, steps = _compile(plan, options)
    stored = {
        "programs": [program.key for program in programs],
        "steps": [(type(step).__name__, *step) for step in steps],
        "memory": astuple(plan.memory),
        "variables": [var.fields for var in plan.variables],
        "placements": plan.placements,
    }
    cache.save(key, stored)
    return Executable(programs, steps, plan.memory, plan.variables, plan.placements)


def _restore(stored: dict[str, Any]) -> Executable | None:
    programs = [program for name in stored["programs"] if (program := find_program(name))]
    if len(programs) < len(stored["programs"]):
        return None
    steps = [
        _KINDS[kind](device, tuple([Access(*access) for access in accesses]), *rest)
        for kind, device, accesses, *rest in stored["steps"]
    ]
    variables = [Var(*fields) for fields in stored["variables"]]
    placements = [Placement(tuple(devices), axis) for devices, axis in stored["placements"]]
    return Executable(programs, steps, Memory(*map(tuple, stored["memory"])), variables, placements)


def with_copy_kernels(plan: Plan) -> Plan:
    """A device that has queues, but none for copies, copies with a kernel."""
    families = {name: Device[name].queues for name in plan.memory.devices}
    kernels, steps = list(plan.kernels), list(plan.steps)
    numbers: dict[tuple[int, Target], int] = {}
    for i, step in enumerate(steps):
        if not isinstance(step, Copy) or (queues := families[step.device]) is None:
            continue
        if not queues.has_copy_queue and family_of(step, plan.memory.devices, families):
            key = step.accesses[0].nbytes, Device[step.device].target
            if key not in numbers:
                numbers[key] = len(kernels)
                kernels.append(_copy_kernel(*key))
            kernel = kernels[numbers[key]]
            accesses = tuple(step.accesses[buffer in kernel.writes] for buffer in kernel.arguments)
            steps[i] = Execute(step.device, accesses, numbers[key])
    return replace(plan, kernels=tuple(kernels), steps=tuple(steps))


def _copy_kernel(nbytes: int, target: Target) -> Kernel:
    word = next(dtype for dtype in (uint32, uint16, uint8) if nbytes % dtype.itemsize == 0)
    i = Axis("i0", nbytes // word.itemsize)
    source, to = (Buffer(name, word, high(i.extent)) for name in ("source", "to"))
    (kernel,) = generate(Nest(Anchor.MAP, (i,), (), (Store(to, i, Load(source, i)),)), target)
    return kernel.replace(name=f"copy_{nbytes}")


def _compile(plan: Plan, options: Options) -> tuple[list[Program], list[Step]]:
    """Each kernel once for each kind of device that runs it, and the steps renumbered to match."""
    first_of_kind: dict[tuple[str, Target], str] = {}
    model = {
        name: first_of_kind.setdefault((Device[name].identity, Device[name].target), name)
        for name in dict.fromkeys(plan.memory.devices)
    }
    wanted: defaultdict[str, dict[int, None]] = defaultdict(dict)
    for step in plan.steps:
        if isinstance(step, Execute):
            wanted[model[step.device]][step.kernel] = None
    programs: list[Program] = []
    numbers: dict[tuple[str, int], int] = {}
    for name, kernels in wanted.items():
        numbers |= {(name, kernel): i for i, kernel in enumerate(kernels, len(programs))}
        programs += compile_programs([plan.kernels[k] for k in kernels], Device[name], options)
    return programs, [
        s._replace(kernel=numbers[model[s.device], s.kernel]) if isinstance(s, Execute) else s
        for s in plan.steps
    ]
