"""What the compiler may know about a device. Passes read these facts, never a device's name."""

from __future__ import annotations

from dataclasses import dataclass, replace

from weftgrad.ir.dtype import OF_TENSORS, DType, float64, real_of
from weftgrad.ir.expr import Expr
from weftgrad.ir.kernel.dots import DotInstruction
from weftgrad.ir.kernel.images import Images
from weftgrad.ir.kernel.matrix import MatrixInstruction

FEWEST_CHANNELS = 4  # To go last in memory. Fewer would leave most of a vector empty.


@dataclass(frozen=True)
class Threads:
    """Of a device whose tasks are blocks of threads. A warp is a row-major run of them."""

    warp: int
    most_per_task: int
    most_tasks: int  # In one launch.
    shared_bytes: int  # For one task.
    has_float64: bool = True  # Without it, templates do not bring it in by themselves.
    has_async_copies: bool = False  # The first part of `asynchronous.py`.
    has_warpgroups: bool = False  # The rest of it.
    attends_by_warpgroups: bool = False  # Attention may use those too, and not only products.
    has_wide_atomics: bool = True  # Of 64 bits.


@dataclass(frozen=True)
class Target:
    """A device as plain data. Equal targets get the same kernels."""

    vector_bytes: int  # Of a register, or with threads, of one thread's widest access.
    vector_registers: int
    cores: int  # Tasks that run at the same time.
    l1_bytes: int  # Data cache of one core.
    l2_bytes: int
    masked_memory: bool  # A load or store under a lane mask costs no more than a plain one.
    converts_float16: bool  # It has instructions between float16 and float32.

    threads: Threads | None = None
    matrix: tuple[MatrixInstruction, ...] = ()  # The best first.
    dots: tuple[DotInstruction, ...] = ()  # A CPU's, for 8 and 16 bits. The best first.
    splits_float32: bool = False  # Its products may take a float32 as the sum of two bfloat16.
    shuffle_reach: int = 0  # The bytes of a table that one shuffle can look up in.
    # As on NEON: a product can take one lane of a register for all lanes, but nothing from memory.
    multiplies_by_lane: bool = False
    sums_in_flight: int = 8  # Independent ones, to keep its multiply-add units busy.
    winograd: int = 0  # The side of the largest tile of results that a convolution may be cut into.
    rounds_to_bfloat16: bool = False  # It has an instruction from float32.
    has_math_library: bool = True  # Kernels can call C's functions of float64.
    images: Images | None = None  # If set, products take their operands from images.
    most_buffers: int | None = None  # Arguments of one kernel. Fusion keeps within it.
    most_variables: int | None = None  # Its other arguments. Code sharing keeps within it.

    def asynchronous(self, products: bool = False, attention: bool = False) -> Target:
        """With what sm_80 has beyond `mma.sync`, and perhaps Hopper's warpgroups for these two."""
        assert self.threads is not None
        threads = replace(
            self.threads,
            has_async_copies=True,
            has_warpgroups=products,
            attends_by_warpgroups=attention,
        )
        return replace(self, threads=threads, rounds_to_bfloat16=True)

    @property
    def dtypes(self) -> set[DType]:
        """Those that its tensors can have."""
        lacking = None if self.threads is None or self.threads.has_float64 else float64
        return {dtype for dtype in OF_TENSORS.values() if real_of(dtype) is not lacking}

    @property
    def alignment(self) -> int:
        """Every argument of a kernel starts at a multiple of this many bytes, or of an element."""
        return self.vector_bytes if self.threads else 1

    def instruction_for(self, dtype: DType) -> MatrixInstruction | None:
        return next(
            (instruction for instruction in self.matrix if instruction.dtype is dtype), None
        )

    def dots_for(self, a: Expr, b: Expr) -> list[DotInstruction]:
        """Those that are exact for these operands, each turned to take them in this order."""
        turned = (y for x in self.dots for y in ((x,) if x.on_tiles else (x, x.swapped())))
        return [x for x in turned if x.is_exact_for(a, b)]

    def lanes(self, dtype: DType) -> int:
        """Elements per register. Narrow types count as 32 bits, which they are widened to."""
        return self.vector_bytes // max(dtype.itemsize, 4)
