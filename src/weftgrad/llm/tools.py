"""Tool calls: how a model writes one, the grammar that keeps it valid, and finding it in a reply.

The model writes freely until it opens a call. From there to the call's end it follows the grammar,
so the name is a tool's, and the arguments fit that tool's schema.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from weftgrad.llm.grammars import Constraint, json_rule
from weftgrad.llm.options import GenerationError
from weftgrad.llm.text import Scanner

MOST_TOOLS = 128
Tools = Sequence[Mapping[str, Any]]


class ToolCall(NamedTuple):
    """A tool's name, and the arguments that the model gave it."""

    name: str
    arguments: dict[str, Any]

    @property
    def json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


class _Syntax(NamedTuple):
    """What surrounds a call's JSON. With no markers, a reply that starts as a call is one."""

    markers: tuple[str, ...]  # The opening one, and perhaps a closing one.
    arguments: str = "arguments"
    is_list: bool = False


_BARE_START = '{"name"'


def _syntax_of(template: str) -> _Syntax:
    """A template also writes the calls in a conversation's history, and so shows their form."""
    if "<function=" in template or "[ARGS]" in template:
        raise GenerationError("this model writes tool calls in a form that is not supported")
    if "[TOOL_CALLS]" in template:
        return _Syntax(("[TOOL_CALLS]",), is_list=True)  # Mistral's.
    if "<tool_call>" not in template and '"parameters"' in template:
        return _Syntax((), "parameters")  # Llama 3's.
    return _Syntax(("<tool_call>", "</tool_call>"))  # That of Hermes, Qwen and SmolLM3.


@dataclass(frozen=True)
class Toolbox:
    """The calls that one reply may make."""

    syntax: _Syntax
    grammar: Constraint  # At the start of a call's JSON.
    is_required: bool
    is_parallel: bool

    @classmethod
    def of(
        cls,
        tools: Tools,
        choice: str | Mapping[str, Any],
        is_parallel: bool,
        template: str,
        compile_grammar: Callable[[str], Constraint],
    ) -> Toolbox | None:
        """`tools` and `choice` are as in OpenAI's API. None if no call may be made."""
        functions = _functions(tools)
        match choice:
            case "none" | "auto" if choice == "none" or not functions:
                return None
            case "auto" | "required" if functions:
                pass
            case {"type": "function", "function": {"name": str(name)}} if name in functions:
                functions = {name: functions[name]}
            case _:
                raise GenerationError(
                    'tool_choice is "none", "auto", or with tools "required" or one of them, '
                    f"not {choice!r:.80}"
                )
        syntax = _syntax_of(template)
        grammar = compile_grammar(_grammar(functions, syntax, is_parallel))
        return cls(syntax, grammar, choice != "auto", is_parallel)


def _functions(tools: Tools) -> dict[str, Mapping[str, Any]]:
    if not isinstance(tools, list | tuple) or len(tools) > MOST_TOOLS:
        raise GenerationError(f"tools are a list, of up to {MOST_TOOLS}")
    functions: dict[str, Mapping[str, Any]] = {}
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if (
                re.fullmatch(r"[\w.-]{1,128}", name, re.ASCII) and name not in functions
            ):
                functions[name] = function
            case _:
                form = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                raise GenerationError(f"a tool is {form}, with a plain name of its own")
    return functions


def _grammar(functions: Mapping[str, Mapping[str, Any]], syntax: _Syntax, is_parallel: bool) -> str:
    more = ' (", " call)*' * is_parallel
    rules = ["start: /[ \\n]{1,2}/? " + (f'"[" call{more} "]"' if syntax.is_list else "call")]
    rules.append("call: " + " | ".join(f"call_{n}" for n in range(len(functions))))
    for n, (name, function) in enumerate(functions.items()):
        head = json.dumps(f'{_BARE_START}: "{name}", "{syntax.arguments}": ')
        schema = function.get("parameters") or {"additionalProperties": False}
        schema = {**schema, "type": "object"} if isinstance(schema, Mapping) else schema
        rules.append(f'call_{n}: {head} arguments_{n} "}}"')
        rules.append(f"arguments_{n}: {json_rule(schema, bool(function.get('strict')))}")
    return "\n".join(rules)


class CallFinder:
    """Splits one reply, as it comes, into its text and its calls."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox, self._markers = toolbox, toolbox.syntax.markers
        self._scanner = Scanner(self._markers or [_BARE_START])
        self._opening = self._body = self._blanks = ""
        self._is_at_start = True
        self.count = 0
        self.constraint = toolbox.grammar.copy() if toolbox.is_required else None  # Within a call.

    @property
    def is_done(self) -> bool:
        may_go_on = self._toolbox.is_parallel and len(self._markers) > 1
        return self.count > 0 and (self._toolbox.is_required or not may_go_on)

    def add(self, text: str) -> tuple[str, list[ToolCall]]:
        """The caller has given each token within a call to `constraint` first."""
        if self.constraint:
            self._body += text
            return "", self._calls() if self.constraint.is_complete else []
        free, marker, rest = self._scanner.add(text)
        self._is_at_start &= not free.strip()
        if marker in self._markers[1:]:  # It closes the call before, if there was one.
            self._blanks += free + marker * (not self.count)
            return self.add(rest)
        if marker is not None:
            opening, body = (marker, rest) if self._markers else ("", marker + rest)
            constraint = self._toolbox.grammar.copy()
            if (self._markers or self._is_at_start) and constraint.takes(body):
                self.constraint, self._opening, self._body = constraint, opening, body
            else:
                free += marker + rest
        # White space before a call, or between two, is no part of the text.
        free, self._blanks = self._blanks + free, ""
        self._blanks = free[len(free.rstrip()) :]
        return free.rstrip(), []

    def rest(self) -> str:
        """What was held back. A call that was cut short is given as text."""
        cut = self._opening + self._body if self.constraint else self._scanner.held
        return self._blanks + cut if cut or not self.count else ""

    def _calls(self) -> list[ToolCall]:
        found, key = json.loads(self._body), self._toolbox.syntax.arguments
        calls = [ToolCall(x["name"], x[key]) for x in (found if type(found) is list else [found])]
        self.constraint, self._blanks = None, ""
        self.count += len(calls)
        return calls
