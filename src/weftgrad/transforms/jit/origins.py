"""Tells where a piece of code is from: weftgrad, the standard library, a package or the user."""

from __future__ import annotations

import os
import sys
from types import CodeType
from typing import Any

# These parts of weftgrad keep Python state or reach outside, and so are watched like a user's code.
_WATCHED = (
    "weftgrad.nn.",
    "weftgrad.helpers.",
    "weftgrad.formats.",
    "weftgrad.runtime.counters.",
    "weftgrad.support.timing.",
    "weftgrad.support.atomic.",
    "weftgrad.support.download.",
    "weftgrad.support.extras.",
    "weftgrad.support.reading.",
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def module_name(namespace: dict[str, Any]) -> str:
    name = dict.get(namespace, "__name__")
    return name if type(name) is str else ""


def is_own(module: str) -> bool:
    return module.partition(".")[0] == "weftgrad"


def is_tensor_code(module: str) -> bool:
    return is_own(module) and not f"{module}.".startswith(_WATCHED)


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def is_standard(code: CodeType) -> bool:
    path = code.co_filename
    return path.startswith((_STANDARD_LIBRARY, "<frozen ")) and not _is_installed(path)


def is_the_users(code: CodeType, namespace: dict[str, Any]) -> bool:
    is_ours = is_own(module_name(namespace))
    return not (is_ours or is_standard(code) or _is_installed(code.co_filename))


def is_library(namespace: dict[str, Any]) -> bool:
    """Takes a module's namespace."""
    name, path = module_name(namespace), str(namespace.get("__file__"))
    return is_own(name) or name.partition(".")[0] in sys.stdlib_module_names or _is_installed(path)
