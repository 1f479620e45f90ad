"""Training checkpoints: all the state that another process needs to resume a run exactly.

The names in the file are a stable format: see "Resuming a run" in docs/training.md. To change one,
raise VERSION, and go on reading the older versions.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weftgrad.formats.input import InputFile, Source
from weftgrad.formats.safetensors import METADATA, read_header, read_tensors, safe_save
from weftgrad.lazy.journal import undone_on
from weftgrad.lazy.random import generator
from weftgrad.nn.naming import named_tensors
from weftgrad.nn.optimizer import Optimizer, members_of
from weftgrad.nn.schedules import ReduceLROnPlateau, Schedule
from weftgrad.nn.state import get_state_dict, load_state_dict
from weftgrad.runtime.interrupts import Uninterrupted
from weftgrad.support.settings import launched_rank
from weftgrad.tensor import Tensor, dtypes

VERSION = "2"
_VERSION_KEY, _PROGRESS_KEY = "weftgrad.training.version", "weftgrad.training.progress"
_TRAINED_KEY, _RANK_KEY = "weftgrad.training.trained", "weftgrad.training.rank"
_RANDOM_KEYS = "random.seed", "random.counter", "random.forks"

Trained = list[dict[str, bool]]  # For each optimiser and tensor of it: whether that has state.


def save_training(
    fn: str | os.PathLike[str],
    model: Any,
    optimizer: Optimizer,
    schedules: Schedule | Sequence[Schedule] = (),
    *,
    progress: Mapping[str, Any] | None = None,
) -> None:
    """Writes their tensors and the random state to one file, atomically.

    `progress` is for what the loop itself counts, such as its step: anything that JSON can hold.
    """
    run = _TrainingRun(model, optimizer, schedules)
    metadata = {_VERSION_KEY: VERSION, _PROGRESS_KEY: json.dumps(dict(progress or {}))}
    if (rank := launched_rank()) is not None:
        metadata[_RANK_KEY] = str(rank)
    safe_save(run.state(), fn, metadata | {_TRAINED_KEY: json.dumps(run.trained())})


def load_training(
    fn: Source, model: Any, optimizer: Optimizer, schedules: Schedule | Sequence[Schedule] = ()
) -> dict[str, Any]:
    """Restores all that `save_training` wrote, or raises and changes nothing. Gives `progress`.

    Make the objects as the first run did: settings such as momentum are the program's, not state.
    """
    with InputFile.open(fn) as file:
        start, header = read_header(file)
        progress, trained = _read_metadata(file, metadata := header.get(METADATA) or {})
        saved = read_tensors(file, start, header)
    run = _TrainingRun(model, optimizer, schedules)
    if trained is None:
        saved = _from_version_1(saved)
    with undone_on(BaseException, *run.members, *run.schedules):
        run.expect(saved, trained or [])
        state = run.state()
        if trained is None:  # Version 1 left out wrapped layers, which keep their first values.
            wrapped = run.weights.keys() - named_tensors(model, wrapped=False).keys()
            endings = tuple(f".{name}" for name in wrapped)
            state = {k: x for k, x in state.items() if k in saved or not k.endswith(endings)}
        if mismatch := _mismatch(saved, state):
            raise file.fault(f"it was saved from another kind of run: {mismatch}")
    random_state = [saved[key].item() for key in _RANDOM_KEYS]
    if (rank := launched_rank()) is not None and metadata.get(_RANK_KEY, str(rank)) != str(rank):
        random_state[0] = generator.state()[0]  # Or every process would draw the saver's numbers.
    with Uninterrupted():  # Or Ctrl-C would leave the saved weights with other random numbers.
        load_state_dict(state, saved, verbose=False)
        generator.seed(*random_state)
    optimizer._sync_parameters()
    return progress


def _read_metadata(
    file: InputFile, metadata: dict[str, str]
) -> tuple[dict[str, Any], Trained | None]:
    """The progress, and what was trained, which version 1 does not say."""
    if (version := metadata.get(_VERSION_KEY)) is None:
        raise file.fault("save_training did not write it: for weights alone, use safe_load")
    if version not in ("1", VERSION):
        raise file.fault(f"it is in version {version} of the format: upgrade weftgrad")
    with file.blamed_for(KeyError, ValueError, TypeError, RecursionError):
        trained = None if version == "1" else list(map(dict, json.loads(metadata[_TRAINED_KEY])))
        return dict(json.loads(metadata[_PROGRESS_KEY])), trained


def _from_version_1(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds the fork count, and widens float16 state, which would underflow, to bfloat16.

    All else that version 1 lacks is made on demand.
    """
    upgraded = {"random.forks": Tensor([0], dtype=dtypes.uint64)}
    for name, tensor in saved.items():
        is_half = name.startswith("optimizer.") and tensor.dtype is dtypes.float16
        upgraded[name] = tensor.bfloat16() if is_half else tensor
    return upgraded


def _mismatch(saved: dict[str, Tensor], state: dict[str, Tensor]) -> str | None:
    for name, tensor in state.items():
        if name not in saved:
            return f"it lacks {name!r}"
        if saved[name].shape != tensor.shape:
            return f"{name!r} has shape {saved[name].shape} there, and {tensor.shape} here"
        if saved[name].dtype.is_float != tensor.dtype.is_float:
            return f"{name!r} is {saved[name].dtype} there, and {tensor.dtype} here"
    return next((f"nothing here takes {name!r}" for name in saved if name not in state), None)


class _TrainingRun:
    """A model, its optimisers and its schedules, with their tensors' names in a file."""

    def __init__(self, model: Any, optimizer: Optimizer, schedules: Schedule | Sequence[Schedule]):
        self.weights, self.members = get_state_dict(model), members_of(optimizer)
        schedules = [schedules] if isinstance(schedules, Schedule) else schedules
        if not (
            isinstance(schedules, Sequence) and all(isinstance(s, Schedule) for s in schedules)
        ):
            raise TypeError(f"expected a schedule or a list of them, not {schedules!r:.60}")
        self.schedules = schedules
        scheduled = [
            o for s in schedules if not isinstance(s, ReduceLROnPlateau) for o in s.optimizers
        ]
        watched = [o for s in schedules if isinstance(s, ReduceLROnPlateau) for o in s.optimizers]
        if any(
            (o.schedules_made and o not in scheduled) or (o.watches_plateau and o not in watched)
            for o in self.members
        ):
            raise ValueError(
                "the optimiser has a schedule: pass that too, or its place would be lost"
            )
        # A tied tensor goes by its first name.
        self._names = {id(tensor): name for name, tensor in reversed(self.weights.items())}

    def trained(self) -> Trained:
        return [
            {self._names[id(t)]: False for t in member.buffers if id(t) in self._names}
            | dict.fromkeys(self._names_in(member), True)
            for member in self.members
        ]

    def expect(self, saved: dict[str, Tensor], trained: Trained) -> None:
        """Gives state to the same parameters as had it, whichever are frozen now."""
        for member, flags in zip(self.members, trained, strict=False):
            member._regroup(
                {key: flags[name] for key, name in self._names.items() if name in flags}
            )
        for i, member in enumerate(self.members):
            member._prepare_load(saved, f"optimizer.{i}.", self._names_in(member))
        for i, schedule in enumerate(self.schedules):
            schedule._prepare_load(saved, f"schedule.{i}.")

    def state(self) -> dict[str, Tensor]:
        """Every tensor, under its name in the file."""
        state = {f"model.{name}": tensor for name, tensor in self.weights.items()}
        for i, member in enumerate(self.members):
            state |= {f"optimizer.{i}.{key}": tensor for key, tensor in self._state_of(member)}
        for i, schedule in enumerate(self.schedules):
            own = {key: value for key, value in vars(schedule).items() if key != "optimizers"}
            state |= named_tensors(own, f"schedule.{i}.", wrapped=False)
        for key, number in zip(_RANDOM_KEYS, generator.state(), strict=True):
            state[key] = Tensor([number], dtype=dtypes.uint64)
        return state

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        for param in optimizer.params:
            if id(param) not in self._names:
                raise ValueError(
                    f"the optimiser trains a tensor of shape {param.shape} that is not in the "
                    "model: pass a dict or list of everything that is trained"
                )
        return [self._names[id(param)] for param in optimizer.params]

    def _state_of(self, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
        """A parameter's state goes by its name and not its position, which a program may change."""
        names = self._names_in(optimizer)
        for attribute, value in vars(optimizer).items():
            if attribute in ("params", "buffers"):
                continue
            if isinstance(value, list | tuple) and len(value) == len(names):
                value = dict(zip(names, value, strict=True))
            yield from named_tensors(value, f"{attribute}.", wrapped=False).items()
