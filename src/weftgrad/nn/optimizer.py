"""The base of all optimisers: which tensors they train, their state, and an atomic step.

A step only assigns, so that it fuses with the backward pass and can be jitted. Python attributes
change only when a new piece of state is first needed.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from weftgrad.errors import GradientError, WeftgradError
from weftgrad.ir.dtype import DType, real_of, widened
from weftgrad.ir.graph.primitives import Detach
from weftgrad.lazy.history import start_training
from weftgrad.lazy.journal import Journal, undone_on
from weftgrad.lazy.record import apply
from weftgrad.lazy.storage import Cell, ViewCell
from weftgrad.nn.groups import ParameterGroup, options_of_groups
from weftgrad.runtime.device import LOCK
from weftgrad.runtime.interrupts import Uninterrupted, deferred_if_needed
from weftgrad.support.settings import OPTIM_DTYPE, TRAINING
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.promotion import to_dtype

_HALFWAY = 1 << 15  # Of the 16 bits that bfloat16 drops from float32.
_GOLDEN_STRIDE = 40503  # 2**16 over the golden ratio, whose multiples are spread most evenly.
_groups = weakref.WeakValueDictionary[tuple[int, ...], Any]()  # By the ids of their members.


class NotTrainingError(WeftgradError, RuntimeError):
    """A step was asked for outside training mode."""


def _unique(params: Iterable[Tensor]) -> list[Tensor]:
    given = [None] if isinstance(params, Tensor) else list(params)
    if not all(isinstance(t, Tensor) for t in given):
        raise TypeError(f"expected a list of tensors, as get_parameters gives, not {params!r:.60}")
    return list({t._cell: t for t in given if t is not None}.values())


def trainable(params: Iterable[Tensor]) -> list[Tensor]:
    """The float tensors that are not frozen.

    A tied weight, be it the same tensor or a view of another in the list, comes only once.
    """
    wanted = {t._cell: t for t in _unique(params) if _wants_training(t)}
    return [t for cell, t in wanted.items() if wanted.keys().isdisjoint(_viewed_by(cell))]


def _wants_training(tensor: Tensor) -> bool:
    return tensor.is_param and tensor.requires_grad is not False and tensor.dtype.is_inexact


def _viewed_by(cell: Cell) -> Iterator[Cell]:
    while isinstance(cell, ViewCell):
        yield (cell := cell.parent)


def check_not_negative(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number >= 0:
            raise ValueError(f"{name} must be 0 or more, not {number}")


class PerParameter(list[Any]):
    """A list of state with an entry for each of an optimiser's `params`, also as those change."""

    dtype: DType | None = None  # A new parameter gets zeros of this type, or else None.


class Optimizer:
    """A subclass defines `next_value`, and keeps its state in tensors from `new_state`.

    Tensors, unlike Python numbers, go on changing when the JIT replays a step, and are saved by
    `save_training`. Arithmetic is in float32, or in float64 if any parameter is. A narrower
    parameter has a float32 master weight, in which updates too small for its dtype add up.
    """

    lr: Tensor
    watches_plateau = False  # Some ReduceLROnPlateau sets its rate.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Given torch's list of parameter groups, it makes a group of optimisers of this class."""
        params = args[0] if args else kwargs.get("params")
        if not (isinstance(params, list | tuple) and params and isinstance(params[0], Mapping)):
            return super().__new__(cls)
        shared = {name: value for name, value in kwargs.items() if name != "params"}
        groups = options_of_groups(cls.__init__, params, *args[1:], **shared)
        return OptimizerGroup(*(cls(**options) for options in groups))

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        """`device` holds the state. tinygrad's `fused` is ignored: the compiler decides that."""
        given = _unique(params)
        check_not_negative(lr=lr)
        if not (floats := trainable(given) or [t for t in given if t.dtype.is_inexact]):
            raise ValueError("an optimiser needs at least one float tensor to train")
        self.params: list[Tensor] = []
        self.buffers = given
        self._is_trained = [False] * len(given)  # For each given tensor: is it in `params`?
        self.device = device or floats[0].device
        is_double = any(real_of(t.dtype) is dtypes.float64 for t in floats)
        self._dtype = dtypes.float64 if is_double else dtypes.float32
        self.lr = self.new_scalar(lr)
        self.master_weights = PerParameter()
        self.rounding_offset: Tensor | None = None  # See `accumulate`.
        self.schedules_made = 0
        self._sync_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        """`optimizer.lr = 0.1` writes into the tensor, which a jitted step reads on every call."""
        if name == "lr" and not isinstance(value, Tensor) and hasattr(self, "_dtype"):
            check_not_negative(lr=value)
            self.lr.assign(float(value))
        else:
            super().__setattr__(name, value)

    @property
    def param_groups(self) -> list[ParameterGroup]:
        """As in torch, the settings of each group by name: `param_groups[0]["lr"] = 0.1`."""
        return [ParameterGroup(member) for member in members_of(self)]

    def zero_grad(self) -> None:
        """Sets each gradient to None."""
        self._sync_parameters()
        for param in self.params:
            param.grad = None

    def step(self, *, skip_nonfinite: bool = False) -> Tensor | None:
        """Updates the parameters from their gradients. An exception leaves no partial step.

        With `skip_nonfinite`, an infinity or NaN in any gradient leaves the parameters and the
        state as they were. It then gives whether it stepped, as a tensor, so it can be jitted.
        """
        self._sync_parameters()
        with undone_on(Exception, *members_of(self)) as journal:
            stepped, tensors = (
                self._step_if_finite() if skip_nonfinite else (None, self.schedule_step())
            )
            journal.release()
            if tensors:
                Tensor.realize(*tensors)
        return stepped

    def _step_if_finite(self) -> tuple[Tensor, list[Tensor]]:
        """Each write of the step becomes a choice between the new value and the old."""
        device = members_of(self)[0].device
        flags = [grad.isfinite().all().to(device) for grad in self._gradients().values()]
        is_finite = functools.reduce(operator.and_, flags, Tensor(True, device))
        with deferred_if_needed(), LOCK, Uninterrupted():
            with Journal() as writes:
                tensors = self.schedule_step()
            for storage, old in writes.written.items():
                flag = is_finite.to(storage.device or device)._value
                storage.keeps_history_until = 0
                storage.write(apply(Detach, [flag.where(storage.value, old)]))
        return is_finite, [*tensors, is_finite]

    def schedule_step(self) -> list[Tensor]:
        """Assigns the new values, and gives the tensors to realize."""
        self._sync_parameters()
        grads = self._gradients()
        with deferred_if_needed(), LOCK, Uninterrupted(), undone_on(BaseException, self):
            self._count_step(grads)
            self.begin_step()
            rate = self._working(self.lr).reshape(())
            for i, grad in grads.items():
                new = self.next_value(i, self._value_of(i), self._working(grad), rate)
                if (master := self.master_weights[i]) is not None:
                    new = master.assign(new.cast(master.dtype))
                param = self.params[i]
                new = new.view_as_complex() if param.is_complex() else new
                param._cell.storage.keeps_history_until = 0  # Even if a replay made the gradient.
                param.assign(new.cast(param.dtype).to(param.device))
        own = [t for t in (*self.master_weights, self.rounding_offset) if t is not None]
        # A gradient that stayed lazy would hold on to the old weights, and force a copy of them.
        return [*self.params, *self.state_tensors(), *own, *self.buffers, *grads.values()]

    def _gradients(self) -> dict[int, Tensor]:
        """Of the parameters that are not frozen, by position. Raises if there can be no step."""
        if not TRAINING:
            raise NotTrainingError(
                "an optimiser only steps in training mode: use Context(TRAINING=1)"
            )
        grads, active = {}, set(map(id, trainable(self.params)))
        for i, param in enumerate(self.params):
            if id(param) not in active:
                continue
            if (grad := param.grad) is None:
                name = repr(param._key) if param._key else i
                raise GradientError(
                    f"parameter {name}, of shape {param.shape}, has no gradient: call backward() "
                    "on a loss that depends on it, or set its requires_grad to False"
                )
            grads[i] = grad
        return grads

    def _working(self, tensor: Tensor) -> Tensor:
        """As in torch, a complex number is two real ones."""
        tensor = tensor.view_as_real() if tensor.is_complex() else tensor
        dtype = dtypes.float64 if tensor.dtype is dtypes.float64 else self._dtype
        return tensor.detach().cast(dtype).to(self.device)

    def _value_of(self, i: int) -> Tensor:
        """The master weight, except in elements of the parameter that were written since."""
        param, master = self.params[i], self.master_weights[i]
        value = self._working(param)
        if master is None:
            return value
        return (self._working(master.cast(param.dtype)) == value).where(master.detach(), value)

    def _count_step(self, stepping: Collection[int]) -> None:
        """Runs first in each step, with the positions of the parameters that take part."""
        if (offset := self.rounding_offset) is not None:
            offset.assign((offset + _GOLDEN_STRIDE) & 0xFFFF)

    # ---- State that follows the parameters ----

    def _sync_parameters(self) -> None:
        """Adds unfrozen tensors to `params`, and gives narrow floats a float32 master weight."""
        new: list[Tensor] = []
        if unfrozen := [t for t in self.buffers if _wants_training(t)]:
            # A view does not take over from its frozen base, or it would go on training that.
            cells = {t._cell for t in (*self.params, *unfrozen)}
            new = [t for t in unfrozen if cells.isdisjoint(_viewed_by(t._cell))]
        if new := new + self.params[len(self.master_weights) :]:
            self._regroup({id(t): True for t in new})
            for param in new:
                param.requires_grad = True
        for i, param in enumerate(self.params):
            is_narrow = widened(dtype := param._value.dtype) is not dtype
            if is_narrow != (self.master_weights[i] is not None):
                self.master_weights[i] = self._new_master(param) if is_narrow else None

    def _regroup(self, is_trained: Mapping[int, bool]) -> None:
        """Moves tensors, by id, between `buffers` and `params`. Each list keeps the given order."""
        lists = iter(self.buffers), iter(self.params)
        given = [t for i in self._is_trained if (t := next(lists[i], None)) is not None]
        given += [*lists[True], *lists[False]]  # The program has appended these.
        old = {id(param): i for i, param in enumerate(self.params[: len(self.master_weights)])}
        flags = [is_trained.get(id(t), id(t) in old) for t in given]
        params = [t for t, flag in zip(given, flags, strict=True) if flag]
        if new := [param for param in params if id(param) not in old]:
            Tensor.realize(*new)
        states = [state for state in vars(self).values() if isinstance(state, PerParameter)]
        fresh = [iter(self._fresh_state(state, new)) for state in states]
        with Uninterrupted():
            for state, made in zip(states, fresh, strict=True):
                state[:] = [state[old[id(p)]] if id(p) in old else next(made) for p in params]
            self.params[:], self._is_trained = params, flags
            self.buffers[:] = [t for t, flag in zip(given, flags, strict=True) if not flag]
            for param in new:
                start_training(param._cell.storage)

    def _prepare_load(self, saved: Mapping[str, Any], prefix: str, names: Sequence[str]) -> None:
        """Creates or drops the state that is made on demand, to match what `saved` has.

        `names` are those of the parameters, in the keys of their state.
        """
        for i, name in enumerate(names):
            if f"{prefix}master_weights.{name}" not in saved:
                self.master_weights[i] = None
            elif self.master_weights[i] is None:
                self.master_weights[i] = self._new_master(self.params[i])
        if f"{prefix}rounding_offset" not in saved:
            self.rounding_offset = None
        elif self.rounding_offset is None:
            self.rounding_offset = self._new_offset()

    def _fresh_state(self, state: PerParameter, params: Sequence[Tensor]) -> Sequence[Any]:
        if state.dtype is None or not params:
            return [None] * len(params)
        options = {"dtype": state.dtype, "device": self.device}
        shapes = [(*p.shape, 2) if p.is_complex() else p.shape for p in params]
        zeros = [
            self._state_for(p, Tensor.zeros(x, **options))
            for p, x in zip(params, shapes, strict=True)
        ]
        Tensor.realize(*zeros)
        return zeros

    def _state_for(self, param: Tensor, state: Tensor) -> Tensor:
        if state.device == param.device and param.shard_axis is not None:
            state.shard_(param.device, param.shard_axis)
        return state.requires_grad_(False)

    def _new_master(self, param: Tensor) -> Tensor:
        return self._state_for(param, param.detach().float().to(self.device)).realize()

    def _new_offset(self) -> Tensor:
        return Tensor([_HALFWAY], self.device, dtypes.uint32)

    # ---- For subclasses ----

    def next_value(self, i: int, value: Tensor, grad: Tensor, rate: Tensor) -> Tensor:
        """What parameter `i` is to become. It may assign to the state."""
        raise NotImplementedError(f"{type(self).__name__} must define next_value")

    def begin_step(self) -> None:
        """Runs once in each step, before any `next_value`."""

    def state_tensors(self) -> list[Tensor]:
        """What a step assigns besides the parameters, to be computed along with them."""
        return []

    def new_scalar(self, value: float) -> Tensor:
        """A piece of state, of shape (1,)."""
        return Tensor([value], self.device, self._dtype, requires_grad=False)

    def new_state(self) -> list[Tensor]:
        """Zeros for each parameter, also for those unfrozen later if it is kept in an attribute.

        OPTIM_DTYPE can make them 16 bits wide. They are then bfloat16: float16 lacks the range.
        """
        state = PerParameter()
        state.dtype = self._dtype if OPTIM_DTYPE == "float32" else to_dtype(OPTIM_DTYPE.value)
        if state.dtype.itemsize == 2:
            state.dtype, self.rounding_offset = dtypes.bfloat16, self._new_offset()
        state += self._fresh_state(state, self.params)
        return state

    def accumulate(self, state: Tensor, decay: float, addend: Tensor) -> Tensor:
        """Assigns state * decay + addend, and gives that before it is rounded to the state.

        Rounding to the nearest bfloat16 would undo a decay of 0.999 on every step. So it is
        dithered, a deterministic form of stochastic rounding: the threshold moves from step to
        step, and on average nothing is lost.
        """
        total = state.cast(addend.dtype) * decay + addend
        if state.dtype is not dtypes.bfloat16:
            state.assign(total.cast(state.dtype))
            return state if state.dtype is total.dtype else total
        if self.rounding_offset is None:
            self.rounding_offset = self._new_offset()
        bits = total.float().bitcast(dtypes.uint32) + self.rounding_offset.reshape(())
        rounded = (bits & 0xFFFF0000).bitcast(dtypes.float32)
        state.assign(total.isnan().where(total, rounded).cast(state.dtype))
        return total


class OptimizerGroup(Optimizer):
    """Optimisers for different parameters, which step as one."""

    def __new__(cls, *optimizers: Any, **_: Any) -> Any:
        """Equal groups are one object, so a jitted step may be given a new one for each call."""
        group = object.__new__(cls)
        is_plain = cls is OptimizerGroup and optimizers
        return _groups.setdefault(tuple(map(id, optimizers)), group) if is_plain else group

    def __init__(self, *optimizers: Optimizer) -> None:
        if not optimizers or not all(isinstance(o, Optimizer) for o in optimizers):
            raise TypeError(f"a group takes optimisers as its arguments, not {optimizers!r:.60}")
        if "optimizers" not in vars(self):
            self.optimizers, self.params, self.buffers = optimizers, [], []
        self._sync_parameters()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lr":
            raise AttributeError("a group has no learning rate of its own: set group[i].lr")
        super().__setattr__(name, value)

    def __getitem__(self, i: int) -> Optimizer:
        return self.optimizers[i]

    def __len__(self) -> int:
        return len(self.optimizers)

    def _sync_parameters(self) -> None:
        for optimizer in self.optimizers:
            optimizer._sync_parameters()
        params = [param for o in self.optimizers for param in o.params]
        if len(set(map(id, params))) < len(params):
            raise ValueError("a parameter is in more than one optimiser of this group")
        buffers = [buffer for o in self.optimizers for buffer in o.buffers]
        for own, theirs in ((self.params, params), (self.buffers, buffers)):
            if list(map(id, own)) != list(map(id, theirs)):
                own[:] = theirs

    def zero_grad(self) -> None:
        self._sync_parameters()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def schedule_step(self) -> list[Tensor]:
        self._sync_parameters()
        self._gradients()  # So that an error counts the parameters as `params` does.
        with (
            deferred_if_needed(),
            LOCK,
            Uninterrupted(),
            undone_on(BaseException, *members_of(self)),
        ):
            return [tensor for o in self.optimizers for tensor in o.schedule_step()]


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimiser itself, or those in a group."""
    if isinstance(optimizer, OptimizerGroup):
        return [member for inner in optimizer.optimizers for member in members_of(inner)]
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimiser, not {optimizer!r:.60}")
    return [optimizer]
