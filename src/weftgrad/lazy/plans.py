"""The plan cache: takes records, and gives the CompiledFunction that computes them.

This is the eager hot path. One pass over the records makes a key from their shared `op` nodes, and
the graph itself is built only on a miss. Scalars are left out of that key: they are compiled in as
constants at first, and one that is then seen to change becomes an input of the plan.
"""

from __future__ import annotations

import gc
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from weftgrad.codegen.passes import Options
from weftgrad.errors import GradientError, TransformError
from weftgrad.ir import watching
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import Checked, Detach, Identity, Slot
from weftgrad.ir.graph.views import Slice
from weftgrad.ir.index import Bound, Var
from weftgrad.ir.node import N, Node, digest, postorder, substitute, walk
from weftgrad.ir.plan import Placement, Plan
from weftgrad.lazy.checks import check_of, largest_distance
from weftgrad.lazy.record import Example, Record, Unavailable, forwarded_value
from weftgrad.lazy.transfers import Place, devices_of, wanted_devices
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.checks import Check
from weftgrad.runtime.device import Device
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.function import CompiledFunction
from weftgrad.runtime.interrupts import Deferred
from weftgrad.runtime.loading import load_or_build
from weftgrad.support import settings

_compile_settings = settings.reader(*(s for s in settings.SETTINGS.values() if s.affects_code))
MOST_VARIANTS = 32

_NO_VALUES = (
    "this tensor was made under vmap, scan or while_loop, and stands for every example or "
    "iteration at once, so it has no values to read. Return it from the function."
)


@dataclass
class _Entry:
    """A cached plan, with the scalars that are compiled into it."""

    constants: list[Const | None]  # None for a scalar that has become an input.
    scalar_devices: list[str]  # Of each of those.
    executable: Executable


_plans: Recent[tuple[Any, ...], _Entry] = Recent(512)


class BoundPlan(NamedTuple):
    """What `find_plan` gives. The function takes the leaves' buffers and the values of `bound`."""

    function: CompiledFunction
    bound: list[Bound]
    meaning: tuple[Any, ...]  # Equal for equal graphs, whatever is compiled in or prepacked.


class Request(NamedTuple):
    """A graph of records to find a plan for."""

    order: Sequence[Record]  # The records to compute, inputs first,
    leaves: Sequence[Record]  # and not those that they read.
    outputs: Sequence[Record]
    places: Sequence[Place]  # Of each output.
    placements: Sequence[Placement] | None  # Of each leaf. None if all is on one device.
    overwrites: tuple[tuple[int, int], ...] = ()  # An output, and the leaf it may overwrite.
    constant_inputs: tuple[int, ...] = ()  # The leaves that are weights. See `Prepack`.


def find_plan(request: Request) -> BoundPlan:
    order, leaves, outputs, places, placements, overwrites, constant_inputs = request
    variables: dict[Node, Var] = {}
    key: list[Any] = [tuple(places), tuple(placements or ()), _compile_settings(), overwrites]
    key += [unbind(leaf.placeholder, variables) for leaf in leaves]
    key.append(None)
    number = {leaf: i for i, leaf in enumerate(leaves)}
    constants: list[Const] = []
    checks: list[Check] = []
    for record in order:
        op = record.op
        kind = type(op)
        if kind is Identity or kind is Detach:
            number[record] = number[record.inputs[0]]
            continue
        number[record] = len(key)
        if kind is Const:
            constants.append(op)  # type: ignore[arg-type]
            key.append(op.dtype)
        elif kind is Unavailable or kind is Example:
            raise (
                GradientError(op.reason)
                if isinstance(op, Unavailable)
                else TransformError(_NO_VALUES)
            )
        else:
            key.append(unbind(op, variables) if op.free else op)
            if kind is Checked:
                checks.append(check_of(record, key[-1]))
            for x in record.inputs:
                key.append(number[x])
    key.append(tuple([number[record] for record in outputs]))

    meaning = tuple(key)
    entry = _plans.get(frozen := (meaning, constant_inputs) if constant_inputs else meaning)
    if entry is None or entry.constants != constants:
        seen = entry.constants if entry else _worth_compiling_in(order)
        fixed = [old if old is new else None for old, new in zip(seen, constants, strict=True)]
        if entry is None or fixed != entry.constants:
            with Deferred(), _collector_paused():  # LLVM's finalizers would lose a Ctrl-C.
                with watching.watcher.stage("build the graph"):
                    graph = graph_of(request, fixed, variables)
                devices = [placement.devices[0] for placement in graph.placements[len(leaves) :]]
                entry = _plans.put(frozen, _Entry(fixed, devices, _compile(graph)))
        changing = [new for new, old in zip(constants, fixed, strict=True) if old is None]
    else:
        changing = []
    scalars = list(map(_upload, changing, entry.scalar_devices)) if changing else []
    function = CompiledFunction(entry.executable, scalars, checks)
    return BoundPlan(function, list(variables), (meaning, constants))  # type: ignore[arg-type]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many nodes and no cycles, so the GC would waste a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _worth_compiling_in(order: Sequence[Record]) -> list[Const | None]:
    """The graph's scalars, but None where one operation is used with many different ones.

    Each would need a kernel of its own, as in a stack of x * 1, x * 2, x * 3 and so on.
    """
    variants: defaultdict[Expr, list[Record]] = defaultdict(list)
    for record in order:
        if not isinstance(record.op, Slice):  # Slices share a kernel anyway.
            variants[record.op] += [x for x in record.inputs if isinstance(x.op, Const)]
    crowds = [group for group in variants.values() if len({x.op for x in group}) > MOST_VARIANTS]
    loaded = {x for group in crowds for x in group}
    return [None if r in loaded else r.op for r in order if isinstance(r.op, Const)]


def unbind(op: N, variables: dict[Node, Var]) -> N:
    """Puts a Var for each bound variable, named by its order of appearance and not its value."""
    if not op.symbols:
        return op
    for node in walk(op):
        if isinstance(node, Bound) and node not in variables:
            variables[node] = Var(f"v{len(variables)}", node.low, node.high)
    return substitute(op, variables)


def graph_of(
    request: Request,
    constants: Sequence[Const | None] | None = None,
    variables: dict[Node, Var] | None = None,
) -> Graph:
    """The compiler's graph. `constants` has None for each scalar that is to be an input."""
    order, leaves, outputs, places, given, overwrites, constant_inputs = request
    variables = {} if variables is None else variables
    destinations = tuple(map(devices_of, places))
    placements = list(given or [Placement(destinations[0])] * len(leaves))
    checks = [record for record in order if type(record.op) is Checked]
    wanted = (
        wanted_devices(order, dict(zip(outputs, places, strict=True)))
        if checks or None in (constants or ())
        else {}
    )
    slots = [Slot(i, *unbind(leaf.placeholder, variables).fields) for i, leaf in enumerate(leaves)]
    nodes: dict[Record, Expr] = dict(zip(leaves, slots, strict=True))

    def add(record: Record) -> None:
        inputs = [nodes[x] for x in record.inputs]
        op = unbind(record.op, variables)
        if value := forwarded_value(record):
            nodes[record] = nodes[value]
        else:
            nodes[record] = inputs[0] if type(op) is Checked else op.with_inputs(inputs)

    remaining = iter(constants or ())
    for record in order:
        if isinstance(record.op, Const) and next(remaining, record.op) is None:
            slots.append(Slot(len(slots), record.dtype if record.dtype.fmt else float32, ()))
            placements.append(Placement(wanted[record][:1]))
            nodes[record] = slots[-1].cast(record.dtype)
        else:
            add(record)
    distances = [largest_distance(record, set(leaves)) for record in checks]
    for record in postorder(distances, lambda x: () if x in nodes else x.inputs):
        if record not in nodes:
            add(record)
    destinations += tuple(wanted[record] for record in checks)
    watching.watcher.made_graph(nodes)
    results = tuple(nodes[record] for record in (*outputs, *distances))
    numbers = tuple(variables.values())
    return Graph(
        results, tuple(slots), numbers, overwrites, tuple(placements), destinations, constant_inputs
    )


def _upload(scalar: Const, device: str) -> DeviceBuffer:
    data = struct.pack(scalar.dtype.fmt or "f", scalar.value)
    return Device[device].allocator.from_host(memoryview(data))


def _compile(graph: Graph) -> Executable:
    options = Options(optimize=not settings.NOOPT, verify=bool(settings.VERIFY))
    devices = graph.devices if Device.several_are_open else graph.destinations[0]
    return load_or_build(digest(graph), partial(_build, graph, devices, options), devices, options)


def _build(graph: Graph, devices: Sequence[str], options: Options) -> Plan:
    # Imported only now, so that a process which finds its plans on disk never loads the compiler.
    from weftgrad.compiler.pipeline import compile_graph
    from weftgrad.runtime.search import fastest

    targets = {name: Device[name].target for name in devices}
    dump = print if settings.DEBUG >= 6 else None
    if not (settings.BEAM and options.optimize):
        return compile_graph(graph, targets, options, dump=dump)
    owners = {target: name for name, target in targets.items()}
    search = cache(lambda nest, target: fastest(nest, target, owners[target], options))
    return compile_graph(graph, targets, options, search, dump)
