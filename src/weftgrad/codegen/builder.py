"""Writes kernel IR from Python: `with` blocks open loops and branches, and calls add statements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from weftgrad.errors import CompilerError
from weftgrad.ir.coordinates import unflatten
from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import FALSE, TRUE, Expr, Op
from weftgrad.ir.index import Shape, Size, Var, counter, high, minimum, symbols_of
from weftgrad.ir.kernel.asynchronous import Role, Roles
from weftgrad.ir.kernel.statements import (
    Assign,
    Atomic,
    Barrier,
    Block,
    Break,
    Buffer,
    If,
    Kernel,
    Local,
    Loop,
    Space,
    Statement,
    Store,
    Switch,
    While,
    statements_in,
)
from weftgrad.ir.node import Node, substitute
from weftgrad.ir.target import Target


class Builder:
    """Collects one kernel's statements, in order. `finish` gives the Kernel.

        b = Builder("double", target)
        row = b.task(rows)
        with b.loop(0, columns) as i:
            b.store(y, row * columns + i, Load(x, row * columns + i) * 2)
        kernel = b.finish()

    Expressions are pure and need no builder. Nothing is checked here: the verifier does that, and
    `weftgrad.kernel.Builder` is the checked front for users.
    """

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target = name, target
        self._grid: list[tuple[Var, Size]] = []
        self._block: list[tuple[Var, int]] = []
        self._statements: list[Statement] = []
        self._numbers = itertools.count()
        self._last_condition: Expr | None = None  # Of the `if_` that has just ended.

    def _fresh(self, hint: str) -> str:
        return f"{hint}_{next(self._numbers)}"

    @contextmanager
    def _collecting(self) -> Iterator[list[Statement]]:
        outer, self._statements, self._last_condition = self._statements, [], None
        try:
            yield self._statements
        finally:
            self._statements, self._last_condition = outer, None

    def add(self, statement: Statement) -> None:
        self._statements.append(statement)
        self._last_condition = None

    def task(self, count: Size) -> Size:
        """Adds an axis to the grid, and gives the running task's index along it."""
        if count == 1:
            return 0
        self._grid.append((counter(self._fresh("task"), 0, count), count))
        return self._grid[-1][0]

    def thread(self, count: int) -> Var:
        """Adds an axis to the block, and gives the running thread's index along it."""
        self._block.append((counter(self._fresh("thread"), 0, count), count))
        return self._block[-1][0]

    def scratch(self, dtype: DType, size: Size, hint: str, space: Space = Space.SHARED) -> Buffer:
        """A buffer of each task, by default. One in global memory is placed by the planner."""
        return Buffer(self._fresh(hint), dtype, size, space)

    def local(self, value: Expr, shape: Shape | None = None, hint: str = "v") -> Local:
        """A new local that holds the current value of `value`."""
        local = Local(self._fresh(hint), value.dtype, value.shape if shape is None else shape)
        self.assign(local, value)
        return local

    def assign(self, local: Local, value: Expr) -> None:
        self.add(Assign(local, value))

    def store(self, buffer: Buffer, offset: Size, value: Expr, mask: Expr = TRUE) -> None:
        self.add(Store(buffer, offset, value, mask))

    def atomic(self, op: Op, buffer: Buffer, offset: Size, value: Expr) -> None:
        self.add(Atomic(op, buffer, offset, value))

    def barrier(self, *buffers: Buffer) -> None:
        self.add(Barrier(buffers))

    @contextmanager
    def loop(self, start: Size, stop: Size, hint: str = "i") -> Iterator[Size]:
        """Gives the counter. A loop of exactly one trip leaves just its body."""
        if stop - start == 1 and all(isinstance(s, Var) for s in symbols_of(start)):
            with self._collecting() as body:
                yield start
            if _breaks_out(body):  # Without a loop of its own, it would leave the enclosing one.
                body = [Loop(counter(self._fresh(hint), 0, 1), 0, 1, tuple(body))]
            self._statements += body
            return
        var = counter(self._fresh(hint), start, stop)
        with self._collecting() as body:
            yield var
        if high(stop - start) > 0:
            self.add(Loop(var, start, stop, tuple(body)))

    @contextmanager
    def while_(self, condition: Expr) -> Iterator[None]:
        with self._collecting() as body:
            yield
        self.add(While(condition, tuple(body)))

    def break_(self) -> None:
        self.add(Break())

    @contextmanager
    def if_(self, condition: Expr, rare: bool = False) -> Iterator[None]:
        with self._collecting() as body:
            yield
        if condition is TRUE:
            self._statements += body
        elif condition is not FALSE:
            self.add(If(condition, tuple(body), (), rare))
        self._last_condition = condition

    @contextmanager
    def else_(self) -> Iterator[None]:
        if (condition := self._last_condition) is None:
            raise CompilerError(f"in {self.name}, else_ does not come right after an if_")
        with self._collecting() as body:
            yield
        if condition is FALSE:
            self._statements += body
        elif condition is not TRUE:
            self.add(self._statements.pop().replace(no=tuple(body)))

    @contextmanager
    def switch(self, value: Expr) -> Iterator[Callable[[int], AbstractContextManager[None]]]:
        """Gives `case`, for `with case(3):`. Statements outside any case are the default."""
        cases: list[tuple[int, Block]] = []

        @contextmanager
        def case(number: int) -> Iterator[None]:
            with self._collecting() as body:
                yield
            cases.append((number, tuple(body)))

        with self._collecting() as default:
            yield case
        self.add(Switch(value, tuple(cases), tuple(default)))

    @contextmanager
    def roles(self, *barriers: tuple[Buffer, int]) -> Iterator[None]:
        """Warp specialisation. Holds a `role` for each part of the block, and nothing else."""
        with self._collecting() as body:
            yield
        self.add(Roles(barriers, tuple(body)))  # type: ignore[arg-type]

    @contextmanager
    def role(self, threads: int, registers: int = 0) -> Iterator[None]:
        with self._collecting() as body:
            yield
        self.add(Role(threads, registers, tuple(body)))

    def inline(self, kernel: Kernel, task: Size) -> None:
        """Runs one task of another kernel, whose threads become this one's. No name may clash."""
        places = zip(kernel.grid, unflatten(task, [n for _, n in kernel.grid]), strict=True)
        # The minimum changes no value. It gives each the bounds that its variable had.
        bounded = {var: minimum(place, min(var.high, 2**62)) for (var, _), place in places}
        self._statements += substitute(kernel.body, bounded)
        self._block = list(kernel.block)
        if shared := [buffer for buffer in kernel.buffers if buffer.space is Space.SHARED]:
            self.barrier(*shared)  # The next task will write to them.

    @contextmanager
    def let(self, var: Var, value: Size) -> Iterator[None]:
        """Gives a variable a value within its bounds, as the counter of a loop of one trip."""
        with self._collecting() as body:
            yield
        self.add(Loop(var, value, value + 1, tuple(body)))

    def finish(self) -> Kernel:
        """The kernel. Its arguments are the buffers and variables that it uses, sorted by name."""
        body = tuple(self._statements)
        symbols: set[Node] = set().union(*(statement.symbols for statement in body))
        symbols.update(*(count.symbols for _, count in self._grid if isinstance(count, Node)))
        symbols -= {s.var for s in statements_in(body) if isinstance(s, Loop)}
        symbols -= {var for var, _ in (*self._grid, *self._block)}
        buffers = sorted((s for s in symbols if isinstance(s, Buffer)), key=_by_name)
        variables = sorted((s for s in symbols if isinstance(s, Var)), key=_by_name)
        buffers.sort(key=lambda buffer: buffer.space is not Space.GLOBAL)
        grid, block = tuple(self._grid), tuple(self._block)
        return Kernel(self.name, tuple(buffers), tuple(variables), grid, block, body)


def _breaks_out(block: Iterable[Statement]) -> bool:
    """Whether the block has a `break` that no loop within it catches."""
    return any(
        isinstance(statement, Break) or any(map(_breaks_out, statement.blocks()))
        for statement in block
        if not isinstance(statement, Loop | While)
    )


def _by_name(symbol: Buffer | Var) -> tuple[int, str]:
    return len(symbol.name), symbol.name  # b2 before b10
