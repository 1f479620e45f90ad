"""A model's tensors by name: finding them, loading new values into them, and checkpoints."""

from __future__ import annotations

import sys
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack
from typing import Any

from weftgrad.errors import DTypeError, FormatError, ShapeError, WeftgradError
from weftgrad.formats.archives import tar_extract, zip_extract
from weftgrad.formats.input import InputFile, Source, TensorIO
from weftgrad.formats.safetensors import safe_load, safe_load_metadata, safe_save
from weftgrad.lazy.journal import undone_on
from weftgrad.lazy.record import Record
from weftgrad.lazy.storage import Storage, ViewCell
from weftgrad.nn.naming import held_directly, named_tensors
from weftgrad.nn.optimizer import Optimizer
from weftgrad.nn.schedules import Schedule
from weftgrad.runtime.interrupts import Uninterrupted
from weftgrad.support.settings import Context
from weftgrad.tensor import Tensor

__all__ = [
    "CheckpointError",
    "MissingWeightError",
    "TensorIO",
    "get_parameters",
    "get_state_dict",
    "load_state_dict",
    "safe_load",
    "safe_load_metadata",
    "safe_save",
    "tar_extract",
    "torch_load",
    "zip_extract",
]

CheckpointError = FormatError


class MissingWeightError(WeftgradError, KeyError, RuntimeError):
    """A state dict without a tensor that the model has."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


def torch_load(fn: Source, *, mmap: bool = False) -> Any:
    """What `torch.save` wrote, with weftgrad's tensors in it. No code from the file runs.

    Once it returns, they do not depend on the file, unless `mmap` is set as in `safe_load`.
    """
    from weftgrad.formats import torch_files  # Here, to keep `import weftgrad` quick.

    with InputFile.open(fn, mmap) as file:
        return torch_files.read(file)


def get_state_dict(obj: Any, prefix: str = "") -> dict[str, Tensor]:
    """Every tensor in attributes, containers and wrappers such as `checkpoint`, by dotted name."""
    found = named_tensors(obj, prefix)
    for key, tensor in found.items():
        tensor._key = max(tensor._key, key, key=len)
    return found


def get_parameters(obj: Any) -> list[Tensor]:
    """The values of `get_state_dict`, statistics included. An optimiser tells them apart."""
    return list(get_state_dict(obj).values())


def load_state_dict(
    model: Any,
    state_dict: Mapping[str, Tensor],
    strict: bool = True,
    verbose: bool = True,
    consume: bool = False,
    realize: bool = True,
) -> list[Tensor]:
    """Gives the model's tensors these values and dtypes, all or none, and returns those tensors.

    They stay the same objects, so optimisers and jitted functions follow. Extra names are ignored.
    With `strict`, a missing one raises, unless the same tensor is there by another name. `consume`
    removes what was loaded from `state_dict`.
    """
    if not isinstance(state_dict, MutableMapping if consume else Mapping):
        raise TypeError(f"a state dict is a dict, as safe_load gives, not {state_dict!r:.60}")
    with ExitStack() as on_failure:  # Whatever can fail comes before the first write.
        for path, part in list(held_directly(model)):
            if isinstance(part, Optimizer) and f"{path}lr" in state_dict:
                on_failure.enter_context(undone_on(BaseException, part))
                part._prepare_load(state_dict, path, [str(i) for i in range(len(part.params))])
            elif isinstance(part, Schedule) and f"{path}steps" in state_dict:
                on_failure.enter_context(undone_on(BaseException, part))
                part._prepare_load(state_dict, path)
        wanted = named_tensors(model)
        targets = {name: tensor for name, tensor in wanted.items() if name in state_dict}
        loaded = {id(tensor): tensor for tensor in targets.values()}
        missing = [name for name, tensor in wanted.items() if id(tensor) not in loaded]
        if strict and missing:
            raise MissingWeightError(
                f"the state dict lacks {_some(missing)}; it has {_some(list(state_dict))}. "
                "Pass strict=False to keep the present values."
            )
        values = [_fitted(name, state_dict[name], target) for name, target in targets.items()]
        if realize and values:
            Tensor.realize(*values)
    with Uninterrupted(), Context(NO_GRAD=0):  # Or the tensors would keep their old history.
        owners = {t._cell: t for t in loaded.values() if isinstance(t._cell, Storage)}
        views = {id(t): t for t in wanted.values() if isinstance(t._cell, ViewCell)}
        pairs = list(zip(targets.values(), values, strict=True))
        for target, value in pairs:
            if id(target) not in views:
                _overwrite(target, value)
        for view in views.values():
            if (base := owners.get(view._cell.storage)) is not None:
                _tie_again(view, base)
        for target, value in pairs:
            if id(target) in views:
                _overwrite(target, value)
    if realize and values:
        Tensor.realize(*loaded.values())
    if consume and isinstance(state_dict, MutableMapping):
        for name in targets:
            del state_dict[name]
    if verbose:
        skipped = f", and found no values for {_some(missing)}" if missing else ""
        print(f"loaded {len(loaded)} tensors{skipped}", file=sys.stderr)
    return list(loaded.values())


def _some(names: list[str], most: int = 5) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(map(repr, names[:most])) or "nothing") + rest


def _fitted(name: str, given: Any, target: Tensor) -> Tensor:
    """A detached copy of `given`, with the target's shape and placement."""
    value = given if isinstance(given, Tensor) else Tensor(given)
    if value.shape != target.shape and {value.shape, target.shape} != {(), (1,)}:
        shapes = f"{target.shape} in the model, but {value.shape} in the state dict"
        raise ShapeError(f"{name!r} has shape {shapes}")
    if target.requires_grad and not value.dtype.is_inexact:
        raise DTypeError(f"{name!r} is trained as {target.dtype}, and cannot become {value.dtype}")
    return value.detach().reshape(target.shape).cast(value.dtype).shard_like(target)


def _overwrite(target: Tensor, value: Tensor) -> None:
    """In place if it can be, so that views of the target follow and nothing is traced again."""
    if value.dtype is not target.dtype:
        target.replace(value).grad = None
        return
    try:
        target.assign(value)
    except ShapeError:  # It is a view that repeats elements, so it needs memory of its own.
        target.replace(value)


def _tie_again(tensor: Tensor, base: Tensor) -> None:
    """Rebuilds a tied view over its base, if a change of dtype gave the base a new Storage."""
    old, cell = tensor._cell, base._cell
    if isinstance(old, ViewCell) and old.storage is not cell:
        for view in old.chain():
            step = Record(view.op).with_inputs([cell.value, *view.arguments])
            cell = ViewCell(cell, step)
        cell.requires_grad, old.tensor = old.requires_grad, None
        tensor._attach(cell)
