"""Takes a code object, and gives the globals and attributes that its bytecode can look up."""

from __future__ import annotations

import dis
import re
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_LOADS_GLOBAL = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
_NO_EFFECT = "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "PUSH_NULL"
# These look up attributes in C, by names that may have been computed.
_REFLECTION = frozenset({"attrgetter", "methodcaller", "__getattribute__"})
ATTRIBUTE_HOOKS = "__getattr__", "__getattribute__"


class Constant(NamedTuple):
    value: Any


class Path(NamedTuple):
    """A variable, and attributes of it, as in `self.config.name`."""

    variable: str
    is_global: bool
    attributes: tuple[str, ...]


class Names(NamedTuple):
    """What one code object may look up or assign."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    paths: tuple[Path, ...]  # From variables that have their values when the function starts.
    loose: frozenset[str]  # The attributes that it takes of anything else, or "*" for all.
    stored_variables: frozenset[str]  # Globals, and those of closures.
    stored_attributes: frozenset[str]


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """It leaves out nested functions, which count only if they run."""
    instructions = _instructions(code)

    def arguments_of(*opnames: str) -> list[Any]:
        return list(dict.fromkeys(i.argval for i in instructions if i.opname in opnames))

    count = code.co_argcount + code.co_kwonlyargcount
    fixed = {*code.co_varnames[:count], *code.co_freevars}
    fixed -= {*arguments_of("STORE_FAST", "STORE_DEREF")}
    paths: list[Path] = []
    loose, is_on_a_path = _names_for_c(code, instructions), False
    for i in instructions:
        if not _uses_attribute(i):
            is_global = i.opname == "LOAD_GLOBAL"
            if is_on_a_path := is_global or (_loads_local(i) and i.argval in fixed):
                paths.append(Path(i.argval, is_global, ()))
        elif is_on_a_path and not i.is_jump_target and "SUPER" not in i.opname:
            paths[-1] = paths[-1]._replace(attributes=(*paths[-1].attributes, i.argval))
            is_on_a_path = i.opname.startswith("LOAD")
        else:
            loose.add("*" if i.argval == "__dict__" else i.argval)
            is_on_a_path = False
    return Names(
        tuple(arguments_of(*_LOADS_GLOBAL, "STORE_GLOBAL", "DELETE_GLOBAL")),
        tuple(arguments_of("IMPORT_NAME")),
        tuple(path for path in dict.fromkeys(paths) if path.attributes),
        frozenset(loose),
        frozenset(arguments_of("STORE_GLOBAL", "STORE_DEREF")),
        frozenset(arguments_of("STORE_ATTR", "DELETE_ATTR")),
    )


def _names_for_c(code: CodeType, instructions: Sequence[dis.Instruction]) -> set[str]:
    """Attributes that it may have C look up, which Python does not report."""
    texts = [x for item in code.co_consts for x in (item if type(item) is tuple else [item])]
    texts = [text for text in texts if isinstance(text, str)]
    names = {x for text in texts for x in re.findall(r"\.(\w+)(?=[^{\s]*\})", text)}  # "{0.name}"
    if any(i.opname == "MATCH_CLASS" for i in instructions):
        names.update(texts, ["__match_args__"])
    reflects = code.co_name not in ATTRIBUTE_HOOKS and not _REFLECTION.isdisjoint(code.co_names)
    # The low bit is set where a global is loaded to be called, and not to be passed to `map`.
    loaded = {i.argval for i in instructions if i.opname == "LOAD_GLOBAL" and not (i.arg or 0) & 1}
    return names | {"*"} if reflects or loaded & {"getattr", "hasattr", "vars"} else names


def lines_using(code: CodeType, name: str) -> list[tuple[bool, int]]:
    """Whether each use of the name is a write, and its line."""
    return [
        (i.opname.startswith("STORE"), i.positions.lineno)
        for i in _instructions(code)
        if i.opname != "LOAD_CONST" and isinstance(i.argval, str) and i.argval == name
        if i.positions and i.positions.lineno
    ]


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


def _uses_attribute(instruction: dis.Instruction) -> bool:
    return "_ATTR" in instruction.opname or instruction.opname in ("LOAD_METHOD", "IMPORT_FROM")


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
