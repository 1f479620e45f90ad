"""In-place writes as autograd sees them. Takes a cell and a value, and binds the right record.

A tracked write is an operation like any other: gradients flow into the value that was written. A
write is *untracked* if it is made under `no_grad` or through `detach`, or is a training step. Then
only the values change. The tensor stays the same variable: its gradient is the sum over its uses,
and flows on to whatever the tensor was first computed from (a straight-through estimator).

    h = x * 2
    h.assign(y)                  # Tracked: h's gradient flows to y.
    with no_grad(): h.assign(y)  # Untracked, in place of the line above: it flows to x.
"""

from __future__ import annotations

import weakref

from weftgrad.ir.graph.primitives import Detach
from weftgrad.lazy import history
from weftgrad.lazy.realize import compute
from weftgrad.lazy.record import Example, Record, apply, next_serial, straight_through
from weftgrad.lazy.storage import Cell, Storage, ViewCell, journals, updated
from weftgrad.lazy.tracing import current, has_values, refuse_in_body
from weftgrad.lazy.transfers import Place
from weftgrad.runtime.device import Device
from weftgrad.support.settings import NO_GRAD

_MOST_SEARCHED = 64  # Records that `_has_history` visits before it assumes that there is one.


def write(cell: Cell, new: Record) -> None:
    """Implements `assign`. `new` has the cell's shape and dtype."""
    storage, chain = cell.storage, cell.chain() if isinstance(cell, ViewCell) else []
    detached = [i for i, view in enumerate(chain) if type(view.op) is Detach]
    refuse_in_body("write to a tensor from outside", storage.serial)
    _remember_old_value(storage)
    if not new.dtype.is_inexact:
        cell.write(new)
    elif _is_training_step(cell, new):
        storage.write(apply(Detach, [updated(storage.value, chain, new)]))
    elif NO_GRAD.value:
        storage.write(untracked(storage, updated(storage.value, chain, new)))
    elif detached:
        # As in torch, the detached tensor gets a history, and its base does not.
        view = chain[detached[-1]]
        tracked = updated(view.value, chain[detached[-1] + 1 :], new)
        storage.write(untracked(storage, updated(storage.value, chain, new)))
        if not storage.requires_grad and _has_history(tracked, storage):
            view.remember(straight_through(tracked, view.value))
    else:
        old, start = storage.value, next_serial()
        # A leaf stays one variable: a weight that is masked between two uses gets both gradients.
        is_leaf = cell.requires_grad or (storage.version and not storage.variable_since)
        same_variable = not old.differentiated and (is_leaf or not _has_history(old, storage))
        storage.keeps_history_until = 0
        cell.write(new)
        if not same_variable:
            storage.variable_since = start
    if storage.exported is not None and _can_compute():  # The other library may read it now.
        compute({storage.value: storage.device or Device.DEFAULT}, realize=True)


def replacement(old: Cell, new: Record, device: Place | None) -> Storage:
    """Implements `replace`: a new Storage that holds `new`. Views stay with the old cell."""
    refuse_in_body("replace a tensor from outside", old.serial)
    value, same_device = old.value, (device or Device.DEFAULT) == (old.device or Device.DEFAULT)
    same_type = (
        same_device and value.placeholder is new.placeholder and not isinstance(device, tuple)
    )
    if same_type and type(old) is Storage and not old.is_shared:
        storage = _successor(old, value, device)
        _transfer_ownership(old, storage)
        write(storage, new)
        return storage
    if _is_training_step(old, new):
        new = apply(Detach, [new])
    elif NO_GRAD.value and same_device and new.dtype.is_inexact and _has_history(value, old):
        new = straight_through(value.cast(new.dtype), new)
    return _successor(old, new.new_variable(), device)


def _successor(old: Cell, value: Record, device: Place | None) -> Storage:
    storage = Storage(value, device)
    storage.requires_grad, storage.grad = old.requires_grad, old.grad
    storage.is_trained = old.storage.is_trained
    return storage


def _remember_old_value(storage: Storage) -> None:
    """Remembers the value that a write is about to replace, for `_transfer_ownership`."""
    if storage.value.differentiated or storage.earlier is None:
        storage.earlier = []
    elif storage.version % 64 == 0:
        storage.earlier = [value for value in storage.earlier if value() is not None]
    storage.earlier.append(weakref.ref(storage.value))


def _transfer_ownership(old: Storage, new: Storage) -> None:
    """Moves ownership of `old`'s earlier values to `new`, so their uses count in its gradient."""
    for reference in old.earlier or ():
        if (value := reference()) is not None:
            value.owner = weakref.ref(new)
    new.earlier, old.earlier = old.earlier, None
    new.dependents, old.dependents = old.dependents, None
    new.variable_since, new.open_since = old.variable_since, old.open_since
    new.version, new.keeps_history_until = old.version, old.keeps_history_until
    old.set(old.value.new_variable(), provisional=True)


def untracked(storage: Storage, new: Record) -> Record:
    """The values of `new`, with a gradient that flows where that of the Storage's value does."""
    if not storage.is_trained and _has_history(storage.value, storage):
        return straight_through(storage.value, new)
    return apply(Detach, [new])


def _is_training_step(cell: Cell, new: Record) -> bool:
    """Whether a write is a training step: to an optimiser's weight, or one that reads its `grad`.

    After `w -= lr * w.grad`, later gradients must stop at w, and not flow into the previous loss.
    """
    grads = [x.grad._value for x in {cell, cell.storage} if x.grad is not None]
    return cell.storage.is_trained or any(history.reads(new, grad) for grad in grads)


def _has_history(value: Record, own: Cell) -> bool:
    """Whether a gradient of `value` could reach any tensor but this one and its views."""
    stack = [value]
    for _ in range(_MOST_SEARCHED):
        if not stack:
            return False
        if not (record := stack.pop()).dtype.is_inexact:
            continue
        cell = record.cell()
        if cell is not None and own not in (cell, cell.storage) and cell.requires_grad is not False:
            return True
        if isinstance(record.op, Example) or (
            record.provenance and any(record.provenance.all_sources())
        ):
            return True
        if type(record.op) is not Detach:
            stack += record.inputs
    return True


def _can_compute() -> bool:
    """A traced call and an optimiser's step compute all their writes together, when they end."""
    return not (current.trace or journals.open) and has_values()
