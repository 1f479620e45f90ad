"""The memory of a user's kernel: buffers with a shape, whose every index is checked."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import Any

from weftgrad.errors import DTypeError, KernelError, ShapeError
from weftgrad.ir.coordinates import flatten
from weftgrad.ir.dtype import DType, Number, bool_, int32, int64
from weftgrad.ir.expr import FALSE, TRUE, Expr, IndexValue, all_of, common_shape, within
from weftgrad.ir.index import Index, Lookup, Shape, Size, high, low, prod
from weftgrad.ir.kernel.statements import Atomic, Buffer, If, Load, Require
from weftgrad.kernel.values import Value, Writer, combiner_named, lanes_of

_HERE = Path(__file__).parent


class Array:
    """An argument of a kernel, or its scratch memory. `x[i, j]` reads, and `x[i, j] = v` writes.

    It takes one index for each axis, and none counts from the end. An index out of range is an
    error in the emulator. On other devices it reads 0 and writes nothing.
    """

    def __init__(self, writer: Writer, buffer: Buffer, shape: Shape) -> None:
        self._writer, self._buffer, self._shape = writer, buffer, shape

    @property
    def shape(self) -> tuple[Any, ...]:
        """Whole numbers, or values where a size depends on a Variable."""
        return tuple(n if isinstance(n, int) else self._size(n) for n in self._shape)

    @property
    def dtype(self) -> DType:
        """Of its elements."""
        return self._buffer.dtype

    def __repr__(self) -> str:
        return f"<Array {self._shape} {self.dtype.name}>"

    def __iter__(self) -> Any:
        raise KernelError("Python cannot go through a kernel's array: index it within b.loop")

    def flatten(self) -> Array:
        """The same memory with one axis, in row-major order."""
        return Array(self._writer, self._buffer, (prod(self._shape),))

    def __getitem__(self, at: Any) -> Value:
        return self.load(at)

    def __setitem__(self, at: Any, value: Value | Number) -> None:
        self.store(at, value)

    def load(self, at: Any, mask: Value | bool = True, other: Value | Number = 0) -> Value:
        """`self[at]`, but `other` where `mask` is false. There, `at` may be out of range."""
        writer = self._writer
        wanted, otherwise = writer.expression(mask, bool_), writer.expression(other, self.dtype)
        offset, on = self._locate(at, wanted)
        value: Expr = otherwise.like(0) if on is FALSE else Load(self._buffer, offset, on)
        is_plain = wanted is TRUE or otherwise is otherwise.like(0)
        value = value if is_plain else wanted.where(value, otherwise)
        return writer.fixed(value, *_indices(at), mask, other)

    def store(self, at: Any, value: Value | Number, mask: Value | bool = True) -> None:
        """`self[at] = value`, but only where `mask` is true."""
        new = self._writer.expression(value, self.dtype)
        offset, on = self._locate(at, self._writer.expression(mask, bool_))
        if common_shape(new, on, offset) != common_shape(offset):
            raise ShapeError(
                "a vector cannot be stored at one place: index with b.lanes, or reduce"
            )
        if on is not FALSE:
            self._writer.b.store(self._buffer, offset, new, on)

    def atomic(self, how: str, at: Any, value: Value | Number) -> None:
        """Combines a scalar into `self[at]` by "sum", "prod", "max" or "min", safe from races."""
        op, new = combiner_named(how), self._writer.expression(value, self.dtype)
        threads = self._writer.b.target.threads
        widths = (32,) if threads and not threads.has_wide_atomics else (32, 64)
        if self.dtype.bitsize not in widths:
            raise DTypeError(f"this device has no atomics for {self.dtype.name}")
        offset, on = self._locate(at, TRUE)
        if lanes_of(*_indices(at), value):
            raise ShapeError("an atomic takes a scalar, and not a vector")
        if on is not FALSE:  # Not by `if_`, which a user's `else_` could then follow.
            atomic = Atomic(op, self._buffer, offset, new)
            self._writer.b.add(atomic if on is TRUE else If(on, (atomic,)))

    def _size(self, size: Size) -> Value:
        value = Value(self._writer, size)
        value._block = self._writer.blocks[0]  # It holds everywhere.
        return value

    def _locate(self, at: Any, wanted: Expr) -> tuple[Size, Expr]:
        """The offset, and where the access may happen."""
        at = _indices(at)
        if len(at) != len(self._shape):
            raise ShapeError(f"{self} takes {len(self._shape)} indices, not {len(at)}")
        pairs = [self._coordinate(i, size) for i, size in zip(at, self._shape, strict=True)]
        inside = all_of(*(inside for _, inside in pairs))
        if inside is FALSE and wanted is TRUE and len(self._writer.blocks) == 1:
            raise ShapeError(f"the index {at} is out of range for {self}")
        if self._writer.checks and inside is not TRUE:
            message = f"an index is out of range for shape {self._shape}, at {_users_line()}"
            self._writer.b.add(Require(inside if wanted is TRUE else inside | ~wanted, message))
        return flatten([i for i, _ in pairs], self._shape), all_of(wanted, inside)

    def _coordinate(self, given: Any, size: Size) -> tuple[Size, Expr]:
        i = self._writer.raw(given)
        if isinstance(i, Index) or type(i) is int:
            if type(given) is int and low(i) < 0:
                raise ShapeError(f"a kernel's indices do not count from the end: {i}")
            return i, within(i, 0, size)
        if not (isinstance(i, Expr) and i.dtype.is_int):
            raise DTypeError(f"an index is an integer, not {given}")
        if not high(size):
            return 0, FALSE
        is_small = i.dtype.max <= int32.max >= high(size)
        i = i.cast(int32 if is_small else int64)
        return Lookup(i, high(size) - 1), (i >= 0) & (i < IndexValue.make(size, i.dtype))


def _indices(at: Any) -> tuple[Any, ...]:
    return at if isinstance(at, tuple) else (at,)


def _users_line() -> str:
    frames = traceback.walk_stack(None)
    frame, number = next(f for f in frames if Path(f[0].f_code.co_filename).parent != _HERE)
    return f"{frame.f_code.co_filename}:{number}"
