"""Takes kernels, and gives their WGSL and then their pipelines, within the device's limits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from weftgrad.backends.webgpu.gpu import Gpu
from weftgrad.codegen.render.entry import block_size
from weftgrad.codegen.render.wgsl import Dialect, render
from weftgrad.errors import DeviceError
from weftgrad.ir.index import hint, low
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target, Threads
from weftgrad.runtime.program import Code

# Shuffles go through shared memory, so a warp is only a convention. Two rounds of shuffles among
# 16 join a whole task, and the radix sort, with its ballots among 32, is left out.
WARP, MOST_THREADS = 16, 256
SPARE_SHARED_BYTES = 4 * MOST_THREADS + 256  # For warp shuffles, and each array's padding.
CORES, CORES_OF_A_CPU = 32, 4  # Guesses, since WebGPU does not tell.


def target_of(gpu: Gpu) -> Target:
    limits = gpu.limits
    threads = Threads(
        WARP,
        min(MOST_THREADS, limits["max-compute-invocations-per-workgroup"]),
        limits["max-compute-workgroups-per-dimension"],
        limits["max-compute-workgroup-storage-size"] - SPARE_SHARED_BYTES,
        has_float64={"shader-f64", "shader-int64"} <= {*gpu.features},  # Its bits are a u64.
        has_wide_atomics=False,
    )
    return Target(
        vector_bytes=16,
        vector_registers=128,
        cores=CORES_OF_A_CPU if gpu.info["adapter_type"] == "CPU" else CORES,
        l1_bytes=64 << 10,
        l2_bytes=4 << 20,
        masked_memory=True,
        converts_float16=False,  # WGSL's conversions may round either way.
        threads=threads,
        has_math_library=False,
        most_buffers=limits["max-storage-buffers-per-shader-stage"] - gpu.caps_loops,
    )


def bindings_of(kernel: Kernel, most: int) -> list[int]:
    """Each argument's. Fusion keeps to the limit, but a template such as attention may need more.

    Then the smallest inputs share the last binding, and a launch first copies them side by side.
    """
    arguments = kernel.arguments
    inputs = sorted((b for b in arguments if b not in kernel.writes), key=lambda b: hint(b.nbytes))
    sharing = inputs[: len(arguments) - most + 1] if len(arguments) > most else []
    own = [buffer for buffer in arguments if buffer not in sharing]
    if len(own) + bool(sharing) > most:
        raise DeviceError(f"{kernel.name} writes to {len(own)} buffers, and the limit is {most}")
    return [own.index(buffer) if buffer in own else len(own) for buffer in arguments]


def compile_kernel(kernel: Kernel, gpu: Gpu) -> Code:
    """The image has each argument's binding. A driver's own code cannot be kept."""
    target, largest = target_of(gpu), gpu.limits["max-storage-buffer-binding-size"]
    assert target.threads and target.most_buffers
    bindings = bindings_of(kernel, min(target.most_buffers, 256))
    if (nbytes := max((low(buffer.nbytes) for buffer in kernel.arguments), default=0)) > largest:
        raise too_large(kernel.name, nbytes, gpu)
    has_int64, has_float64 = "shader-int64" in gpu.features, target.threads.has_float64
    source = render(kernel, bindings, Dialect(WARP, has_int64, has_float64, gpu.caps_loops))
    return Code(source, bytes(bindings), 0, "main", block_size(kernel))


def too_large(kernel: str, nbytes: int, gpu: Gpu) -> DeviceError:
    largest = gpu.limits["max-storage-buffer-binding-size"]
    return DeviceError(
        f"{kernel} uses a buffer of {nbytes:,} bytes, and {gpu.name} lets a kernel reach at most "
        f"{largest:,} of one. Work on smaller tensors, such as a smaller batch."
    )


@dataclass(frozen=True, eq=False)
class Shader:
    """A loaded kernel: its compute pipeline and binding layout."""

    name: str
    number: int
    bindings: bytes
    layout: Any
    pipeline: Any


def load(name: str, code: Code, gpu: Gpu) -> Shader:
    """The layout is spelled out, since an automatic one would omit what the code never uses."""
    kinds, device = ["uniform", *["storage"] * (len(set(code.image)) + gpu.caps_loops)], gpu.device
    with gpu.using(f"compiling {name}"):
        layout = device.create_bind_group_layout(
            entries=[
                {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for number, kind in enumerate(kinds)
            ]
        )
        module = device.create_shader_module(label=name, code=code.source)
        pipeline = device.create_compute_pipeline(
            label=name,
            layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": code.entry},
        )
    return Shader(name, gpu.number_of(name), code.image, layout, pipeline)
