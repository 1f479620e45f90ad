"""Autotuning (BEAM): takes a nest, times its candidate schedules, and gives the fastest one.

A candidate counts only if its results agree with the default's. The choice is cached on disk.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from weftgrad.codegen.nest import Nest
from weftgrad.codegen.passes import Options
from weftgrad.codegen.templates import alternatives
from weftgrad.ir.dtype import DType
from weftgrad.ir.index import hint
from weftgrad.ir.kernel.statements import Buffer, Kernel
from weftgrad.ir.node import digest
from weftgrad.ir.plan import Access, Execute, Memory
from weftgrad.ir.target import Target
from weftgrad.runtime import cache
from weftgrad.runtime.counters import GlobalCounters
from weftgrad.runtime.device import Device
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.programs import compile_programs
from weftgrad.runtime.run import run
from weftgrad.support import settings

CANDIDATES_PER_BEAM = 4
ROUNDS, ROUND_SECONDS = 5, 0.002
WORTHWHILE = 0.97  # Of the default's time. Less of a gain than this is probably noise.
TOLERANCE = 1e-3  # Of the largest result. Candidates differ in the order of their sums.


def fastest(nest: Nest, target: Target, device: str, options: Options) -> list[Kernel]:
    schedules, count = alternatives(nest, target), 1 + CANDIDATES_PER_BEAM * settings.BEAM.value
    key = cache.make_key("search", digest(nest), Device[device].identity, target, options, count)
    if not settings.IGNORE_BEAM_CACHE and (winner := cache.load(key)) is not None:
        return next(itertools.islice(schedules, winner, None))
    candidates = list(itertools.islice(schedules, count))
    if len(candidates) == 1:
        return candidates[0]
    before = vars(GlobalCounters).copy()  # The trials are not the program's work.
    try:
        with settings.Context(DEBUG=0, PROFILE=0):
            seconds = _time_candidates(nest, candidates, device, options)
    except MemoryError:
        return candidates[0]
    finally:
        vars(GlobalCounters).update(before)
    winner = min(range(len(candidates)), key=lambda i: seconds[i] * (1 if i else WORTHWHILE))
    if settings.DEBUG >= 1:
        print(f"{nest.name}: way {winner} of {len(seconds)}, {seconds[0] / seconds[winner]:.2f}x")
    cache.save(key, winner)
    return candidates[winner]


def _time_candidates(
    nest: Nest, candidates: Sequence[list[Kernel]], device: str, options: Options
) -> list[float]:
    allocator, rng = Device[device].allocator, np.random.default_rng(0)
    outputs = [store.buffer for store in nest.stores]
    own = {b: _sample(b, rng) for b in sorted(nest.symbols, key=repr) if isinstance(b, Buffer)}
    inputs = {b: allocator.from_host(data.view(np.uint8).data) for b, data in own.items()}
    every_kernel = [kernel for kernels in candidates for kernel in kernels]
    compile_programs(every_kernel, Device[device], options)  # Together, to overlap the compiles.
    trials, agrees, expected = list[_Trial](), list[bool](), None
    for kernels in candidates:
        buffers = dict(inputs)
        for buffer in outputs:  # So that none can pass by leaving an earlier one's results there.
            allocator.raw.upload(source=own[buffer].view(np.uint8).data, to=inputs[buffer].address)
        for buffer in (b for kernel in kernels for b in kernel.arguments if b not in inputs):
            buffers[buffer] = allocator.allocate(hint(buffer.nbytes))
        _Trial(kernels, buffers, device, options).seconds(0)
        results = [_values(buffers[buffer], buffer.dtype) for buffer in outputs]
        expected = expected or results
        # It may differ without being wrong, where a `floor` or the like magnifies a sum's rounding.
        agrees.append(all(map(_is_close, results, expected, (b.dtype for b in outputs))))
        every_call = [
            k for k in kernels if not {*k.arguments} - k.writes <= {*nest.constant_inputs}
        ]
        trials.append(_Trial(every_call or kernels, buffers, device, options))
    # Interleaved, since a machine's speed drifts.
    rounds = [[trial.seconds(ROUND_SECONDS) for trial in trials] for _ in range(ROUNDS)]
    return [min(times) if ok else math.inf for ok, *times in zip(agrees, *rounds, strict=True)]


def _sample(buffer: Buffer, rng: np.random.Generator) -> np.ndarray[Any, Any]:
    """Small whole numbers, whose sums are exact in any order. Other floats get ordinary bits."""
    dtype, numbers = buffer.dtype, rng.integers(0, 3, hint(buffer.size), np.uint8)
    if dtype.fmt:
        return numbers.astype(dtype.name)
    return np.asarray((numbers.astype(f"u{dtype.itemsize}") + dtype.bias) << dtype.mantissa)


def _values(buffer: Any, dtype: DType) -> np.ndarray[Any, Any]:
    buffer.read_into(memoryview(data := bytearray(buffer.nbytes)))
    return np.frombuffer(data, dtype.name if dtype.fmt else f"u{dtype.itemsize}")


def _is_close(got: np.ndarray[Any, Any], want: np.ndarray[Any, Any], dtype: DType) -> bool:
    if np.array_equal(got, want):  # Usual, and much quicker on a GPU's large results.
        return True
    got, want = got.astype(float), want.astype(float)
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    return np.allclose(got, want, 0, TOLERANCE * scale * dtype.is_float, equal_nan=True)


class _Trial:
    """One candidate's kernels, linked over sample buffers."""

    def __init__(
        self, kernels: Sequence[Kernel], buffers: dict[Buffer, Any], device: str, options: Options
    ) -> None:
        self._regions, regions = list(buffers.values()), {b: i for i, b in enumerate(buffers)}
        self._variables = list(dict.fromkeys(var for k in kernels for var in k.variables))
        steps = [
            Execute(
                device,
                tuple(
                    Access(regions[b], 0, b.nbytes, b in kernel.writes) for b in kernel.arguments
                ),
                number,
                tuple(map(self._variables.index, kernel.variables)),
            )
            for number, kernel in enumerate(kernels)
        ]
        programs = compile_programs(kernels, Device[device], options)
        self._executable = Executable(
            programs, steps, Memory((device,) * len(buffers)), self._variables
        )
        self._backend = Device[device]

    def seconds(self, at_least: float) -> float:
        """The time of one run, with every size at its hint."""
        values = tuple(map(hint, self._variables))
        self._executable.allocate(self._executable.footprint(values))
        start = time.perf_counter()
        runs = 0
        while not runs or time.perf_counter() - start < at_least:
            run(self._executable, self._regions, values)
            self._backend.synchronize()
            runs += 1
        return (time.perf_counter() - start) / runs
