"""The compiler's stages in order: shard, rewrite, lay out, partition, fuse, order, generate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

from weftgrad.codegen.templates import Generate, generate
from weftgrad.compiler.convolution import CONVOLUTION_RULES, widen_convolution
from weftgrad.compiler.fusion import fuse
from weftgrad.compiler.in_place import share_memory
from weftgrad.compiler.layout import Layout
from weftgrad.compiler.lowering import Lowering
from weftgrad.compiler.ordering import order_calls
from weftgrad.compiler.partition import INPUT, choose_stored, is_worth_fusing
from weftgrad.compiler.preparation import Preparation
from weftgrad.compiler.rewrites import GRAPH_RULES
from weftgrad.compiler.sharding.collectives import Devices
from weftgrad.compiler.sharding.spmd import shard_graph
from weftgrad.compiler.snapshots import save_reads_before_writes
from weftgrad.compiler.sources import limit_sources
from weftgrad.compiler.steps import Steps
from weftgrad.ir import watching
from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.analysis import bytes_of, elements
from weftgrad.ir.graph.custom import CustomKernel
from weftgrad.ir.graph.exchanges import Communication, Exchange
from weftgrad.ir.graph.primitives import Contiguous, Empty, Graph, Slot, Write
from weftgrad.ir.graph.views import View
from weftgrad.ir.kernel.statements import Buffer
from weftgrad.ir.node import Node, postorder
from weftgrad.ir.plan import Placement, Plan
from weftgrad.ir.rewrite import RuleSet, rewrite
from weftgrad.ir.simplify import SIMPLIFY
from weftgrad.ir.target import Target

_RULES = GRAPH_RULES + CONVOLUTION_RULES + SIMPLIFY
_RULES_FOR_CORES = RuleSet(widen_convolution) + _RULES
_generate = lru_cache(maxsize=512)(generate)


def compile_graph(
    graph: Graph,
    targets: Mapping[str, Target],
    optimize: bool = True,
    template: Generate = _generate,
) -> Plan:
    """`targets` has that of each of the graph's devices."""
    placements, watcher = tuple(map(Placement, graph.destinations)), watching.watcher
    if len(targets) > 1:
        with watcher.stage("shard"):
            graph, placements = shard_graph(graph)
    rules = _RULES if all(target.threads for target in targets.values()) else _RULES_FOR_CORES
    became: dict[Node, Expr] = {}
    with watcher.stage("rewrite the graph"):
        results = [bytes_of(node) for node in rewrite(graph.outputs, rules, became)]
    watcher.replaced(became.items())
    users = _users(results)
    optimize = optimize and is_worth_fusing(users)
    written_over = [bytes_of(node.old) for node in users if isinstance(node, Write)]
    sent = [bytes_of(node.source) for node in users if isinstance(node, Communication)]
    passed = [
        bytes_of(x) for node in users if isinstance(node, CustomKernel) for x in node.operands
    ]
    layout = Layout(users, {*results, *written_over, *sent, *passed})
    results = _give_each_a_buffer(results, layout)

    users = _users(results)
    chosen = choose_stored(users, set(results), optimize)
    most_buffers = min((t.most_buffers for t in targets.values() if t.most_buffers), default=None)
    if most_buffers:
        chosen = limit_sources(users, chosen, most_buffers - 1)  # One is for the result.
    stored = dict.fromkeys(graph.slots, INPUT) | chosen
    buffers = {node: Buffer(f"n{i}", node.dtype, elements(node)) for i, node in enumerate(stored)}
    watcher.partitioned(users, stored, buffers)
    inputs, outputs = [buffers[slot] for slot in graph.slots], [buffers[node] for node in results]
    overwrites = {outputs[output]: inputs[slot] for output, slot in graph.overwrites}

    devices = _devices(users, dict(zip(results, graph.destinations, strict=True)))
    with watcher.stage("fuse"):
        calls = fuse(Lowering(buffers, layout), outputs, devices, optimize, most_buffers)
    calls = order_calls(calls, set(outputs), overwrites)
    calls = save_reads_before_writes(calls, {*inputs, *outputs} - {*overwrites.values()})
    calls, homes = share_memory(calls, set(inputs), set(outputs), overwrites)

    # A buffer that is written in parts, or in another's memory, is not any one kernel's result.
    excluded = {*outputs, *homes, *homes.values()}
    constant_inputs = (
        [inputs[slot] for slot in graph.constant_inputs] if optimize and len(targets) == 1 else []
    )
    steps = Steps(homes, graph.variables, targets, template, Preparation(constant_inputs, excluded))
    with watcher.stage("templates"):
        for call in calls:
            steps.add(call)
    given = [(name, b) for b, p in zip(inputs, graph.placements, strict=True) for name in p.devices]
    taken = [
        (name, overwrites.get(buffer) or homes.get(buffer, buffer))
        for buffer, names in zip(outputs, graph.destinations, strict=True)
        for name in names
    ]
    (placed, memory), prepacks = steps.place(given, taken)
    return Plan(tuple(steps.kernels), placed, memory, graph.variables, placements, prepacks)


def _devices(
    users: Mapping[Expr, Sequence[Expr]], outputs: dict[Expr, Devices]
) -> dict[Expr, Devices]:
    """Each node is computed wherever it is used. Only a constant is used by unrelated devices."""
    devices: dict[Expr, Devices] = {}
    for node in reversed(list(users)):
        wanted = {outputs[node]: None} if node in outputs else {}
        for user in users[node]:
            wanted[user.origin if isinstance(user, Exchange) else devices[user]] = None
        devices[node] = tuple(dict.fromkeys(name for names in wanted for name in names))
    return devices


def _users(results: Sequence[Expr]) -> dict[Expr, list[Expr]]:
    """Every node, after its inputs, with the nodes that read it."""
    users: dict[Expr, list[Expr]] = {n: [] for n in postorder(results, lambda node: node.inputs)}
    for node in users:
        for operand in dict.fromkeys(node.inputs):
            users[operand].append(node)
    return users


def _give_each_a_buffer(results: Sequence[Expr], layout: Layout) -> list[Expr]:
    """Puts a row-major copy for each result that cannot itself be that buffer."""
    taken: dict[Expr, None] = {}
    copies: dict[Expr, Expr] = {}  # The last copy of each, for the next to start from.
    for node in results:
        unfit = isinstance(node, Slot | View | Const | Empty) or not layout.is_row_major(node)
        own = copies.get(node, node)
        while own in taken or (own is node and unfit):
            own = Contiguous(own)
        copies[node], taken[own] = own, None
    return list(taken)
