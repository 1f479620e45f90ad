"""Takes a kernel from a template, and gives one with only the operations that the target has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from weftgrad.ir.kernel import Kernel
from weftgrad.ir.rewrite import rewrite
from weftgrad.ir.simplify import SIMPLIFY
from weftgrad.ir.target import Target
from weftgrad.ir.verifier import verify
from weftgrad.kernel.math import EXPAND_MATH
from weftgrad.kernel.narrow_floats import narrow_float_rules


@dataclass(frozen=True)
class Options:
    optimize: bool = True  # Off, the optional passes and fusion are skipped. Results are the same.
    verify: bool = False


@dataclass(frozen=True)
class Pass:
    run: Callable[[Kernel, Target], Kernel]
    optional: bool = False


def simplify(kernel: Kernel, target: Target) -> Kernel:
    return rewrite(kernel, SIMPLIFY)


def widen_narrow_floats(kernel: Kernel, target: Target) -> Kernel:
    return rewrite(kernel, narrow_float_rules(target))


def expand_math(kernel: Kernel, target: Target) -> Kernel:
    return rewrite(kernel, EXPAND_MATH)


LOWERING = (
    Pass(simplify, optional=True),
    Pass(widen_narrow_floats),
    Pass(expand_math),  # After widening: it knows only float32 and float64.
)


def lower(kernel: Kernel, target: Target, options: Options) -> Kernel:
    if options.verify:
        verify(kernel, blame="its template")
    for step in LOWERING:
        if options.optimize or not step.optional:
            kernel = step.run(kernel, target)
            if options.verify:
                verify(kernel, blame=step.run.__name__)
    return kernel
