"""What a transform such as `checkpoint` or `vmap` returns, so that it can be a part of a model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any


class Transformed:
    """Calls `run(function, *options, *args, **kwargs)`.

    A closure would do that too, but a deep copy of a model would then share its wrapped layers.
    """

    __wrapped__: Callable[..., Any]

    def __init__(self, run: Callable[..., Any], function: Callable[..., Any], *options: Any):
        functools.update_wrapper(self, function, updated=())
        self._run, self._options = run, options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.__wrapped__, *self._options, *args, **kwargs)

    def __get__(self, instance: Any, _: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)
