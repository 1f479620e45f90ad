"""Takes an ATen graph and its steps, and gives the function that AOTAutograd calls in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from torch.fx.node import map_arg

from weftgrad.frontends.torch.nodes import Node, fake
from weftgrad.frontends.torch.region import Graph, Region, Values
from weftgrad.frontends.torch.splitting import is_size_query, reads_of
from weftgrad.frontends.torch.symbols import evaluate, expression, symbols_in

Step = Callable[[Values], None]


class Program:
    """Runs the steps in order, and drops each value after its last use."""

    def __init__(self, module: Any, steps: Sequence[Graph | Node]) -> None:
        graph = module.graph
        self._boxed_call = True  # AOTAutograd then passes a list to empty, which frees activations.
        self._placeholders = graph.find_nodes(op="placeholder")
        constants = graph.find_nodes(op="get_attr")
        self._constants = {node: attrgetter(node.target)(module) for node in constants}
        self._results = graph.output_node().args[0]
        self._bound: set[Any] = set()
        self._steps: list[tuple[Step, list[Node]]] = [(self._binding(self._placeholders), [])]
        last_use: dict[Node, int] = {}
        for step in steps:
            is_region = isinstance(step, Graph)
            touched = [*step.inputs, *step.outputs] if is_region else [*reads_of(step), step]
            last_use |= dict.fromkeys(touched, len(self._steps))
            self._steps.append((Region(step) if is_region else self._in_torch(step), []))
        for node in graph.output_node().all_input_nodes:
            last_use.pop(node, None)
        for node, number in last_use.items():
            self._steps[number][1].append(node)

    def __call__(self, arguments: list[Any]) -> Any:
        values = self._constants | dict(zip(self._placeholders, arguments, strict=True))
        arguments.clear()
        for step, dead in self._steps:
            step(values)
            for node in dead:
                del values[node]
        return map_arg(self._results, values.__getitem__)

    def _binding(self, sources: Sequence[Node]) -> Step:
        """Reads the symbols that these nodes are the first to have."""
        readers = []
        for node in sources:
            for symbol, _, read in symbols_in(fake(node)):
                if symbol not in self._bound:
                    self._bound.add(symbol)
                    readers.append((symbol, node, read))

        def bind(values: Values) -> None:
            for symbol, node, read in readers:
                values[symbol] = read(values[node])

        return bind

    def _in_torch(self, node: Node) -> Step:
        bind, function = self._binding([node]), node.target
        size = expression(fake(node)) if is_size_query(node) else None

        def step(values: Values) -> None:
            if size is not None:
                values[node] = evaluate(size, values)
                return
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = function(*args, **kwargs)
            bind(values)

        return step
