"""Takes a plan's programs and steps, and schedules and links them to run on any buffers."""

from __future__ import annotations

import math
import operator
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from weftgrad.ir import watching
from weftgrad.ir.index import Index, Var, evaluate, high, symbols_of
from weftgrad.ir.kernel.cost import Cost
from weftgrad.ir.plan import Copy, Execute, Memory, Placement, Step
from weftgrad.runtime import cache, profile
from weftgrad.runtime.backend import Immediate, Link
from weftgrad.runtime.buffer import Allocator, DeviceBuffer, Mapped
from weftgrad.runtime.commands import Batch
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import Device
from weftgrad.runtime.host_steps import HostStep
from weftgrad.runtime.linking import Table
from weftgrad.runtime.program import Program
from weftgrad.runtime.scheduler import schedule
from weftgrad.support import settings

# What one core does in about a tenth of a second. Ctrl-C takes effect between batches.
BATCH_OPS, BATCH_BYTES = 1e10, 1e9

_timing = settings.reader(settings.PROFILE, settings.DEBUG)


@dataclass(frozen=True)
class Segment:
    """What is submitted at once: a linked batch, or a step that the host does itself."""

    link: Link
    timed: Sequence[tuple[str, Step]]  # The steps that it has timestamps for, with their queues.


@dataclass(frozen=True, slots=True)
class Parameter:
    """What an input must be for the kernels to stay within it."""

    number: int
    allocator: Allocator  # That of its device.
    nbytes: int  # At least.


class Packer(NamedTuple):
    """A compiled `Prepack`."""

    layout: str
    weights: Sequence[int]
    executable: Executable


class Executable:
    """A Plan with its kernels compiled, and its batches linked on first use. It has no buffers."""

    def __init__(
        self,
        programs: Sequence[Program],
        steps: Sequence[Step],
        memory: Memory,
        variables: Sequence[Var] = (),
        placements: Sequence[Placement] = (),
        packers: Sequence[Packer] = (),
    ) -> None:
        self.programs, self.steps, self.memory = programs, steps, memory
        self.variables, self.placements, self.packers = variables, placements, packers
        self.is_sharded = any(len(placement.devices) > 1 for placement in placements)
        self.overwritten = [region for region in memory.results if region < memory.inputs]
        self._backends = {name: Device[name] for name in memory.devices}
        self.ends_in_host_memory = not self.is_sharded and all(
            x.queues and x.queues.holds_the_host and isinstance(x.allocator.raw, Mapped)
            for x in self._backends.values()
        )
        self._table = Table(programs, memory.devices, len(variables))
        self.parameters = self._parameters()

        # Fresh regions and arenas, each with its allocator and its bytes.
        allocators = [Device[name].allocator for name in memory.devices[memory.inputs :]]
        own = list(zip(allocators, memory.fresh + memory.arenas, strict=True))
        self._fresh, self.arenas = own[: len(memory.fresh)], own[len(memory.fresh) :]
        self._recycled = [  # The emulator is told that these regions start out undefined.
            (region, backend, nbytes)
            for region, (allocator, nbytes) in enumerate(own, memory.inputs)
            if nbytes and isinstance(backend := Device[allocator.device], Immediate)
        ]
        costs = Counter(map(self._cost_of, steps))
        self.cost = sum((cost * count for cost, count in costs.items()), Cost())
        # For each set of sizes: the table's last entries, and the run's operations and bytes.
        self._by_sizes: cache.Recent[tuple[int, ...], tuple[Any, ...]] = cache.Recent(4096)
        self._segments: dict[tuple[Any, ...], list[Segment]] = {}  # By the timing settings.
        self.segments: list[Segment] = []  # For the run that has been reserved.
        self._shown: set[str] = set()

    def _cost_of(self, step: Step) -> Cost:
        if isinstance(step, Execute):
            return self.programs[step.kernel].cost
        return Cost(0, moved := 2 * step.accesses[0].nbytes, moved)

    def _parameters(self) -> list[Parameter]:
        """The inputs that a caller passes, which are all but the prepacked ones."""
        needed = [0] * len(self.memory.devices)
        for step in self.steps:
            for region, offset, nbytes, _ in step.accesses:
                needed[region] = max(needed[region], offset + nbytes)
        for _, weights, packing in self.packers:
            for region, weight in zip(weights, packing.parameters, strict=True):
                needed[region] = max(needed[region], weight.nbytes)
        count = self.memory.inputs - sum(len(p.executable.memory.results) for p in self.packers)
        return [
            Parameter(i, Device[self.memory.devices[i]].allocator, needed[i]) for i in range(count)
        ]

    # ---- Linking ----

    def _link_all(self) -> list[Segment]:
        one_by_one = settings.DEBUG >= 2  # So that a fault shows at the kernel that has it.
        timed = one_by_one or bool(settings.PROFILE) or watching.watcher.is_on
        queues = {name: backend.queues for name, backend in self._backends.items()}
        load = (lambda step: 1) if one_by_one else self._load
        with watching.watcher.stage("schedule and link"):
            work = schedule(self.steps, self.memory.devices, queues, timed, load)
            segments = self._segments[_timing()] = [self._link(item, timed) for item in work]
        return segments

    def _load(self, step: Step) -> float:
        """Its share of a batch. Only batches that block the host need to be short."""
        backend = self._backends[step.device]
        if not (backend.queues and backend.queues.holds_the_host):
            return 0
        cost = self._cost_of(step)
        return high(cost.ops) / BATCH_OPS + high(cost.touched) / BATCH_BYTES

    def _link(self, work: Batch | Step, timed: bool) -> Segment:
        if not isinstance(work, Batch):
            return Segment(HostStep(work, self._table, timed), [("host", work)] if timed else [])
        queues = self._backends[work.devices[0]].queues
        assert queues is not None
        steps = [(queue.kind, step) for queue, step in work.steps] if timed else []
        return Segment(queues.link(work, self._table), steps)

    # ---- Running: these are called in this order ----

    def allocate(self) -> list[DeviceBuffer]:
        """The regions for results. It comes before the run, so that failing changes nothing."""
        self.reserve()
        buffers = []
        for allocator, nbytes in self._fresh:
            buffers.append(allocator.allocate(nbytes))
        return buffers

    def reserve(self) -> None:
        """Links if need be, and makes room for temporaries."""
        self.segments = self._segments.get(_timing()) or self._link_all()
        for segment in self.segments:
            segment.link.reserve()
        for allocator, nbytes in self.arenas:
            allocator.arena.reserve(nbytes)

    def begin(self, regions: Sequence[DeviceBuffer], values: tuple[int, ...]) -> list[int]:
        """Counts a run, and gives the entries of its relocation table: see `linking.py`."""
        numbers, ops, touched = self._by_sizes.get(values) or self._evaluate(values)
        counters, entries = GlobalCounters, [0]
        for buffer in regions:
            entries.append(buffer.address)
        for allocator, nbytes in self.arenas:
            entries.append(allocator.arena.address)
            used = counters.mem_used_per_device[device := allocator.device] + nbytes
            if used > counters.mem_peak_per_device[device]:
                counters.mem_peak_per_device[device] = used
        for region, backend, nbytes in self._recycled:
            backend.recycle(entries[1 + region], nbytes)
        counters.kernel_count += len(self.steps)
        counters.global_ops += ops
        counters.global_mem += touched
        entries += numbers
        return entries

    def _evaluate(self, values: tuple[int, ...]) -> tuple[Any, ...]:
        bound = dict(zip(self.variables, values, strict=True))
        tasks = [evaluate(p.tasks, bound) for p in self.programs if isinstance(p.tasks, Index)]
        cost = self._at(self.cost, values)
        return self._by_sizes.put(values, ((*values, *tasks), cost.ops, cost.touched))

    def _at(self, cost: Cost, values: Iterable[int]) -> Cost:
        shards = {var: 0 for size in vars(cost).values() for var in symbols_of(size)}
        return cost.at(shards | dict(zip(self.variables, values, strict=True)))

    def cost_of(self, step: Step, values: Iterable[int]) -> Cost:
        return self._at(self._cost_of(step), values)

    def submit(self, segment: Segment, entries: list[int], values: tuple[int, ...]) -> None:
        start = time.perf_counter()
        seconds = segment.link.submit(entries)
        if segment.timed:
            seconds = self._report(segment, values)
        GlobalCounters.time_sum_s += time.perf_counter() - start if seconds is None else seconds

    def _report(self, segment: Segment, values: tuple[int, ...]) -> float:
        watching.watcher.ran(self, segment, times := segment.link.timestamps(), values)
        starts, ends = times[::2], times[1::2]
        if settings.PROFILE:
            for (queue, step), start, end in zip(segment.timed, starts, ends, strict=True):
                event = profile.ProfileEvent(self.name_of(step), step.device, queue, start, end)
                profile.events.append(event)
        if settings.DEBUG >= 2:
            for (_, step), start, end in zip(segment.timed, starts, ends, strict=True):
                self._print(step, max(end - start, 1e-9), self.cost_of(step, values))
        return math.fsum(map(operator.sub, ends, starts))

    def name_of(self, step: Step) -> str:
        if isinstance(step, Execute):
            return self.programs[step.kernel].name
        kind = "copy" if isinstance(step, Copy) else "broadcast"
        kind = "all_reduce" if getattr(step, "root", 0) is None else kind
        return f"{kind}_{step.accesses[0].nbytes}"

    def _print(self, step: Step, seconds: float, cost: Cost) -> None:
        if settings.DEBUG >= 4 and isinstance(step, Execute):
            program = self.programs[step.kernel]
            if program.key not in self._shown:
                self._shown.add(program.key)
                print(program.code.source)
        ops, touched = high(cost.ops) / seconds / 1e9, high(cost.touched) / seconds / 1e9
        number = GlobalCounters.kernel_count - len(self.steps) + self._numbers[id(step)]
        label = f"{step.device} {number:5} {self.name_of(step):44}"
        print(f"{label} {seconds * 1e6:10.1f} us {ops:8.1f} GFLOP/s {touched:7.1f} GB/s")

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return {id(step): number for number, step in enumerate(self.steps, 1)}
