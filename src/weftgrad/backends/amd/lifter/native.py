"""Compiles lifted kernels and routines for this processor, and keeps them, also on disk."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache as once

import llvmlite.binding as llvm
import numpy as np

from weftgrad.backends.amd.lifter.flow import Program, find_graph
from weftgrad.backends.amd.lifter.lift import lift
from weftgrad.backends.amd.lifter.routines.table import Routine
from weftgrad.backends.cpu.codegen import Library, Loader, compile_object
from weftgrad.backends.cpu.processor import Processor, host
from weftgrad.codegen.passes import Options, lower
from weftgrad.codegen.render.llvm.cpu import ENTRY, render
from weftgrad.errors import DeviceError
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.runtime import cache
from weftgrad.runtime.device import LOCK
from weftgrad.support import settings

_routines: dict[tuple[str, Processor], Library] = {}
_programs: cache.Recent[tuple[Program, Processor], Native] = cache.Recent(1024)


@dataclass(frozen=True)
class Native:
    """A lifted kernel, ready to be called."""

    library: Library
    routines: np.ndarray  # Their addresses.
    registers: int

    @property
    def address(self) -> int:
        return self.library.addresses[ENTRY]


def processor() -> Processor:
    found = host(settings.CPU_ISA.value)
    if found.isa != "neon" and "fma" not in found.features:
        raise DeviceError("AMD's code needs fused multiply-adds, and this processor has none")
    return found


@once
def _loader() -> Loader:
    return Loader(host("native"))


def _key(*parts: object) -> str:
    compiler = llvm.llvm_version_info, processor().name, processor().feature_string
    return cache.make_key("lifted", *parts, *compiler)


def _compile(kernel: Kernel) -> str:
    # LLVM folds the few constants that the simplifier would find, and sooner.
    options = Options(optimize=False, verify=bool(settings.VERIFY))
    target = processor().target(1)
    source = render(lower(kernel, target, options), target)
    return base64.b64encode(compile_object(source, processor())).decode()


def _load(image: str) -> Library:
    return _loader().load(base64.b64decode(image), ENTRY)


def address_of(routine: Routine) -> int:
    found = _routine(routine.name, lambda: routine.kernel(processor().target(1)))
    assert found is not None
    return found


def _routine(name: str, write: Callable[[], Kernel] | None = None) -> int | None:
    """Without a way to write it, a routine is found only if it has been compiled before."""
    if (name, processor()) not in _routines:
        if (image := cache.load(key := _key(name))) is None:
            if write is None:
                return None
            cache.save(key, image := _compile(write()))
        _routines[name, processor()] = _load(image)
    return _routines[name, processor()].addresses[ENTRY]


def compile_program(program: Program) -> Native:
    """The result depends on the code alone, and not on the grid, the block or the arguments."""
    key = program, processor()
    with LOCK:
        return _programs.get(key) or _programs.put(key, _find_or_lift(program))


def _find_or_lift(program: Program) -> Native:
    key = _key(hashlib.sha256(program.code).hexdigest(), replace(program, name="", code=b""))
    stored = cache.load(key)
    addresses = [_routine(name) for name in stored["routines"]] if stored else []
    if not stored or None in addresses:
        lifted = lift(program, find_graph(program), processor().target(1))
        addresses = [address_of(routine) for routine in lifted.routines]
        names = [routine.name for routine in lifted.routines]
        stored = {
            "image": _compile(lifted.kernel),
            "routines": names,
            "registers": lifted.registers,
        }
        cache.save(key, stored)
    return Native(_load(stored["image"]), np.array(addresses, np.uint64), stored["registers"])
