"""What `watch.py` gives and `walk.py` takes: the code that ran, and the attributes it looked up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from weftgrad.transforms.jit.bytecode import lines_using, names_in
from weftgrad.transforms.jit.origins import is_the_users

Line = tuple[str, int]
EVERY = "*"  # In place of an attribute's name.


class Obstacle(NamedTuple):
    """Why a call cannot be replayed."""

    action: str  # What the function does, as in "changes self.steps".
    line: Line | None = None
    is_lasting: bool = True  # If not, a call with other arguments may well be free of it.


@dataclass
class Activity:
    """What one or more traced calls did in Python."""

    # Each code object with its globals, by the ids of both.
    code: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = field(default_factory=dict)
    # By their owner's id. An id that is used again can only make the guard read too much.
    attributes: defaultdict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    loose: set[str] = field(default_factory=set)  # Attributes whose owners are not known.
    computed: set[str] = field(default_factory=set)  # Names given to `setattr` and the like.
    grown: set[int] = field(default_factory=set)  # The ids of containers that were added to.
    asks_for_its_thread: bool = False
    obstacle: Obstacle | None = None

    def merged(self, later: Activity, owners: Container[int]) -> Activity:
        """The union of both. Of `later`'s objects, only `owners` outlived the call and count."""
        both = Activity(self.code | later.code)
        both.loose, both.computed = self.loose | later.loose, self.computed | later.computed
        both.asks_for_its_thread = self.asks_for_its_thread or later.asks_for_its_thread
        kept = [pair for pair in later.attributes.items() if pair[0] in owners]
        for owner, names in (*self.attributes.items(), *kept):
            both.attributes[owner] |= names
        return both

    def names_for_any_object(self) -> set[str]:
        """The attributes to guard on every object, because their owners are not known.

        A path such as `self.a.b` is resolved as its function starts. If the code assigns to one of
        its links, the owners after that link are not known either.
        """
        found = [names_in(code) for code, _ in self.code.values()]
        loose = self.loose.union(*(names.loose for names in found))
        variables = set[str]().union(*(names.stored_variables for names in found))
        attributes = self.computed.union(*(names.stored_attributes for names in found))
        for path in (path for names in found for path in names.paths):
            is_void = path.variable in variables
            for name in path.attributes:
                if is_void:
                    loose.add(name)
                is_void = is_void or name in attributes
        return loose

    def line_using(self, names: list[str]) -> Line | None:
        """Where the first of these names that is used at all is written, or else read."""
        ran = sorted(self.code.values(), key=lambda pair: not is_the_users(*pair))
        for code, _ in ran:
            for name in names:
                if uses := lines_using(code, name):
                    return code.co_filename, max(uses, key=lambda use: use[0])[1]
        return None
