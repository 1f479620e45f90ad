"""Turns one traced call into a plan, and replays that plan on new arguments.

To the plan, a call is a pure function. It takes the arguments, the older tensors that it read and
fresh random state. It gives the results, new values for the tensors that it wrote, and gradients.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from weftgrad.ir.graph.primitives import Detach
from weftgrad.ir.index import Bound, Index
from weftgrad.ir.node import substitute
from weftgrad.ir.plan import Placement
from weftgrad.lazy import history
from weftgrad.lazy.plans import BoundPlan, Request, find_plan
from weftgrad.lazy.random import Draws
from weftgrad.lazy.realize import buffers_of, compute, in_place, pending_graph, placement_of
from weftgrad.lazy.record import Record, Unavailable
from weftgrad.lazy.storage import Cell, Storage, ViewCell, publish_writes
from weftgrad.lazy.tracing import Trace
from weftgrad.lazy.transfers import Place, devices_of, place_of, wanted_devices
from weftgrad.runtime.buffer import DeviceBuffer
from weftgrad.runtime.checks import raise_failed_check, unread
from weftgrad.runtime.device import Device
from weftgrad.runtime.interrupts import Uninterrupted
from weftgrad.runtime.prepared import Prepared
from weftgrad.runtime.run import run, run_at_once
from weftgrad.tensor.arguments import value_of
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit.stand_ins import Owner, StandIn, leaks_gradient, traced_cell
from weftgrad.transforms.trees import map_results

_NOT_KEPT = (
    "this gradient was made inside a jitted function, which does not compute it unless the tensor "
    "has requires_grad=True or the function realizes its grad"
)


def _cell_of(owner: Owner, arguments: Sequence[Tensor]) -> Cell:
    return arguments[owner]._cell if isinstance(owner, int) else owner


class _Result:
    """Stands for a tensor among what the function returned."""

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


def _restore(outputs: Sequence[Record], rebound: dict[Bound, Bound], item: Any) -> Any:
    if type(item) is _Result:
        return item.tensor(outputs)
    return substitute(item, rebound) if isinstance(item, Index) else item


def _not_kept(like: Record) -> Tensor:
    return Tensor._of(Record(Unavailable(like.dtype, like.shape, _NOT_KEPT)), None)


def _grad_kind(grad: Tensor | None) -> Any:
    """What a capture may assume of a `grad` that it read."""
    if grad is None or isinstance(grad._value.op, Unavailable):
        return None if grad is None else Unavailable
    return grad._value.placeholder if isinstance(grad._cell, Storage) else grad._cell


def _gradients_set(
    trace: Trace, add_result: Callable[[Tensor], Any]
) -> list[tuple[Cell, _Result | Tensor | None]]:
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


class Capture:
    """A compiled plan, and how its inputs and outputs relate to tensors."""

    prepared: Prepared | None = None  # Its packed weights, if its plan has any.

    def __init__(
        self,
        trace: Trace,
        stand_ins: Mapping[int, StandIn],
        returned: Any,
        bounds: Sequence[Bound],
        is_constant: Callable[[Cell], bool],
    ) -> None:
        """Undoes the call's writes, for a replay to do them. `stand_ins` are by argument."""
        self.constant_inputs: set[Cell] = set()  # Weights, which its plan may pack ahead of time.
        self._places: list[Place | None] = []  # Of each output.
        self.bounds, self.assumed = list(bounds), list(dict.fromkeys(trace.assumed))
        self.outputs: list[Record] = []
        numbers: dict[Cell, Owner] = {cell: i for i, cell in stand_ins.items()}
        self.flags = [
            (i, x.requires_grad)
            for i, x in stand_ins.items()
            if x.requires_grad is not x.original.requires_grad
        ]
        self.targets = [numbers.get(cell, cell) for cell in trace.targets]
        self.reached = [numbers.get(cell, cell) for cell in trace.reached]
        behind = {x.original.storage for x in stand_ins.values() if x.written_through}
        new_values = {storage: storage.value for storage in trace.written if storage not in behind}
        add = partial(self._add_result, trace, stand_ins.values())
        self.returned = map_results(add, returned)
        self.grads_set = [(numbers.get(c, c), grad) for c, grad in _gradients_set(trace, add)]
        with Uninterrupted():
            for storage in (*behind, *new_values):  # A stand-in last, so that it is not overtaken.
                storage.set(trace.written[storage], provisional=True)
            for cell, grad in trace.grads_set.items():
                cell.grad = grad
        self.grads_read = [(numbers.get(c, c), _grad_kind(g)) for c, g in trace.grads_read.items()]
        if trace.collective:  # Other processes count on it, and on those before it.
            self.outputs.append(trace.collective)
            self._places.append(trace.collective.op.device)  # type: ignore[attr-defined]
        first_write = len(self.outputs)
        self.outputs += new_values.values()
        self._places += [storage.device for storage in new_values]

        order, storages, self.constants, self.drawn = self._find_inputs(trace)
        # The cells that are read: arguments, then gradients, whose tensors may change, then others.
        used = dict.fromkeys([*storages, *new_values])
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
        self._written_arguments = [w for w in self.writes if w[1] < len(self.arguments)]
        self._has_effects = bool(self.writes or self.flags or self.grads_set or trace.collective)
        self.draws: Draws | None = trace.draws

        self.launch = self._find_plan(order, cells, is_constant) if self.outputs else None
        self.placeholders = [record.placeholder for record in self.outputs]
        self.depends, self.sources = self._differentiable(order, cells)
        self.outputs.clear()

    def _find_plan(
        self, order: Sequence[Record], cells: Sequence[Cell], is_constant: Callable[[Cell], bool]
    ) -> BoundPlan:
        named = (place for place in (*self._places, *(cell.device for cell in cells)) if place)
        usual = next(named, None) or Device.DEFAULT  # For a constant, which has no device.
        places = [place or usual for place in self._places]
        wanted = wanted_devices(order, dict(zip(self.outputs, places, strict=True)))

        def place_for(record: Record) -> Place:
            own = getattr(record.cell(), "device", None)
            return own or (place_of(Placement(wanted[record])) if record in wanted else usual)

        compute({record: place_for(record) for record in self.constants}, realize=False)
        leaves = [*(cell.value for cell in cells), *self.constants, *self.drawn]
        self.placements = [
            leaf.buffer.placement
            if leaf.buffer and i >= len(cells)
            else placement_of(leaf, place_for(leaf))
            for i, leaf in enumerate(leaves)
        ]
        for devices in {*map(devices_of, places), *(p.devices for p in self.placements)}:
            Device.open(devices)
        written, first = {position for _, position in self.writes}, len(cells) - len(self.others)
        constant_inputs = tuple(
            i for i, cell in enumerate(self.others, first) if i not in written and is_constant(cell)
        )
        self.constant_inputs = {cells[i] for i in constant_inputs}
        return find_plan(
            Request(
                order, leaves, self.outputs, places, self.placements, self.writes, constant_inputs
            )
        )

    def _add_result(self, trace: Trace, stand_ins: Iterable[StandIn], item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        cell = traced_cell(item, stand_ins)
        self.outputs.append(cell.value_in(trace) if isinstance(cell, ViewCell) else cell.value)
        self._places.append(cell.device)
        has_grad = cell.grad is not None and cell.serial > trace.start
        grad = _not_kept(cell.value) if has_grad else None
        return _Result(len(self.outputs) - 1, cell.device, item._weak, grad)

    def _find_inputs(
        self, trace: Trace
    ) -> tuple[list[Record], list[Storage], list[Record], list[Record]]:
        """The records to compute, and where their leaves come from: Storages, constants, draws."""

        def is_leaf(record: Record) -> bool:
            if record.buffer is not None and record.serial > trace.start:
                return True
            cell = record.cell()
            # An older view is followed to its Storage, which may hold other values next time.
            is_view = isinstance(cell, ViewCell) and record.inputs
            return (
                record.serial < trace.start
                and not is_view
                and bool(record.inputs or cell or record.buffer)
            )

        order, leaves = pending_graph(self.outputs, is_leaf)
        storages, constants, drawn = [], [], []
        for leaf in leaves:
            cell = leaf.cell()
            if trace.draws and leaf in trace.draws.places:
                drawn.append(leaf)
            elif isinstance(cell, Storage) and cell.serial < trace.start and cell.holds(leaf):
                storages.append(cell)
            else:
                constants.append(leaf)
        return order, storages, constants, drawn

    def _differentiable(
        self, order: Sequence[Record], cells: Sequence[Cell]
    ) -> tuple[list[int], list[int]]:
        """The outputs that a gradient could flow back from, and the inputs that it would reach."""
        written = {position for _, position in self.writes}
        reach = {
            cell.value: 1 << i
            for i, cell in enumerate(cells)
            if i not in written and cell.value.dtype.is_float and cell.requires_grad is not False
        }
        # A weight's new value is a source too, as for a moving average that is not detached.
        weights = {self.outputs[o]: 1 << i for o, i in self.writes if cells[i].requires_grad}
        reach |= weights
        for record in order:
            if record.dtype.is_float and not isinstance(record.op, Detach):
                for x in record.inputs:
                    reach[record] = reach.get(record, 0) | reach.get(x, 0)
        outputs = [i for i, x in enumerate(self.outputs) if reach.get(x, 0) != weights.get(x, 0)]
        return outputs, [
            i for i in range(len(cells)) if any(reach[self.outputs[o]] >> i & 1 for o in outputs)
        ]

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for two traces that do the same thing. Only valid before the first replay."""

        def contents(record: Record) -> bytes:
            assert record.buffer is not None
            total = hashlib.sha256()
            for part in record.buffer.parts:
                part.read_into(memoryview(data := bytearray(part.nbytes)))
                total.update(data)
            return total.digest()

        launch = self.launch
        values = [contents(record) for record in self.constants]
        bound = launch and [self.bounds.index(b) if b in self.bounds else b for b in launch.bound]
        plan = launch and (launch.meaning, bound)
        returned = repr(
            map_results(lambda x: "index" if isinstance(x, Index) else x, self.returned)
        )
        return plan, self.arguments, self.grad_owners, self.others, self.writes, values, returned

    def assume_value(self, bound: Bound) -> None:
        """Makes it apply only while this argument has the value that it has now."""
        self.assumed += [bound - bound.value, bound.value - bound]

    # ---- Replaying ----

    def applies(self, arguments: Sequence[Tensor], bounds: Sequence[Bound]) -> bool:
        for owner, kind in self.grads_read:
            if _grad_kind(_cell_of(owner, arguments).grad) is not kind:
                return False
        if not self.assumed:
            return True
        rebound = dict(zip(self.bounds, bounds, strict=True))
        return all(value_of(substitute(gap, rebound)) >= 0 for gap in self.assumed)

    def cells(self, arguments: Sequence[Tensor]) -> list[Cell]:
        cells = [arguments[i]._cell for i in self.arguments]
        for owner in self.grad_owners:
            cells.append(_cell_of(owner, arguments).grad._cell)
        return cells + self.others

    def fits(self, arguments: Sequence[Tensor], cells: Sequence[Cell]) -> bool:
        """Whether its inputs are separate leaves, as its plan takes them to be."""
        if self.writes:
            storages = [cell.storage for cell in cells]
            if len(set(storages)) < len(storages) and any(
                storages.count(storages[position]) > 1 for _, position in self.writes
            ):
                return False
        if not self.reached:
            return True

        def value_of_owner(owner: Owner) -> Record:
            return arguments[owner]._value if isinstance(owner, int) else owner.storage.value

        cell_of = partial(_cell_of, arguments=arguments)
        return not leaks_gradient(self.reached, self.targets, cell_of, value_of_owner)

    def replay(
        self,
        arguments: Sequence[Tensor],
        bounds: Sequence[Bound],
        cells: Sequence[Cell] | None = None,
    ) -> Any:
        cells = self.cells(arguments) if cells is None else cells
        rebound = dict(zip(self.bounds, bounds, strict=True)) if bounds else {}
        outputs = [
            Record(substitute(placeholder, rebound) if placeholder.free else placeholder)
            for placeholder in self.placeholders
        ]
        regions: list[DeviceBuffer] = []
        values: tuple[int, ...] = ()
        if launch := self.launch:  # This may take long or fail, and changes no tensor.
            regions = self._inputs(cells)
            regions += (self.draws.next(self.drawn) if self.draws else []) + launch.scalars
            if self.prepared:
                regions += self.prepared.made_from(regions)
            regions += launch.executable.allocate()
            if launch.bound:
                values = tuple([rebound.get(b, b).value for b in launch.bound])
        elif self.draws:
            self.draws.next([])

        if self._has_effects:
            with Uninterrupted():
                self._apply_effects(arguments, cells, outputs)
                if launch:
                    run(launch.executable, regions, values, outputs, launch.checks)
                publish_writes()
        elif launch:  # An interrupted call then leaves nothing behind.
            if self.depends:
                self._note_history(cells, outputs, ())
            is_simple = len(launch.executable.parts) == 1 and not launch.executable.is_sharded
            start = run_at_once if is_simple else run
            start(launch.executable, regions, values, outputs, launch.checks)
        if unread:
            raise_failed_check()
        if type(self.returned) is _Result:
            return self.returned.tensor(outputs)
        return map_results(partial(_restore, outputs, rebound), self.returned, fresh=True)

    def _apply_effects(
        self, arguments: Sequence[Tensor], cells: Sequence[Cell], outputs: Sequence[Record]
    ) -> None:
        behind = [x for _, i in self._written_arguments for x in history.sources_of(cells[i].value)]
        for output, position in self.writes:
            cell = cells[position]
            if isinstance(cell, Storage):
                cell.set(outputs[output])
            else:
                cell.write(outputs[output])
        if self.depends or behind:
            self._note_history(cells, outputs, behind)
        for i, requires_grad in self.flags:
            arguments[i].requires_grad = requires_grad
        for owner, grad in self.grads_set:
            _cell_of(owner, arguments).grad = (
                grad.tensor(outputs) if type(grad) is _Result else grad
            )

    def _note_history(
        self, cells: Sequence[Cell], outputs: Sequence[Record], behind: Sequence[Any]
    ) -> None:
        """`behind` is what written arguments were computed from: they are no leaves afterwards."""
        provenance = history.Provenance.after([cells[i].value for i in self.sources], behind)
        for i in self.depends:
            outputs[i].provenance = provenance
        if behind:
            for i in (*range(self.writes[0][0]), *(o for o, _ in self._written_arguments)):
                outputs[i].provenance = provenance if outputs[i].dtype.is_float else None

    def _inputs(self, cells: Sequence[Cell]) -> list[DeviceBuffer]:
        records = [cell.value for cell in cells] + self.constants
        for record in records:
            if record.buffer is None:
                pairs = zip(records, self.placements, strict=False)
                compute({x: place_of(placement) for x, placement in pairs}, realize=False)
                break
        if Device.several_are_open:  # A constant, or a tensor that was lazy, may lie otherwise.
            records = list(map(in_place, records, self.placements))
        return buffers_of(records)
