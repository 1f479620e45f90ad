"""LLVM IR text to an object file, and an object file to an address in this process."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from weftgrad.backends.cpu.processor import Processor

# An ORC instance gets slower with every library that it has ever loaded, and frees only as a whole.
LIBRARIES_PER_JIT = 250


@cache
def target_machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.feature_string, opt=2, reloc="pic", codemodel="small"
    )


def parse(source: str, processor: Processor) -> Any:
    machine, module = target_machine(processor), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return module


def compile_object(source: str, processor: Processor) -> bytes:
    """Runs no IR passes: the renderer's output is already vectorised and in SSA form."""
    with parse(source, processor) as module:
        image: bytes = target_machine(processor).emit_object(module)
    return image


@dataclass(frozen=True)
class Library:
    """Loaded code. Its addresses are valid for as long as this object is held."""

    addresses: dict[str, int]
    _tracker: Any
    _jit: Any  # After the tracker, which must be dropped first.


class Loader:
    """Links object files into this process with LLVM's ORC JIT."""

    def __init__(self, processor: Processor) -> None:
        self._machine, self._count = target_machine(processor), 0
        self._jit: Any = None

    def load(self, image: bytes, *symbols: str) -> Library:
        if self._count % LIBRARIES_PER_JIT == 0:
            # The older linker maps code and constants apart, and aborts if that is by over 2 GiB.
            self._jit = llvm.create_lljit_compiler(self._machine, use_jit_link=True)
        self._count += 1
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        tracker = builder.link(self._jit, f"library{self._count}")
        return Library({symbol: tracker[symbol] for symbol in symbols}, tracker, self._jit)
