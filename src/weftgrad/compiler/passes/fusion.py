"""Kernel fusion: gathers the materialised nodes into groups, and makes a loop nest of each.

    m = max(x, axis=1)            row(i < 8, k < 64):
    e = exp(x - m)          ->        t = fold(max, x[i, k] for k)
    s = sum(e, axis=1)                s[i] = fold(add, exp(x[i, k] - t) for k)

A group has a domain: the axes that its loops will run over. A node may join a group if, lowered
over that domain, it reads each member only at the offset that the member writes. The value is then
in a register, and need not pass through memory. Comparing offsets sees through any views.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from weftgrad.codegen.nest import Anchor, Axes, Fold, Invoke, Nest, points, typical, volume
from weftgrad.codegen.templates.forms import LONGEST_ROW
from weftgrad.compiler.lowering import Lowering, fold_axes
from weftgrad.compiler.module import Devices, FusedOp, Module, Opaque
from weftgrad.compiler.passes.materialize import MOST_CHANNELS
from weftgrad.ir import watching
from weftgrad.ir.expr import TRUE, Expr, effort
from weftgrad.ir.graph.analysis import Sweep, bytes_of, concatenating_writes, elements, is_anchor
from weftgrad.ir.graph.attention import Attention, PagedAttention
from weftgrad.ir.graph.complex import Fourier
from weftgrad.ir.graph.control import ControlFlow
from weftgrad.ir.graph.custom import CustomKernel
from weftgrad.ir.graph.exchanges import Communication, Exchange, ProcessCollective
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import (
    Argsort,
    Contract,
    Empty,
    GroupedProduct,
    Reduce,
    Scatter,
    Slot,
    Update,
    Write,
)
from weftgrad.ir.graph.results import MultiResult, Result
from weftgrad.ir.graph.views import After
from weftgrad.ir.index import Axis, Shape, high, hint, prod, stride_of, symbols_of
from weftgrad.ir.kernel.statements import Buffer, Load, Store
from weftgrad.ir.node import Node, find, postorder, substitute, walk

# In effort. Larger kernels spill registers, and take LLVM more than their share of time.
LARGEST_KERNEL = 400
LARGEST_EPILOGUE = 150
SHORTEST_ROW = 4
# Rows that fill every core need no splitting, and a vocabulary's logits still fit in an L2 cache.
MANY_ROWS, LONGEST_OF_MANY_ROWS = 256, 1 << 18
LONGEST_UNSPLIT = 1 << 22
_PRODUCTS = Anchor.CONTRACT, Anchor.GROUPED
_OWN_LOOPS = "it needs loops of its own"


@dataclass(frozen=True)
class Domain:
    """The iteration space of a kernel."""

    anchor: Anchor
    axes: Axes
    inner: Axes = ()
    elements: Axes = ()  # For rows: `axes` and `inner` together, in memory order.


@dataclass(eq=False)
class Group:
    """A kernel that is being built: materialised nodes, each as a store over the domain."""

    domain: Domain
    members: dict[Expr, Store]
    position: int = 0  # Every group comes after those that it reads.
    is_read: bool = False  # By another group, so that it can no longer move to the end.
    effort: int = 0
    # For a buffer that is written only in part: the one whose elements it must hold beforehand.
    bases: dict[Buffer, Buffer] = field(default_factory=dict)


def fuse_kernels(module: Module) -> Module:
    buffers, devices = module.buffers, _devices(module.graph)
    fuser = _Fuser(Lowering(buffers, module.layout), devices, module)
    for node, buffer in buffers.items():
        if elements(node) and buffer not in fuser.writer and not isinstance(node, Slot | Empty):
            if isinstance(node, Result):
                fuser.add_operation(node.operation)
            elif module.optimize:
                fuser.add(node, not _must_wait(node, buffers))
            else:
                fuser.add_alone(node)
    groups = sorted(dict.fromkeys(fuser.writer.values()), key=lambda group: group.position)
    # Other processes wait for a collective, even if this one has no use for the result.
    live = {
        *module.outputs,
        *(b for node, b in buffers.items() if isinstance(node, ProcessCollective)),
    }
    ops = []
    for group in reversed(groups):
        if not live.isdisjoint([store.buffer for store in group.members.values()]):
            first = next(iter(group.members))
            where = devices[first.operation if isinstance(first, Result) else first]
            communication = first if isinstance(first, Communication) else None
            nest, members = _nest(group, live), tuple(group.members)
            operation = first.operation if isinstance(first, Result) else None
            control = operation if isinstance(operation, ControlFlow) else None
            ops.append(FusedOp(nest, where, group.bases, communication, members, control))
            live.update(ops[-1].reads)
    return replace(module, ops=ops[::-1])


def _devices(graph: Graph) -> dict[Expr, Devices]:
    """Each node is computed wherever it is used. Only a constant is used by unrelated devices."""
    devices: dict[Expr, Devices] = {}
    outputs = dict(zip(graph.outputs, graph.destinations, strict=True))
    for node, users in reversed(graph.users.items()):
        wanted = {outputs[node]: None} if node in outputs else {}
        for user in users:
            wanted[user.origin if isinstance(user, Exchange) else devices[user]] = None
        devices[node] = tuple(dict.fromkeys(name for names in wanted for name in names))
    return devices


def _must_wait(node: Expr, stored: Collection[Expr]) -> bool:
    """Whether it reads through an After, and so may not be done early in another's kernel."""
    return any(isinstance(x, After) for x in _inlined(node, stored))


def _inlined(node: Expr, stored: Collection[Expr]) -> list[Expr]:
    return postorder([node], lambda x: [y for y in x.inputs if y not in stored])


def _nest(group: Group, needed: Collection[Buffer]) -> Nest:
    """Hands each member's value straight to its readers, and stores only what others need."""
    values: dict[Node, Expr] = {}
    stores = []
    for store in group.members.values():
        value = substitute(store.value, values) if values else store.value
        values[Load(store.buffer, store.offset)] = value
        if store.buffer in needed or group.domain.anchor is Anchor.CUSTOM:
            stores.append(store.replace(value=value))
    return Nest(group.domain.anchor, group.domain.axes, group.domain.inner, tuple(stores))


def _axes(extents: Shape) -> Axes:
    return tuple(Axis(f"i{i}", extent) for i, extent in enumerate(extents))


def _are_column_reductions(*groups: Group) -> bool:
    """Of one length, so that a single pass can do them all, as for a batch norm's statistics."""
    anchors = [pair for group in groups for pair in group.members.items() if is_anchor(pair[0])]
    return (
        all(group.domain.anchor is Anchor.MAP for group in groups)
        and len(anchors) >= len(groups)
        and all(isinstance(node, Reduce) for node, _ in anchors)
        and len({fold.axes for _, store in anchors for fold in find(Fold, store)}) == 1
    )


def _is_small(node: Expr) -> bool:
    return elements(node) <= MOST_CHANNELS and not isinstance(node, Contract)


class _Fuser:
    """Takes nodes in topological order, and greedily adds each to a group that it fits."""

    def __init__(self, lowering: Lowering, devices: Mapping[Expr, Devices], module: Module) -> None:
        self.lowering, self.layout, self.devices = lowering, lowering.layout, devices
        self.most_buffers, self.constants = module.most_buffers, module.constants
        users = module.graph.users
        writes = () if module.is_for_gpus else concatenating_writes(users)
        self.parts = {x for x in writes if isinstance(x.old, Empty) or len(users[x.old]) == 1}
        self.writer: dict[Buffer, Group] = {}
        self.last_reader: dict[Buffer, Group] = {}
        self.positions = itertools.count()

    def add(self, node: Expr, merge: bool) -> None:
        alone = self.start_group(node)
        (store,) = alone.members.values()
        nodes = walk(store)
        reads = [n.buffer for n in nodes if isinstance(n, Load)] + list(alone.bases.values())
        producers = list(dict.fromkeys(self.writer[b] for b in reads if b in self.writer))
        latest = max((group.position for group in producers), default=-1)
        alone.effort = sum(effort(n) + isinstance(n, Load) for n in nodes)

        # Besides producers: a group that reads the same large input, as an optimiser's moments do.
        large = [b for b in reads if hint(b.size) >= elements(node) and b in self.last_reader]
        siblings = [self.last_reader[b] for b in large]
        siblings = [group for group in siblings if group.domain.anchor not in _PRODUCTS]
        candidates = [*sorted(producers, key=lambda group: -group.position), *siblings[:2]]
        for group in candidates:
            # A group that nobody reads yet can move to the end, behind the other producers.
            if not merge:
                obstacle = "it is part of a checkpoint, and must wait for the gradient"
            elif alone.domain.anchor in (*_PRODUCTS, Anchor.SCAN, Anchor.SORT):
                obstacle = _OWN_LOOPS
            elif group.position < latest and group.is_read:
                obstacle = "it needs a later result, and that kernel cannot wait for it"
            elif not (obstacle := self.join(group, node, alone) or ""):
                if group.position < latest:
                    group.position = next(self.positions)
                break
            watching.watcher.kept_apart(node, next(iter(group.members)), obstacle)
        else:
            group, alone.position = alone, next(self.positions)
        for producer in producers:
            producer.is_read |= producer is not group
        self.writer[store.buffer] = group
        self.last_reader.update(dict.fromkeys(reads, group))

    def add_alone(self, node: Expr) -> None:
        self.append(self.start_group(node))

    def add_operation(self, node: MultiResult) -> None:
        """All its results come from one kernel, which nothing else can join."""
        if isinstance(node, Attention):
            group = self.start_attention(node)
        elif isinstance(node, PagedAttention):
            group = self.start_paged(node)
        elif isinstance(node, ControlFlow):
            group = self.start_control(node)
        else:
            assert isinstance(node, CustomKernel)
            group = self.start_custom(node)
        loads = find(Load, *group.members.values())
        for buffer in (*group.bases.values(), *(load.buffer for load in loads)):
            self.writer.get(buffer, group).is_read = True
            self.last_reader[buffer] = group
        self.append(group)

    def append(self, group: Group) -> None:
        group.position = next(self.positions)
        self.writer.update({store.buffer: group for store in group.members.values()})

    def start_group(self, node: Expr) -> Group:
        if isinstance(node, Update | Scatter):
            return self.start_write(node)
        if isinstance(node, Sweep):
            return self.start_sweep(node)
        if isinstance(node, Fourier):
            return self.start_transform(node)
        if isinstance(node, Communication):
            source, result = (self.lowering.buffers[x] for x in (bytes_of(node.source), node))
            return Group(Domain(Anchor.MAP, ()), {node: Store(result, 0, Load(source, 0))})
        domain = Domain(Anchor.MAP, _axes(self.layout.extents(node)))
        if isinstance(node, Reduce) and (rows := self.row_domain(node)):
            domain = rows
        store = self.lower(node, domain)
        assert store is not None
        if isinstance(node, Contract) and find(Fold, store):
            domain = Domain(Anchor.CONTRACT, domain.axes)
        elif isinstance(node, GroupedProduct):
            domain = Domain(Anchor.GROUPED, domain.axes)
        return Group(domain, {node: store})

    def start_write(self, node: Update | Scatter) -> Group:
        axes = _axes(node.new.shape)
        store = self.lowering.write(node, tuple(0 if a.extent == 1 else a for a in axes))
        ordered = tuple(
            a for i, a in enumerate(axes) if isinstance(node, Scatter) and i == node.axis
        )
        free = [axis for axis in axes if axis.extent != 1 and axis not in ordered]
        if not self.layout.is_row_major(node):
            free.sort(key=lambda axis: -hint(stride_of(store.offset, axis) or 0))
        free.sort(key=lambda axis: stride_of(store.offset, axis) == 1)
        domain = Domain(Anchor.SCATTER if ordered else Anchor.MAP, tuple(free), ordered)
        return Group(domain, {node: store}, bases=self.bases({store.buffer: node.old}))

    def bases(self, olds: Mapping[Buffer, Expr]) -> dict[Buffer, Buffer]:
        held = {new: bytes_of(old) for new, old in olds.items()}
        return {new: self.lowering.buffers[x] for new, x in held.items() if type(x) is not Empty}

    def start_custom(self, node: CustomKernel) -> Group:
        known, results = self.lowering.buffers, dict(zip(node.written, node.results(), strict=True))
        name = next(known[x].name for x in results.values() if x in known)
        written = {  # A dead result still needs memory, since the kernel writes it.
            i: known.get(x) or Buffer(f"{name}_{i}", x.dtype, prod(x.shape))
            for i, x in results.items()
        }
        arguments = tuple(written.get(i) or known[bytes_of(x)] for i, x in enumerate(node.operands))
        reads = tuple(Load(b, Axis("all", b.size)) for b in arguments if b not in written.values())
        members: dict[Expr, Store] = {}
        for i, buffer in written.items():
            value = Invoke(node.code, arguments, node.variables, reads, buffer.dtype)
            members[results[i]] = Store(buffer, Axis("all", buffer.size), value)
        bases = self.bases({buffer: node.operands[i] for i, buffer in written.items()})
        return Group(Domain(Anchor.CUSTOM, ()), members, bases=bases)

    def start_control(self, node: ControlFlow) -> Group:
        """A carry lives in its result's buffer, so even one that nobody takes needs that."""
        known, results = self.lowering.buffers, node.results()
        name = next(known[x].name for x in results if x in known)
        written = [
            known.get(x) or Buffer(f"{name}_{x.number}", x.dtype, prod(x.shape)) for x in results
        ]
        captured = (known[bytes_of(x)] for x in node.operands[node.carried :])
        reads = tuple(Load(buffer, Axis("all", buffer.size)) for buffer in captured)
        members: dict[Expr, Store] = {
            x: Store(buffer, Axis("all", buffer.size), Opaque(reads, x.dtype))
            for x, buffer in zip(results, written, strict=True)
        }
        bases = self.bases(dict(zip(written, node.operands[: node.carried], strict=False)))
        return Group(Domain(Anchor.CUSTOM, ()), members, bases=bases)

    def start_sweep(self, node: Sweep) -> Group:
        every = _axes(node.shape)
        along = every[node.axis]
        used = tuple(axis for axis in every if axis.extent != 1 or axis is along)
        at = tuple(axis if axis in used else 0 for axis in every)
        anchor = Anchor.SORT if isinstance(node, Argsort) else Anchor.SCAN
        domain = Domain(anchor, tuple(axis for axis in used if axis is not along), (along,), used)
        return Group(domain, {node: self.lowering.store(node, at, self.lowering.compute(node, at))})

    def start_transform(self, node: Fourier) -> Group:
        every = _axes(node.shape)
        inner = every[node.axis], every[-1]
        axes = tuple(axis for axis in every if axis.extent != 1 and axis not in inner)
        at = tuple(axis if axis in axes + inner else 0 for axis in every)
        store = self.lowering.store(node, at, self.lowering.compute(node, at))
        return Group(Domain(Anchor.FOURIER, axes, inner), {node: store})

    def start_attention(self, node: Attention) -> Group:
        batch, five = _axes(node.extents[0]), fold_axes(node.extents[1])
        live = [x for x in node.results() if x in self.lowering.buffers]
        members: dict[Expr, Store] = {x: self.lowering.attend(x, batch, five) for x in live}
        return Group(Domain(Anchor.ATTENTION, batch, five), members)

    def start_paged(self, node: PagedAttention) -> Group:
        pages, slots = node.values.shape[1:3]
        axes = _axes(node.q.shape[:2])
        inner = fold_axes((*node.q.shape[2:], pages, slots, node.table.shape[1]))
        store = self.lowering.attend_paged(node, axes, inner)
        return Group(Domain(Anchor.PAGED, axes, inner), {node.results()[0]: store})

    def row_domain(self, node: Reduce) -> Domain | None:
        """None unless the reduction runs along memory, and has no product of its own inside."""
        if any(isinstance(x, Contract) for x in _inlined(node, self.lowering.buffers)):
            return None
        shape, order = node.source.shape, self.layout.order(node.source)
        trailing = itertools.takewhile(node.axes.__contains__, reversed(order))
        kept = [axis for axis in order if axis not in node.axes]
        if kept and high(prod(shape[axis] for axis in trailing)) < SHORTEST_ROW:
            return None
        folded = [axis for axis in order if axis in node.axes]
        axes, inner = (
            _axes(tuple(shape[i] for i in kept)),
            fold_axes(tuple(shape[i] for i in folded)),
        )
        by_axis = dict(zip(kept + folded, axes + inner, strict=True))
        return Domain(Anchor.ROW, axes, inner, tuple(by_axis[axis] for axis in order))

    def lower(self, node: Expr, domain: Domain) -> Store | None:
        """`node` over `domain`, or None if its shape does not fit."""
        if isinstance(node, Reduce) and domain.anchor is Anchor.ROW:
            return self.lower_row_reduction(node, domain)
        if isinstance(node, Update):
            fits = volume(domain.axes) == prod(node.new.shape)
            at = self.layout.coordinates(node.new, domain.axes) if fits else None
            return None if at is None else self.lowering.write(node, at)
        is_sweep = domain.anchor in (Anchor.SCAN, Anchor.SORT)
        for axes in (
            (domain.elements,) if is_sweep else (domain.axes, domain.elements or domain.axes)
        ):
            if volume(axes) == prod(node.shape):
                at = self.layout.coordinates(node, axes)
                return self.lowering.store(node, at, self.lowering.compute(node, at))
        return None

    def lower_row_reduction(self, node: Reduce, domain: Domain) -> Store | None:
        if (prod(node.source.shape), prod(node.shape)) != (
            volume(domain.elements),
            volume(domain.axes),
        ):
            return None
        at = self.layout.coordinates(node.source, domain.elements)
        for axis, i in enumerate(at):
            if not symbols_of(i).isdisjoint(domain.axes if axis in node.axes else domain.inner):
                return None
        value = Fold(node.combiner, domain.inner, self.lowering.read(node.source, at))
        kept = tuple(0 if axis in node.axes else i for axis, i in enumerate(at))
        return self.lowering.store(node, kept, value)

    def join(self, group: Group, node: Expr, alone: Group) -> str | None:
        """Adds `node`, over the group's domain or else with a plain map moved to the node's.

        If it cannot, it gives the reason, as `extend` does.
        """
        first = next(iter(group.members))
        limit = LARGEST_EPILOGUE if group.domain.anchor in _PRODUCTS else LARGEST_KERNEL
        is_row = alone.domain.anchor is Anchor.ROW
        if group.domain.anchor is Anchor.CUSTOM:
            return "that is a loop, a branch, or a kernel of the user's own"
        if any(isinstance(x, Write | Result | Fourier | Communication) for x in group.members):
            return "nothing can follow a write, an attention, an FFT or a transfer in its kernel"
        if self.devices[first] != self.devices[node]:
            return "they are on different devices"
        if (first in self.constants) != (node in self.constants) and _is_small(
            first if first in self.constants else node
        ):
            return "one is a constant, which is computed only once"
        # A product's epilogue stores its part of a concatenation, which then takes no copy.
        is_part = node in self.parts and group.domain.anchor is Anchor.CONTRACT
        if is_anchor(node) and not (is_row or is_part or _are_column_reductions(group, alone)):
            return _OWN_LOOPS
        if group.effort + alone.effort > limit:
            return "the kernel would be too large"
        if self.most_buffers:
            stores = *group.members.values(), *alone.members.values()
            if len(find(Buffer, *stores)) > self.most_buffers:
                return "the kernel would have more buffers than the device allows"
        options = []
        if not is_row or group.domain.anchor is Anchor.ROW:
            options.append((group.domain, dict(group.members), [node]))
        if not any(map(is_anchor, group.members)):
            options.append((alone.domain, {}, [*group.members, node]))
        obstacle: str | None = "it reduces rows, and that kernel has other loops"
        for domain, members, to_lower in options:
            obstacles = (self.extend(members, new, domain) for new in to_lower)
            if not (obstacle := next(filter(None, obstacles), None)):
                group.domain, group.members = domain, members
                group.effort += alone.effort
                group.bases |= alone.bases
                break
        return obstacle

    def extend(self, members: dict[Expr, Store], node: Expr, domain: Domain) -> str | None:
        store = self.lower(node, domain)
        if store is None:
            return "its shape does not fit that kernel's loops"
        # A row is passed over again only if it fits in cache; a longer one is split instead.
        longest = LONGEST_OF_MANY_ROWS if typical(domain.axes) >= MANY_ROWS else LONGEST_ROW
        # One that may turn out very long must be split too, or its sum would lose accuracy.
        is_long = domain.anchor is Anchor.ROW and (
            typical(domain.inner) > longest or points(domain.inner) > LONGEST_UNSPLIT
        )
        written = {member.buffer: member.offset for member in members.values()}
        is_second_pass = is_anchor(node) and not store.symbols.isdisjoint(written)
        if is_long and (is_second_pass or store.symbols & {*domain.inner}):
            return "the rows are too long to pass over twice"
        if is_second_pass and domain.anchor is Anchor.MAP:
            return _OWN_LOOPS
        loads = find(Load, store)
        for load in loads:
            if load.buffer in written and (
                load.offset != written[load.buffer] or load.mask is not TRUE
            ):
                return "it reads elements that other points of that kernel compute"
        if not self.vectorizes(node, [store, *loads], domain):
            return "its accesses would no longer run along memory"
        members[node] = store
        return None

    def vectorizes(self, node: Expr, accesses: Sequence[Load | Store], domain: Domain) -> bool:
        """False if joining would turn contiguous accesses into gathers."""
        axes = domain.elements or domain.axes
        own = self.layout.extents(node.source if isinstance(node, Reduce) else node)
        if not axes or (domain.anchor not in _PRODUCTS and own[-1:] == (axes[-1].extent,)):
            return True
        return all(stride_of(access.offset, axes[-1]) in (0, 1, -1) for access in accesses)
