"""What a device says of itself, and the Target that follows from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import pyopencl as cl

from weftgrad.codegen.render.c.opencl import EXCHANGE_BYTES, LONG_ATOMICS
from weftgrad.ir.kernel.images import Images
from weftgrad.ir.target import Target, Threads

# Shuffles go through shared memory, so any warp would do. A row is reduced by at most a warp of
# warps, and this makes that the 256 threads that every GPU allows.
WARP, MOST_THREADS = 16, 256
BUFFER_BYTES, VARIABLE_BYTES = 16, 8  # Of a kernel's parameters. A buffer comes with an offset.
SPARE_BUFFERS = 4  # For the scratch that a template adds to what fusion has counted.


@dataclass(frozen=True)
class Facts:
    """The limits and features that a device reports."""

    name: str
    driver: str
    is_cpu: bool
    cores: int
    total_bytes: int
    local_bytes: int
    cache_bytes: int
    vector_bytes: int
    most_threads: int
    parameter_bytes: int  # Of all the arguments of one kernel.
    image_side: int  # 0 without images.
    has_float64: bool
    has_long_atomics: bool
    has_subnormals: bool  # Otherwise float32 arithmetic takes them for zero.
    rounds_division: bool  # On request, it divides and takes square roots as IEEE 754 says.


def is_cpu(device: cl.Device) -> bool:
    """A simulator may claim to be of every type."""
    return bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)


def facts_of(device: cl.Device) -> Facts:
    extensions = device.extensions.split()
    side = min(device.image2d_max_width, device.image2d_max_height) if device.image_support else 0
    exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return Facts(
        name=device.name.strip(),
        driver=f"{device.platform.name} {device.driver_version}, {device.version.strip()}",
        is_cpu=is_cpu(device),
        cores=device.max_compute_units,
        total_bytes=device.global_mem_size,
        local_bytes=device.local_mem_size,
        cache_bytes=device.global_mem_cache_size,
        vector_bytes=4 * device.native_vector_width_float,
        most_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        parameter_bytes=device.max_parameter_size,
        image_side=side,
        has_float64="cl_khr_fp64" in extensions,
        has_long_atomics=LONG_ATOMICS in extensions,
        has_subnormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
        rounds_division=bool(device.single_fp_config & exact),
    )


@cache
def target_of(facts: Facts, wants_threads: bool, wants_images: bool, winograd: int) -> Target:
    """A CPU gets the templates for cores, which suit it far better than those for threads."""
    images = Images(facts.image_side) if wants_images and facts.image_side else None
    # The templates for cores add up scans in float64, and know no images.
    has_threads = not (facts.is_cpu and facts.has_float64) or wants_threads or images
    quarter = facts.parameter_bytes // 4
    return replace(
        _of_threads(facts, images) if has_threads else _of_cores(facts, winograd),
        most_buffers=max(3 * quarter // BUFFER_BYTES - SPARE_BUFFERS, 2),
        most_variables=quarter // VARIABLE_BYTES,
    )


def _of_threads(facts: Facts, images: Images | None) -> Target:
    most = min(facts.most_threads, MOST_THREADS)
    threads = Threads(
        warp=WARP,
        most_per_task=most,
        most_tasks=(2**31 - 1) // most,  # Some devices count work-items in 32 bits.
        shared_bytes=facts.local_bytes - EXCHANGE_BYTES * most,
        has_float64=facts.has_float64,
    )
    return Target(
        vector_bytes=16,
        vector_registers=128,
        cores=facts.cores,
        l1_bytes=16 << 10,
        l2_bytes=max(facts.cache_bytes, 128 << 10),
        masked_memory=True,
        converts_float16=True,
        threads=threads,
        images=images,
    )


def _of_cores(facts: Facts, winograd: int) -> Target:
    """OpenCL tells neither a core's registers nor its own caches, so these are the usual ones."""
    vector_bytes = min(max(facts.vector_bytes, 16), 64)
    return Target(
        vector_bytes=vector_bytes,
        vector_registers=32 if vector_bytes == 64 else 16,
        cores=facts.cores,
        l1_bytes=32 << 10,
        l2_bytes=512 << 10,
        masked_memory=False,
        converts_float16=True,
        winograd=winograd,
    )
