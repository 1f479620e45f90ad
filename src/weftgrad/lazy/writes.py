"""How a write looks to autograd.

An ordinary write is an operation like any other: gradients flow into what was written. A write is
*unseen* if it is made under `no_grad` or through `detach`, or if it is a training step. Then only
the values change. The tensor stays the same variable, whose gradient is the sum over its uses, and
that goes on to whatever the tensor was computed from.
"""

from __future__ import annotations

import weakref

from weftgrad.ir.graph.primitives import Detach
from weftgrad.lazy import history
from weftgrad.lazy.realize import compute
from weftgrad.lazy.record import Example, Record, apply, next_serial, straight_through
from weftgrad.lazy.storage import Cell, Storage, ViewCell, journals, updated
from weftgrad.lazy.tracing import current
from weftgrad.lazy.transfers import Place
from weftgrad.runtime.device import Device
from weftgrad.support.settings import NO_GRAD

_MOST_SEARCHED = 64  # Records. A longer expression is taken to have a history.


def write(cell: Cell, new: Record) -> None:
    storage, chain = cell.storage, cell.chain() if isinstance(cell, ViewCell) else []
    detached = [i for i, view in enumerate(chain) if type(view.op) is Detach]
    _note_value(storage)
    if not new.dtype.is_float:
        cell.write(new)
    elif _is_step(cell, new):
        storage.write(apply(Detach, [updated(storage.value, chain, new)]))
    elif NO_GRAD.value:
        storage.write(unseen(storage, updated(storage.value, chain, new)))
    elif detached:
        # As in torch, the detached tensor gets a history, and its base does not.
        view = chain[detached[-1]]
        seen = updated(view.value, chain[detached[-1] + 1 :], new)
        storage.write(unseen(storage, updated(storage.value, chain, new)))
        if not storage.requires_grad and _has_history(seen, storage):
            view.remember(straight_through(seen, view.value))
    else:
        old, start = storage.value, next_serial()
        # A weight that is masked between two uses is still that weight.
        is_leaf = cell.requires_grad or (storage.version and not storage.variable_since)
        is_same = not old.differentiated and (is_leaf or not _has_history(old, storage))
        storage.keeps_history_until = 0
        cell.write(new)
        if not is_same:
            storage.variable_since = start
    if storage.home is not None and _can_compute():  # The other library may look at any time.
        compute({storage.value: storage.device or Device.DEFAULT}, realize=True)


def replacement(old: Cell, new: Record, device: Place | None) -> Storage:
    """A Storage with the value `new`, to take this cell's place. Its views stay with the cell."""
    value, is_near = old.value, (device or Device.DEFAULT) == (old.device or Device.DEFAULT)
    is_like = is_near and value.placeholder is new.placeholder and not isinstance(device, tuple)
    if is_like and type(old) is Storage and not old.is_shared:
        storage = _successor(old, value, device)
        _hand_over(old, storage)
        write(storage, new)
        return storage
    if _is_step(old, new):
        new = apply(Detach, [new])
    elif NO_GRAD.value and is_near and new.dtype.is_float and _has_history(value, old):
        new = straight_through(value.cast(new.dtype), new)
    return _successor(old, new.new_variable(), device)


def _successor(old: Cell, value: Record, device: Place | None) -> Storage:
    storage = Storage(value, device)
    storage.requires_grad, storage.grad = old.requires_grad, old.grad
    storage.is_trained = old.storage.is_trained
    return storage


def _note_value(storage: Storage) -> None:
    """Before a write, for `_hand_over`."""
    if storage.value.differentiated or storage.earlier is None:
        storage.earlier = []
    elif storage.version % 64 == 0:
        storage.earlier = [value for value in storage.earlier if value() is not None]
    storage.earlier.append(weakref.ref(storage.value))


def _hand_over(old: Storage, new: Storage) -> None:
    """Makes the uses of one Storage's values count towards the gradient of another."""
    for reference in old.earlier or ():
        if (value := reference()) is not None:
            value.owner = weakref.ref(new)
    new.earlier, new.dependents, old.earlier, old.dependents = (
        old.earlier,
        old.dependents,
        None,
        None,
    )
    new.variable_since, new.open_since = old.variable_since, old.open_since
    new.version, new.keeps_history_until = old.version, old.keeps_history_until
    old.set(old.value.new_variable(), provisional=True)


def unseen(storage: Storage, new: Record) -> Record:
    """`new`, with the gradient going where that of the Storage's present value would."""
    if not storage.is_trained and _has_history(storage.value, storage):
        return straight_through(storage.value, new)
    return apply(Detach, [new])


def _is_step(cell: Cell, new: Record) -> bool:
    """After `w -= lr * w.grad`, later gradients must stop at w, and not enter the last loss."""
    grads = [x.grad._value for x in {cell, cell.storage} if x.grad is not None]
    return cell.storage.is_trained or any(history.reads(new, grad) for grad in grads)


def _has_history(value: Record, own: Cell) -> bool:
    """Whether a gradient of `value` could reach any tensor but this one and its views."""
    stack = [value]
    for _ in range(_MOST_SEARCHED):
        if not stack:
            return False
        if not (record := stack.pop()).dtype.is_float:
            continue
        cell = record.cell()
        if cell is not None and own not in (cell, cell.storage) and cell.requires_grad is not False:
            return True
        if isinstance(record.op, Example) or (
            record.provenance and any(record.provenance.everything())
        ):
            return True
        if type(record.op) is not Detach:
            stack += record.inputs
    return True


def _can_compute() -> bool:
    """A traced call and an optimiser's step compute all their writes together, when they end."""
    is_batched = any(scope.examples is not None for scope in current.scopes)
    return not (current.trace or journals.open or is_batched)
