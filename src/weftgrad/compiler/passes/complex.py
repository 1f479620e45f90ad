"""Splits complex numbers into real pairs, so that no later pass or renderer knows of them.

    z: complex64[8] = input(0)         z: float32[8, 2] = input(0)
    return z * z                  ->   a, b = z[:, 0], z[:, 1]
                                       return interleave(a*a - b*b, a*b + b*a)

Each complex node becomes its two parts. Whatever only moves or adds elements is done to each part,
and other arithmetic has a formula. Inputs, outputs, carries and Fourier transforms are interleaved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from weftgrad.compiler.module import Module
from weftgrad.compiler.passes.canonicalize import filled
from weftgrad.ir import watching
from weftgrad.ir.dtype import SIGNED, real_of
from weftgrad.ir.expr import Binary, Cast, Const, Expr, Op, Unary, is_const
from weftgrad.ir.graph.complex import Complex, Component, Fourier, Interleave, Reinterpret
from weftgrad.ir.graph.control import Call, ControlFlow, Parameter, Subgraph
from weftgrad.ir.graph.primitives import (
    Contract,
    Empty,
    Marker,
    Placeholder,
    Reduce,
    Slot,
    Update,
)
from weftgrad.ir.graph.results import Result
from weftgrad.ir.graph.views import Expand, Pad, Permute, Reshape, Slice, View, sliced
from weftgrad.ir.node import postorder


class Parts(NamedTuple):
    real: Expr
    imag: Expr


def split_complex(module: Module) -> Module:
    graph = module.graph
    makes_any = graph.kinds & (Complex.bit | Reinterpret.bit)
    if not (makes_any or any(x.dtype.is_complex for x in graph.slots)):
        return module
    splitter = _Splitter(graph.outputs)
    watching.watcher.replaced(splitter.replacements())
    outputs, slots = tuple(map(splitter.whole, graph.outputs)), tuple(map(_paired, graph.slots))
    return replace(module, graph=graph.replace(outputs=outputs, slots=slots))


def _paired(leaf: Expr) -> Expr:
    is_complex = leaf.dtype.is_complex
    return leaf.replace(dtype=real_of(leaf.dtype), shape=(*leaf.shape, 2)) if is_complex else leaf


class _Splitter:
    """Rewrites one graph or subgraph, inputs first."""

    def __init__(self, outputs: Sequence[Expr]) -> None:
        self._parts: dict[Expr, Parts] = {}  # Of each complex node.
        # Of each real node, and of each complex one that is interleaved without any work.
        self._whole: dict[Expr, Expr] = {}
        for node in postorder(outputs, lambda node: node.inputs):
            if not node.dtype.is_complex:
                self._whole[node] = self._real(node)
            elif (pairs := self._as_pairs(node)) is None:
                self._parts[node] = Parts(*(_spread(x, node) for x in self._split(node)))
            else:
                self._whole[node], axis = pairs, len(node.shape)
                parts = (Reshape(sliced(pairs, axis, i, 1), node.shape) for i in (0, 1))
                self._parts[node] = Parts(*parts)

    def whole(self, node: Expr) -> Expr:
        return self._whole.get(node) or Interleave(*self._parts[node])

    def replacements(self) -> list[tuple[Expr, Expr]]:
        return [(node, self.whole(node)) for node in self._parts | self._whole]

    def _real(self, node: Expr) -> Expr:
        match node:
            case Component(source, number):
                return self._parts[source][number]
            case Reinterpret(source):
                return self.whole(source)
            case Binary(Op.EQ | Op.NE as op, a, b) if a.dtype.is_complex:
                real, imag = map(Binary, (op, op), self._parts[a], self._parts[b])
                return real & imag if op is Op.EQ else real | imag
            case ControlFlow() | Call():
                return self._with_subgraphs(node)
        return node.with_inputs(map(self.whole, node.inputs))

    def _with_subgraphs(self, node: Expr) -> Expr:
        def split(x: Expr | Subgraph) -> Expr | Subgraph:
            if isinstance(x, Subgraph):
                return Subgraph(tuple(map(_Splitter(x.outputs).whole, x.outputs)))
            return self._whole.get(x) or (self.whole(x) if isinstance(x, Expr) else x)

        return node.map_children(split)  # type: ignore[arg-type, no-any-return]

    def _as_pairs(self, node: Expr) -> Expr | None:
        """The node with a last axis of 2, if it is in memory like that, or is a view of such."""
        match node:
            case Slot() | Parameter():
                return _paired(node)
            case Reinterpret(source):
                return self._whole[source]
            case Call():
                return self._with_subgraphs(node)
            case Result() | Fourier():
                return node.with_inputs(map(self.whole, node.inputs))
            case Reshape(source) | Permute(source) | Slice(source) if source in self._whole:
                return self._view_of_pairs(node, self._whole[source])
            case Marker(source=source) if source in self._whole:
                return node.replace(source=self._whole[source])
            case Update(old, region, new) if old in self._whole:  # So that it can be in place.
                if pairs := self._region_of_pairs(region):
                    return Update(self._whole[old], pairs, self.whole(new))
        return None

    def _view_of_pairs(self, view: Expr, source: Expr) -> Expr | None:
        match view:
            case Reshape(_, shape):
                return Reshape(source, (*shape, 2))
            case Permute(_, order):
                return Permute(source, (*order, len(order)))
            case Slice(_, start):
                return view.with_inputs([source, self._whole[start]])
        return None

    def _region_of_pairs(self, region: Expr) -> Expr | None:
        if not isinstance(region, View):
            return _paired(region)
        source = self._region_of_pairs(region.source)
        return source and self._view_of_pairs(region, source)

    def _split(self, node: Expr) -> Sequence[Expr]:
        parts, real = [self._parts.get(x) for x in node.inputs], real_of(node.dtype)
        match node:
            case Complex(a, b):
                return self._whole[a], self._whole[b]
            case Const(value):
                return Const(value, real), Const(0.0, real)
            case Placeholder() | Empty():
                return [node.replace(dtype=real)] * 2
            case Cast(x):
                return [part.cast(real) for part in self._parts[x]]
            case Unary(op) | Binary(op) if op in _FORMULAS:
                return _FORMULAS[op](*parts)
            case Contract(left, right):
                factors = self._parts[left], self._parts[right]
                return _multiply(*factors, lambda a, b: node.with_inputs([a, b]))
            case Reduce(source, Op.MUL):  # In polar form, the parts do not depend on each other.
                a, b = self._parts[source]
                size = node.with_inputs([a.apply(Op.HYPOT, b)])
                return _polar(size, node.replace(source=b.apply(Op.ATAN2, a), combiner=Op.ADD))
        operands = [own or [self._whole[x]] * 2 for x, own in zip(node.inputs, parts, strict=True)]
        return [node.with_inputs([x[i] for x in operands]) for i in (0, 1)]


def _spread(part: Expr, node: Expr) -> Expr:
    return part if part.shape == node.shape else filled(part, node.shape)


# ---- Formulas ----


def _is_zero(x: Expr) -> bool:
    """The imaginary part of a number that was real."""
    if isinstance(x, Pad):
        return _is_zero(x.source) and _is_zero(x.fill)
    if isinstance(x, Expand | Reshape | Permute | Slice | Marker):
        return _is_zero(x.source)
    return is_const(x, 0) or (isinstance(x, Unary) and x.op is Op.NEG and _is_zero(x.x))


def _multiply(x: Parts, y: Parts, times: Callable[[Expr, Expr], Expr] = Expr.__mul__) -> Parts:
    """A real factor scales each part. That halves the work, and makes no NaN of an infinity."""
    (a, b), (c, d) = x, y
    if _is_zero(b):
        return Parts(times(a, c), times(a, d))
    if _is_zero(d):
        return Parts(times(a, c), times(b, c))
    return Parts(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _divide(x: Parts, y: Parts) -> Parts:
    """Smith's method, which squares nothing, and so does not overflow before the result does."""
    (a, b), (c, d) = x, y
    if _is_zero(d):
        return Parts(a / c, b / c)
    is_flat = abs(d) <= abs(c)
    large, small = is_flat.where(c, d), is_flat.where(d, c)
    slope = small.eq(0).where(0, small / large)
    divisor = large + small * slope
    real = is_flat.where(a + b * slope, a * slope + b)
    return Parts(real / divisor, is_flat.where(b - a * slope, b * slope - a) / divisor)


def _polar(size: Expr, angle: Expr) -> Parts:
    imag = angle.eq(0).where(angle, size * angle.apply(Op.SIN))  # Even if the size is infinite.
    return Parts(size * angle.apply(Op.COS), imag)


def _exp(z: Parts) -> Parts:
    return _polar(z.real.apply(Op.EXP), z.imag)


def _log(z: Parts) -> Parts:
    return Parts(z.real.apply(Op.HYPOT, z.imag).apply(Op.LOG), z.imag.apply(Op.ATAN2, z.real))


def _power(z: Parts, w: Parts) -> Parts:
    real, imag = _exp(_multiply(w, _log(z)))
    is_one = w.real.eq(0) & w.imag.eq(0)
    is_zero = z.real.eq(0) & z.imag.eq(0) & (w.real > 0)
    return Parts(is_one.where(1, is_zero.where(0, real)), (is_one | is_zero).where(0, imag))


def _sqrt(z: Parts) -> Parts:
    """The larger part comes first, since the other's formula would cancel."""
    a, b = z
    large = (abs(a) * 0.5 + (a * 0.5).apply(Op.HYPOT, b * 0.5)).apply(Op.SQRT)
    small = large.eq(0).where(0, abs(b) * 0.5 / large)
    imag = (a < 0).where(large, small)
    is_below = b.bitcast(SIGNED[b.dtype.bitsize]) < 0  # A zero's sign picks the side of the cut.
    return Parts((a < 0).where(small, large), is_below.where(-imag, imag))


def _sinh(z: Parts) -> Parts:
    a, b = z
    return Parts(a.apply(Op.SINH) * b.apply(Op.COS), a.apply(Op.COSH) * b.apply(Op.SIN))


def _cosh(z: Parts) -> Parts:
    a, b = z
    return Parts(a.apply(Op.COSH) * b.apply(Op.COS), a.apply(Op.SINH) * b.apply(Op.SIN))


def _tanh(z: Parts) -> Parts:
    t, cos, sin = z.real.apply(Op.TANH), z.imag.apply(Op.COS), z.imag.apply(Op.SIN)
    divisor, cosh = cos * cos + t * t * sin * sin, z.real.apply(Op.COSH)
    return Parts(t / divisor, sin * cos / (cosh * cosh * divisor))


def _sigmoid(z: Parts) -> Parts:
    real, imag = _tanh(Parts(z.real * 0.5, z.imag * 0.5))
    return Parts(real * 0.5 + 0.5, imag * 0.5)


def _swapped(z: Parts) -> Parts:
    """i * conj(z), which turns the hyperbolic functions into the circular ones."""
    return Parts(z.imag, z.real)


_FORMULAS: dict[Op, Callable[..., Parts]] = {
    Op.MUL: _multiply,
    Op.DIV: _divide,
    Op.POW: _power,
    Op.EXP: _exp,
    Op.LOG: _log,
    Op.SQRT: _sqrt,
    Op.SINH: _sinh,
    Op.COSH: _cosh,
    Op.TANH: _tanh,
    Op.SIGMOID: _sigmoid,
    Op.SIN: lambda z: _swapped(_sinh(_swapped(z))),
    Op.COS: lambda z: _cosh(Parts(z.imag, -z.real)),
}
