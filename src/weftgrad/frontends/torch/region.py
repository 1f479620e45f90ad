"""Takes a run of nodes that can be lowered, and gives one step that runs them as one plan.

A call checks the layouts of its inputs, allocates its outputs as torch tensors, and passes the
addresses of both. It compiles on first use, and again only for sizes that the plan cannot take.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from weftgrad.errors import CompilerError
from weftgrad.frontends.torch import devices, nodes
from weftgrad.frontends.torch.lowering import Lowering
from weftgrad.frontends.torch.memory import LEAST_CACHED_BYTES, Expected, Layout, address_of
from weftgrad.frontends.torch.nodes import Node, fake
from weftgrad.frontends.torch.symbols import Numbers, symbols_used_by
from weftgrad.frontends.torch.tensors import device_name
from weftgrad.frontends.torch.weights import FrozenWeights
from weftgrad.lazy.compiled_trace import CompiledTrace, TracedGraph
from weftgrad.lazy.families import Families
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.compiling import without_lock
from weftgrad.runtime.device import LOCK, Device
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.support.interpreter import tuned_for_long_work

MOST_VARIANTS, MOST_SIZES = 16, 256

Values = dict[Any, Any]  # Of one call: by node, and by symbol.


class Graph(NamedTuple):
    """What a region computes."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    writes: Sequence[Node]  # Each is a `copy_` into one of the inputs.
    device: Any
    frozen: Collection[Node]
    is_gradient: bool


class _Variant:
    """The region, compiled for a range of sizes. Its function takes `inputs`, then `weights`."""

    def __init__(self, graph: Graph, numbers: Numbers, families: Families) -> None:
        name = device_name(graph.device) or ""
        lowering, self._threads = (
            Lowering(name, numbers, graph.is_gradient),
            torch.get_num_threads(),
        )
        self.outputs, writes = (
            [node for node in own if Layout.of(node, numbers).nbytes]
            for own in (graph.outputs, graph.writes)
        )
        self.with_gaps: list[Node] = []  # The outputs that are made contiguous, and then copied.
        traced = without_lock(lambda: self._traced(graph, lowering, [*self.outputs, *writes]))

        cells = {node: x._cell for node, x in lowering.leaves.items()}
        written, read = dict.fromkeys(node.args[0] for node in writes), set(traced.storages)
        used = [node for node in graph.inputs if cells[node] in read and node not in written]
        self.inputs = [*written, *(node for node in used if node not in graph.frozen)]
        self.weights = [node for node in used if node in graph.frozen]
        self.written = range(len(written))
        self._sizes = lowering.sizes
        self._trace = CompiledTrace(
            traced,
            [cells[node] for node in (*self.inputs, *self.weights)],
            [name] * len(traced.outputs),
            tuple(enumerate(self.written, len(self.outputs))),
            {cells[node] for node in self.weights}.__contains__,
            families,
            lowering.guards,
        )
        self.function = self._trace.function_of_cells() if traced.outputs else None
        self.frozen = FrozenWeights(Device[name].allocator)

    def _traced(self, graph: Graph, lowering: Lowering, results: Sequence[Node]) -> TracedGraph:
        with lowering.tracing(graph.inputs) as trace:
            for node in graph.nodes:
                lowering.lower(node)
            records = []
            for node in results:
                if (dense := lowering.in_memory(x := lowering.values[node], node)) is None:
                    self.with_gaps.append(node)
                records.append(dense or x._value)
        return TracedGraph(trace, records)

    def sizes_for(self, numbers: Numbers) -> tuple[int, ...] | None:
        rebound = self._sizes.rebound(numbers)
        if rebound is None or self._threads != torch.get_num_threads():
            return None
        return self._trace.sizes_for(rebound)


class _Call:
    """All that follows from the sizes of one call."""

    def __init__(
        self, graph: Graph, variant: _Variant, sizes: tuple[int, ...], numbers: Numbers
    ) -> None:
        self._variant, self._sizes, self._device = variant, sizes, graph.device
        self._inputs = Expected(variant.inputs, numbers, graph.device)
        self._weights = Expected(variant.weights, numbers, graph.device)
        self._layouts = {node: Layout.of(node, numbers) for node in graph.outputs}
        self._outputs = [
            (node, self._allocation(node, graph.is_gradient)) for node in graph.outputs
        ]
        regions = variant.function.executable.footprint(sizes).fresh if variant.function else []
        for node, (_, nbytes) in zip(variant.outputs, regions, strict=False):
            if nbytes != (layout := self._layouts[node]).nbytes:
                raise CompilerError(f"{nodes.name_of(node)} gives {nbytes} bytes for {layout}")

    def _allocation(self, node: Node, is_gradient: bool) -> Callable[[Any], Any]:
        layout = self._layouts[node]
        if node in self._variant.with_gaps:
            return layout.contiguous().allocated
        is_large = self._device.type == "cpu" and layout.nbytes >= LEAST_CACHED_BYTES
        is_cached = is_large and (is_gradient or node.meta.get("is_only_saved"))
        return layout.cached if is_cached else layout.allocated

    def __call__(self, values: Values) -> None:
        variant, device, value_of = self._variant, self._device, values.__getitem__
        for node, allocate in self._outputs:
            values[node] = allocate(device)
        if (function := variant.function) is None:
            return
        inputs = self._inputs.conformed(given := [*map(value_of, variant.inputs)])
        if weights := [*map(value_of, variant.weights)]:
            function = variant.frozen.known(weights) or variant.frozen.apply(
                function, self._weights.conformed(weights)
            )
        addresses = [*map(address_of, inputs)]
        if variant.written:
            self._inputs.refuse_overlap(addresses, len(variant.written))
        outputs = [*map(address_of, map(value_of, variant.outputs))]
        devices.run(function, device, addresses, outputs, self._sizes)
        for i in variant.written if inputs is not given else ():
            given[i].data.copy_(inputs[i])
        for node in variant.with_gaps:
            values[node] = self._layouts[node].copy_of(values[node], device)


class Region:
    """A step of a program. It reads its inputs from the call's values, and adds its outputs."""

    def __init__(self, graph: Graph) -> None:
        everything = {*graph.nodes, *(x for node in graph.nodes for x in node.all_input_nodes)}
        symbols = {symbol for node in everything for symbol in symbols_used_by(fake(node))}
        self._graph, self._symbols = graph, list(symbols)
        self._variants: list[_Variant] = []
        self._calls: Recent[tuple[Any, ...], _Call] = Recent(MOST_SIZES)
        self._families = Families()

    def __call__(self, values: Values) -> None:
        key = (threads := torch.get_num_threads()), *map(values.__getitem__, self._symbols)
        with deferred_if_needed(), LOCK, devices.with_threads(threads):
            (self._calls.get(key) or self._calls.put(key, self._call_for(values)))(values)
        for node in self._graph.writes:
            values[node] = values[node.args[0]]

    def _call_for(self, values: Values) -> _Call:
        numbers = {symbol: values[symbol] for symbol in self._symbols}
        for variant in self._variants:
            if (sizes := variant.sizes_for(numbers)) is not None:
                break
        else:
            with tuned_for_long_work():
                variant = _Variant(self._graph, numbers, self._families)
            self._variants = [variant, *self._variants[: MOST_VARIANTS - 1]]
            sizes = variant.sizes_for(numbers)
        assert sizes is not None
        return _Call(self._graph, variant, sizes, numbers)
