"""The VJPs of loops and branches. A scan's is a scan the other way, and a branch's is a branch.

    for t in 0..T: h = f(h, x[t], w)   ->   for t in T..0: dh, dx[t], dw_t = vjp(f)(dh); dw += dw_t

The backward loop reads each iteration's carries and products from the forward one, and recomputes
the elementwise work between them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from weftgrad.ir import watching
from weftgrad.ir.dtype import widened
from weftgrad.ir.expr import Binary, Cast, Op, is_const
from weftgrad.ir.graph.analysis import elements
from weftgrad.ir.graph.control import Conditional, ForLoop
from weftgrad.ir.graph.primitives import Contract, Identity, Scatter
from weftgrad.ir.graph.views import Expand, Reshape
from weftgrad.lazy.autograd.rules import Gradients
from weftgrad.lazy.control.body import Control
from weftgrad.lazy.control.operations import Branches, Loop, residuals
from weftgrad.lazy.record import Record, Unavailable, apply, full, results_of

PullBack = Callable[..., Gradients]  # That of `backward.py`.

_NO_GRADIENT = (
    "while_loop has no gradient, since its number of iterations is not known beforehand. Use scan "
    "with a length, or call detach() on the loop's results."
)


def control_gradient(
    record: Control, seeds: Gradients, wanted: Collection[Record], pull_back: PullBack
) -> Gradients:
    """`seeds` has the gradient of each result. Only the inputs in `wanted` get one."""
    ends = [i for i, x in enumerate(record.inputs) if x in wanted and x.dtype.is_inexact]
    if isinstance(record.op, Conditional):
        parts = _conditional_gradient(record, seeds, ends, pull_back)
    elif isinstance(record.op, ForLoop):
        parts = _scan_gradient(record, record.op, seeds, ends, pull_back)
    else:
        reached = _reached(record, seeds)
        parts = {i: unavailable(record.inputs[i], _NO_GRADIENT) for i in ends if i in reached}
    return [parts.get(i) for i in range(len(record.inputs))]


def unavailable(like: Record, reason: str) -> Record:
    return Record(Unavailable(like.dtype, like.shape, reason))


def _reached(loop: Control, seeds: Gradients) -> set[int]:
    """The inputs that have a gradient. A carry passes its own on to the iteration before."""
    outputs = {i for i, seed in enumerate(seeds) if seed}
    while True:
        inputs = loop.body.reached_from(outputs)
        if (carries := {i for i in inputs if i < loop.op.carried}) <= outputs:
            return inputs | {i for i in outputs if i < loop.op.carried}
        outputs |= carries


def _conditional_gradient(
    record: Control, seeds: Gradients, ends: Sequence[int], pull_back: PullBack
) -> dict[int, Record]:
    """The branch that was taken runs again, as keeping its values would need room for both."""
    with Branches() as branches:
        arguments = [x.new_variable() if i in ends else x for i, x in enumerate(record.inputs)]
        outputs, variables = record.body(arguments[1:]), [arguments[i] for i in ends]
        sides = [
            pull_back(zip(side, seeds, strict=True), variables, arguments)
            for side in (outputs[: len(seeds)], outputs[len(seeds) :])
        ]
        pairs = {i: pair for i, *pair in zip(ends, *sides, strict=True) if any(pair)}
        lost = {i: x for i, pair in pairs.items() for x in pair if x and type(x.op) is Unavailable}
        zeros = {i: full(arguments[i].shape, 0, arguments[i].dtype) for i in pairs if i not in lost}
    filled = ([pairs[i][side] or zero for i, zero in zeros.items()] for side in (0, 1))
    return lost | dict(zip(zeros, branches.finish(record.inputs[0], *filled), strict=True))


def _scan_gradient(
    record: Control, op: ForLoop, seeds: Gradients, ends: Sequence[int], pull_back: PullBack
) -> dict[int, Record]:
    inputs, carried, invariant = record.inputs, op.carried, op.carried + record.scanned
    ends = [i for i in sorted(_reached(record, seeds)) if i < carried or i in ends]
    with Loop(op.length, not op.reverse) as loop:
        # The gradient of a carry is carried, and that of what was stacked is scanned.
        zeros = {i: full(inputs[i].shape, 0, inputs[i].dtype) for i in ends if i < carried}
        carries = {i: loop.carry(seeds[i] or zero) for i, zero in zeros.items()}
        upstream = [carries.get(i) for i in range(carried)]
        upstream += [seed and loop.item(seed) for seed in seeds[carried:]]
        arguments, outputs = _iteration_again(record, loop, ends)
        pulled = pull_back(
            zip(outputs, upstream, strict=True), [arguments[i] for i in ends], arguments
        )

        parts = {i: part for i, part in zip(ends, pulled, strict=True) if part}
        lost = {i: part.op.reason for i, part in parts.items() if isinstance(part.op, Unavailable)}
        if reason := next((lost[i] for i in carries if i in lost), None):
            return {i: unavailable(inputs[i], reason) for i in ends}
        for i, carry in carries.items():
            loop.update(carry, parts.get(i) or zeros[i])
        parts = {i: part for i, part in parts.items() if i >= carried and i not in lost}
        sums = {i: _Sum(loop, part) for i, part in parts.items() if i >= invariant}

    slices = {i: part for i, part in parts.items() if i < invariant}
    stacked = [*slices.values(), *(x for total in sums.values() for x in total.factors)]
    lasts, wholes = loop.finish(stacked)
    totals, stacks = iter(lasts[len(carries) :]), dict(zip(stacked, wholes, strict=True))
    gradients = {i: unavailable(inputs[i], reason) for i, reason in lost.items()}
    gradients |= dict(zip(carries, lasts, strict=False))
    gradients |= dict(zip(slices, wholes, strict=False))
    return gradients | {i: total.result(totals, stacks) for i, total in sums.items()}


def _iteration_again(
    record: Control, loop: Loop, variables: Collection[int]
) -> tuple[list[Record], list[Record]]:
    """The arguments and outputs of the forward iteration that the backward `loop` has come to."""
    body, inputs, carried = record.body, record.inputs, record.op.carried
    # In one graph this is the same node as the record's, so the forward loop runs once.
    forward = results_of(record.with_inputs(inputs))
    stacks = dict(zip(body.outputs[carried:], forward[carried:], strict=True))
    saved = {x: loop.item(stacks[x]) for x in residuals(body, carried)}
    arguments = [saved[x] for x in body.inputs[:carried]]
    arguments += [loop.item(x) if i < record.scanned else x for i, x in enumerate(inputs[carried:])]
    arguments = [x.new_variable() if i in variables else x for i, x in enumerate(arguments)]
    return arguments, body(arguments, saved)


class _Sum:
    """The gradient of what a loop captured: the sum of a value over all iterations.

    A weight's is a sum of thin products. Adding each to a carry would pass over the whole weight in
    every iteration. So their factors are stacked, and one product after the loop sums over time.
    For the same reason, the gradient of a lookup is scattered straight into the carry.
    """

    def __init__(self, loop: Loop, part: Record) -> None:
        self._loop, self._dtype = loop, part.dtype
        terms, wide = _terms(part), widened(part.dtype)
        self._products = list(filter(_is_thin_product, terms))
        self._total: Record | None = None
        if len(self._products) < len(terms):
            total = self._total = loop.carry(full(part.shape, 0, wide))
            for term in (x for x in terms if not _is_thin_product(x)):
                source = term.inputs[0] if type(term.op) is Cast else term
                if _is_sparse(source) and source.dtype is wide:
                    total = source.with_inputs([total, *source.inputs[1:]])
                else:
                    total = total + term.cast(wide)
            loop.update(self._total, total)

    @property
    def factors(self) -> list[Record]:
        """Those that the loop must stack."""
        return [x for term in self._products for x in term.inputs if not self._scanned(x)]

    def _scanned(self, factor: Record) -> Record | None:
        """Its stack, if the loop reads it from one anyway."""
        x = factor
        while isinstance(x.op, Identity | Reshape):
            x = x.inputs[0]
        whole = self._loop.scanned.get(x)
        return whole and whole.reshape((whole.shape[0], *factor.shape))

    def result(self, totals: Iterator[Record], stacked: Mapping[Record, Record]) -> Record:
        """Given the last values of the loop's carries from its own on, and each factor's stack."""
        terms = [next(totals).cast(self._dtype)] if self._total else []
        for term in self._products:
            op, stacks = term.op, [self._scanned(x) or stacked[x] for x in term.inputs]
            assert isinstance(op, Contract)
            time, sizes = len(op.sizes), (*op.sizes, stacks[0].shape[0])
            labels = (time, *op.left_labels), (time, *op.right_labels), op.labels
            with watching.watcher.in_place_of(term):
                terms.append(apply(Contract, stacks, *labels, sizes, op.windows))
        return sum(terms[1:], terms[0])


def _terms(total: Record, depth: int = 0) -> list[Record]:
    op = total.op
    is_sum = isinstance(op, Binary) and op.op is Op.ADD and op.a.shape == op.b.shape
    return (
        [y for x in total.inputs for y in _terms(x, depth + 1)] if is_sum and depth < 8 else [total]
    )


def _is_thin_product(term: Record) -> bool:
    return isinstance(op := term.op, Contract) and sum(map(elements, op.inputs)) <= elements(op)


def _is_sparse(term: Record) -> bool:
    """Whether it adds some values into zeros."""
    if not (isinstance(term.op, Scatter) and term.op.combiner is Op.ADD):
        return False
    old = term.inputs[0]
    while isinstance(old.op, Expand | Reshape):
        old = old.inputs[0]
    return is_const(old.op, 0)
