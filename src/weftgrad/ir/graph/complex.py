"""The primitives that make complex numbers and take them apart, and the Fourier transform.

No kernel has a complex type. `compiler/passes/complex.py` turns these, and complex arithmetic, into
work on real tensors. In memory a complex tensor is a real one with a last axis of 2.
"""

from __future__ import annotations

from weftgrad.ir.dtype import complex_of, real_of
from weftgrad.ir.expr import Elementwise, Expr, common_dtype, common_shape
from weftgrad.ir.graph.views import with_axis
from weftgrad.ir.index import Size
from weftgrad.ir.node import ir_node


@ir_node
class Complex(Elementwise):
    """real + i * imag."""

    real: Expr
    imag: Expr

    def infer(self) -> None:
        self.derive(dtype=complex_of(common_dtype(*self.inputs)), shape=common_shape(*self.inputs))


@ir_node
class Component(Elementwise):
    """The real part if `number` is 0, and the imaginary part if it is 1."""

    source: Expr
    number: int

    def infer(self) -> None:
        self.derive(dtype=real_of(self.source.dtype), shape=self.source.shape)


@ir_node
class Reinterpret(Expr):
    """A complex tensor as real pairs along a new last axis, or such pairs as a complex tensor."""

    source: Expr

    def infer(self) -> None:
        dtype, shape = self.source.dtype, self.source.shape
        if dtype.is_complex:
            self.derive(dtype=real_of(dtype), shape=(*shape, 2))
        else:
            self.derive(dtype=complex_of(dtype), shape=shape[:-1])


@ir_node
class Interleave(Expr):
    """Stacks two tensors along a new last axis. Unlike a Concat, it can be inlined."""

    first: Expr
    second: Expr

    def infer(self) -> None:
        self.derive(dtype=common_dtype(*self.inputs), shape=(*common_shape(*self.inputs), 2))


@ir_node
class Fourier(Expr):
    """y[k] = scale * sum(source[j] * exp(sign * 2 pi i * j * k / n)) along `axis`, for k < count.

    Its length n is never symbolic. Once complex numbers are split, it takes and gives real pairs.
    """

    source: Expr
    axis: int
    count: Size
    sign: int
    scale: float

    def infer(self) -> None:
        shape = with_axis(self.source.shape, self.axis, self.count)
        self.derive(dtype=self.source.dtype, shape=shape)

    @property
    def length(self) -> int:
        length = self.source.shape[self.axis]
        assert isinstance(length, int)
        return length
