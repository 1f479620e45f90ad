"""torch's parameter groups. Each is an optimiser of its own, and its dict is a view of that."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from weftgrad.tensor import Tensor


def options_of_groups(
    constructor: Callable[..., None], groups: Sequence[Any], *args: Any, **kwargs: Any
) -> list[dict[str, Any]]:
    """The constructor's arguments for each group that has parameters, with its own on top."""
    signature = inspect.signature(constructor)
    _, first, *names = signature.parameters
    shared, found = dict(zip(names, args, strict=False)) | kwargs, []
    for group in groups:
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError(f"a parameter group is a dict with the key 'params', not {group!r:.60}")
        own = {key: value for key, value in group.items() if key != "name"}
        if "betas" in own and "b1" in names:
            own["b1"], own["b2"] = own.pop("betas")
        given = own.pop("params")
        if params := [given] if isinstance(given, Tensor) else list(given):
            found.append({first: params} | shared | own)
    return found


class ParameterGroup(Mapping[str, Any]):
    """An optimiser's settings by name. `group["lr"]` is a float, and setting it takes effect."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __iter__(self) -> Iterator[str]:
        names = inspect.signature(type(self._optimizer)).parameters
        own = [name for name in ("params", "lr", *names) if hasattr(self._optimizer, name)]
        return iter(dict.fromkeys(own + ["betas"] * ("b1" in own)))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def _check(self, name: str) -> None:
        if name not in iter(self):
            raise KeyError(
                f"{name!r} is not a setting of this optimiser. They are: {', '.join(self)}"
            )

    def __getitem__(self, name: str) -> Any:
        self._check(name)
        if name == "betas":
            return self["b1"], self["b2"]
        return self._optimizer.lr.item() if name == "lr" else getattr(self._optimizer, name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._check(name)
        if name == "betas":
            self["b1"], self["b2"] = value
        elif name == "lr" and isinstance(value, Tensor):
            self._optimizer.lr.assign(value.cast(self._optimizer.lr.dtype))
        else:
            setattr(self._optimizer, name, value)
