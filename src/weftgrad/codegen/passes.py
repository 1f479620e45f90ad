"""The kernel passes: from a template's kernel to one with only what the target has.

`lower` runs the table `LOWERING`. Each pass takes a Kernel and a Target, and gives a Kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from weftgrad.codegen.math import EXPAND_MATH
from weftgrad.codegen.math64 import EXPAND_ALL_MATH
from weftgrad.codegen.narrow_floats import narrow_float_rules
from weftgrad.codegen.pairs import PAIRED_LOADS
from weftgrad.codegen.special import EXPAND_SPECIAL
from weftgrad.codegen.tables import tabulate_byte_functions
from weftgrad.ir import watching
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.index import ceil_div, counter, high, minimum, prod
from weftgrad.ir.kernel.statements import Barrier, Kernel, Loop, Space
from weftgrad.ir.kernel.verifier import verify
from weftgrad.ir.node import substitute
from weftgrad.ir.rewrite import rewrite
from weftgrad.ir.simplify import SIMPLIFY
from weftgrad.ir.target import Target

_WITH_LIBRARY, _WITHOUT_LIBRARY = EXPAND_MATH + EXPAND_SPECIAL, EXPAND_ALL_MATH + EXPAND_SPECIAL


@dataclass(frozen=True)
class Options:
    """How kernels are compiled. It is part of their cache keys."""

    optimize: bool = True  # Off, the optional passes and fusion are skipped. Results are the same.
    verify: bool = False


@dataclass(frozen=True)
class Pass:
    """A row of `LOWERING`. An `optional` one only improves speed."""

    run: Callable[[Kernel, Target], Kernel]
    optional: bool = False


def simplify(kernel: Kernel, target: Target) -> Kernel:
    """Constant folding and algebraic simplification, by the rules that keep every bit.

    y[0] = where(True, x[0], x[1])    ->    y[0] = x[0]
    y[1] = x[1] * 1.0                 ->    y[1] = x[1]
    y[2] = x[2] * 0.0                       (stays, since x[2] may be NaN)
    """
    return rewrite(kernel, SIMPLIFY)


def load_pairs(kernel: Kernel, target: Target) -> Kernel:
    """A CPU reads interleaved pairs whole, and takes them apart in registers. See `pairs.py`.

    y[0:8] = x[0:16:2] * x[1:16:2]    ->    both = x[0:16]; y[0:8] = both[0::2] * both[1::2]
    """
    return kernel if target.threads else rewrite(kernel, PAIRED_LOADS)


def widen_narrow_floats(kernel: Kernel, target: Target) -> Kernel:
    """Float promotion: arithmetic on 8 and 16 bits moves to float32. See `narrow_floats.py`.

    y[0] = x[0] + x[1]    ->    y[0] = float16(float32(x[0]) + float32(x[1]))
    """
    return rewrite(kernel, narrow_float_rules(target))


def expand_math(kernel: Kernel, target: Target) -> Kernel:
    """Inlines transcendental functions as polynomials. See `math.py`, `math64.py`, `special.py`.

    y[0] = exp(x[0])    ->    y[0] = polynomial(x[0] - n * ln2) * 2**n
    """
    return rewrite(kernel, _WITH_LIBRARY if target.has_math_library else _WITHOUT_LIBRARY)


def fold_grid(kernel: Kernel, target: Target) -> Kernel:
    """A grid-stride loop, where there are more tasks than one launch can have.

    # before, on a target that allows 4 tasks
    t: grid[10]
    y[t] = x[t]
    # after
    task: grid[4]
    for trip in range(ceil((10 - task) / 4)):
        y[4*trip + task] = x[4*trip + task]  # Then a barrier, if there is shared memory.
    """
    extents = [extent for _, extent in kernel.grid]
    if target.threads is None or high(count := prod(extents)) <= target.threads.most_tasks:
        return kernel
    most = target.threads.most_tasks
    task = counter("folded_task", 0, most)
    trip = counter("trip", 0, trips := ceil_div(count - task, most))
    places = zip(kernel.grid, unflatten(trip * most + task, extents), strict=True)
    # The minimum changes no value. It gives each the bounds that its variable had.
    body = substitute(
        kernel.body, {var: minimum(place, min(var.high, 2**62)) for (var, _), place in places}
    )
    if shared := tuple(buffer for buffer in kernel.buffers if buffer.space is Space.SHARED):
        body += (Barrier(shared),)
    return kernel.replace(grid=((task, minimum(count, most)),), body=(Loop(trip, 0, trips, body),))


LOWERING = (
    Pass(fold_grid),
    Pass(simplify, optional=True),
    Pass(tabulate_byte_functions, optional=True),
    Pass(load_pairs, optional=True),
    Pass(widen_narrow_floats),
    Pass(expand_math),  # After widening: it knows only float32 and float64.
)


def lower(kernel: Kernel, target: Target, options: Options) -> Kernel:
    """Runs each pass in turn. With `options.verify`, a fault names the pass that made it."""
    if options.verify:
        verify(kernel, blame="its template")
    for step in LOWERING:
        if options.optimize or not step.optional:
            with watching.watcher.stage(step.run.__name__):
                kernel = step.run(kernel, target)
            watching.watcher.passed(kernel)
            if options.verify:
                verify(kernel, blame=step.run.__name__)
    return kernel
