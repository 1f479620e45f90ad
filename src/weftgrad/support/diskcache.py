"""A decorator that keeps a function's results on disk, between runs of a program."""

from __future__ import annotations

import functools
import hashlib
import marshal
import pickle
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from weftgrad.support import settings
from weftgrad.support.atomic import write_for_cache

F = TypeVar("F", bound=Callable[..., Any])


def _folder() -> Path:
    return settings.cache_folder() / "results"


def diskcache(function: F) -> F:
    """Pickles each result into the cache, by the function's code and its pickled arguments."""
    code = getattr(function, "__code__", None)
    identity = function.__module__, function.__qualname__, code and marshal.dumps(code, 2)

    @functools.wraps(function)
    def cached(*args: Any, **kwargs: Any) -> Any:
        if not settings.CACHELEVEL:
            return function(*args, **kwargs)
        name = hashlib.sha256(pickle.dumps((identity, args, sorted(kwargs.items())))).hexdigest()
        with suppress(OSError):
            data = (_folder() / name).read_bytes()
            if hashlib.sha256(data[32:]).digest() == data[:32]:  # Or a power cut has damaged it.
                return pickle.loads(data[32:])
        data = pickle.dumps(result := function(*args, **kwargs))
        with suppress(OSError):  # A cache that cannot be written only costs time.
            for folder in (_folder().parent, _folder()):  # Private, since unpickling runs code.
                folder.mkdir(0o700, parents=True, exist_ok=True)
            write_for_cache(str(_folder()), name, hashlib.sha256(data).digest() + data)
        return result

    return cast(F, cached)


def diskcache_clear() -> None:
    """Forgets all that `diskcache` has kept. Compiled kernels and downloads stay."""
    with suppress(FileNotFoundError):
        shutil.rmtree(_folder())
