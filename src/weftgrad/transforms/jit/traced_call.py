"""Takes a function and its arguments, and traces one call: nothing is computed until it ends."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from weftgrad.errors import JitError
from weftgrad.ir.node import postorder
from weftgrad.lazy.families import Families
from weftgrad.lazy.realize import compute_under_lock
from weftgrad.lazy.record import Record, Unavailable, next_serial
from weftgrad.lazy.sizes import SymInt, public
from weftgrad.lazy.snapshots import checksum
from weftgrad.lazy.storage import Cell
from weftgrad.lazy.tracing import Computations, SizeGuards, Trace, active_traces, current
from weftgrad.runtime.device import LOCK, Device
from weftgrad.runtime.interrupts import Interruptible, Uninterrupted
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.jit.arguments import Arguments
from weftgrad.transforms.jit.capture import Capture
from weftgrad.transforms.jit.dynamic import DynamicSizes
from weftgrad.transforms.jit.results import unrepeatable_part
from weftgrad.transforms.jit.stand_ins import Owner, StandIn, leaks_gradient, traced_cell
from weftgrad.transforms.jit.watch import Watch
from weftgrad.transforms.trees import leaves_of, map_results


class TracedCall:
    """One traced call. The constructor runs the function, and `capture` or `finish` ends it."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        watch: Watch | None,
        dynamic: DynamicSizes | None,
    ) -> None:
        self._arguments, self._watch = arguments, watch
        self.why_uncapturable: str | None = None  # What it did that no capture can do.
        self.waits_for_others, self._is_result_plain = False, True
        with Uninterrupted():
            # A tensor that requires a gradient is part of the key, and is used as it is.
            numbered = enumerate(arguments.tensors)
            current.guards = self.guards = SizeGuards()
            shapes = dynamic.symbolic_shapes() if dynamic else {}
            self._stand_ins = {
                i: StandIn(t, shapes.get(i)) for i, t in numbered if not t.requires_grad
            }
            self._standing = dict(self._stand_ins)
            for i, stand_in in self._standing.items():
                arguments.tensors[i]._cell = stand_in
            current.trace = self._trace = Trace(prepare_gradient=self._prepare_gradient)
            active_traces.append(self._trace)
            if watch:
                self._trace.checksums, watch.before_waiting = {}, self._let_others_compute
            try:
                with watch or nullcontext(), Interruptible(self._suspended):
                    self._returned = function(*arguments.args, **arguments.kwargs)
            except BaseException:
                self._abandon_capture("raises")
                raise
            finally:
                current.trace = current.guards = self._trace.prepare_gradient = None
                active_traces.remove(self._trace)
                if self.waits_for_others:
                    LOCK.acquire()
            self._leave_arguments()

        if any(checksum(x) != first for x, first in (self._trace.checksums or {}).items()):
            self._abandon_capture("raises")
            raise JitError(
                "memory that is shared by DLPack changed after a jitted function had used it, and "
                "before its kernels ran. Write to it outside the function, or use Tensor(array)."
            )
        now = Arguments(arguments.args, arguments.kwargs)
        self.changes_settings = now.key[0] != arguments.key[0]
        if now.key[1:] != arguments.key[1:] or [*map(id, now.tensors)] != [
            *map(id, arguments.tensors)
        ]:
            self._abandon_capture("changes its arguments, other than by assigning to them")
        elif self._is_aliased():
            self._abandon_capture("writes to a tensor that it also gets under another name")

    # ---- While it runs ----

    def _let_others_compute(self) -> None:
        """The function may wait for a thread that needs the lock, as a data loader's does."""
        if not self.waits_for_others:
            self.waits_for_others, self.why_uncapturable = True, "works with another thread"
            LOCK.release()

    @contextmanager
    def _suspended(self) -> Iterator[None]:
        """Suspends the trace for a signal handler, which must see what the plain function wrote."""
        trace, guards, scopes = current.trace, current.guards, current.scopes
        marks = next_serial() + 1, Computations.count
        with self._watch.paused() if self._watch else nullcontext():
            current.trace, current.guards, current.scopes = None, None, ()
            if holds_lock := not self.waits_for_others:
                LOCK.release()  # The handler may have a thread do the saving.
            try:
                yield
            finally:
                if holds_lock:
                    LOCK.acquire()
                current.trace, current.guards, current.scopes = trace, guards, scopes
                if (next_serial(), Computations.count) != marks:
                    self.why_uncapturable = "was interrupted by a signal handler that uses tensors"

    def _prepare_gradient(self, reached: Iterable[Cell], targets: Iterable[Cell]) -> bool:
        trace = self._trace
        numbers: dict[Cell, Owner] = {x: i for i, x in self._standing.items()}

        def owners(cells: Iterable[Cell]) -> set[Owner]:
            return {numbers.get(cell, cell) for cell in cells if cell.serial < trace.start}

        def cell_of(owner: Owner) -> Cell:
            return self._standing[owner].original if isinstance(owner, int) else owner

        def value_at_the_call(owner: Owner) -> Record:
            if isinstance(owner, int):
                return self._standing[owner].source
            return trace.written.get(owner.storage, owner.storage.value)

        if not leaks_gradient(owners(reached), owners(targets), cell_of, value_at_the_call):
            return False
        self._abandon_capture("takes a gradient through the expression behind one of its inputs")
        return True

    def _leave_arguments(self) -> None:
        standing, self._standing = self._standing, {}
        if [stand_in for stand_in in standing.values() if not stand_in.leave()]:
            self._abandon_capture("replaces an argument, instead of assigning to it")

    def _abandon_capture(self, reason: str) -> None:
        """Applies to the arguments what was done to their stand-ins, since no replay will."""
        self.why_uncapturable = self.why_uncapturable or reason
        stand_ins, self._stand_ins = self._stand_ins, {}
        self._leave_arguments()
        for stand_in in stand_ins.values():
            stand_in.original.requires_grad = stand_in.requires_grad
            if stand_in in self._trace.grads_set:
                stand_in.original.grad = stand_in.grad

    def _is_aliased(self) -> bool:
        """Whether it wrote to an argument's Storage under one name, and used it under another."""
        trace, stand_ins = self._trace, self._stand_ins.values()
        if any(x.value and x.was_written_elsewhere for x in stand_ins):
            return True
        if not (written := {value for x in stand_ins for value in x.written_through}):
            return False
        tensors = [*leaves_of(self._returned), *(cell.grad for cell in trace.grads_set)]
        roots = [traced_cell(t, stand_ins).value for t in tensors if isinstance(t, Tensor)]
        roots += [storage.value for storage in trace.written if storage.value not in written]
        roots += [trace.collective] if trace.collective else []
        used = postorder(roots, lambda x: x.inputs if x.serial > trace.start else ())
        return not written.isdisjoint(used)

    # ---- Ending it ----

    @property
    def tensors_made(self) -> int:
        return len(self._trace.made)

    def look_at_result(self, older: Container[int] = ()) -> None:
        """Call it before `capture`. `older` has the ids of objects that the call did not make."""
        if part := unrepeatable_part(self._returned, self._trace.start, older):
            self._is_result_plain, self.why_uncapturable = False, f"returns {part}"

    def has_made(self, tensor: Tensor) -> bool:
        return tensor._cell.serial > self._trace.start

    def capture(self, is_constant: Callable[[Cell], bool], families: Families) -> Capture:
        """Undoes what the call did to tensors. The capture's first replay does it again."""
        trace, returned, self._returned = self._trace, self._returned, None
        return Capture(
            trace,
            self._stand_ins,
            returned,
            self._arguments.bounds,
            self.guards,
            is_constant,
            families,
        )

    def kept(self) -> list[Tensor]:
        """The tensors that the call made and that are still held, but for unwanted gradients."""
        alive = [t for reference in self._trace.made if (t := reference()) is not None]
        cells = [*self._trace.grads_set, *(t._cell for t in alive)]
        unwanted = {id(cell.grad) for cell in cells if not cell.requires_grad}
        unwanted -= {id(t) for t in alive if t._value in self._trace.realized}
        return [t for t in alive if id(t) not in unwanted and type(t._value.op) is not Unavailable]

    def finish(self) -> Any:
        """Computes in one plan what it wrote, returned and kept, as the plain function would."""
        self._abandon_capture("is not captured")
        trace, roots = self._trace, {t._to_realize(): t.device for t in self.kept()}

        def result(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return public(item.expression) if type(item) is SymInt else item
            copy = item.reshape(item.shape).clone()  # Like a replay's, it is a tensor of its own.
            roots.setdefault(item._to_realize(), item.device)
            roots[copy._value] = copy.device
            return copy

        returned = map_results(result, self._returned) if self._is_result_plain else self._returned
        for storage in trace.written:
            if not isinstance(storage, StandIn):
                storage.set(storage.value)  # It is no longer provisional.
                roots[storage.value] = storage.device or Device.DEFAULT
        if trace.collective:  # Other processes count on it.
            roots[trace.collective] = trace.collective.op.device  # type: ignore[attr-defined]
        del self._trace, self._returned, trace  # They hold old values, whose memory may be reused.
        compute_under_lock(roots, realize=True)
        return returned
