"""Tensor methods that make complex numbers and take them apart."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from weftgrad.errors import DTypeError, ShapeError
from weftgrad.ir.expr import Op, require_real
from weftgrad.ir.graph.complex import Reinterpret
from weftgrad.lazy.record import Record, apply
from weftgrad.lazy.sizes import equal
from weftgrad.tensor.arguments import Other
from weftgrad.tensor.promotion import dtypes

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class ComplexMixin:
    def is_complex(self: Tensor) -> bool:
        return self.dtype.is_complex

    def complex(self: Tensor, imag: Other) -> Tensor:
        """self + i * `imag`, also as `Tensor.complex(real, imag)`."""

        def build(real: Record, imag: Record) -> Record:
            require_real(real.dtype, "complex")
            return real.with_imag(imag)

        return self._float(build, imag)

    def polar(self: Tensor, angle: Other) -> Tensor:
        """The complex numbers of this magnitude and `angle`."""

        def build(size: Record, angle: Record) -> Record:
            require_real(size.dtype, "polar")
            return (size * angle.unary(Op.COS)).with_imag(size * angle.unary(Op.SIN))

        return self._float(build, angle)

    @property
    def real(self: Tensor) -> Tensor:
        """A view of the real parts."""
        return self._view(self._value.real) if self.dtype.is_complex else self

    @real.setter
    def real(self: Tensor, new: Other) -> None:
        self.real.assign(new)

    @property
    def imag(self: Tensor) -> Tensor:
        """A view of the imaginary parts."""
        self._require_complex("imag")
        return self._view(self._value.imag)

    @imag.setter
    def imag(self: Tensor, new: Other) -> None:
        self.imag.assign(new)

    def _require_complex(self: Tensor, name: str) -> None:
        if not self.dtype.is_complex:
            raise DTypeError(f"{name} needs a complex tensor, not one of {self.dtype}")

    def conj(self: Tensor) -> Tensor:
        return self._result(self._value.conj()) if self.dtype.is_complex else self

    @property
    def mT(self: Tensor) -> Tensor:
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ShapeError(f"a matrix needs at least two axes, but the shape is {self._shape}")
        return self.transpose(-2, -1)

    @property
    def mH(self: Tensor) -> Tensor:
        """The conjugate of `mT`."""
        return self.mT.conj()

    def angle(self: Tensor) -> Tensor:
        """From -pi to pi."""
        if self.dtype.is_complex:
            return self.imag.atan2(self.real)
        return self._float(lambda x: (x < 0).where(math.pi, x.ne(x).where(x, 0)))

    def sgn(self: Tensor) -> Tensor:
        """z / |z|, and 0 at 0. For real numbers it is `sign`."""
        if not self.dtype.is_complex:
            return self.sign()
        size = self.abs()
        return size.eq(0).where(0, self / size.eq(0).where(1, size))

    def view_as_real(self: Tensor) -> Tensor:
        """A view with the two parts along a new last axis."""
        self._require_complex("view_as_real")
        return self._view(apply(Reinterpret, [self._value]))

    def view_as_complex(self: Tensor) -> Tensor:
        """The inverse of `view_as_real`."""
        if not self.ndim or not equal(self._shape[-1], 2):
            raise ShapeError(f"view_as_complex needs a last axis of 2, not the shape {self._shape}")
        if self.dtype not in (dtypes.float32, dtypes.float64):
            raise DTypeError(f"view_as_complex takes float32 or float64, not {self.dtype}")
        pairs = self.reshape(*self._shape[:-1], 2)
        return pairs._view(apply(Reinterpret, [pairs._value]))

    def cfloat(self: Tensor) -> Tensor:
        return self.cast(dtypes.complex64)

    def cdouble(self: Tensor) -> Tensor:
        return self.cast(dtypes.complex128)
