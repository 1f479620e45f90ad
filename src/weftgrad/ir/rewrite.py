"""The rewriter: named rules, applied bottom-up until none matches.

A rule takes one node and returns its replacement, or None. Rules have a direction: each makes
the IR simpler or moves it to a lower level, so rewriting ends.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast

from weftgrad.errors import CompilerError
from weftgrad.ir.node import Node, map_nested

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
MAX_CHAIN = 200  # Rewrites of rewrites of one node, before we call it a loop.

_fired: ContextVar[Counter[str] | None] = ContextVar("fired", default=None)
_memos: list[Any] = []


@dataclass(frozen=True)
class Rule:
    """A named function from a node of one of `kinds` to its replacement, or to None."""

    name: str
    kinds: tuple[type[Node], ...]
    apply: Callable[[Any], Any]


def rule(*kinds: type[Node]) -> Callable[[Callable[[Any], Any]], Rule]:
    """Declares a rule for nodes of these classes. The function's name shows in traces."""
    return lambda function: Rule(function.__name__, kinds, function)


class RuleSet:
    """Rules in order of precedence."""

    def __init__(self, *rules: Rule) -> None:
        self.rules = rules
        self.kinds = sum({kind.bit for rule in rules for kind in rule.kinds})
        self._by_class: dict[type[Node], list[Rule]] = {}

    def __add__(self, other: RuleSet) -> RuleSet:
        return RuleSet(*self.rules, *other.rules)

    def first_match(self, node: Node) -> tuple[str, Any] | None:
        """The name and result of the first rule that changes `node`."""
        rules = self._by_class.get(type(node))
        if rules is None:
            rules = [r for r in self.rules if isinstance(node, r.kinds)]
            self._by_class[type(node)] = rules
        for candidate in rules:
            result = candidate.apply(node)
            if result is not None and result is not node:
                if (fired := _fired.get()) is not None:
                    fired[candidate.name] += 1
                return candidate.name, result
        return None


def memoized(function: F) -> F:
    """For a pure function that applies rules, and meets the same few operands again and again."""
    _memos.append(memo := lru_cache(maxsize=4096)(function))
    return cast(F, memo)


@contextmanager
def tracing_rules() -> Iterator[Counter[str]]:
    """Counts, by name, the rules that fire inside the block."""
    fired: Counter[str] = Counter()
    for memo in _memos:
        memo.cache_clear()
    token = _fired.set(fired)
    try:
        yield fired
    finally:
        _fired.reset(token)


def rewrite(root: T, rules: RuleSet, results: dict[Node, Any] | None = None) -> T:
    """Rewrites a node, or nested tuples of nodes, until no rule matches anywhere.

    `results`, if given empty, is filled with what each node that a rule could reach has become.
    """
    done = {} if results is None else results
    kinds = rules.kinds

    def visit(start: Node) -> Any:
        # A tuple marks a node whose children are done, or one that a rule has turned into another.
        stack: list[Any] = [start]
        chain: list[str] = []  # The rules whose results are being rewritten.
        while stack:
            if type(node := stack.pop()) is not tuple:
                if node.kinds & kinds and node not in done:
                    stack += ((node, None), *node.children[::-1])
                continue
            node, new = node
            if new is not None:
                done[node] = done.get(new, new)
                chain.pop()
                continue
            new = node.with_children(done)
            match = rules.first_match(new) if isinstance(new, Node) else None
            if match is None or not isinstance(match[1], Node):
                done[node] = match[1] if match else new
                continue
            if len(chain) > MAX_CHAIN:
                names = ", ".join(sorted(set(chain[MAX_CHAIN // 2 :])))
                raise CompilerError(f"rewriting does not end; these rules loop: {names}")
            chain.append(match[0])
            stack += ((node, match[1]), match[1])
        return done.get(start, start)

    result: T = map_nested((root,), visit)[0]
    return result
