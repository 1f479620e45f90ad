"""Runs consecutive kernels: launch by launch at first, and as one CUDA graph once reused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weftgrad.backends.cuda.driver import Context, call
from weftgrad.backends.cuda.function import Function
from weftgrad.backends.cuda.tensor_maps import TensorMaps
from weftgrad.codegen.render.lanes import ALIGNMENT
from weftgrad.errors import CompilerError
from weftgrad.ir.plan import Execute
from weftgrad.runtime.linking import Table

DIRECT_RUNS = 2  # Building a graph costs about as much as this many runs without one.
Words = np.ndarray[Any, np.dtype[np.int64]]


@dataclass(frozen=True)
class KernelLaunch:
    """One kernel's `cuLaunchKernel`. Its grid and arguments are words that each run patches."""

    function: Function
    threads: int
    first_word: int  # Its count of tasks, which its arguments follow.
    pointers: Words  # To its arguments.
    parameters: int  # The address of those.


class Launches:
    """Consecutive kernels of one stream. Calling it patches their words and enqueues them."""

    def __init__(
        self, context: Context, steps: Sequence[tuple[Execute, Function]], table: Table
    ) -> None:
        self._context, words = context, [table.launch(step) for step, _ in steps]
        pairs = np.array([pair for part in words for pair in part], np.int64).reshape(-1, 2)
        self._entries, self._constants = pairs.T.copy()
        self._words = np.zeros(len(pairs), np.int64)

        self._launches, self._maps, first = [], [], 0
        for (step, function), part in zip(steps, words, strict=True):
            if any(access.offset % ALIGNMENT for access in step.accesses):
                # On the card, this would ruin the context.
                raise CompilerError(f"an argument of {function.name} is at an odd offset")
            code, arguments = table.programs[step.kernel].code, self._words[first + 1 :]
            places = [arguments.ctypes.data + 8 * i for i in range(len(part) - 1)]
            if code.maps:
                self._maps.append(TensorMaps(code.maps, self._words[first : first + len(part)]))
                places += self._maps[-1].places
            pointers = np.array([*places, 0], np.int64)
            self._launches.append(
                KernelLaunch(function, code.threads, first, pointers, pointers.ctypes.data)
            )
            first += len(part)
        self._counts = np.array([launch.first_word for launch in self._launches], np.intp)
        self._names = [launch.function.name for launch in self._launches]
        self._runs, self._may_be_a_graph = 0, len(steps) > 1 and context.may_use_graphs()
        self._graph: CudaGraph | None = None

    def __call__(self, entries: Words) -> None:
        np.add(entries[self._entries], self._constants, out=self._words)
        for maps in self._maps:
            maps.update()
        counts = self._words[self._counts].tolist()
        self._runs += 1
        # A graph's node cannot have an empty grid, so a run with one goes without the graph.
        if self._runs > DIRECT_RUNS and self._may_be_a_graph and min(counts) > 0:
            self._graph = self._graph or CudaGraph(self._context, self._launches, self._words)
            self._graph.launch(self._words)
        else:
            for launch, tasks in zip(self._launches, counts, strict=True):
                if tasks > 0:
                    grid, block = (tasks, 1, 1), (launch.threads, 1, 1)
                    launch.function.enqueue(grid, block, launch.parameters)
        self._context.last_kernels = self._names


class CudaGraph:
    """A chain of kernel nodes, each updated when its copy of the words is stale.

    An update does not affect the launches that are already queued.
    """

    def __init__(self, context: Context, launches: Sequence[KernelLaunch], words: Words) -> None:
        self._context, self._launches, self._held = context, launches, words.copy()
        self._about = f"{launches[0].function.name} and {len(launches) - 1} more"
        firsts = [launch.first_word for launch in launches]
        self._node_of_word = np.searchsorted(firsts, np.arange(len(words)), side="right") - 1
        graph = call(cu.cuGraphCreate, 0, about=self._about)
        context.release_with(self, cu.cuGraphDestroy, graph)  # Updates need its nodes.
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
        call(cu.cuGraphLaunch, self._handle, self._context.stream, about=self._about)


_UNKNOWN = -(2**63)  # No address, count or variable has this value.


def _node_settings(launch: KernelLaunch, words: Words) -> Any:
    settings = cu.CUDA_KERNEL_NODE_PARAMS()
    settings.func, settings.kernelParams = launch.function.handle, launch.parameters
    settings.gridDimX, settings.gridDimY, settings.gridDimZ = int(words[launch.first_word]), 1, 1
    settings.blockDimX, settings.blockDimY, settings.blockDimZ = launch.threads, 1, 1
    settings.sharedMemBytes = launch.function.shared_bytes
    return settings
