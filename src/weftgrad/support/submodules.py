"""Imports a module without running the `__init__` of its package, where that is slow.

The module is kept out of `sys.modules`. If the program imports the package later, a finder hands
over this same module, so it never runs twice and the package ends up as it always does.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

from weftgrad.support.extras import optional
from weftgrad.support.locks import lock_that_forks_reset

_lock = lock_that_forks_reset()


class _Finder:
    """The finder and loader of the modules that were imported early."""

    def __init__(self) -> None:
        self.wanted: set[str] = set()
        self.modules: dict[str, tuple[ModuleType, ModuleSpec]] = {}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.wanted:
            return None
        with _lock:  # Another thread may be loading it.
            return ModuleSpec(name, self) if name in self.modules else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.modules[spec.name][0]

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self.modules.pop(module.__name__)[1]


_finder = _Finder()


def submodule_alone(name: str) -> Any:
    """`optional(name)`, for a module that is directly in a package and imports nothing from it."""
    package = name.partition(".")[0]
    _finder.wanted.add(name)
    if _finder not in sys.meta_path:  # First, in case another thread is about to import it.
        sys.meta_path.insert(0, _finder)
    if package not in sys.modules and (outer := find_spec(package)):
        with _lock:
            if package not in sys.modules and (module := _load(name, outer)):
                return module
    return optional(name)


def _load(name: str, package: ModuleSpec) -> ModuleType | None:
    """None unless it is a plain file. In a frozen program it may not be."""
    if name not in _finder.modules:
        spec = PathFinder.find_spec(name, package.submodule_search_locations or [])
        if spec is None or spec.loader is None:
            return None
        try:
            spec.loader.exec_module(module := module_from_spec(spec))
        except ImportError:
            return None
        sys.modules.pop(name, None)  # An older kind of extension enters itself.
        _finder.modules[name] = module, spec
    return _finder.modules[name][0]
