"""Takes one traced call, and gives the mapping between its tensors and a compiled function.

To that function, a call is pure. It takes the arguments, the older tensors that the call read and
fresh random state. It gives the results, new values for the tensors that it wrote, and gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from weftgrad.ir.index import Bound, Size
from weftgrad.ir.node import substitute
from weftgrad.lazy import history
from weftgrad.lazy.compiled_trace import CompiledTrace, Rebound, TracedGraph
from weftgrad.lazy.families import Families
from weftgrad.lazy.realize import run_into
from weftgrad.lazy.record import Record, Unavailable
from weftgrad.lazy.sizes import SymInt, public
from weftgrad.lazy.storage import Cell, Storage, ViewCell, publish_writes
from weftgrad.lazy.tracing import SizeGuards, Trace
from weftgrad.lazy.transfers import Place
from weftgrad.runtime.checks import raise_failed_check, unread
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.interrupts import Uninterrupted
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit.stand_ins import Owner, StandIn, leaks_gradient, traced_cell
from weftgrad.transforms.trees import map_results

Output = tuple[Record, Place | None]

_NOT_KEPT = (
    "this gradient was made inside a jitted function, which does not compute it unless the tensor "
    "has requires_grad=True or the function realizes its grad"
)


def _cell_of(owner: Owner, arguments: Sequence[Tensor]) -> Cell:
    return arguments[owner]._cell if isinstance(owner, int) else owner


class _ReturnedTensor:
    """Stands for a tensor that the function returned, or set as a `grad`: one of the outputs."""

    def __init__(
        self, output: int, device: Place | None, is_weak: bool, grad: Tensor | None
    ) -> None:
        self.output, self.device, self.is_weak, self.grad = output, device, is_weak, grad

    def __repr__(self) -> str:
        return f"<output {self.output} on {self.device}, weak={self.is_weak}>"

    def tensor(self, outputs: Sequence[Record]) -> Tensor:
        cell = Storage(outputs[self.output], self.device)
        tensor, cell.grad = Tensor.__new__(Tensor)._attach(cell), self.grad
        if self.is_weak:
            tensor._weak = True
        return tensor


def _restore(outputs: Sequence[Record], rebound: Rebound, item: Any) -> Any:
    if type(item) is _ReturnedTensor:
        return item.tensor(outputs)
    return public(substitute(item.expression, rebound)) if type(item) is SymInt else item


def _not_kept(like: Record) -> Tensor:
    return Tensor._of(Record(Unavailable(like.dtype, like.shape, _NOT_KEPT)), None)


def _grad_kind(grad: Tensor | None) -> Any:
    """What a capture may assume of a `grad` that it read."""
    if grad is None or isinstance(grad._value.op, Unavailable):
        return None if grad is None else Unavailable
    return grad._value.placeholder if isinstance(grad._cell, Storage) else grad._cell


def _gradients_set(
    trace: Trace, add_result: Callable[[Tensor], Any]
) -> list[tuple[Cell, _ReturnedTensor | Tensor | None]]:
    """What each `grad` is to be after a call. One that nobody asked for is not computed."""
    any_tracked = any(cell.requires_grad for cell in trace.grads_set)
    grads = []
    for cell in trace.grads_set:
        grad = cell.grad
        if _grad_kind(grad) not in (None, Unavailable):
            if cell.requires_grad or not any_tracked or grad._value in trace.realized:
                grad = add_result(grad)
            else:
                grad = _not_kept(grad._value)
        grads.append((cell, grad))
    return grads


def _add_result(
    outputs: list[Output], trace: Trace, stand_ins: Iterable[StandIn], item: Any
) -> Any:
    """Makes a tensor the next output, and gives what stands for it. Anything else stays."""
    if not isinstance(item, Tensor):
        return item
    cell = traced_cell(item, stand_ins)
    value = cell.value_in(trace) if isinstance(cell, ViewCell) else cell.value
    outputs.append((value, cell.device))
    has_grad = cell.grad is not None and cell.serial > trace.start
    grad = _not_kept(cell.value) if has_grad else None
    return _ReturnedTensor(len(outputs) - 1, cell.device, item._weak, grad)


class Capture:
    """One traced call, ready to be replayed: a thin layer between tensors and a CompiledTrace.

    It knows which arguments, gradients and closed-over tensors are the function's inputs, and which
    of its outputs are returned, assigned to a tensor, or set as a `grad`. It compiles and runs
    nothing itself, and whether Python's state still allows a replay is the Guard's concern.
    """

    def __init__(
        self,
        trace: Trace,
        stand_ins: Mapping[int, StandIn],
        returned: Any,
        bounds: Sequence[Bound],
        guards: SizeGuards,
        is_constant: Callable[[Cell], bool],
        families: Families,
    ) -> None:
        """Undoes the call's writes, for a replay to do them. `stand_ins` are by argument."""
        self.symbols = [*bounds, *guards.symbols]  # The arguments' Variables, and sizes that vary.
        numbers: dict[Cell, Owner] = {cell: i for i, cell in stand_ins.items()}
        self.flags = [
            (i, x.requires_grad)
            for i, x in stand_ins.items()
            if x.requires_grad is not x.original.requires_grad
        ]
        self.targets = [numbers.get(cell, cell) for cell in trace.targets]
        self.reached = [numbers.get(cell, cell) for cell in trace.reached]

        # The outputs: results, gradients, the last collective, then new values of written tensors.
        outputs: list[Output] = []
        behind = {x.original.storage for x in stand_ins.values() if x.written_through}
        new_values = {storage: storage.value for storage in trace.written if storage not in behind}
        add = partial(_add_result, outputs, trace, stand_ins.values())
        self.returned = map_results(add, returned)
        self.grads_set = [(numbers.get(c, c), grad) for c, grad in _gradients_set(trace, add)]
        with Uninterrupted():
            for storage in (
                *behind,
                *new_values,
            ):  # A stand-in last, so that it follows the others.
                storage.set(trace.written[storage], provisional=True)
            for cell, grad in trace.grads_set.items():
                cell.grad = grad
        self.grads_read = [(numbers.get(c, c), _grad_kind(g)) for c, g in trace.grads_read.items()]
        if trace.collective:  # Other processes count on it, and on those before it.
            outputs.append((trace.collective, trace.collective.op.device))  # type: ignore[attr-defined]
        first_write = len(outputs)
        outputs += [(value, storage.device) for storage, value in new_values.items()]
        graph = TracedGraph(trace, [record for record, _ in outputs])

        # The inputs: arguments, then gradients, whose tensors may change, then other tensors.
        used = dict.fromkeys([*graph.storages, *new_values])
        grads = {
            g._cell: numbers.get(cell, cell)
            for cell, g in trace.grads_read.items()
            if g is not None and g._cell in used
        }
        self.arguments = [i for i, cell in stand_ins.items() if cell in used]
        self.grad_owners = list(grads.values())
        self.others: list[Cell] = [s for s in used if s not in grads and s not in numbers]
        cells: list[Cell] = [*(stand_ins[i] for i in self.arguments), *grads, *self.others]
        position = {cell: i for i, cell in enumerate(cells)}
        self.writes = tuple(
            (output, position[s]) for output, s in enumerate(new_values, first_write)
        )
        self._other_storages = set(self.others)
        self._written_arguments = [w for w in self.writes if w[1] < len(self.arguments)]
        self._has_effects = bool(self.writes or self.flags or self.grads_set or trace.collective)

        self.weights = {x for x in self.others if x not in new_values and is_constant(x)}

        def may_pack(cell: Cell) -> bool:
            return cell in self.weights if cell in position else is_constant(cell)

        places = [place for _, place in outputs]
        with self.keeping_gradients():
            self.compiled = CompiledTrace(
                graph, cells, places, self.writes, may_pack, families, guards
            )

    def keeping_gradients(self) -> AbstractContextManager[object]:
        """Keeps other threads out of a compile, if they could change a `grad` that this adds to."""
        made = {owner for owner, grad in self.grads_set if type(grad) is _ReturnedTensor}
        adds = any(x in made or kind not in (None, Unavailable) for x, kind in self.grads_read)
        return LOCK if adds else nullcontext()

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for two traces that do the same thing. Only valid before the first replay."""
        returned = map_results(lambda x: "index" if type(x) is SymInt else x, self.returned)
        inputs = self.arguments, self.grad_owners, self.others
        return self.compiled.fingerprint(self.symbols), inputs, self.writes, repr(returned)

    def assume_value(self, bound: Bound) -> None:
        """Specialises it to the value that this Variable has now."""
        self.compiled.gaps += [bound - bound.value, bound.value - bound]

    # ---- Replaying ----

    def applies(self, arguments: Sequence[Tensor], sizes: Sequence[Size]) -> bool:
        """Whether the gradients that the trace read, and the branches it took, are the same.

        `sizes` has this call's for each of `symbols`.
        """
        for owner, kind in self.grads_read:
            if _grad_kind(_cell_of(owner, arguments).grad) is not kind:
                return False
        return not sizes or self.compiled.holds_for(dict(zip(self.symbols, sizes, strict=True)))

    def cells(self, arguments: Sequence[Tensor]) -> list[Cell]:
        """The compiled function's inputs in a call with these arguments."""
        cells = []
        for i in self.arguments:
            cells.append(arguments[i]._cell)
        for owner in self.grad_owners:
            cells.append(_cell_of(owner, arguments).grad._cell)
        return cells + self.others

    def fits(self, arguments: Sequence[Tensor], cells: Sequence[Cell]) -> bool:
        """Whether its inputs are separate leaves, as the compiled function takes them to be."""
        if self.writes and self._writes_an_alias(cells):
            return False
        return not (self.reached and self._leaks_gradient(arguments))

    def _writes_an_alias(self, cells: Sequence[Cell]) -> bool:
        # `others` are distinct Storages, so it takes an argument or a gradient to alias anything.
        passed = [cell.storage for cell in cells[: len(cells) - len(self.others)]]
        if len(set(passed)) == len(passed) and self._other_storages.isdisjoint(passed):
            return False
        storages = [*passed, *self.others]
        return any(storages.count(storages[position]) > 1 for _, position in self.writes)

    def _leaks_gradient(self, arguments: Sequence[Tensor]) -> bool:
        def value_of_owner(owner: Owner) -> Record:
            return arguments[owner]._value if isinstance(owner, int) else owner.storage.value

        cell_of = partial(_cell_of, arguments=arguments)
        return leaks_gradient(self.reached, self.targets, cell_of, value_of_owner)

    def replay(
        self, arguments: Sequence[Tensor], sizes: Sequence[Size], cells: Sequence[Cell]
    ) -> Any:
        """Gives what the function would return. `cells` are those of these arguments."""
        rebound = dict(zip(self.symbols, sizes, strict=True)) if sizes else {}
        if self._has_effects:
            outputs, run = self.compiled.bind(cells, rebound)
            with Uninterrupted():
                self._apply_effects(arguments, cells, outputs)
                if run:
                    run_into(outputs, run)
                publish_writes()
        else:
            outputs = self.compiled.call(cells, rebound)
        if unread:
            raise_failed_check()
        if type(self.returned) is _ReturnedTensor:
            return self.returned.tensor(outputs)
        return map_results(partial(_restore, outputs, rebound), self.returned, fresh=True)

    def _apply_effects(
        self, arguments: Sequence[Tensor], cells: Sequence[Cell], outputs: Sequence[Record]
    ) -> None:
        """Makes the call's writes, before the run, so that the old buffers can be donated."""
        # What written arguments were computed from. They are no leaves afterwards.
        behind = []
        for _, position in self._written_arguments:
            behind += history.sources_of(cells[position].value)
        for output, position in self.writes:
            cell = cells[position]
            if isinstance(cell, Storage):
                cell.set(outputs[output])
            else:
                cell.write(outputs[output])
        provenance = self.compiled.note_history(cells, outputs, behind)
        if behind:
            for i in (*range(self.writes[0][0]), *(o for o, _ in self._written_arguments)):
                outputs[i].provenance = provenance if outputs[i].dtype.is_inexact else None
        for i, requires_grad in self.flags:
            arguments[i].requires_grad = requires_grad
        for owner, grad in self.grads_set:
            _cell_of(owner, arguments).grad = (
                grad.tensor(outputs) if type(grad) is _ReturnedTensor else grad
            )
