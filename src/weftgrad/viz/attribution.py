"""Takes a compiled plan, and finds the kernels that compute each node, and each kernel's line.

A fused op says which nodes it computes, but a template may make several kernels of it:

    sqrt(sum(x * x))   ->   first:  scratch = partial sums of x * x      mul, sum
                            second: y = sqrt(sum(scratch))               sum, sqrt

The buffers that each kernel reads and writes tell which of the nodes it has got.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from weftgrad.compiler.module import FusedOp
from weftgrad.ir.expr import Elementwise, Expr, effort
from weftgrad.ir.graph.analysis import is_anchor, values_read
from weftgrad.ir.graph.control import ControlFlow
from weftgrad.ir.graph.primitives import Empty, Slot
from weftgrad.ir.graph.printer import operation_of
from weftgrad.ir.graph.results import MultiResult, Result
from weftgrad.ir.index import hint
from weftgrad.ir.kernel.statements import Buffer
from weftgrad.ir.node import postorder, walk
from weftgrad.viz.compiled import Compilation, KernelVersion, Scope, Site
from weftgrad.viz.lines import Line

Versions = Mapping[str, Sequence[KernelVersion]]  # By a program's key.


def attribute(plan: Compilation, versions: Versions) -> None:
    """Fills in each scope's `sites` and `helpers`, and each site's `line`."""
    chains: defaultdict[FusedOp | None, dict[str, list[Site]]] = defaultdict(dict)
    for site in plan.sites:
        chains[site.op].setdefault(site.step.device, []).append(site)
    for scope in plan.scopes:
        scope.origins.fill_in(list(scope.module.graph.users))
        scope.sites, scope.helpers, holders = {}, {}, _holders(scope)
        for op in scope.ops:
            nodes = _nodes_of(op, scope)
            # What an earlier kernel has too is only repeated here, as a gradient repeats a mask.
            fresh = {node for node in nodes if node not in scope.sites}
            for chain in chains[op].values() if not op.control else ():
                if op.members:
                    _share_out(op, nodes, chain, scope, versions, fresh)
                else:
                    _note_copy(op, chain, scope, holders)
    for scope in reversed(plan.scopes):
        _hand_up(scope)
    for site in plan.sites:
        site.line = site.line or plan.line


def _has_loops(node: Expr) -> bool:
    return isinstance(node, MultiResult) or (is_anchor(node) and not isinstance(node, Result))


def _nodes_of(op: FusedOp, scope: Scope) -> list[Expr]:
    """Its members and what is inlined in them, inputs first."""
    module, members = scope.module, set(op.members)
    live = [node for node in op.members if node in module.graph.users]

    def inside(node: Expr) -> list[Expr]:
        read = (x for x in values_read(node) if not isinstance(x, Empty))
        return [x for x in read if x in members or x not in module.buffers]

    return postorder(live, inside)


def _share_out(
    op: FusedOp,
    nodes: Sequence[Expr],
    chain: Sequence[Site],
    scope: Scope,
    versions: Versions,
    fresh: set[Expr],
) -> None:
    """`chain` has the op's steps on one device."""
    if len(chain) == 1 or op.communication:
        found = {node: list(chain) for node in nodes}
    else:
        found = dict(_split_up(op, nodes, chain, scope, versions))
    for node, sites in found.items():
        scope.sites.setdefault(node, []).extend(sites)
    anchors = [node for node in nodes if _has_loops(node)]
    for site in chain:
        own = [node for node in nodes if site in found[node]]
        if not any(map(_has_loops, own)):  # It packs an operand, for instance.
            for node in anchors or ([] if own else nodes[-1:]):
                scope.helpers.setdefault(node, []).append(site)
        site.line = _chief_line(anchors[:1] or [x for x in nodes if x in fresh], scope)


def _split_up(
    op: FusedOp, nodes: Sequence[Expr], chain: Sequence[Site], scope: Scope, versions: Versions
) -> Iterator[tuple[Expr, list[Site]]]:
    inside, operands = set(nodes), set(op.reads)
    needs: dict[Expr, set[Buffer]] = {}  # The op's operands that a node depends on,
    for node in nodes:
        read = [needs[x] if x in inside else {scope.buffers.get(x)} for x in values_read(node)]
        needs[node] = {buffer for buffer in operands if any(buffer in part for part in read)}
    has: dict[Site, set[Buffer]] = {}  # and that reach a kernel, if only through scratch memory.
    for site in chain:
        reads = site.buffers(written=False)
        earlier = (has[other] for other in has if reads & other.buffers(written=True))
        has[site] = (reads & operands).union(*earlier)

    def work(site: Site) -> int:
        return hint(site.program.cost.ops) if site.program else 0

    def operations(site: Site) -> set[str]:
        assert site.program
        kernel = versions[site.program.key][0].kernel
        return {operation_of(x) for x in walk(kernel) if isinstance(x, Elementwise)}

    contents = {site: operations(site) for site in chain}
    results: defaultdict[Expr, set[Buffer | None]] = defaultdict(set)  # That it leads straight to.
    before_loops: set[Expr] = set()
    for node in reversed(nodes):
        if _has_loops(node):
            before_loops.update(values_read(node))
            able = [site for site in chain if needs[node] <= has[site]] or list(chain)
            chief = able.index(max(able, key=work))  # Those before it prepare its operands.
            writers = [site for site in chain if site.buffers(written=True) & {*op.writes}]
            yield node, list(dict.fromkeys(able[chief:] + writers))
            continue
        results[node].add(scope.buffers.get(node))
        for x in values_read(node):
            results[x] |= results[node]
        sites = [site for site in chain if results[node] & site.buffers(written=True)]
        if node in before_loops:
            before_loops.update(values_read(node))
            sites += [s for s in chain if s not in sites and needs[node] <= s.buffers(False)]
        # Buffers do not always tell, since both operands of a product may come from one.
        sites = sites or list(chain)
        yield node, [site for site in sites if operation_of(node) in contents[site]] or sites


def _chief_line(nodes: Sequence[Expr], scope: Scope) -> Line | None:
    """The one with the most arithmetic, and of equals the last."""
    efforts = Counter[Line]()
    for node in reversed(nodes):
        if line := scope.line_of(node):
            efforts[line] += effort(node)
    return max(efforts, key=efforts.__getitem__, default=None)


def _holders(scope: Scope) -> dict[Buffer, Expr]:
    """The node whose value each buffer holds. A result that nobody takes is its operation's."""
    users = scope.module.graph.users
    holders = {buffer: node for node, buffer in scope.buffers.items()}
    for op in scope.ops:
        if op.members and isinstance(first := op.members[0], Result) and first.operation in users:
            holders = dict.fromkeys(op.writes, first.operation) | holders
    return holders


def _note_copy(
    op: FusedOp, chain: Sequence[Site], scope: Scope, holders: Mapping[Buffer, Expr]
) -> None:
    """A pass has added it, as where a write cannot be done in place. It computes no node."""
    nodes = [holders[buffer] for buffer in (*op.writes, *op.reads) if buffer in holders]
    for node in sorted(nodes, key=lambda x: isinstance(x, Slot))[:1]:
        scope.helpers.setdefault(node, []).extend(chain)
        near = node, *scope.module.graph.users.get(node, ())
        for site in chain:
            site.line = next(filter(None, map(scope.line_of, near)), None)


def _hand_up(body: Scope) -> None:
    """A loop or a branch is computed by all the kernels in it, and each result by one of them."""
    if not body.parent:
        return
    scope, operation = body.parent
    assert isinstance(operation, ControlFlow)
    inside = [site for sites in (*body.sites.values(), *body.helpers.values()) for site in sites]
    every = dict.fromkeys([*scope.sites.get(operation, ()), *inside])
    scope.sites[operation] = sorted(every, key=lambda site: -site.seconds)
    for result, output in zip(operation.results(), body.module.graph.outputs, strict=True):
        if result in scope.module.graph.users:
            both = *scope.sites.get(result, ()), *body.sites.get(output, ())
            scope.sites[result] = sorted(both, key=lambda site: -site.runs.total())
