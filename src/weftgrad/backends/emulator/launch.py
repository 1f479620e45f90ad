"""Takes a lowered kernel and its arguments, checks the launch, and runs its tasks in batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from weftgrad.backends.emulator.arguments import open_arguments
from weftgrad.backends.emulator.buffers import Elements, Scratch, Shared
from weftgrad.backends.emulator.expressions import lanes_of
from weftgrad.backends.emulator.faults import Fault, quote
from weftgrad.backends.emulator.memory import Region
from weftgrad.backends.emulator.roles import take_turns
from weftgrad.backends.emulator.statements import Group
from weftgrad.backends.emulator.steps import Steps
from weftgrad.backends.emulator.values import Array, Value
from weftgrad.errors import EmulationError
from weftgrad.ir.index import Var, evaluate
from weftgrad.ir.kernel.asynchronous import roles_of, shared_layout
from weftgrad.ir.kernel.images import WITHOUT_TEXELS, Image
from weftgrad.ir.kernel.statements import Buffer, Kernel, Space
from weftgrad.ir.rewrite import rewrite
from weftgrad.ir.target import Target

# A batch is large enough to hide what a call to NumPy costs, and small enough to stay in memory.
BATCH_THREADS = 1 << 14
BATCH_ELEMENTS = 1 << 24


def run_kernel(
    kernel: Kernel,
    target: Target,
    arguments: Sequence[Region | Array],
    variables: Sequence[int] = (),
    tasks: int | None = None,
) -> None:
    """Runs a lowered kernel, or raises an EmulationError. By default it runs the whole grid.

    An argument is an array, which is changed in place, or a `DeviceMemory.region` at an address.
    """
    given, taken = (len(arguments), len(variables)), (len(kernel.arguments), len(kernel.variables))
    if given != taken:
        raise EmulationError(f"{kernel.name} takes {taken} buffers and variables, not {given}")
    launch = _Grid(kernel, target, dict(zip(kernel.variables, variables, strict=True)))
    tasks = math.prod(launch.grid.values()) if tasks is None else tasks
    launch.check_limits(tasks)
    regions = {
        buffer: launch.fitted(buffer, held if isinstance(held, Region) else Region.of(held))
        for buffer, held in zip(kernel.arguments, arguments, strict=True)
    }
    memory = open_arguments(kernel, regions, launch.threads)
    steps, batch = _prepare(kernel)
    with np.errstate(all="ignore"):
        for start in range(0, tasks, batch):
            launch.run(steps, memory, np.arange(start, min(start + batch, tasks)))


@lru_cache(maxsize=256)
def _prepare(kernel: Kernel) -> tuple[Steps, int]:
    """A kernel's steps, and how many of its tasks to run at once."""
    if any(isinstance(buffer, Image) for buffer in kernel.arguments):
        kernel = rewrite(kernel, WITHOUT_TEXELS)
    steps, threads = Steps(kernel), math.prod(extent for _, extent in kernel.block)
    if roles_of(kernel):  # They wait for each other in their own time.
        return steps, 1
    copies = {Space.GLOBAL: 0, Space.SHARED: 1, Space.REGISTER: threads}
    elements = sum(buffer.max_size * copies[buffer.space] for buffer in kernel.buffers)
    elements += threads * sum(map(lanes_of, steps.nodes))
    return steps, max(1, min(BATCH_THREADS // threads, BATCH_ELEMENTS // max(elements, 1)))


class _Grid:
    """One launch: its extents and limits, and the message for a fault in it."""

    def __init__(self, kernel: Kernel, target: Target, variables: dict[Var, int]) -> None:
        self.kernel, self.target = kernel, target
        self.variables = {var: int(number) for var, number in variables.items()}
        for var, number in self.variables.items():
            bounds = f"its bounds [{var.low}, {var.high}]"
            self.require(var.low <= number <= var.high, f"{var} is {number}, outside {bounds}")
        self.grid = {var: max(evaluate(extent, self.variables), 0) for var, extent in kernel.grid}
        self.threads = math.prod(extent for _, extent in kernel.block)

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise EmulationError(f"cannot launch {self.kernel.name}: {otherwise}")

    def check_limits(self, tasks: int) -> None:
        points = math.prod(self.grid.values())
        self.require(0 <= tasks <= points, f"{tasks} tasks do not fit its grid of {points}")
        total = tasks * self.threads
        self.require(total < 2**31, f"{total} threads are too many to emulate")
        if (limits := self.target.threads) is None:
            self.require(not self.kernel.block, "it has threads, and the target has none")
            return
        for what, wanted, most in (
            ("tasks", tasks, limits.most_tasks),
            ("threads in a task", self.threads, limits.most_per_task),
            ("bytes of shared memory", shared_layout(self.kernel)[1], limits.shared_bytes),
        ):
            self.require(wanted <= most, f"it has {wanted} {what}, and the target allows {most}")

    def fitted(self, buffer: Buffer, region: Region) -> Region:
        alignment = max(self.target.alignment, buffer.dtype.itemsize)
        place = f"{region.address:#x} is not a multiple of {alignment}"
        self.require(region.address % alignment == 0, f"{buffer.name} is misaligned: {place}")
        nbytes = evaluate(buffer.nbytes, self.variables)
        short = f"{buffer.name} has {region.data.size} bytes, and needs {nbytes}"
        self.require(region.data.size >= nbytes, short)
        return region.part(0, nbytes)

    def run(self, steps: Steps, arguments: dict[Buffer, Elements], tasks: Array) -> None:
        buffers = dict(arguments)
        for buffer in self.kernel.buffers:
            if buffer.space is Space.SHARED and self.threads > 1:
                buffers[buffer] = Shared(buffer, len(tasks))
            elif buffer.space is not Space.GLOBAL:
                buffers[buffer] = Scratch(buffer, (len(tasks), self.threads))
        task, thread = tasks.reshape(1, -1, 1), np.arange(self.threads).reshape(1, 1, -1)
        group = Group(self.target, (task * self.threads + thread).astype(np.int32), buffers)
        places = _unflatten(task, self.grid) | _unflatten(thread, dict(self.kernel.block))
        try:
            for var, place in places.items():
                group.bind(var, Value(place.item() if place.size == 1 else place))
            group.values |= {var: Value(number) for var, number in self.variables.items()}
            group.evaluate(steps.prologue)
            for roles in group.run(steps.body, group.active):
                for turn in take_turns(group, roles):
                    group = turn
        except Fault as fault:
            raise EmulationError(self.explain(fault, group)) from None

    def explain(self, fault: Fault, group: Group) -> str:
        def who(number: int) -> str:
            return "task {}, thread {}".format(*divmod(number, self.threads))

        what = fault.what if fault.other is None else f"{fault.what} {who(fault.other)}"
        lines = [f"{self.kernel.name}, {who(fault.thread)}: {what}"]
        if group.statement is not None:
            lines += ["in the statement", quote(group.statement)]
        if fault.mark:
            statement, buffer = list(group.reads)[fault.mark // 2 - 1]
            lines += [f"The value comes from the read of {buffer.name} in", quote(statement)]
        return "\n".join(lines)


def _unflatten(number: Array, extents: dict[Var, int]) -> dict[Var, Array]:
    """Row-major. Not `np.unravel_index`, which NumPy 2.4 gets wrong on long columns."""
    places = {}
    for var, extent in reversed(extents.items()):
        number, places[var] = np.divmod(number, extent)
    return places
