"""Imports the libraries of the extras when they are first needed."""

from __future__ import annotations

import importlib
from typing import Any

from weftgrad.errors import MissingExtraError


def optional(module: str, extra: str = "models") -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = (
            f"install the extra `{extra}`, with `pip install '.[{extra}]'` in weftgrad's folder"
        )
        raise MissingExtraError(f"this needs {error.name}: {advice}") from error
