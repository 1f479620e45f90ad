"""Tells a traced function's arguments from the tensors that it closes over.

While it runs, each argument has a StandIn for a cell, so that a capture can take whatever comes in
its place. A function's Python must run only once for each call, so the trace has to be right even
if the function reaches the same memory in another way too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable

from weftgrad.ir.graph.primitives import Detach, Identity
from weftgrad.ir.index import Shape
from weftgrad.lazy.autograd.backward import Backward
from weftgrad.lazy.record import Record, apply
from weftgrad.lazy.storage import Cell, Storage
from weftgrad.tensor.tensor import Tensor

# Whose value or `grad` a call uses: a cell, or the argument with this number.
Owner = Cell | int


class StandIn(Storage):
    """A proxy for an argument's cell. A write to either is seen by both."""

    __slots__ = (
        "_first",
        "_value",
        "_version",
        "original",
        "was_written_elsewhere",
        "written_through",
    )

    def __init__(self, tensor: Tensor, shape: Shape | None = None) -> None:
        """`shape` is the tensor's, with symbols for the sizes that vary."""
        self.original = original = tensor._cell
        self._first = apply(Detach, [original.value])  # Until `leave`, gradients end here.
        super().__init__(self._first.reshape(shape or self._first.shape), original.device)
        self.tensor, self.requires_grad, self.grad = (
            original.tensor,
            original.requires_grad,
            original.grad,
        )
        self.is_trained, self.is_shared = original.storage.is_trained, original.storage.is_shared
        self.was_written_elsewhere = False  # Whether the original was, under another name.
        self.written_through: list[Record] = []  # The values that its Storage has had from here.

    @property
    def version(self) -> int:
        return self.original.storage.version

    @version.setter
    def version(self, _: int) -> None:
        """Each write counts once, in the original."""

    @property
    def value(self) -> Record:
        if self._version != self.version:
            self.value = self.original.value.fitted(self._value.shape).new_variable()
            self.was_written_elsewhere = True
            self._value.owner = weakref.ref(self)
        return self._value

    @value.setter
    def value(self, value: Record) -> None:
        self._value, self._version = value, self.version

    @property
    def source(self) -> Record:
        """The argument's value at the call."""
        return self._first.inputs[0] if self._first.inputs else self._first

    def write(self, new: Record) -> None:
        super().write(new)
        value, self._version = self._value, -1  # Should the original refuse the write.
        for cell in (self.original, self.original.storage):  # A constant takes on a device.
            cell.device = cell.device or self.device
        self.original.write(value.fitted(self._first.shape))
        self.value = value
        self.written_through.append(self.original.storage.value)

    def leave(self) -> bool:
        """Gives the tensor its own cell again. False if the function has replaced it."""
        if self._first.inputs:
            self._first.op = Identity(self._first.placeholder)
        tensor = self.tensor() if self.tensor else None
        if tensor is None:
            self.original.tensor = None
        else:
            tensor._cell, self.tensor = self.original, None
        return tensor is not None


def traced_cell(tensor: Tensor, stand_ins: Iterable[StandIn]) -> Cell:
    """The cell that it had during the trace. An argument has its own again by now."""
    return next((x for x in stand_ins if x.original is tensor._cell), tensor._cell)


def leaks_gradient(
    reached: Collection[Owner],
    targets: Collection[Owner],
    cell_of: Callable[[Owner], Cell],
    value_of: Callable[[Owner], Record],
) -> bool:
    """Whether a gradient has to flow on from a call's input, to what that was made from.

    The call takes gradients for `targets`, and they pass through `reached`. A plan takes its inputs
    to be leaves, and so cannot do that.
    """
    for owner in reached:
        is_argument, value = isinstance(owner, int), value_of(owner)
        if not is_argument and not value.inputs and value.provenance is None:
            continue
        backward = Backward((value, value))
        behind = backward.latest | backward.cut_off
        others = [cell_of(other) for other in targets if other != owner]
        if not is_argument:  # A data set may well be made from another, which nobody trains.
            others = [c for c in others if c.requires_grad and c is not cell_of(owner).storage]
        elif owner in targets and any(c.requires_grad for c in behind):
            return True
        if any(cell in behind for cell in others):
            return True
    return False
