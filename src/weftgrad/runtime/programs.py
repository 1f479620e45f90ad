"""Takes a kernel and gives its Program, from a cache if it can."""

from __future__ import annotations

import base64
from dataclasses import astuple

from weftgrad import settings
from weftgrad.ir.cost import Cost, estimate
from weftgrad.ir.index import Var, prod
from weftgrad.ir.kernel import Kernel
from weftgrad.ir.node import digest
from weftgrad.ir.parser import parse_size
from weftgrad.ir.printer import print_kernel
from weftgrad.kernel.passes import Options, lower
from weftgrad.runtime import cache
from weftgrad.runtime.device import Backend, Code, Program

_programs: cache.Recent[str, Program] = cache.Recent(1024)


def compile_program(kernel: Kernel, backend: Backend, options: Options) -> Program:
    key = cache.make_key("program", digest(kernel), backend.identity, backend.target, options)
    if settings.DEBUG >= 5:
        print(print_kernel(kernel))
    if program := find_program(key):
        return program
    code = backend.compile(lower(kernel, backend.target, options))
    # Estimated before lowering, so that exp counts as one operation and not as its polynomial.
    cost, tasks = estimate(kernel), prod(extent for _, extent in kernel.grid)
    stored = {
        "name": kernel.name,
        "variables": [var.fields for var in kernel.variables],
        "sizes": [str(size) for size in (tasks, *astuple(cost))],
        "code": [code.source, base64.b64encode(code.image).decode(), code.scratch_bytes],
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
    source, image, scratch_bytes = stored["code"]
    code = Code(source, base64.b64decode(image), scratch_bytes)
    return _programs.put(key, Program(key, stored["name"], tasks, Cost(*cost), code))
