"""Saves all that a training run has learnt, so that another process can go on exactly as it would.

The names in the file are a promise to those who store it: see "Resuming a run" in docs/training.md.
To change one, raise VERSION, and go on reading the older versions.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from weftgrad.formats.mapping import MappedFile, Source
from weftgrad.formats.safetensors import METADATA, read_header, read_tensors, safe_save
from weftgrad.nn.naming import named_tensors
from weftgrad.nn.optim import Optimizer
from weftgrad.nn.schedules import Schedule, members_of
from weftgrad.nn.state import get_state_dict, load_state_dict
from weftgrad.runtime.interrupts import Uninterrupted
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.random import generator

VERSION = "1"
_VERSION_KEY, _PROGRESS_KEY = "weftgrad.training.version", "weftgrad.training.progress"
_RANDOM_KEYS = "random.seed", "random.counter"


def save_training(
    fn: str | os.PathLike[str],
    model: Any,
    optimizer: Optimizer,
    schedules: Schedule | Sequence[Schedule] = (),
    *,
    progress: Mapping[str, Any] | None = None,
) -> None:
    """Writes their tensors and the random state to one file, whole or not at all.

    `progress` is for what the loop itself counts, such as its step: anything that JSON can hold.
    """
    metadata = {_VERSION_KEY: VERSION, _PROGRESS_KEY: json.dumps(dict(progress or {}))}
    safe_save(_state(model, optimizer, schedules), fn, metadata)


def load_training(
    fn: Source, model: Any, optimizer: Optimizer, schedules: Schedule | Sequence[Schedule] = ()
) -> dict[str, Any]:
    """Restores all that `save_training` wrote, or raises and changes nothing. Gives `progress`.

    Make the objects as the first run did: settings such as momentum are the program's, not state.
    """
    file = MappedFile(fn, share=False)  # A run that takes days should not depend on the file.
    start, header = read_header(file)
    progress = _progress(file, header.get(METADATA) or {})
    saved, state = read_tensors(file, start, header), _state(model, optimizer, schedules)
    if misfit := _misfit(saved, state):
        raise file.fault(f"it was saved from another kind of run: {misfit}")
    random_state = [saved[key].item() for key in _RANDOM_KEYS]
    with Uninterrupted():  # Or Ctrl-C would leave the saved weights with other random numbers.
        load_state_dict(state, saved, verbose=False)
        generator.seed(*random_state)
    return progress


def _progress(file: MappedFile, metadata: dict[str, str]) -> dict[str, Any]:
    if (version := metadata.get(_VERSION_KEY)) is None:
        raise file.fault("save_training did not write it: for weights alone, use safe_load")
    if version != VERSION:
        raise file.fault(f"it is in version {version} of the format: upgrade weftgrad")
    with file.blamed_for(KeyError, ValueError, TypeError, RecursionError):
        return dict(json.loads(metadata[_PROGRESS_KEY]))


def _misfit(saved: dict[str, Tensor], state: dict[str, Tensor]) -> str | None:
    for name, tensor in state.items():
        if name not in saved:
            return f"it lacks {name!r}"
        if saved[name].shape != tensor.shape:
            return f"{name!r} has shape {saved[name].shape} there, and {tensor.shape} here"
        if saved[name].dtype.is_float != tensor.dtype.is_float:
            return f"{name!r} is {saved[name].dtype} there, and {tensor.dtype} here"
    return next((f"nothing here takes {name!r}" for name in saved if name not in state), None)


def _state(
    model: Any, optimizer: Optimizer, schedules: Schedule | Sequence[Schedule]
) -> dict[str, Tensor]:
    """Every tensor of a run, under its name in the file."""
    weights, members = get_state_dict(model), members_of(optimizer)
    schedules = [schedules] if isinstance(schedules, Schedule) else schedules
    if not isinstance(schedules, Sequence) or not all(isinstance(s, Schedule) for s in schedules):
        raise TypeError(f"expected a schedule or a list of them, not {schedules!r:.60}")
    scheduled = [member for schedule in schedules for member in schedule.optimizers]
    if any(member.schedules_made and member not in scheduled for member in members):
        raise ValueError("the optimiser has a schedule: pass that too, or its place would be lost")

    state = {f"model.{name}": tensor for name, tensor in weights.items()}
    names = {id(tensor): name for name, tensor in reversed(weights.items())}  # The first, if tied.
    for i, member in enumerate(members):
        state |= {f"optimizer.{i}.{key}": t for key, t in _optimizer_state(member, names)}
    for i, schedule in enumerate(schedules):
        own = {key: value for key, value in vars(schedule).items() if key != "optimizers"}
        state |= named_tensors(own, f"schedule.{i}.", wrapped=False)
    for key, number in zip(_RANDOM_KEYS, generator.state(), strict=False):
        state[key] = Tensor([number], dtype=dtypes.uint64)
    return state


def _optimizer_state(optimizer: Optimizer, names: dict[int, str]) -> Iterator[tuple[str, Tensor]]:
    """A parameter's state goes by its name and not its position, which a program may change."""
    for param in optimizer.params:
        if id(param) not in names:
            raise ValueError(
                f"the optimiser trains a tensor of shape {param.shape} that is not in the model: "
                "pass a dict or list of everything that is trained"
            )
    for attribute, value in vars(optimizer).items():
        if attribute in ("params", "buffers"):
            continue
        if isinstance(value, list | tuple) and len(value) == len(optimizer.params):
            value = {names[id(p)]: part for p, part in zip(optimizer.params, value, strict=True)}
        yield from named_tensors(value, f"{attribute}.", wrapped=False).items()
