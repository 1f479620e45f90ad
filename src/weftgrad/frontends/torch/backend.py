"""The entry point: takes a graph from Dynamo, and has AOTAutograd call our compiler."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch._dynamo.backends.common import aot_autograd

from weftgrad.errors import FallbackError, FallbackWarning, SettingError
from weftgrad.frontends.torch import nodes
from weftgrad.frontends.torch.operators.decompositions import decompositions
from weftgrad.frontends.torch.program import Program
from weftgrad.frontends.torch.seeds import seed_random_operators
from weftgrad.frontends.torch.splitting import Split
from weftgrad.frontends.torch.training import partition

_reported: set[str] = set()


@dataclass(frozen=True)
class Options:
    fallback: bool = True  # Whether an operator that we lack may run in torch.
    freezing: bool = False  # Whether parameters and buffers may be prepacked for inference.


def compile_graph(
    module: Any,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    chosen = _options(options or {}, mode)
    return aot_autograd(
        inference_compiler=partial(_compile, chosen, may_freeze=chosen.freezing),
        fw_compiler=partial(_compile, chosen),
        bw_compiler=partial(_compile, chosen, is_gradient=True),
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, examples)


def _options(given: Mapping[str, Any], mode: str | None) -> Options:
    names = [field.name for field in fields(Options)]
    if mode is not None:
        raise SettingError(f"weftgrad has no mode {mode!r}: its options are {', '.join(names)}")
    for name, value in given.items():
        if name not in names:
            raise SettingError(f"weftgrad has no option {name!r}: they are {', '.join(names)}")
        if not isinstance(value, bool):
            raise SettingError(f"weftgrad's option {name!r} is True or False, not {value!r}")
    return Options(**{"freezing": bool(torch._inductor.config.freezing), **given})


def _compile(
    options: Options, module: Any, _: Any, may_freeze: bool = False, is_gradient: bool = False
) -> Program:
    seed_random_operators(module.graph)
    split = Split(module.graph, _weights(module.graph) if may_freeze else (), is_gradient)
    if split.fallbacks and not options.fallback:
        listed = ", ".join(split.fallbacks)
        raise FallbackError(f"weftgrad has no kernels for {listed}, and the option fallback is off")
    if new := [name for name in split.fallbacks if name not in _reported]:
        _reported.update(new)
        message = f"weftgrad has no kernels for these, so they run in torch: {', '.join(new)}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
    return Program(module, split.steps)


def _weights(graph: Any) -> set[nodes.Node]:
    """The parameters and buffers that the graph only reads."""
    inputs, context = graph.find_nodes(op="placeholder"), torch._guards.TracingContext.get()
    static = {inputs[i] for i in context.fw_metadata.static_input_indices}
    writes = filter(nodes.is_mutation, graph.nodes)
    written = {nodes.base_of(x) for node in writes for x in node.all_input_nodes[:1]}
    return {node for node in static - written if isinstance(nodes.fake(node), torch.Tensor)}
