"""Takes a run of nodes that can be lowered, and gives one step that runs them as one plan.

torch owns all the memory. A call checks the inputs' strides, has torch allocate the outputs, and
passes their addresses. It compiles on first use, and again only for sizes that the plan cannot take.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from weftgrad.errors import CompilerError, ShapeError
from weftgrad.frontends.torch import devices, nodes
from weftgrad.frontends.torch.lowering import Lowering
from weftgrad.frontends.torch.nodes import Node, aten, fake
from weftgrad.frontends.torch.symbols import Numbers, evaluate, expression
from weftgrad.frontends.torch.tensors import device_name, tensors_in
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
_address, _strides, _type = torch.Tensor.data_ptr, torch.Tensor.stride, attrgetter("shape", "dtype")


class Graph(NamedTuple):
    """What a region computes."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    frozen: Collection[Node]
    is_gradient: bool

    @property
    def writes(self) -> list[Node]:
        return [node for node in self.nodes if node.target is aten.copy_.default]


class _Variant:
    """The region, compiled for a range of sizes. Its function takes `inputs`, then `weights`."""

    def __init__(self, graph: Graph, device: str, numbers: Numbers, families: Families) -> None:
        lowering, self.threads = (
            Lowering(device, numbers, graph.is_gradient),
            torch.get_num_threads(),
        )
        self.writes = [node for node in graph.writes if numbers_of(node, numbers).count]
        self.outputs = [node for node in graph.outputs if numbers_of(node, numbers).count]
        self.with_gaps = []  # The outputs that are computed as contiguous, and then copied.

        def record() -> TracedGraph:
            with lowering.tracing(graph.inputs) as trace:
                for node in graph.nodes:
                    lowering.lower(node)
                records = []
                for node in (*self.outputs, *self.writes):
                    x = lowering.values[node]
                    if (dense := lowering.in_memory(x, node)) is None:
                        self.with_gaps.append(node)
                    records.append(dense or x._value)
            return TracedGraph(trace, records)

        traced = without_lock(record)
        cells = {node: x._cell for node, x in lowering.leaves.items()}
        written, read = [node.args[0] for node in self.writes], set(traced.storages)
        used = [node for node in graph.inputs if cells[node] in read or node in written]
        self.weights = [node for node in used if node in graph.frozen]
        self.inputs = [node for node in used if node not in graph.frozen]
        self.written = [*map(self.inputs.index, written)]
        packable = {cells[node] for node in self.weights}
        self._sizes, self._trace = (
            lowering.sizes,
            CompiledTrace(
                traced,
                [cells[node] for node in (*self.inputs, *self.weights)],
                [device] * len(traced.outputs),
                tuple(enumerate(self.written, len(self.outputs))),
                packable.__contains__,
                families,
                lowering.guards,
            ),
        )
        self.function = self._trace.function_of_cells() if traced.outputs else None
        if self.function:
            self.frozen = FrozenWeights(self.function, Device[device].allocator)

    def sizes_for(self, numbers: Numbers) -> tuple[int, ...] | None:
        rebound = self._sizes.rebound(numbers)
        if rebound is None or self.threads != torch.get_num_threads():
            return None
        return self._trace.sizes_for(rebound)


class Layout(NamedTuple):
    """A tensor's in one call."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(torch.Size(self.shape).numel())

    def empty(self, device: Any) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def numbers_of(node: Node, numbers: Numbers) -> Layout:
    if not isinstance(value := fake(node), torch.Tensor):
        return Layout((), (), torch.bool if isinstance(value, torch.SymBool) else torch.float64)
    shape, strides = (
        tuple([evaluate(expression(n), numbers) for n in x]) for x in (value.shape, value.stride())
    )
    return Layout(shape, strides, value.dtype)


class _Expected:
    """What some inputs must be like, as lists that a call can compare at once."""

    def __init__(self, inputs: Sequence[Node], numbers: Numbers, device: Any) -> None:
        self._inputs, self._device = inputs, device
        self._layouts = [numbers_of(node, numbers) for node in inputs]
        self._types = [(x.shape, x.dtype) for x in self._layouts]
        self._strides = [x.strides for x in self._layouts]
        self._scalars = [i for i, node in enumerate(inputs) if nodes.device_of(node) != device]
        self._alignment = Device[device_name(device)].target.alignment

    def conformed(self, given: list[Any]) -> list[Any]:
        """The same tensors, unless a hook or a fallback has given other strides than it promised."""
        if self._scalars:
            given = given[:]
            for i in self._scalars:
                dtype = self._layouts[i].dtype
                given[i] = torch.as_tensor(given[i], dtype=dtype, device=self._device)
        is_same = [*map(_strides, given)] == self._strides and [*map(_type, given)] == self._types
        if is_same and (self._alignment == 1 or not any(map(self._is_misaligned, given))):
            return given
        return [*map(self._conformed, given, self._layouts, self._inputs)]

    def _is_misaligned(self, x: Any) -> bool:
        return bool(_address(x) % self._alignment)

    def _conformed(self, x: Any, layout: Layout, node: Node) -> Any:
        if _type(x) != (layout.shape, layout.dtype):
            raise ShapeError(
                f"torch traced {node} as {layout.dtype} of shape {layout.shape}, "
                f"but it is {x.dtype} of shape {tuple(x.shape)}"
            )
        axes = zip(layout.shape, layout.strides, x.stride(), strict=True)
        fits = all(n == 1 or wanted == stride for n, wanted, stride in axes)
        if not layout.count or (fits and not self._is_misaligned(x)):
            return x
        return restrided(x, layout, self._device)


def restrided(x: Any, layout: Layout, device: Any) -> Any:
    """A copy with these strides. An axis whose stride is 0 is taken to repeat."""
    own = tuple(slice(None if stride else 1) for stride in layout.strides)
    copy = layout.empty(device)
    with torch.no_grad():
        copy[own].copy_(x[own])
    return copy


class _Call:
    """All that follows from the sizes of one call."""

    def __init__(
        self, graph: Graph, variant: _Variant, sizes: tuple[int, ...], numbers: Numbers, device: Any
    ) -> None:
        self.variant, self.sizes = variant, sizes
        self.inputs = _Expected(variant.inputs, numbers, device)
        self.weights = _Expected(variant.weights, numbers, device)
        self.layouts = {node: numbers_of(node, numbers) for node in graph.outputs}
        self.allocated = self.layouts | {
            node: _contiguous(self.layouts[node]) for node in variant.with_gaps
        }
        if variant.function:
            regions = variant.function.executable.footprint(sizes).fresh
            for node, (_, nbytes) in zip(variant.outputs, regions, strict=False):
                if nbytes != (layout := self.layouts[node]).count * layout.dtype.itemsize:
                    raise CompilerError(f"{nodes.name_of(node)} gives {nbytes} bytes for {layout}")


def _contiguous(layout: Layout) -> Layout:
    return layout._replace(strides=torch.empty(layout.shape, device="meta").stride())


class Region:
    """A step of a program. It reads its inputs from the call's values, and adds its outputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._device = graph, nodes.device_of(graph.nodes[-1])
        self._name, self._writes = device_name(self._device) or "", graph.writes
        everything = [*graph.nodes, *{x for node in graph.nodes for x in node.all_input_nodes}]
        values = [x for node in everything for x in (*tensors_in(fake(node)), fake(node))]
        sized = [x for x in values if isinstance(x, torch.Tensor | torch.SymInt)]
        self._symbols = list(free_symbols(sized))
        self._variants: list[_Variant] = []
        self._calls: Recent[tuple[Any, ...], _Call] = Recent(MOST_SIZES)
        self._families = Families()

    def __call__(self, values: Values) -> None:
        key = (threads := torch.get_num_threads()), *map(values.__getitem__, self._symbols)
        with deferred_if_needed(), LOCK, devices.with_threads(threads):
            call = self._calls.get(key) or self._calls.put(key, self._prepared(values))
            device, variant = self._device, call.variant
            for node, (shape, strides, dtype) in call.allocated.items():
                values[node] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            if variant.function:
                self._run(call, values)
        for node in variant.with_gaps:
            values[node] = restrided(values[node], call.layouts[node], device)
        for node in self._writes:
            values[node] = values[node.args[0]]

    def _prepared(self, values: Values) -> _Call:
        numbers = {symbol: values[symbol] for symbol in self._symbols}
        for variant in self._variants:
            if (sizes := variant.sizes_for(numbers)) is not None:
                break
        else:
            with tuned_for_long_work():
                variant = _Variant(self._graph, self._name, numbers, self._families)
            self._variants = [variant, *self._variants[: MOST_VARIANTS - 1]]
            sizes = variant.sizes_for(numbers)
        assert sizes is not None
        return _Call(self._graph, variant, sizes, numbers, self._device)

    def _run(self, call: _Call, values: Values) -> None:
        variant, value_of = call.variant, values.__getitem__
        inputs, function = (
            call.inputs.conformed(given := [*map(value_of, variant.inputs)]),
            variant.function,
        )
        if variant.weights and not (
            function := variant.frozen.known(weights := [*map(value_of, variant.weights)])
        ):
            weights = call.weights.conformed(weights)
            function = variant.frozen.apply(weights)
        addresses = [*map(_address, inputs)]
        if 0 in addresses:
            _refuse_freed(variant.inputs, inputs)
        if variant.written:
            _refuse_overlap(variant, given)
        outputs = [*map(_address, map(value_of, variant.outputs))]
        assert function is not None
        devices.run(function, Device[self._name], self._device, addresses, outputs, call.sizes)
        for i in variant.written:
            if inputs[i] is not given[i]:
                given[i].data.copy_(inputs[i])


def _refuse_freed(inputs: Sequence[Node], tensors: Sequence[Any]) -> None:
    for node, x in zip(inputs, tensors, strict=True):
        if x.numel() and not _address(x):
            raise ShapeError(f"the input {node}, of shape {tuple(x.shape)}, has no memory")


def _refuse_overlap(variant: _Variant, inputs: Sequence[Any]) -> None:
    """torch sees to inputs that overlapped when it traced, but has no guard against later ones."""
    tensors = [(i, x) for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
    spans = sorted([(start := _address(x), start + x.nbytes, i) for i, x in tensors])
    written, end, owner = set(variant.written), 0, 0
    for start, stop, i in spans:
        if start < min(end, stop) and (i in written or owner in written):
            pair = inputs[owner], inputs[i]
            if all(map(torch._prims_common.is_non_overlapping_and_dense, pair)):
                raise ShapeError(
                    "a compiled function writes to an input that shares memory with another, which "
                    "it did not when torch traced it. Pass a clone of one of them."
                )
        end, owner = max((end, owner), (stop, i))
