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

from weftgrad.errors import ShapeError
from weftgrad.ir import watching
from weftgrad.ir.index import Size, Var, high, hint, symbols_of
from weftgrad.ir.kernel.cost import Cost
from weftgrad.ir.node import substitute
from weftgrad.ir.plan import Control, Copy, End, Execute, Memory, Placement, Repeat, Step
from weftgrad.runtime import cache, profile
from weftgrad.runtime.backend import Immediate, Link
from weftgrad.runtime.buffer import DeviceBuffer, Mapped
from weftgrad.runtime.commands import Batch
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import Device
from weftgrad.runtime.footprint import Footprint, footprint_of
from weftgrad.runtime.host_control import control_links
from weftgrad.runtime.host_steps import HostStep
from weftgrad.runtime.linking import Table, patched
from weftgrad.runtime.program import Program
from weftgrad.runtime.scheduler import schedule
from weftgrad.support import settings

# What one core does in about a tenth of a second. Ctrl-C takes effect between batches.
BATCH_OPS, BATCH_BYTES = 1e10, 1e9
GROWTH = 16  # Symbolic work is reckoned at so many times its hint.
MOST_FOOTPRINTS = 256

_timing = settings.reader(settings.PROFILE, settings.DEBUG)


@dataclass(frozen=True)
class Segment:
    """What is submitted at once: a linked batch, or a step that the host does itself."""

    link: Link
    timed: Sequence[tuple[str, Step]]  # The steps that it has timestamps for, with their queues.


class Packer(NamedTuple):
    """A compiled `Prepack`."""

    layout: str
    weights: Sequence[int]
    inverse: str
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
        repeats = [step for step in steps if isinstance(step, Repeat)]
        self.may_not_end = any(repeat.trips is None for repeat in repeats)
        (self._launches, self.cost), *self._bodies = self._work_by_block()
        sizes = [access.nbytes for step in steps for access in step.accesses]
        sizes += [repeat.trips for repeat in repeats if repeat.trips is not None]
        sizes += [size for _, cost in self._bodies for size in (cost.ops, cost.touched)]
        self.table = Table(programs, memory.devices, len(variables), sizes, len(repeats))
        self._needed = needed = self._input_ends()
        # Of each input: its device, and the bytes that it must have whatever the sizes.
        self.inputs = [
            (Device[name].allocator, max((x for x in ends if isinstance(x, int)), default=0))
            for name, ends in zip(memory.devices, needed, strict=False)
        ]
        self._symbolic = {i: x for i, x in enumerate(needed) if not all(type(n) is int for n in x)}
        self._is_immediate = any(isinstance(x, Immediate) for x in self._backends.values())

        self._footprints: cache.Recent[tuple[int, ...], Footprint] = cache.Recent(MOST_FOOTPRINTS)
        self.fixed = None if variables else self.footprint(())  # Saves a lookup in each run.
        self._segments: dict[tuple[Any, ...], list[Segment]] = {}  # By the timing settings.
        self.segments: list[Segment] = []  # For the run that has been reserved.
        self._shown: set[str] = set()

    def _cost_of(self, step: Step) -> Cost:
        if isinstance(step, Execute):
            return self.programs[step.kernel].cost
        if isinstance(step, Control):
            return Cost()
        return Cost(0, moved := 2 * step.accesses[0].nbytes, moved)

    def _work_by_block(self) -> list[tuple[int, Cost]]:
        """The launches and cost of the steps that run once, then of each Repeat's own steps."""
        blocks = [Counter[Cost]()]
        open_blocks = blocks[:]
        for step in self.steps:
            if isinstance(step, Repeat):
                blocks.append(Counter())
                open_blocks.append(blocks[-1])
            elif isinstance(step, End):
                open_blocks.pop()
            elif not isinstance(step, Control):
                open_blocks[-1][self._cost_of(step)] += 1
        totals = map(Cost.total, blocks)
        return [(x.total(), self._of_one_shard(c)) for x, c in zip(blocks, totals, strict=True)]

    def _input_ends(self) -> list[set[Size]]:
        """For each input but the prepacked ones: the offsets up to which the steps access it."""
        ends: list[set[Size]] = [set() for _ in self.memory.devices]
        for step in self.steps:
            for region, offset, nbytes, _ in step.accesses:
                ends[region].add(offset + nbytes if offset else nbytes)
        for _, weights, _, packing in self.packers:
            for region, theirs in zip(weights, packing._needed, strict=True):
                ends[region] |= theirs
        packed = sum(len(p.executable.memory.results) for p in self.packers)
        return ends[: self.memory.inputs - packed]

    def footprint(self, sizes: tuple[int, ...]) -> Footprint:
        """Refuses sizes that the kernels were not compiled for."""
        if known := self._footprints.get(sizes):
            return known
        variables = self.variables
        if len(sizes) != len(variables):
            raise ShapeError(f"this function takes {len(variables)} sizes, not {len(sizes)}")
        for i, var in enumerate(variables):
            if not var.low <= sizes[i] <= var.high:
                raise ShapeError(f"size {i} must be from {var.low} to {var.high}, not {sizes[i]}")
        entries: list[Size] = [*variables, *(0 for _ in self.table.state), *self.table.sizes]
        new = footprint_of(self.memory, variables, sizes, self._symbolic, entries, self.cost)
        return self._footprints.put(sizes, new)

    # ---- Linking ----

    def _link_all(self) -> list[Segment]:
        one_by_one = settings.DEBUG >= 2  # So that a fault shows at the kernel that has it.
        timed = one_by_one or bool(settings.PROFILE) or watching.watcher.is_on
        queues = {name: backend.queues for name, backend in self._backends.items()}
        load = (lambda step: 1) if one_by_one else self._load
        with watching.watcher.stage("schedule and link"):
            work = list(schedule(self.steps, self.memory.devices, queues, timed, load))
            control = control_links(work, self.table)
            segments = self._segments[_timing()] = [
                Segment(control[i], []) if i in control else self._link(item, timed)
                for i, item in enumerate(work)
            ]
        return segments

    def _load(self, step: Step) -> float:
        """Its share of a batch. Only batches that block the host need to be short."""
        backend = self._backends[step.device]
        if not (backend.queues and backend.queues.holds_the_host):
            return 0
        cost = self._cost_of(step)
        ops, touched = (min(high(x), GROWTH * hint(x)) for x in (cost.ops, cost.touched))
        return ops / BATCH_OPS + touched / BATCH_BYTES

    def _link(self, work: Batch | Step, timed: bool) -> Segment:
        if not isinstance(work, Batch):
            return Segment(HostStep(work, self.table, timed), [("host", work)] if timed else [])
        queues = self._backends[work.devices[0]].queues
        assert queues is not None
        steps = [(queue.kind, step) for queue, step in work.steps] if timed else []
        return Segment(queues.link(work, self.table), steps)

    # ---- Running: these are called in this order ----

    def allocate(self, footprint: Footprint | None = None) -> list[DeviceBuffer]:
        """The regions for results. It comes before the run, so that failing changes nothing."""
        self.reserve(footprint := footprint or self.footprint(()))
        buffers = []
        for allocator, nbytes in footprint.fresh:
            buffers.append(allocator.allocate(nbytes))
        return buffers

    def reserve(self, footprint: Footprint) -> None:
        """Links if need be, and makes room for temporaries."""
        self.segments = self._segments.get(_timing()) or self._link_all()
        for segment in self.segments:
            segment.link.reserve()
        for allocator, nbytes in footprint.arenas:
            allocator.arena.reserve(nbytes)

    def begin(self, addresses: Sequence[int], footprint: Footprint) -> list[int]:
        """Counts a run, and gives the entries of its relocation table: see `linking.py`."""
        counters, entries = GlobalCounters, [0, *addresses]
        for allocator, offset, _ in footprint.temporaries:
            entries.append(allocator.arena.address + offset)
        for allocator, nbytes in footprint.arenas:
            used = counters.mem_used_per_device[device := allocator.device] + nbytes
            if used > counters.mem_peak_per_device[device]:
                counters.mem_peak_per_device[device] = used
        if self._is_immediate:
            self._recycle(entries[1 + self.memory.inputs :], footprint)

        counters.kernel_count += self._launches
        counters.global_ops += footprint.ops
        counters.global_mem += footprint.touched
        entries += footprint.entries
        return entries

    def end(self, entries: list[int]) -> None:
        """Counts what loops and branches have done, which is known only now."""
        table, counters = self.table, GlobalCounters
        for number, (launches, cost) in enumerate(self._bodies):
            times = entries[table.tally(number)]
            ops, touched = patched([table.word(cost.ops), table.word(cost.touched)], entries)
            counters.kernel_count += times * launches
            counters.global_ops += times * max(ops, 0)
            counters.global_mem += times * max(touched, 0)

    def _recycle(self, addresses: Sequence[int], footprint: Footprint) -> None:
        """Tells the emulator that the plan's own regions start out undefined."""
        own = [*footprint.fresh, *((a, nbytes) for a, _, nbytes in footprint.temporaries)]
        for address, (allocator, nbytes) in zip(addresses, own, strict=True):
            if nbytes and isinstance(backend := Device[allocator.device], Immediate):
                backend.recycle(address, nbytes)

    def _of_one_shard(self, cost: Cost) -> Cost:
        """A kernel may also take its shard's number or a loop's counter. Those count as 0."""
        sizes = tuple(vars(cost).values())
        others = {var for size in sizes for var in symbols_of(size)} - {*self.variables}
        return Cost(*substitute(sizes, dict.fromkeys(others, 0))) if others else cost

    def cost_of(self, step: Step, values: Iterable[int]) -> Cost:
        bound = dict(zip(self.variables, values, strict=True))
        return self._of_one_shard(self._cost_of(step)).at(bound)

    def submit(self, segment: Segment, entries: list[int], values: tuple[int, ...]) -> None:
        start = time.perf_counter()
        seconds = segment.link.submit(entries)
        if segment.timed:
            seconds = self._report(segment, entries, values)
        GlobalCounters.time_sum_s += time.perf_counter() - start if seconds is None else seconds

    def _report(self, segment: Segment, entries: list[int], values: tuple[int, ...]) -> float:
        watching.watcher.ran(self, segment, times := segment.link.timestamps(), values, entries)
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
        number = GlobalCounters.kernel_count - self._launches + self._numbers[id(step)]
        label = f"{step.device} {number:5} {self.name_of(step):44}"
        print(f"{label} {seconds * 1e6:10.1f} us {ops:8.1f} GFLOP/s {touched:7.1f} GB/s")

    @cached_property
    def _numbers(self) -> dict[int, int]:
        launches = (step for step in self.steps if not isinstance(step, Control))
        return {id(step): number for number, step in enumerate(launches, 1)}
