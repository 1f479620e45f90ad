"""Kernel IR to a linked code object, with llvmlite. It needs neither a GPU nor ROCm."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from weftgrad.backends.amd.architectures import ARCHITECTURES
from weftgrad.backends.amd.linker import link
from weftgrad.codegen.render.entry import block_size, entry_of
from weftgrad.codegen.render.lanes import ALIGNMENT
from weftgrad.codegen.render.llvm.amdgpu import render
from weftgrad.errors import DeviceError
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target, Threads
from weftgrad.runtime.program import Code

TRIPLE = "amdgcn-amd-amdhsa"
VERSION = "LLVM " + ".".join(map(str, llvm.llvm_version_info))


@cache
def target_of(architecture: str, cores: int) -> Target:
    if (facts := ARCHITECTURES.get(architecture)) is None:
        raise DeviceError(f"weftgrad compiles for {', '.join(ARCHITECTURES)}, not {architecture}")
    return Target(
        vector_bytes=ALIGNMENT,
        vector_registers=255,
        cores=cores,
        l1_bytes=64 << 10,
        l2_bytes=4 << 20,
        masked_memory=True,
        converts_float16=True,
        # A launch counts all its threads in 32 bits.
        threads=Threads(facts.waves[0], 1024, most_tasks=2**22 - 1, shared_bytes=64 << 10),
        matrix=facts.matrix,
        has_math_library=False,
    )


@cache
def _machine(architecture: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ARCHITECTURES[architecture].features
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=architecture, features=features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(source: str, architecture: str) -> Any:
    machine = _machine(architecture)
    # The layout is needed while parsing, since it says where private arrays are.
    heading = f'target triple = "{TRIPLE}"\ntarget datalayout = "{machine.target_data}"\n'
    module = llvm.parse_assembly(heading + source)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The templates have chosen the vectors and the length of each loop's body.
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def compile_object(source: str, architecture: str) -> bytes:
    """A relocatable object, which HIP cannot load yet."""
    with _optimized(source, architecture) as module:
        image: bytes = _machine(architecture).emit_object(module)
    return image


def assembly(source: str, architecture: str) -> str:
    with _optimized(source, architecture) as module:
        text: str = _machine(architecture).emit_assembly(module)
    return text


def compile_kernel(kernel: Kernel, architecture: str) -> Callable[[], Code]:
    """Takes a lowered kernel. LDS is static, so a launch asks for none."""
    source = render(kernel, target_of(architecture, 1))
    entry, threads = entry_of(kernel), block_size(kernel)
    return lambda: Code(source, link(compile_object(source, architecture)), 0, entry, threads)
