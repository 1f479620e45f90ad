"""Runs a plan's steps: launch by launch at first, and as one CUDA graph once it is reused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weftgrad.backends.cuda.driver import STREAM, Context, call
from weftgrad.backends.cuda.function import Function
from weftgrad.errors import CompilerError
from weftgrad.ir.index import Index
from weftgrad.ir.plan import Memory, Step
from weftgrad.render.c_lanes import ALIGNMENT
from weftgrad.runtime.buffer import Arena
from weftgrad.runtime.device import Program

DIRECT_RUNS = 2  # Building a graph costs about as much as this many runs without one.
Words = np.ndarray[Any, np.dtype[np.int64]]


@dataclass(frozen=True)
class Launch:
    function: Function
    threads: int
    first_word: int  # Its count of tasks, which its arguments follow.
    parameters: int  # The address of the pointers to its arguments.


class Commands:
    """Every count of tasks and every argument is a word: an entry of a table, plus a constant.

    A run's table has 0, the regions' addresses, the arena's, and the numbers.
    """

    def __init__(
        self,
        context: Context,
        arena: Arena,
        programs: Sequence[Program],
        functions: Sequence[Function],
        steps: Sequence[Step],
        memory: Memory,
        variables: int,
    ) -> None:
        self._context, self._arena, self._temporaries = context, arena, memory.arena_bytes
        words = _describe_words(programs, steps, memory, variables)
        pairs = np.array([pair for part in words for pair in part], np.int64).reshape(-1, 2)
        self._entries, self._constants = pairs.T.copy()
        self._words = np.zeros(len(pairs), np.int64)
        self._pointers = self._words.ctypes.data + 8 * np.arange(len(pairs) + 1, dtype=np.int64)

        self._launches, first = [], 0
        for step, part in zip(steps, words, strict=True):
            threads, parameters = programs[step.kernel].code.threads, self._pointers[first + 1 :]
            launch = Launch(functions[step.kernel], threads, first, parameters.ctypes.data)
            self._launches.append(launch)
            first += len(part)
        self._counts = np.array([launch.first_word for launch in self._launches], np.intp)
        self._names = [launch.function.name for launch in self._launches]
        self._runs = 0
        self._graph: Graph | None = None

    def reserve(self) -> None:
        self._context.check_process()  # Here, failing changes nothing yet.
        self._arena.reserve(self._temporaries)

    def __call__(self, addresses: list[int], numbers: Sequence[int]) -> None:
        table = np.array([0, *addresses, self._arena.address, *numbers], np.int64)
        np.add(table[self._entries], self._constants, out=self._words)
        counts = self._words[self._counts].tolist()
        self._runs += 1
        with self._context:
            # A graph's node cannot have an empty grid, so a run with one goes without the graph.
            if self._runs > DIRECT_RUNS and len(counts) > 1 and min(counts) > 0:
                self._graph = self._graph or Graph(self._context, self._launches, self._words)
                self._graph.launch(self._words)
            else:
                for launch, tasks in zip(self._launches, counts, strict=True):
                    if tasks > 0:
                        grid, block = (tasks, 1, 1), (launch.threads, 1, 1)
                        launch.function.enqueue(grid, block, launch.parameters)
            self._context.last_kernels = self._names


def _describe_words(
    programs: Sequence[Program], steps: Sequence[Step], memory: Memory, variables: int
) -> list[list[tuple[int, int]]]:
    """For each step, the entry and the constant of each of its words."""
    first_variable = memory.arena + 2
    counts, entry = [], first_variable + variables
    for program in programs:
        counts.append((entry, 0) if isinstance(program.tasks, Index) else (0, program.tasks))
        entry += isinstance(program.tasks, Index)
    words = []
    for step in steps:
        for access in step.accesses:
            if access.offset % ALIGNMENT:  # On the card, this would ruin the context.
                name = programs[step.kernel].name
                raise CompilerError(f"an argument of {name} is at the odd offset {access.offset}")
        buffers = [(1 + access.region, access.offset) for access in step.accesses]
        numbers = [(first_variable + variable, 0) for variable in step.variables]
        words.append([counts[step.kernel], *buffers, *numbers])
    return words


class Graph:
    """A chain of kernel nodes. A node keeps a copy of its words, and is repointed if they change.

    Repointing does not affect the launches that are already queued.
    """

    def __init__(self, context: Context, launches: Sequence[Launch], words: Words) -> None:
        self._launches, self._held = launches, words.copy()
        self._about = f"{launches[0].function.name} and {len(launches) - 1} more"
        firsts = [launch.first_word for launch in launches]
        self._node_of_word = np.searchsorted(firsts, np.arange(len(words)), side="right") - 1
        graph = call(cu.cuGraphCreate, 0, about=self._about)
        context.release_with(self, cu.cuGraphDestroy, graph)  # Repointing needs its nodes.
        self._nodes: list[Any] = []
        self._settings = [_node_settings(launch, words) for launch in launches]
        for launch, settings in zip(launches, self._settings, strict=True):
            after, name = self._nodes[-1:], launch.function.name
            node = call(cu.cuGraphAddKernelNode, graph, after, len(after), settings, about=name)
            self._nodes.append(node)
        self._handle = call(cu.cuGraphInstantiate, graph, 0, about=self._about)
        context.release_with(self, cu.cuGraphExecDestroy, self._handle)

    def launch(self, words: Words) -> None:
        if (changed := words != self._held).any():
            self._held[changed] = _UNKNOWN  # Should this be interrupted, it is done again.
            for number in dict.fromkeys(self._node_of_word[changed].tolist()):
                launch, settings = self._launches[number], self._settings[number]
                settings.gridDimX = int(words[launch.first_word])
                node, name = self._nodes[number], launch.function.name
                call(cu.cuGraphExecKernelNodeSetParams, self._handle, node, settings, about=name)
            self._held[:] = words
        call(cu.cuGraphLaunch, self._handle, STREAM, about=self._about)


_UNKNOWN = -(2**63)  # No address, count or variable has this value.


def _node_settings(launch: Launch, words: Words) -> Any:
    settings = cu.CUDA_KERNEL_NODE_PARAMS()
    settings.func, settings.kernelParams = launch.function.handle, launch.parameters
    settings.gridDimX, settings.gridDimY, settings.gridDimZ = int(words[launch.first_word]), 1, 1
    settings.blockDimX, settings.blockDimY, settings.blockDimZ = launch.threads, 1, 1
    settings.sharedMemBytes = launch.function.shared_bytes
    return settings
