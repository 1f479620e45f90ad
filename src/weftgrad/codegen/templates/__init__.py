"""One template per anchor. Each takes a Nest and a Target, and gives one or more kernels.

A global buffer of those kernels that the nest does not have is scratch, for the planner to place.
"""

from __future__ import annotations

from collections.abc import Iterator

from weftgrad.codegen.nest import Anchor, Invoke, Nest, coalesce
from weftgrad.codegen.templates import cpu, gpu
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.node import substitute
from weftgrad.ir.target import Target


def generate(nest: Nest, target: Target) -> list[Kernel]:
    if isinstance(invoke := nest.stores[0].value, Invoke):
        return [_on_these_arguments(invoke)]
    templates = gpu.TEMPLATES if target.threads else cpu.TEMPLATES
    return templates[nest.anchor](coalesce(nest), target)


def alternatives(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    """What `generate` gives, and then any other ways that are worth timing."""
    if nest.anchor is Anchor.CONTRACT:
        ways = (
            gpu.contraction.ways_to_contract if target.threads else cpu.contraction.ways_to_contract
        )
        return ways(coalesce(nest), target)
    return iter([generate(nest, target)])


def _on_these_arguments(invoke: Invoke) -> Kernel:
    own = invoke.code.kernel
    pairs = zip(
        (*own.arguments, *own.variables), (*invoke.arguments, *invoke.variables), strict=True
    )
    kernel = substitute(own, dict(pairs))
    return kernel.replace(buffers=tuple(dict.fromkeys(kernel.buffers)))  # A tensor may come twice.
