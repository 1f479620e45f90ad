"""Reads off a function's bytecode which names it can look up."""

from __future__ import annotations

import dis
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any, NamedTuple

_LOADS_GLOBAL = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
_USES_GLOBAL = *_LOADS_GLOBAL, "STORE_GLOBAL", "DELETE_GLOBAL"
_NO_EFFECT = "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "PUSH_NULL"
# These look up attributes in C, by names that may have been computed.
_REFLECTION = frozenset({"attrgetter", "methodcaller", "__getattribute__"})
ATTRIBUTE_HOOKS = "__getattr__", "__getattribute__"


class Names(NamedTuple):
    globals: tuple[
        tuple[str, ...], ...
    ]  # Each use of one, and the attributes taken straight off it.
    imports: tuple[str, ...]
    attributes: frozenset[str]
    opened: tuple[str, ...]  # The parameters whose `__dict__` it takes.
    reads_any_attribute: bool


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Not those of nested functions, which count only if they run."""
    instructions = _instructions(code)
    named = [i for i in instructions if i.opcode in dis.hasname]
    used = [
        (i.argval, *(x.argval for x in takewhile(_loads_attribute, instructions[at + 1 : at + 9])))
        for at, i in enumerate(instructions)
        if i.opname in _USES_GLOBAL
    ]
    attributes = {i.argval for i in named if "ATTR" in i.opname or "METHOD" in i.opname}
    attributes |= {i.argval for i in named if i.opname == "IMPORT_FROM"}
    for text in code.co_consts:
        if isinstance(text, str):
            attributes.update(re.findall(r"\.(\w+)(?=[^{\s]*\})", text))  # "{0.name}".format(x)

    rebound = {i.argval for i in instructions if i.opname in ("STORE_FAST", "STORE_DEREF")}
    fixed = set(code.co_varnames[: code.co_argcount]) - rebound
    pairs = pairwise(instructions)
    owners = [a for a, b in pairs if b.opname == "LOAD_ATTR" and b.argval == "__dict__"]
    opened = [i.argval for i in owners if _loads_local(i) and i.argval in fixed]
    reflects = code.co_name not in ATTRIBUTE_HOOKS and not _REFLECTION.isdisjoint(code.co_names)
    has_class_pattern = any(i.opname == "MATCH_CLASS" for i in instructions)
    return Names(
        tuple(dict.fromkeys(used)),
        tuple(i.argval for i in named if i.opname == "IMPORT_NAME"),
        frozenset(attributes - {"__dict__"}),
        tuple(opened),
        reflects or has_class_pattern or len(opened) < len(owners),
    )


def lines_using(code: CodeType, name: str) -> list[tuple[bool, int]]:
    """Whether each use of the name is a write, and its line."""
    return [
        (i.opname.startswith("STORE"), i.positions.lineno)
        for i in _instructions(code)
        if i.opname != "LOAD_CONST" and isinstance(i.argval, str) and i.argval == name
        if i.positions and i.positions.lineno
    ]


class Constant(NamedTuple):
    value: Any


class Path(NamedTuple):
    """A variable, and attributes of it, as in `self.config.name`."""

    variable: str
    is_global: bool
    attributes: tuple[str, ...]


@lru_cache(maxsize=4096)
def arguments_at(code: CodeType, offset: int) -> Sequence[Constant | Path | None]:
    """What the call at this offset is given. None stands for any more complex expression."""
    *before, call = [i for i in _instructions(code) if i.offset <= offset]
    if call.opname != "CALL" or call.is_jump_target:
        return ()
    arguments: list[Constant | Path | None] = []
    for _ in range(call.arg or 0):
        # Going backwards, an expression is whole once it has put one value on the stack.
        expression, pushed = list[dis.Instruction](), 0
        while pushed < 1:
            if (i := before.pop()).is_jump_target or i.opcode in dis.hasjrel:
                return ()
            if i.opname == "PRECALL" and not (arguments or expression):
                continue  # It belongs to the call itself.
            pushed += 1 if _loads_local(i) else dis.stack_effect(i.opcode, i.arg)
            expression.insert(0, i)
        arguments.insert(0, _simple([i for i in expression if i.opname not in _NO_EFFECT]))
    return arguments


def _simple(expression: Sequence[dis.Instruction]) -> Constant | Path | None:
    first, *rest = expression
    if first.opname == "LOAD_CONST" and not rest:
        return Constant(first.argval)
    is_global = first.opname in _LOADS_GLOBAL
    if (is_global or _loads_local(first)) and all(i.opname == "LOAD_ATTR" for i in rest):
        return Path(first.argval, is_global, tuple(i.argval for i in rest))
    return None


def _loads_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval != "__dict__"


def _loads_local(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """With each of Python 3.13's fused pairs, such as STORE_FAST_LOAD_FAST, taken apart."""
    instructions = []
    for i in dis.get_instructions(code):
        if i.opcode in dis.haslocal and isinstance(i.argval, tuple):
            parts = zip(re.findall(r"(?:LOAD|STORE)_FAST", i.opname), i.argval, strict=True)
            instructions += [
                i._replace(opname=name, opcode=dis.opmap[name], arg=0, argval=variable)
                for name, variable in parts
            ]
        else:
            instructions.append(i)
    return instructions
