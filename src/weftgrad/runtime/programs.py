"""Takes kernels and gives their Programs, from a cache if it can."""

from __future__ import annotations

import base64
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import partial

from weftgrad.codegen.passes import Options, lower
from weftgrad.ir import watching
from weftgrad.ir.index import Size, Var, prod
from weftgrad.ir.kernel.cost import Cost, estimate
from weftgrad.ir.kernel.parser import parse_size
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.node import digest
from weftgrad.runtime import cache
from weftgrad.runtime.backend import Accelerator, Backend
from weftgrad.runtime.program import Code, Program
from weftgrad.support import settings

_programs: cache.Recent[str, Program] = cache.Recent(1024)


def compile_program(kernel: Kernel, backend: Backend, options: Options) -> Program:
    return compile_programs([kernel], backend, options)[0]


def compile_programs(
    kernels: Sequence[Kernel], backend: Backend, options: Options
) -> list[Program]:
    target, identity = backend.target, backend.identity
    keys = [cache.make_key("program", digest(k), identity, target, options) for k in kernels]
    watcher = watching.watcher
    programs = {key: p for key in keys if not watcher.needs(key) and (p := find_program(key))}
    missing = {key: k for key, k in zip(keys, kernels, strict=True) if key not in programs}
    if settings.DEBUG >= 5:
        for kernel in kernels:
            print(print_kernel(kernel))
    facts: list[tuple[str, Size, Cost]] = []

    def jobs() -> Iterator[Callable[[], Code]]:
        for key, kernel in missing.items():
            watcher.lowering(key, kernel)
            lowered = lower(kernel, target, options)
            with watcher.stage("render"):
                job = backend.compile(lowered)
            yield partial(_finish, job)
            # A pass may fold the grid. The cost is from before, when exp was one operation.
            facts.append((kernel.name, prod(n for _, n in lowered.grid), estimate(kernel)))

    codes = _overlapped(jobs(), min(backend.compilers, len(missing) - 1))
    for key, fact, code in zip(missing, facts, codes, strict=True):
        programs[key] = _keep(Program(key, *fact, code), missing[key].variables)
    if settings.DEBUG >= 5 and isinstance(backend, Accelerator):
        for key in keys:
            print(backend.assembly(programs[key].code))
    return [programs[key] for key in keys]


def _finish(job: Callable[[], Code]) -> Code:
    with watching.watcher.stage("the device's compiler"):
        return job()


def _overlapped(jobs: Iterable[Callable[[], Code]], threads: int) -> list[Code]:
    """A native compiler releases the GIL, so it can work while Python renders the next kernel."""
    if threads < 1 or not threading.main_thread().is_alive():  # An ending Python starts no threads.
        return [job() for job in jobs]
    from concurrent.futures import ThreadPoolExecutor  # Slow to import, and seldom needed.

    pool, interval = ThreadPoolExecutor(threads), sys.getswitchinterval()
    try:
        # A job needs the GIL after each of some twenty calls, and would wait 5 ms for it each time.
        sys.setswitchinterval(min(interval, 1e-4))
        return list(pool.map(operator.call, jobs))
    finally:
        sys.setswitchinterval(interval)
        pool.shutdown(cancel_futures=True)


def _keep(program: Program, variables: Sequence[Var]) -> Program:
    stored = {
        "name": program.name,
        "variables": [var.fields for var in variables],
        "sizes": [str(size) for size in (program.tasks, *astuple(program.cost))],
        "code": vars(program.code) | {"image": base64.b64encode(program.code.image).decode()},
    }
    cache.save(program.key, stored)
    return _programs.put(program.key, program)


def find_program(key: str) -> Program | None:
    if program := _programs.get(key):
        return program
    if (stored := cache.load(key)) is None:
        return None
    variables = [Var(*fields) for fields in stored["variables"]]
    tasks, *cost = (parse_size(text, variables) for text in stored["sizes"])
    code = Code(**stored["code"] | {"image": base64.b64decode(stored["code"]["image"])})
    return _programs.put(key, Program(key, stored["name"], tasks, Cost(*cost), code))
