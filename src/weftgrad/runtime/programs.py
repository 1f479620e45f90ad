"""Takes kernels and gives their Programs, from a cache if it can."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Sequence
from dataclasses import astuple

from weftgrad import settings
from weftgrad.ir.cost import Cost, estimate
from weftgrad.ir.index import Size, Var, prod
from weftgrad.ir.kernel import Kernel
from weftgrad.ir.node import digest
from weftgrad.ir.parser import parse_size
from weftgrad.ir.printer import print_kernel
from weftgrad.kernel.passes import Options, lower
from weftgrad.runtime import cache
from weftgrad.runtime.backend import Accelerator, Backend
from weftgrad.runtime.program import Code, Program

_programs: cache.Recent[str, Program] = cache.Recent(1024)


def compile_program(kernel: Kernel, backend: Backend, options: Options) -> Program:
    return compile_programs([kernel], backend, options)[0]


def compile_programs(
    kernels: Sequence[Kernel], backend: Backend, options: Options
) -> list[Program]:
    target, identity = backend.target, backend.identity
    keys = [cache.make_key("program", digest(k), identity, target, options) for k in kernels]
    programs = {key: program for key in keys if (program := find_program(key))}
    missing = {key: k for key, k in zip(keys, kernels, strict=True) if key not in programs}
    if settings.DEBUG >= 5:
        for kernel in kernels:
            print(print_kernel(kernel))
    tasks: list[Size] = []

    def lowered() -> Iterator[Kernel]:
        """One at a time, so that an accelerator compiles the first while the next is lowered."""
        for kernel in missing.values():
            kernel = lower(kernel, target, options)
            tasks.append(prod(extent for _, extent in kernel.grid))  # A pass may fold the grid.
            yield kernel

    if isinstance(backend, Accelerator):
        codes = backend.compile_all(lowered())
    else:
        codes = list(map(backend.compile, lowered()))
    for (key, kernel), count, code in zip(missing.items(), tasks, codes, strict=True):
        programs[key] = _keep(key, kernel, count, code)
    if settings.DEBUG >= 5 and isinstance(backend, Accelerator):
        for key in keys:
            print(backend.assembly(programs[key].code))
    return [programs[key] for key in keys]


def _keep(key: str, kernel: Kernel, tasks: Size, code: Code) -> Program:
    # Estimated before lowering, so that exp counts as one operation and not as its polynomial.
    cost = estimate(kernel)
    stored = {
        "name": kernel.name,
        "variables": [var.fields for var in kernel.variables],
        "sizes": [str(size) for size in (tasks, *astuple(cost))],
        "code": vars(code) | {"image": base64.b64encode(code.image).decode()},
    }
    cache.save(key, stored)
    return _programs.put(key, Program(key, kernel.name, tasks, cost, code))


def find_program(key: str) -> Program | None:
    if program := _programs.get(key):
        return program
    if (stored := cache.load(key)) is None:
        return None
    variables = [Var(*fields) for fields in stored["variables"]]
    tasks, *cost = (parse_size(text, variables) for text in stored["sizes"])
    code = Code(**stored["code"] | {"image": base64.b64decode(stored["code"]["image"])})
    return _programs.put(key, Program(key, stored["name"], tasks, Cost(*cost), code))
