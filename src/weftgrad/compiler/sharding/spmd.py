"""SPMD partitioning: takes a graph of whole tensors, and gives the one graph that each device runs.

    x: [8, 4], split by rows over 2 devices       x: [4, 4]
    y = sum(x, axis=0)                       ->   y = all_reduce(sum(x, axis=0))

Its shapes are those of one device's shard, Exchanges move values, and a variable tells a device
which shard it has. So eight devices cost no more to compile for than two.

1. Devices flow back from the outputs: a node is computed where it is used, up to a Transfer.
2. Splits flow forward from the slots and Transfers: a node takes the one that moves least.
3. Each node is built in every sharding that is asked of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from weftgrad.compiler.module import Devices, Module
from weftgrad.compiler.sharding import collectives
from weftgrad.compiler.sharding.splits import (
    Sharding,
    Split,
    localize,
    operands,
    part_shape,
    partial_split,
    splits,
)
from weftgrad.ir import watching
from weftgrad.ir.expr import Expr, Op
from weftgrad.ir.graph.analysis import elements
from weftgrad.ir.graph.exchanges import ProcessCollective
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import Contiguous, Marker, Slot, Transfer
from weftgrad.ir.graph.views import After, Expand, Permute, Reshape, sliced
from weftgrad.ir.index import Var
from weftgrad.ir.node import postorder
from weftgrad.ir.plan import Placement

LARGEST_SEED = 2  # Elements of a slot that holds a scalar, or the state of a random draw.


class Placed(NamedTuple):
    node: Expr
    devices: Devices


Part = tuple[Placed, Sharding]
Recipe = tuple[Sequence[Part], Callable[..., Expr]]  # What a part is made from, and how.


def shard(module: Module) -> Module:
    """Also decides each output's placement."""
    if len(module.targets) == 1:
        return replace(module, placements=tuple(map(Placement, module.graph.destinations)))
    graph = module.graph
    choices = _Choices(graph)
    placements = choices.placements()
    builder = _Partitioner(choices)
    roots = [
        (root, placement.axis) for root, placement in zip(choices.roots, placements, strict=True)
    ]
    outputs = builder.build(roots)
    slots = tuple(map(builder.own_slot, graph.slots, graph.placements))
    overwrites = tuple((o, s) for o, s in graph.overwrites if placements[o] == graph.placements[s])
    graph = graph.replace(outputs=outputs, slots=slots, overwrites=overwrites)
    return replace(module, graph=graph, placements=placements)


def output_placements(graph: Graph) -> tuple[Placement, ...]:
    return _Choices(graph).placements()


def _axis_of(sharding: Sharding) -> int | None:
    return sharding if isinstance(sharding, int) else None


class _Choices:
    """Sharding propagation: the split of each node, on each set of devices that needs it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.roots = list(map(Placed, graph.outputs, graph.destinations))
        order = postorder(self.roots, self.below)
        self.users = Counter([*self.roots, *(x for item in order for x in self.below(item))])
        self.split: dict[Placed, Split] = {}
        self.generated: set[Placed] = set()  # Made from nothing: constants, ranges, random numbers.
        self._size: dict[Placed, int] = {}  # Elements, without those that are only repeated.
        for item in order:
            node, below = item.node, self.below(item)
            self.split[item] = self._choose(item, below)
            self._size[item] = self._size[below[0]] if _is_free_view(node) else elements(node)
            is_seed = isinstance(node, Slot) and elements(node) <= LARGEST_SEED
            if is_seed or (self.home(node) is None and self.generated.issuperset(below)):
                self.generated.add(item)

    def placements(self) -> tuple[Placement, ...]:
        return tuple(Placement(root.devices, _axis_of(self.sharding(root))) for root in self.roots)

    def home(self, node: Expr) -> Placement | None:
        """Where a node has to be, if it cannot be computed just anywhere."""
        if isinstance(node, Slot):
            return self._graph.placements[node.number]
        if isinstance(node, ProcessCollective):
            return Placement((node.device,))
        return node.placement if isinstance(node, Transfer) else None

    def below(self, item: Placed) -> list[Placed]:
        node, devices = item
        if (home := self.home(node)) and home.devices != devices:
            return [Placed(node, home.devices)]
        if isinstance(node, Transfer):
            return [Placed(node.source, node.origin)]
        return [Placed(x, devices) for x in operands(node)]

    def sharding(self, item: Placed) -> Sharding:
        """A partial result is handed on only to a single user, lest it be combined twice."""
        sharding = self.split[item].result
        return None if isinstance(sharding, Op) and self.users[item] > 1 else sharding

    def _choose(self, item: Placed, below: Sequence[Placed]) -> Split:
        (node, devices), given = item, [self.sharding(x) for x in below]
        whole = Split((None,) * len(below), None)
        if home := self.home(node):
            return whole._replace(result=home.axis) if home.devices == devices else whole
        if isinstance(node, After):
            return Split((_axis_of(given[0]), self.split[below[1]].result), _axis_of(given[0]))
        if not any(isinstance(sharding, int) for sharding in given):
            return partial_split(node, given) or whole

        def moved(split: Split) -> float:
            """About how many elements each device would receive."""
            total = 2.0 * elements(node) * isinstance(split.result, Op)
            for x, has, wanted in zip(below, given, split.inputs, strict=True):
                if isinstance(has, Op):
                    total += self._size[x] * (2 if wanted is None else 1)
                elif has is not None and has != wanted:
                    total += self._size[x] / (1 if wanted is None else len(devices))
            return total

        def keeps_one(split: Split) -> bool:
            return any(
                a == b and isinstance(a, int) for a, b in zip(given, split.inputs, strict=True)
            )

        return min(filter(keeps_one, splits(node, len(devices))), key=moved, default=whole)


def _is_free_view(node: Expr) -> bool:
    """Whether it has the elements of its source, and all of them."""
    return isinstance(node, Expand | Reshape | Permute | Marker) and not isinstance(
        node, Transfer | Contiguous
    )


class _Partitioner:
    """Builds one device's graph from the choices, and reshards wherever two of them disagree."""

    def __init__(self, choices: _Choices) -> None:
        self._choices = choices
        self._shards: dict[Devices, Var] = {}

    def build(self, roots: Sequence[Part]) -> tuple[Expr, ...]:
        recipes: dict[Part, Recipe] = {}

        def ingredients(part: Part) -> Sequence[Part]:
            recipes[part] = self._recipe(*part)
            return recipes[part][0]

        built: dict[Part, Expr] = {}
        for part in postorder(roots, ingredients):
            needed, make = recipes[part]
            built[part] = make(*[built[x] for x in needed])
        watching.watcher.replaced((item.node, new) for (item, _), new in built.items())
        return tuple(built[root] for root in roots)

    def own_slot(self, slot: Slot, placement: Placement) -> Slot:
        return slot.replace(shape=part_shape(slot.shape, placement.axis, len(placement.devices)))

    def _shard(self, devices: Devices) -> Var:
        return self._shards.setdefault(
            devices, Var(f"shard{len(self._shards)}", 0, len(devices) - 1)
        )

    def _recipe(self, item: Placed, wanted: Sharding) -> Recipe:
        choices, (node, devices) = self._choices, item
        below, own, home = choices.below(item), choices.split[item], choices.home(node)
        if home and home.devices != devices:
            return self._moving(below[0], devices, _axis_of(wanted))
        if wanted != own.result:
            other = self._direct(item, wanted)
            return (
                self._computing(item, other) if other else self._converting(item, _axis_of(wanted))
            )
        if home is None:
            return self._computing(item, own)
        if isinstance(node, Slot):
            return [], lambda: self.own_slot(node, home)
        if isinstance(node, ProcessCollective):
            return [(x, None) for x in below], lambda *inputs: node.with_inputs(inputs)
        return self._moving(below[0], devices, home.axis)

    def _computing(self, item: Placed, split: Split) -> Recipe:
        count, shard = len(item.devices), self._shard(item.devices)
        parts = list(zip(self._choices.below(item), split.inputs, strict=True))
        return parts, lambda *inputs: localize(item.node, split, inputs, count, shard)

    def _direct(self, item: Placed, wanted: Sharding) -> Split | None:
        """A way to make this sharding from the node's operands, where that beats converting it.

        A device then draws only its own random numbers, and a gather serves all views of a weight.
        """
        choices, node = self._choices, item.node
        if choices.home(node) or isinstance(choices.split[item].result, Op):
            return None
        if not _is_free_view(node) and (item not in choices.generated or isinstance(node, After)):
            return None
        if wanted is None:
            return Split((None,) * len(operands(node)), None)
        return next((s for s in splits(node, len(item.devices)) if s.result == wanted), None)

    def _converting(self, item: Placed, axis: int | None) -> Recipe:
        has, devices = self._choices.split[item].result, item.devices
        if isinstance(has, int):
            if axis is None:
                return [(item, has)], lambda x: collectives.gather(x, has, devices, devices)
            return [(item, has)], lambda x: collectives.all_to_all(x, has, axis, devices)
        if axis is None:
            assert has is not None
            return [(item, has)], lambda x: collectives.all_reduce(x, has, devices)
        if has and self._choices.sharding(item) and collectives.is_worth_a_ring(item.node, has):
            return [(item, has)], lambda x: collectives.reduce_scatter(x, axis, devices)
        return [(item, None)], lambda x: self._own_part(x, axis, devices)

    def _own_part(self, x: Expr, axis: int | None, devices: Devices) -> Expr:
        if axis is None:
            return x
        size = x.shape[axis] // len(devices)
        return sliced(x, axis, self._shard(devices) * size, size)

    def _moving(self, source: Placed, devices: Devices, axis: int | None) -> Recipe:
        has, origin = _axis_of(self._choices.sharding(source)), source.devices
        if origin == devices:
            return [(source, axis)], lambda x: x
        if has is not None:
            return [(source, has)], lambda x: self._own_part(
                collectives.gather(x, has, origin, devices), axis, devices
            )
        if axis is None:
            return [(source, None)], lambda x: collectives.copy(x, origin, devices)
        return [(source, None)], lambda x: collectives.scatter(x, axis, origin, devices)
