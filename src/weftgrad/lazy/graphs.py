"""Takes a request for some records, and gives the compiler's Graph for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from weftgrad.ir import watching
from weftgrad.ir.dtype import float32
from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.control import ControlFlow
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import Checked, Detach, Identity, Placeholder, Slot, Transfer
from weftgrad.ir.graph.views import Reshape
from weftgrad.ir.index import Bound, Var
from weftgrad.ir.node import N, Node, find, postorder, substitute, walk
from weftgrad.ir.plan import Placement
from weftgrad.lazy.checks import distinct_indices, largest_distance
from weftgrad.lazy.record import Record, forwarded_value
from weftgrad.lazy.transfers import Place, devices_of, wanted_devices
from weftgrad.lazy.unification import Binding, Edge, unify
from weftgrad.runtime.device import Device

# The largest size that a plan is compiled for: at least the first, and the second times its hint.
# On a CPU that costs nothing. A GPU's indices and tiles get wider, and copies move the whole bound.
CPU_HEADROOM, GPU_HEADROOM, COPY_HEADROOM = (1 << 15, 64), (1 << 10, 16), (1, 2)

Operations = Mapping[Record, Expr]  # With a Var for each symbol. A leaf's is its Placeholder.


class Request(NamedTuple):
    """A graph of records to find a plan for."""

    order: Sequence[Record]  # The records to compute, inputs first,
    leaves: Sequence[Record]  # and not those that they read.
    outputs: Sequence[Record]
    places: Sequence[Place]  # Of each output.
    placements: Sequence[Placement] | None  # Of each leaf. None if all is on one device.
    overwrites: tuple[tuple[int, int], ...] = ()  # An output, and the leaf it may overwrite.
    constant_inputs: tuple[int, ...] = ()  # The leaves that are weights. See `Prepack`.
    has_private_weights: bool = False  # As in `Graph`.

    @property
    def devices(self) -> set[str]:
        moves = [record.op for record in self.order if type(record.op) is Transfer]
        groups = [*map(devices_of, self.places), *(p.devices for p in self.placements or ())]
        return set().union(*groups, *((*op.origin, *op.destination) for op in moves))


def unbind(op: N, symbols: dict[Node, Any]) -> N:
    """Puts a Var for each bound variable, named by its order of appearance and not its value."""
    if not op.symbols:
        return op
    if not op.symbols <= symbols.keys():
        for node in walk(op):
            if isinstance(node, Bound) and node not in symbols:
                symbols[node] = Var(f"b{len(symbols)}", node.low, node.high, node.var.hint)
    return substitute(op, symbols)


def binding_for(
    request: Request,
    ops: Operations,
    values: Mapping[Var, int],
    headroom: tuple[int, int] | None = None,
) -> Binding:
    """Unifies the symbols, which have these values now, and gives each variable its range."""
    if not values:
        return Binding({}, {})
    sources = dict(ops)
    edges: dict[Edge, None] = {(op, op): None for op in ops.values()}
    loops = [op for op in ops.values() if isinstance(op, ControlFlow) and op.free]
    edges |= {(op, op): None for op in find(Reshape, *loops)}
    for record in request.order:
        if type(record.op) in (Identity, Detach):
            sources[record] = sources[record.inputs[0]]
        else:
            pairs = zip(record.inputs, ops[record].inputs, strict=True)
            edges |= {(sources[x], seen): None for x, seen in pairs}
    first, *others = request.devices
    is_gpu = not others and Device.is_open(first) and Device[first].target.threads
    usual = COPY_HEADROOM if others else GPU_HEADROOM if is_gpu else CPU_HEADROOM
    least, factor = headroom or usual
    return unify(edges, values, lambda size: max(least, factor * size))


def graph_of(request: Request) -> Graph:
    """With every scalar compiled in."""
    symbols: dict[Node, Var] = {}
    ops = {leaf: unbind(leaf.placeholder, symbols) for leaf in request.leaves}
    ops |= {record: unbind(record.op, symbols) for record in request.order}
    values = {var: bound.value for bound, var in symbols.items() if isinstance(bound, Bound)}
    return build_graph(request, ops, binding_for(request, ops, values))


def build_graph(
    request: Request, ops: Operations, binding: Binding, constants: Sequence[Const | None] = ()
) -> Graph:
    """`constants` has None for each scalar that is to be an input."""
    order, leaves, outputs, places, given, overwrites, *_ = request
    destinations = tuple(map(devices_of, places))
    placements = list(given or [Placement(destinations[0])] * len(leaves))
    checks = [record for record in order if type(record.op) is Checked]
    wanted = (
        wanted_devices(order, dict(zip(outputs, places, strict=True)))
        if checks or None in constants
        else {}
    )
    scalars = [record for record in order if type(ops.get(record)) is Const]
    loaded = {record for record, x in zip(scalars, constants, strict=False) if x is None}
    if binding.symbols:
        ops = dict(zip(ops, substitute(tuple(ops.values()), binding.symbols), strict=True))
    slots = [Slot(i, *ops[leaf].fields) for i, leaf in enumerate(leaves)]
    nodes: dict[Record, Expr] = dict(zip(leaves, slots, strict=True))

    def add(record: Record) -> None:
        inputs, op = [nodes[x] for x in record.inputs], ops.get(record, record.op)
        if value := forwarded_value(record):
            nodes[record] = nodes[value]
        else:
            nodes[record] = inputs[0] if type(op) is Checked else op.with_inputs(inputs)

    for record in order:
        if record in loaded:
            slots.append(Slot(len(slots), record.dtype if record.dtype.fmt else float32, ()))
            placements.append(Placement(wanted[record][:1]))
            nodes[record] = slots[-1].cast(record.dtype)
        else:
            add(record)

    distances, known = [], set(leaves)
    for record in checks:  # Recorded anew, since only `ops` has the sizes in the plan's terms.
        node = nodes[distinct_indices(record, known)]
        nodes[index := Record(Placeholder(node.dtype, node.shape))] = node
        with watching.watcher.in_place_of(record):
            distances.append(largest_distance(Record(ops[record], (index,)), ()))
    for record in postorder(distances, lambda x: () if x in nodes else x.inputs):
        if record not in nodes:
            add(record)
    destinations += tuple(wanted[record] for record in checks)
    results = tuple(nodes[record] for record in (*outputs, *distances))
    numbers = tuple(binding.variables)
    graph = Graph(
        results,
        tuple(slots),
        numbers,
        overwrites,
        tuple(placements),
        destinations,
        request.constant_inputs,
        request.has_private_weights,
    )
    watching.watcher.made_graph(graph, request, nodes)
    return graph
