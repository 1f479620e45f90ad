"""A Plan, compiled and linked: give it input buffers, and it runs in one call to the back end."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

from weftgrad import settings
from weftgrad.ir.cost import Cost
from weftgrad.ir.index import Index, Var, evaluate
from weftgrad.ir.plan import Access, Memory, Plan, Step
from weftgrad.kernel.passes import Options
from weftgrad.runtime import cache
from weftgrad.runtime.buffer import Buffer, claim
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import Accelerator, Backend, Program
from weftgrad.runtime.programs import compile_programs, find_program


class Executable:
    def __init__(
        self,
        backend: Backend,
        programs: Sequence[Program],
        steps: Sequence[Step],
        memory: Memory,
        variables: Sequence[Var],
    ) -> None:
        self.backend, self.programs, self.steps = backend, programs, steps
        self.memory, self.variables = memory, variables
        self.cost = sum((programs[step.kernel].cost for step in steps), Cost())
        self._overwritten = [region for region in memory.results if region < memory.inputs]
        self._replay = backend.link(programs, steps, memory, len(variables))
        self._launches: cache.Recent[tuple[int, ...], tuple[Any, ...]] = cache.Recent(4096)
        self._shown: set[str] = set()

    def allocate(self) -> list[Buffer]:
        """The regions for results. Apart from `run`, so that failing here changes nothing."""
        self._replay.reserve()
        allocate = self.backend.allocator.allocate
        return [allocate(nbytes) for nbytes in self.memory.fresh]

    def claim(self, regions: list[Buffer]) -> list[Buffer]:
        """Given inputs and allocated regions: the buffers that will hold the results.

        An input is overwritten in place only if `regions` holds the last reference to it.
        """
        for region in self._overwritten:
            claim(regions, region)
        return [regions[region] for region in self.memory.results]

    def run(self, regions: list[Buffer], values: tuple[int, ...]) -> None:
        numbers, ops, touched = self._launches.get(values) or self._bind(values)
        addresses = [buffer.address for buffer in regions]
        if settings.DEBUG.value >= 2:
            seconds = self._run_and_report(addresses, numbers)
        else:
            start = time.perf_counter()
            self._replay(addresses, numbers)
            seconds = time.perf_counter() - start
        GlobalCounters.time_sum_s += seconds
        GlobalCounters.kernel_count += len(self.steps)
        GlobalCounters.global_ops += ops
        GlobalCounters.global_mem += touched

    def _bind(self, values: tuple[int, ...]) -> tuple[Any, ...]:
        bound = dict(zip(self.variables, values, strict=True))
        tasks = [evaluate(p.tasks, bound) for p in self.programs if isinstance(p.tasks, Index)]
        cost = self.cost.at(bound)
        return self._launches.put(values, ((*values, *tasks), cost.ops, cost.touched))

    def _run_and_report(self, addresses: list[int], numbers: tuple[int, ...]) -> float:
        bound, total = dict(zip(self.variables, numbers, strict=False)), 0.0
        for number, step in enumerate(self.steps, GlobalCounters.kernel_count + 1):
            program = self.programs[step.kernel]
            if settings.DEBUG >= 4 and program.key not in self._shown:
                self._shown.add(program.key)
                print(program.code.source)
            replay = self.backend.link(self.programs, [step], self.memory, len(self.variables))
            seconds = max(self._measure(partial(replay, addresses, numbers)), 1e-9)
            ops, _, touched = astuple(program.cost.at(bound))
            rates = f"{ops / seconds / 1e9:8.1f} GFLOP/s {touched / seconds / 1e9:7.1f} GB/s"
            label = f"{self.backend.allocator.device} {number:5} {program.name:44}"
            print(f"{label} {seconds * 1e6:10.1f} us {rates}")
            total += seconds
        return total

    def _measure(self, run: Callable[[], None]) -> float:
        if isinstance(self.backend, Accelerator):
            return self.backend.measure(run)
        start = time.perf_counter()
        run()
        self.backend.synchronize()
        return time.perf_counter() - start


def load_or_build(
    graph_digest: str, build: Callable[[], Plan], backend: Backend, options: Options
) -> Executable:
    """The executable from the disk cache, or else from the plan that `build` gives."""
    key = cache.make_key("plan", graph_digest, backend.identity, backend.target, options)
    stored = None if settings.DEBUG >= 5 else cache.load(key)  # That level prints the kernels' IR.
    if stored is not None:
        found = [program for name in stored["programs"] if (program := find_program(name))]
        if len(found) == len(stored["programs"]):
            steps = [
                Step(k, tuple(Access(*a) for a in uses), tuple(v)) for k, uses, v in stored["steps"]
            ]
            inputs, fresh, results, arena_bytes = stored["memory"]
            memory = Memory(inputs, tuple(fresh), tuple(results), arena_bytes)
            return Executable(backend, found, steps, memory, [Var(*v) for v in stored["variables"]])
    plan = build()
    programs = compile_programs(plan.kernels, backend, options)
    stored = {
        "programs": [program.key for program in programs],
        "steps": [
            (s.kernel, [list(vars(a).values()) for a in s.accesses], s.variables)
            for s in plan.steps
        ],
        "memory": astuple(plan.memory),
        "variables": [var.fields for var in plan.variables],
    }
    cache.save(key, stored)
    return Executable(backend, programs, plan.steps, plan.memory, plan.variables)
