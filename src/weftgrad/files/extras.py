"""Imports the libraries of the extra `models` when they are first needed."""

from __future__ import annotations

import importlib
from typing import Any

from weftgrad.errors import MissingExtraError


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        advice = "install the extra `models`, with `pip install '.[models]'` in weftgrad's folder"
        raise MissingExtraError(f"this needs {error.name}: {advice}") from error
