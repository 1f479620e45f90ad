"""What every source of a model is read into."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from weftgrad.formats.mapping import fault
from weftgrad.formats.quantized import Quantized
from weftgrad.tensor import Tensor

T = TypeVar("T")
Weight = Tensor | Quantized
LARGEST_SIZE = 1 << 24  # Of any one size in a configuration.


@dataclass(frozen=True)
class Rope:
    """Rotary positions: how fast each pair of features turns."""

    frequencies: tuple[float, ...]
    gain: float = 1
    is_interleaved: bool = False  # Neighbours are a pair. Otherwise the two halves are.


@dataclass(frozen=True)
class Architecture:
    """GPT-2 has learned positions, layer norms and GELU. With `rope` it is Llama's kind."""

    layers: int
    width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    epsilon: float
    rope: Rope | None


@dataclass
class Checkpoint:
    name: str
    architecture: Architecture
    weights: dict[str, Weight]  # By GGUF's names, and with a row for each output.
    tokenizer: Any  # Of the `tokenizers` package.
    stop_tokens: frozenset[int]
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # As the template names them.


class Fields:
    """A configuration from a file, whose values are checked as they are read."""

    def __init__(self, values: Mapping[str, Any], name: object, prefix: str = "") -> None:
        self.values, self.name, self.prefix = values, name, prefix

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default it must be there. A number must be positive."""
        if (value := self.values.get(key := self.prefix + key)) is None:
            if default is None:
                raise fault(self.name, f"it lacks {key}")
            return default
        value = float(value) if kind is float and type(value) is int and value < 2**63 else value
        is_fit = type(value) is kind
        if is_fit and kind in (int, float):
            is_fit = 0 < value <= (LARGEST_SIZE if kind is int else 1e30) and math.isfinite(value)
        if not is_fit:
            raise fault(self.name, f"{key} cannot be {value!r:.60}")
        return value  # type: ignore[return-value]

    def require(self, key: str, *allowed: Any) -> None:
        """For what weftgrad does in only one way, and must not pass over."""
        if (value := self.values.get(self.prefix + key)) not in (None, *allowed):
            raise fault(self.name, f"{self.prefix}{key} is {value!r:.60}, which is not supported")
