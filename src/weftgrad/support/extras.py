"""Imports the libraries of the extras when they are first needed."""

from __future__ import annotations

import importlib.util
from typing import Any

from weftgrad.errors import MissingExtraError


def optional(module: str, extra: str = "models") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name, extra) from error


def require(module: str, extra: str) -> None:
    """For one that is only imported in a child process."""
    if importlib.util.find_spec(module) is None:
        raise _missing(module, extra)


def _missing(module: str | None, extra: str) -> MissingExtraError:
    advice = f"install the extra `{extra}`, with `pip install '.[{extra}]'` in weftgrad's folder"
    return MissingExtraError(f"this needs {module}: {advice}")
