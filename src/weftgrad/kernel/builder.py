"""Runs a user's function on a Builder and Arrays, and gives the kernel that it wrote, checked."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from weftgrad.codegen import builder, loops
from weftgrad.codegen.templates.gpu.threads import across_threads, each_thread, threads_of
from weftgrad.errors import CompilerError, DTypeError, KernelError
from weftgrad.ir.coordinates import flatten
from weftgrad.ir.dtype import DType, Number, bool_, float32, int32, widened
from weftgrad.ir.expr import TRUE, Expr
from weftgrad.ir.index import Axis, Bound, Index, Lane, Shape, Size, Var, high, prod, symbols_of
from weftgrad.ir.kernel.asynchronous import shared_layout
from weftgrad.ir.kernel.statements import Barrier, Buffer, Kernel, Load, Space
from weftgrad.ir.kernel.verifier import verify
from weftgrad.ir.node import find, substitute
from weftgrad.ir.target import Target
from weftgrad.kernel.arrays import Array
from weftgrad.kernel.values import Local, Value, Writer, combiner_named, lanes_of

MOST_LANES = 64
MOST_PRIVATE_BYTES = 16 << 10
MOST_CPU_SHARED_BYTES = 1 << 20


class Builder:
    """Writes a kernel: `with` blocks open its loops and branches. Python runs through it once.

    The kernel runs as a grid of tasks, in any order. On a GPU a task is a block of threads, and on
    a CPU it has one thread. `parallel` hides the difference; `task` and `thread` expose it.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer, self._b, self._threads = writer, writer.b, writer.b.target.threads
        self._axes: list[Var] = []  # Of the block.
        self._loops = 0  # That are open, not counting those of `parallel`.
        self._is_spread = self._is_parallel = self._has_combined = False

    @property
    def most_threads(self) -> int:
        """How many threads a task may have. On a CPU it is 1."""
        return self._threads.most_per_task if self._threads else 1

    def natural_lanes(self, dtype: DType) -> int:
        """How many elements fill a CPU's vector register, or a GPU thread's widest access."""
        return self._b.target.lanes(dtype)

    # ---- The grid ----

    @contextmanager
    def parallel(self, *extents: Value | int) -> Iterator[Any]:
        """Runs the block once for each point, on all cores or threads. Gives an index, or a tuple.

        It must be the kernel's only grid, and should hold all of its work.
        """
        if self._is_spread:
            raise KernelError("b.parallel must be the only b.parallel, b.task or b.thread")
        axes = [Axis(f"i{n}", self._extent(extent)) for n, extent in enumerate(extents)]
        self._is_parallel, cores = True, self._b.target.cores
        tasks = cores * loops.TASKS_PER_CORE if cores > 1 else 1
        spread = (
            each_thread(self._b, axes) if self._threads else loops.parallel(self._b, axes, tasks)
        )
        with spread as place, self._writer.block():
            point = tuple(Value(self._writer, place[axis]) for axis in axes)
            yield point[0] if len(point) == 1 else point

    def task(self, count: Value | int) -> Value:
        """Adds an axis to the grid, and gives the running task's place on it."""
        return Value(self._writer, self._b.task(self._extent(count)))

    def thread(self, count: int) -> Value:
        """Adds an axis to a task's threads, and gives the running thread's place on it."""
        total = high(self._extent(count)) * self._block_size
        if type(count) is not int or not 0 < total <= self.most_threads:
            raise KernelError(
                f"a task cannot have {total} threads here: it takes a fixed number, from 1 to "
                f"b.most_threads, which is {self.most_threads}"
            )
        if self._has_combined:
            raise KernelError("b.thread must come before b.across_threads")
        if count == 1:
            return Value(self._writer, 0)
        self._axes.append(self._b.thread(count))
        return Value(self._writer, self._axes[-1])

    @property
    def _block_size(self) -> int:
        return high(prod(axis.high + 1 for axis in self._axes))

    def _extent(self, count: Value | int) -> Size:
        if self._is_parallel or len(self._writer.blocks) > 1:
            raise KernelError("the grid is set outside any `with` block, and not beside b.parallel")
        size, self._is_spread = self._writer.raw(count), True
        is_known = isinstance(size, Index) and all(type(s) is Bound for s in symbols_of(size))
        if not (is_known or type(size) is int) or high(size) < 0:  # type: ignore[arg-type]
            raise KernelError(f"the grid's size must be a count that is known at launch: {count}")
        return size  # type: ignore[return-value]

    # ---- Control ----

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int | None = None) -> Iterator[Value]:
        """Counts as `range` does, in steps of 1. The ends may have been read from memory."""
        writer = self._writer
        first, end = map(writer.raw, (0, start) if stop is None else (start, stop))
        if lanes_of(start) or lanes_of(stop):
            raise KernelError("a loop's ends are scalars, and not vectors")
        if all(isinstance(x, Index) or type(x) is int for x in (first, end)):
            with self._b.loop(first, end) as i, self._loop_body():  # type: ignore[arg-type]
                yield Value(writer, i)
            return
        dtype = next((x.dtype for x in (end, first) if isinstance(x, Expr)), float32)
        if not dtype.is_int:
            raise DTypeError(f"a loop's ends are integers, not {dtype.name}")
        upcoming = self.local(Value(writer, first), dtype)
        with self.while_(lambda: upcoming < Value(writer, end)):
            current = upcoming + 0
            upcoming.set(current + 1)
            yield current

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Takes a function, since the condition is computed anew for each trip."""
        if not callable(condition):
            raise KernelError("b.while_ takes a function, as in b.while_(lambda: n < 10)")
        with self._b.while_(TRUE), self._loop_body():
            with self._b.if_(~self._writer.expression(condition(), bool_)):
                self._b.break_()
            yield

    @contextmanager
    def _loop_body(self) -> Iterator[None]:
        self._loops += 1
        with self._writer.block():
            yield
        self._loops -= 1

    def break_(self) -> None:
        """Leaves the innermost `loop` or `while_`."""
        if not self._loops:
            raise KernelError("b.break_ is outside any b.loop or b.while_")
        self._b.break_()

    @contextmanager
    def if_(self, condition: Value | bool) -> Iterator[None]:
        """The condition is a scalar. For lanes, use `where` or a mask."""
        holds = self._writer.expression(condition, bool_)
        if lanes_of(condition):
            raise KernelError("b.if_ takes a scalar: for lanes, use .where or a mask")
        with self._b.if_(holds), self._writer.block():
            yield

    @contextmanager
    def else_(self) -> Iterator[None]:
        """Comes right after an `if_` block."""
        with self._b.else_(), self._writer.block():
            yield

    # ---- Values and memory ----

    def local(self, value: Value | Number, dtype: DType | None = None, lanes: int = 1) -> Local:
        """A variable of one thread. Python's floats are float32 and its integers int32."""
        first = self._writer.expression(value, dtype)
        shape = lanes_of(self.lanes(lanes)) or lanes_of(value)
        if lanes_of(value) not in ((), shape):
            raise KernelError(f"a local of {lanes} lanes cannot hold {value}")
        return Local(self._writer, self._b.local(first, shape))

    def lanes(self, count: int) -> Value:
        """The vector 0, 1, ... count - 1, a power of two. `x[i + b.lanes(8)]` is one wide load."""
        if type(count) is not int or not 0 < count <= MOST_LANES or count & (count - 1):
            raise KernelError(f"lanes are a power of two up to {MOST_LANES}, not {count}")
        return Value(self._writer, Lane(count) if count > 1 else 0)

    def shared(self, shape: int | Sequence[int], dtype: DType) -> Array:
        """Memory for the threads of one task. It starts undefined."""
        if self._is_parallel:
            raise KernelError("the points of b.parallel share nothing: use b.private, or b.task")
        return self._allocate(shape, dtype, Space.SHARED)

    def private(self, shape: int | Sequence[int], dtype: DType) -> Array:
        """A small array of one thread. It starts undefined."""
        return self._allocate(shape, dtype, Space.REGISTER)

    def _allocate(self, shape: int | Sequence[int], dtype: DType, space: Space) -> Array:
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if not all(type(n) is int and n > 0 for n in sizes):
            raise KernelError(f"scratch memory has a fixed shape with elements, not {shape}")
        buffer = self._b.scratch(dtype, high(prod(sizes)), space.value, space)
        return Array(self._writer, buffer, sizes)

    # ---- Between threads ----

    def barrier(self) -> None:
        """Waits for all threads of the task, which then see each other's writes to any memory."""
        if self._is_parallel:
            raise KernelError("the points of b.parallel cannot wait for each other: use b.task")
        self._b.barrier()  # `_with_full_barriers` names the buffers, once all are known.

    def across_threads(self, how: str, value: Value) -> Value:
        """The "sum", "prod", "max" or "min" of a scalar over the task's threads, for all of them.

        All must take part, and their number must be a power of two.
        """
        op, x, count = combiner_named(how), self._writer.expression(value), self._block_size
        if self._is_parallel or lanes_of(value) or x.dtype is bool_ or count & (count - 1):
            raise KernelError(
                "b.across_threads takes a scalar number, in a task whose threads are a power of two"
            )
        self._has_combined = True
        if count == 1:
            return Value(self._writer, x)
        wide = widened(x.dtype) if x.dtype.is_float or x.dtype.bitsize >= 32 else int32
        thread = flatten(self._axes, [axis.high + 1 for axis in self._axes])
        if count < threads_of(self._b.target).warp:  # Only a whole warp may shuffle.
            parts = self._b.scratch(wide, count, "parts")
            self._b.barrier(parts)  # Others may still be reading those of a loop's last trip.
            self._b.store(parts, thread, x.cast(wide))
            self._b.barrier(parts)
            combined = loops.horizontal_reduce(op, Load(parts, Lane(count)))
        else:
            combined = across_threads(self._b, op, x.cast(wide), thread, count, in_loop=True)
        return self._writer.fixed(combined.cast(x.dtype))


def write_kernel(
    function: Callable[..., Any],
    arguments: Sequence[tuple[DType, Shape]],
    target: Target,
    checks: bool,
    as_size: Callable[[Any], Any],
) -> tuple[Kernel, list[int], list[Bound]]:
    """Also gives the place of each argument that it uses, and what its variables stand for."""
    title = getattr(getattr(function, "func", function), "__name__", "")
    name = "custom_" + re.sub("[^A-Za-z0-9]+", "_", title).strip("_")[:48]
    writer = Writer(builder.Builder(name.rstrip("_"), target), checks, as_size)
    buffers = [
        Buffer(f"argument{i}", dtype, high(prod(map(high, shape))))
        for i, (dtype, shape) in enumerate(arguments)
    ]
    arrays = [Array(writer, b, shape) for b, (_, shape) in zip(buffers, arguments, strict=True)]
    try:
        if function(Builder(writer), *arrays) is not None:
            raise KernelError(f"{name} returns a value, but a kernel stores its results")
        kernel = _with_full_barriers(writer.b.finish())
        bound = find(Bound, kernel)
        variables = {x: Var(f"size{i}", x.low, x.high) for i, x in enumerate(bound)}
        if kernel.variables:
            raise KernelError(f"{kernel.variables[0]} has no value: use Variable.bind")
        kernel = substitute(kernel, variables).replace(variables=tuple(variables.values()))
        verify(kernel)
    except CompilerError as error:
        raise KernelError(str(error)) from None
    finally:
        writer.blocks.clear()
    _check_memory(kernel, target)
    return kernel, [buffers.index(buffer) for buffer in kernel.arguments], bound


def _with_full_barriers(kernel: Kernel) -> Kernel:
    """A user's barrier orders all that threads can share: the arguments that it writes, too."""
    shared = [b for b in kernel.buffers if b in kernel.writes and b.space is not Space.REGISTER]
    return substitute(kernel, {Barrier(()): Barrier(tuple(shared))})


def _check_memory(kernel: Kernel, target: Target) -> None:
    private = sum(buffer.max_nbytes for buffer in kernel.buffers if buffer.space is Space.REGISTER)
    shared = target.threads.shared_bytes if target.threads else MOST_CPU_SHARED_BYTES
    for what, wanted, most in (
        ("bytes of shared memory", shared_layout(kernel)[1], shared),
        ("bytes of private memory", private, MOST_PRIVATE_BYTES),
        ("arguments", len(kernel.arguments), target.most_buffers or len(kernel.arguments)),
    ):
        if wanted > most:
            raise KernelError(f"{kernel.name} has {wanted} {what}, and this device allows {most}")
