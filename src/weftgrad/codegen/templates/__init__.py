"""Templates: each takes a Nest and a Target, chooses loops, and gives kernel IR.

`cpu.TEMPLATES` and `gpu.TEMPLATES` list, for each anchor, the templates to try in order. The first
that accepts a nest computes it. To add one, write a generator function and put it in that table,
ahead of the general one. `cpu/matrix_vector.py` is the shortest to copy, and `cpu/scatter.py` the
shortest that writes its own loops.

    def copy(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
        if len(nest.axes) != 1 or find(Fold, nest):
            return  # Declines.
        b = Builder(f"copy_{nest.name}", target)
        for strip in strips(b, nest.axes[0], lanes_for(target, nest, nest.axes[0].extent)):
            store_all(b, strip.vectorize(nest.stores))
        yield [b.finish()]

What it gets
    A nest with that anchor, whose adjacent axes are already merged. Any extent may be symbolic, and
    any load or store may be masked. It may use nothing but the nest and the target, since its
    kernels are cached by those two. For symbolic extents, `volume` is exact and sizes a global
    buffer, `points` is a bound and sizes a task's scratch, and `typical` guides choices of speed.
What it gives
    Candidates, the likeliest to be fastest first. Only the first is built, unless `BEAM` times the
    others. A candidate is a list of kernels that run in order, and together do all the nest's
    stores. A global buffer of theirs that the nest does not have is scratch, which the planner
    places. An output may share memory with an input that is read at the same offset, so read before
    writing, as `store_all` does. On a CPU, results must not depend on `target.cores`. Any dtype and
    function may be used: `codegen/passes.py` lowers those that the target lacks.
How it declines
    It yields nothing. Between them, an anchor's templates must accept every nest.
How it is tested
    In tests/codegen/templates. `generated_kernels(tensor, target)`, from `kernel_support.py` in
    tests/helpers, gives an expression's kernels for any target. Their names tell which template was
    chosen, so give yours a prefix. `against_torch` checks values and gradients, `DEBUG=5` prints
    the IR, and `make fuzz` reaches every template in the tables.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

from weftgrad.codegen.nest import Invoke, Nest, coalesce
from weftgrad.codegen.templates import cpu, gpu
from weftgrad.errors import CompilerError
from weftgrad.ir.index import Var
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target

Generate = Callable[[Nest, Target], list[Kernel]]  # `generate`, or a stand-in such as the search.


def generate(nest: Nest, target: Target) -> list[Kernel]:
    """The first candidate of the first template that accepts the nest."""
    if (kernels := next(alternatives(nest, target), None)) is None:
        raise CompilerError(f"no template accepts {nest.name}")
    return kernels


def alternatives(nest: Nest, target: Target) -> Iterator[list[Kernel]]:
    """Every candidate, taken round-robin from the templates that accept the nest."""
    if isinstance(invoke := nest.stores[0].value, Invoke):
        yield [_custom_kernel(invoke)]
        return
    nest, table = coalesce(nest), gpu.TEMPLATES if target.threads else cpu.TEMPLATES
    pending = deque(template(nest, target) for template in table[nest.anchor])
    while pending:
        if (kernels := next(candidates := pending.popleft(), None)) is not None:
            yield kernels
            pending.append(candidates)


def _custom_kernel(invoke: Invoke) -> Kernel:
    """A user's kernel is already written. It needs only this call's buffers and variables."""
    own = invoke.code.kernel
    pairs = zip(
        (*own.arguments, *own.variables), (*invoke.arguments, *invoke.variables), strict=True
    )
    kernel = substitute(own, dict(pairs))
    buffers = tuple(dict.fromkeys(kernel.buffers))  # A tensor may come twice.
    return kernel.replace(buffers=buffers, variables=tuple(find(Var, invoke)))
