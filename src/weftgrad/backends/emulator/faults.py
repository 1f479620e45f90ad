"""How the emulator stops. A check raises a Fault, and its catcher says where the kernel was."""

from __future__ import annotations

from typing import Any

from weftgrad.backends.emulator.values import Array, listed
from weftgrad.ir.kernel.asynchronous import Role, Roles
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.ir.kernel.statements import If, Kernel, Loop, Statement, Switch, While


class Fault(Exception):  # noqa: N818
    """An error in the emulated kernel, which `launch.py` turns into an EmulationError.

    Threads are numbered through the whole launch: task * threads per task + thread.
    """

    def __init__(self, what: str, thread: int, *, other: int | None = None, mark: int = 0) -> None:
        self.what, self.thread = what, thread
        self.other = other  # In a race, the thread on the other side.
        self.mark = mark  # Of the undefined value at fault.


def first(where: Array, *arrays: Array) -> list[Any]:
    """What each array holds at the first place where `where` is true."""
    return [found[0].item() for found in listed(where, *arrays)]


def require_defined(marks: Array | None, where: Array, threads: Array, use: str) -> None:
    if marks is not None and (undefined := (marks != 0) & where).any():
        thread, mark = first(undefined, threads, marks)
        raise Fault(f"an uninitialised value {use}", thread, mark=mark)


def quote(statement: Statement) -> str:
    """A statement as printed IR, without the blocks inside it."""
    match statement:
        case Loop() | While() | Role() | Roles():
            statement = statement.replace(body=())
        case If():
            statement = statement.replace(yes=(), no=())
        case Switch():
            statement = statement.replace(cases=(), default=())
    _, *lines = print_kernel(Kernel("k", (), (), (), (), (statement,))).splitlines()
    return "\n".join(line for line in lines if not line.startswith(" " * 8))
