"""The table of graph passes, and the loop that runs them. `DEBUG=6` prints what each one does."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from weftgrad.codegen.passes import Options
from weftgrad.codegen.templates import Generate, generate
from weftgrad.compiler.module import Module, Stage
from weftgrad.compiler.passes.attention import fuse_attention
from weftgrad.compiler.passes.bodies import with_bodies
from weftgrad.compiler.passes.buffer_limit import limit_buffers
from weftgrad.compiler.passes.canonicalize import canonicalize
from weftgrad.compiler.passes.complex import split_complex
from weftgrad.compiler.passes.control_flow import simplify_control_flow
from weftgrad.compiler.passes.convolution import lower_convolutions
from weftgrad.compiler.passes.fourier import split_transforms
from weftgrad.compiler.passes.fusion import fuse_kernels
from weftgrad.compiler.passes.in_place import write_in_place
from weftgrad.compiler.passes.layouts import assign_layouts
from weftgrad.compiler.passes.materialize import materialize
from weftgrad.compiler.passes.ordering import order_kernels
from weftgrad.compiler.passes.planning import generate_plan
from weftgrad.compiler.passes.precision import narrow_products
from weftgrad.compiler.passes.quantization import quantize_products
from weftgrad.compiler.passes.saved_reads import save_overwritten_reads
from weftgrad.compiler.printer import print_module
from weftgrad.compiler.sharding.spmd import shard
from weftgrad.compiler.verifier import verify_module
from weftgrad.ir import watching
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.plan import Plan
from weftgrad.ir.target import Target
from weftgrad.support import progress

_cached_generate = lru_cache(maxsize=512)(generate)


@dataclass(frozen=True)
class GraphPass:
    """A row of the table. The verifier checks the pass's result against `produces`."""

    run: Callable[[Module], Module]
    produces: Stage
    optional: bool = False  # Then NOOPT=1 skips it.

    @property
    def name(self) -> str:
        return self.run.__name__


def compile_bodies(module: Module) -> Module:
    """The bodies of loops and branches go through the table too, from `canonicalize` up to here."""
    runs = [step.run for step in PASSES]
    rows = PASSES[runs.index(canonicalize) : runs.index(compile_bodies)]
    return with_bodies(
        module, lambda body: [*run_passes(body, module.verify, rows=rows).values()][-1]
    )


PASSES = (
    GraphPass(shard, Stage.RECORDED),  # First, since canonicalising drops the Transfers.
    GraphPass(split_transforms, Stage.RECORDED),
    GraphPass(split_complex, Stage.RECORDED),
    GraphPass(canonicalize, Stage.CANONICAL),
    GraphPass(simplify_control_flow, Stage.CANONICAL),
    GraphPass(fuse_attention, Stage.CANONICAL, optional=True),
    GraphPass(quantize_products, Stage.CANONICAL, optional=True),
    GraphPass(narrow_products, Stage.CANONICAL, optional=True),
    GraphPass(lower_convolutions, Stage.LOWERED),
    GraphPass(assign_layouts, Stage.LOWERED),  # The last that may change the graph.
    GraphPass(materialize, Stage.MATERIALIZED),
    GraphPass(limit_buffers, Stage.MATERIALIZED),
    GraphPass(fuse_kernels, Stage.FUSED),
    GraphPass(order_kernels, Stage.FUSED),
    GraphPass(save_overwritten_reads, Stage.FUSED),
    GraphPass(write_in_place, Stage.FUSED),  # Aliasing is safe only in this very order of kernels.
    GraphPass(compile_bodies, Stage.NESTED),
    GraphPass(generate_plan, Stage.PLANNED),
)


def compile_graph(
    graph: Graph,
    targets: Mapping[str, Target],
    options: Options,
    generate: Generate = _cached_generate,
    dump: Callable[[str], None] | None = None,
) -> Plan:
    """`targets` has that of each of the graph's devices."""
    module = Module(graph, targets, generate, options.optimize)
    *_, last = run_passes(module, options.verify, dump).values()
    assert last.plan is not None
    return last.plan


def run_passes(
    module: Module,
    verify: bool = True,
    dump: Callable[[str], None] | None = None,
    rows: Sequence[GraphPass] | None = None,
) -> dict[str, Module]:
    """Gives the module after each pass, by that pass's name, and first the input itself."""
    modules: dict[str, Module] = {}
    optimize, watcher, shown = module.optimize, watching.watcher, ""
    module = replace(module, verify=verify)
    steps = GraphPass(recorded, Stage.RECORDED), *(rows or PASSES)
    for step in steps if rows else progress.counted("optimising the graph", steps):
        assert step.produces >= module.stage, f"{step.name} comes too late in the table"
        if step.optional and not optimize:
            continue
        before, start = module, time.perf_counter()
        with watcher.stage(step.name):
            module = step.run(module)
        milliseconds = 1e3 * (time.perf_counter() - start)
        if module.stage is not step.produces:
            module = replace(module, stage=step.produces)
        watcher.after_graph_pass(step.name, module)
        if dump:  # Before verifying, so that a broken graph can be seen.
            previous, shown = shown, print_module(module)
            body = ": no change" if shown == previous else f"\n{shown}"
            dump(f"# {step.name} ({milliseconds:.2f} ms){body}")
        if verify:
            verify_module(module, before, blame=step.name)
        modules[step.name] = module
    return modules


def recorded(module: Module) -> Module:
    """Does nothing, so that the compiler's input is shown and verified as a pass's result is."""
    return module
