"""The settings in a model's files. Every key is followed, known to be harmless, or refused."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from weftgrad.errors import FormatError
from weftgrad.support.reading import fault

T = TypeVar("T")
LARGEST_SIZE = 1 << 24  # Of any one size in a configuration.


@dataclass(frozen=True)
class Keys:
    """A table of known keys. Spaces separate them, and * stands for any text."""

    followed: str = ""
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # To the values that work.
    harmless: Mapping[str, str] = field(default_factory=dict)  # By the reason why they are.

    def overridden(self) -> Keys:
        """The same keys in a file whose values for them are not used."""
        return Keys(harmless={"another file has the last word": " ".join(self._patterns())})

    def _patterns(self) -> list[str]:
        return " ".join([self.followed, *self.fixed, *self.harmless.values()]).split()

    def has(self, key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self._patterns())


class Fields:
    """A configuration from a file, whose values are checked as they are read."""

    def __init__(self, values: Mapping[str, Any], name: object, prefix: str = "") -> None:
        self.values, self.name, self.prefix = values, name, prefix

    def within(self, prefix: str) -> Fields:
        return Fields(self.values, self.name, self.prefix + prefix)

    def check(self, *tables: Keys) -> None:
        """Refuses the keys under the prefix that no table has. A null says nothing."""
        unknown = [
            key
            for key, value in self.values.items()
            if key.startswith(self.prefix)
            and value is not None
            and not any(table.has(key.removeprefix(self.prefix)) for table in tables)
        ]
        if unknown:
            names = ", ".join(f"{key:.60}" for key in unknown[:4]) + ", ..." * (len(unknown) > 4)
            raise self._refusal(f"it has keys that are not known: {names}", unknown[0])
        for table in tables:
            for key, allowed in table.fixed.items():
                self.require(key, *allowed)

    def require(self, key: str, *allowed: Any) -> None:
        """Refuses a value other than those `allowed`, for what weftgrad does in only one way."""
        if self.raw(key) not in (None, *allowed):
            raise self.unsupported(key)

    def unsupported(self, key: str) -> FormatError:
        cause = f"{self.prefix}{key} is {self.raw(key)!r:.60}, which is not supported"
        return self._refusal(cause, self.prefix + key)

    def _refusal(self, cause: str, key: str) -> FormatError:
        advice = f"If it makes no difference to you, pass ignore=[{key!r:.60}] or --ignore"
        return fault(self.name, f"{cause}. {advice}")

    def raw(self, key: str) -> Any:
        return self.values.get(self.prefix + key)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default it must be there. A number must be positive, or be the default."""
        if (value := self.raw(key)) is None:
            if default is None:
                raise fault(self.name, f"it lacks {self.prefix}{key}")
            return default
        value = float(value) if kind is float and type(value) is int and value < 2**63 else value
        is_fit = type(value) is kind
        if is_fit and kind in (int, float) and value != default:
            is_fit = 0 < value <= (LARGEST_SIZE if kind is int else 1e30) and math.isfinite(value)
        if not is_fit:
            raise self.invalid(key)
        return value  # type: ignore[return-value]

    def tokens(self, key: str) -> tuple[int, ...]:
        """None, one or a list of them."""
        value = self.raw(key)
        given = value if type(value) is list else [] if value is None else [value]
        if not all(type(x) is int for x in given):
            raise self.invalid(key)
        return tuple(given)

    def of_layer(self, key: str, listed: Sequence[T], layer: int) -> T:
        if layer >= len(listed):
            raise fault(self.name, f"{self.prefix}{key} has nothing for layer {layer}")
        return listed[layer]

    def invalid(self, key: str) -> FormatError:
        return fault(self.name, f"{self.prefix}{key} cannot be {self.raw(key)!r:.60}")
