"""Records: what a Tensor operation leaves behind. They are both the lazy graph and autograd's tape.

    y = x.exp()   ->   Record(op=Unary(EXP, Placeholder(float32, (8,))), inputs=(x's record,))

Unlike a node, a record has an identity of its own, so two `ones(3)` are two variables. Its `op` is
a graph node over Placeholders, which checks shapes at the user's call and is shared by every record
like it. A record stands for one value for ever. Once computed, it also holds the buffer.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from weftgrad.errors import DTypeError
from weftgrad.ir.dtype import DType, Number, bool_, int64, real_of, widened
from weftgrad.ir.expr import Binary, Cast, Const, Expr, IndexValue, Op, Unary, Where, const
from weftgrad.ir.graph.complex import Complex, Component
from weftgrad.ir.graph.custom import CustomGradient
from weftgrad.ir.graph.primitives import Detach, Identity, Iota, Placeholder, Reduce
from weftgrad.ir.graph.results import MultiResult, Result
from weftgrad.ir.graph.views import Expand, Pad, Permute, Reshape, Slice, with_axis
from weftgrad.ir.index import Index, Shape, Size, hint
from weftgrad.ir.node import ir_node, map_nested
from weftgrad.runtime.buffer import Stored

next_serial = itertools.count().__next__
serial_for_record = next_serial  # `viz` puts one here that also notes the user's line.
_OWN_PLACEHOLDER = Placeholder, MultiResult


@ir_node
class Unavailable(Expr):
    """A value that was not kept. Asking for it raises, with the reason."""

    dtype: DType
    shape: Shape
    reason: str


@ir_node
class Example(Expr):
    """Any one example under `vmap`, or a parameter of a loop's body. It has no values."""

    dtype: DType
    shape: Shape


class Record:
    """One operation of the user's program: a node of the autograd tape, and of the lazy graph."""

    __slots__ = (
        "__weakref__",
        "buffer",
        "differentiated",
        "dtype",
        "inputs",
        "op",
        "owner",
        "placeholder",
        "provenance",
        "serial",
        "shape",
        "times_inlined",
    )

    def __init__(
        self, op: Expr, inputs: tuple[Record, ...] = (), placeholder: Placeholder | None = None
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.dtype = op.dtype
        self.shape = op.shape
        # What stands for it in the `op` of a reader. A tuple's own `op` says what its types are.
        self.placeholder: Any = placeholder or (
            op if isinstance(op, _OWN_PLACEHOLDER) else Placeholder(op.dtype, op.shape)
        )
        # A Placeholder computes nothing, so no line is to blame for it.
        self.serial = next_serial() if type(op) is Placeholder else serial_for_record()
        self.buffer: Stored | None = None
        self.owner: weakref.ref[Any] | None = None  # The cell whose value this is or was.
        self.provenance: Any = None  # Once computed, what it depends on: see `history.py`.
        self.times_inlined = 0
        self.differentiated = 0  # The serial at which a backward pass first came by, if any has.

    @property
    def size(self) -> Size:
        """What a record made by `scalar` from a whole number or a Variable stands for."""
        assert isinstance(self.op, Const | IndexValue)
        return int(self.op.value) if isinstance(self.op, Const) else self.op.index

    def cell(self) -> Any:
        """The owner, if it is still alive."""
        return None if self.owner is None else self.owner()

    def is_current(self) -> bool:
        """Whether some tensor has this value now."""
        cell = None if self.owner is None else self.owner()
        return cell is not None and cell.holds(self)

    # The operations that gradient rules and Tensor methods are written in. None promotes dtypes,
    # and only a scalar is broadcast.

    def like(self, value: Operand) -> Record:
        return value if isinstance(value, Record) else scalar(value, self.dtype)

    def unary(self, op: Op) -> Record:
        return Record(Unary(op, self.placeholder), (self,))

    def binary(self, op: Op, other: Operand) -> Record:
        other = self.like(other)
        return Record(Binary(op, self.placeholder, other.placeholder), (self, other))

    def where(self, yes: Operand, no: Operand) -> Record:
        model = yes if isinstance(yes, Record) else no
        assert isinstance(model, Record), "one branch must have a dtype"
        yes, no = model.like(yes), model.like(no)
        return Record(
            Where(self.placeholder, yes.placeholder, no.placeholder, False), (self, yes, no)
        )

    def cast(self, dtype: DType) -> Record:
        if dtype is self.dtype:
            return self
        if dtype.is_complex and not self.dtype.is_complex:
            return self.cast(real_of(dtype)).with_imag(0)
        if dtype is bool_ and self.dtype.is_complex:
            return self.ne(0)
        return Record(Cast(self.placeholder, dtype), (self,))

    @property
    def real(self) -> Record:
        return apply(Component, [self], 0) if self.dtype.is_complex else self

    @property
    def imag(self) -> Record:
        return apply(Component, [self], 1)

    def with_imag(self, imag: Operand) -> Record:
        return apply(Complex, [self, self.like(imag)])

    def conj(self) -> Record:
        return self.real.with_imag(-self.imag) if self.dtype.is_complex else self

    def magnitude(self) -> Record:
        """The absolute value, which is real."""
        return (
            self.real.binary(Op.HYPOT, self.imag) if self.dtype.is_complex else self.unary(Op.ABS)
        )

    def reshape(self, shape: Shape) -> Record:
        return self if shape == self.shape else Record(Reshape(self.placeholder, shape), (self,))

    def fitted(self, shape: Shape) -> Record:
        """The same tensor, with sizes that have the same values but are written otherwise."""
        x = self
        for axis, size in enumerate(shape):  # One at a time, to show which sizes are equal.
            x = x.reshape(with_axis(x.shape, axis, size))
        return x

    def permute(self, order: tuple[int, ...]) -> Record:
        return Record(Permute(self.placeholder, order), (self,))

    def move_axis(self, axis: int, to: int) -> Record:
        order = list(range(len(self.shape)))
        order.insert(to, order.pop(axis))
        return self if axis == to else self.permute(tuple(order))

    def expand(self, shape: Shape) -> Record:
        """Broadcasts, adding leading axes as needed."""
        if shape == self.shape:
            return self
        padded = self.reshape((1,) * (len(shape) - len(self.shape)) + self.shape)
        if padded.placeholder.free or not all(type(n) is int for n in shape):
            pairs = zip(padded.shape, shape, strict=False)
            padded = padded.fitted(
                tuple(
                    [
                        m if n != 1 and hint(n) == hint(m) else 1 if hint(n) == 1 else n
                        for n, m in pairs
                    ]
                )
            )
            if padded.shape == shape:
                return padded
        return Record(Expand(padded.placeholder, shape), (padded,))

    def slice(self, axis: int, start: Size, count: Size, step: int = 1) -> Record:
        first = scalar(start, int64)
        return Record(Slice(self.placeholder, first.placeholder, axis, count, step), (self, first))

    def pad(self, widths: tuple[tuple[Size, Size], ...], value: Operand = 0) -> Record:
        fill = self.like(value)
        return Record(Pad(self.placeholder, fill.placeholder, widths), (self, fill))

    def flip(self, axis: int) -> Record:
        return self.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def shifted(self, axis: int, by: int, fill: Number) -> Record:
        """Element i is the old element i - by, or `fill` where there is none."""
        around = max(by, 0), max(-by, 0)
        widths = tuple(around if i == axis else (0, 0) for i in range(len(self.shape)))
        return self.pad(widths, fill).slice(axis, around[1], self.shape[axis])

    def reduce(self, combiner: Op, axes: tuple[int, ...]) -> Record:
        """Sums and products of narrow floats accumulate in float32."""
        wide = self.cast(widened(self.dtype))
        return Record(Reduce(wide.placeholder, combiner, axes), (wide,)).cast(self.dtype)

    def with_inputs(self, inputs: Sequence[Record], **changes: Any) -> Record:
        """The same operation on other inputs, with some of its attributes changed."""
        placeholders, op = (x.placeholder for x in inputs), self.op
        fields = map_nested(op.fields, lambda x: next(placeholders) if isinstance(x, Expr) else x)
        return Record(type(op)(*map(changes.get, op.field_names, fields)), tuple(inputs))

    def new_variable(self) -> Record:
        """The same value as a new variable."""
        return Record(Identity(self.placeholder), (self,))

    def __neg__(self) -> Record:
        return self.unary(Op.NEG)

    def __add__(self, other: Operand) -> Record:
        return self.binary(Op.ADD, other)

    def __sub__(self, other: Operand) -> Record:
        return self.binary(Op.SUB, other)

    def __rsub__(self, other: Number) -> Record:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Record:
        return self.binary(Op.MUL, other)

    def __truediv__(self, other: Operand) -> Record:
        return self.binary(Op.DIV, other)

    def __and__(self, other: Operand) -> Record:
        return self.binary(Op.AND, other)

    def __or__(self, other: Operand) -> Record:
        return self.binary(Op.OR, other)

    def __lt__(self, other: Operand) -> Record:
        return self.binary(Op.LT, other)

    def __le__(self, other: Operand) -> Record:
        return self.binary(Op.LE, other)

    def __gt__(self, other: Operand) -> Record:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Record:
        return self.like(other) <= self

    def eq(self, other: Operand) -> Record:
        return self.binary(Op.EQ, other)

    def ne(self, other: Operand) -> Record:
        return self.binary(Op.NE, other)


Operand = Record | Number | Index
# From the gradient of each result of a call, or None, to that of each of its inputs, or None.
Pullback = Callable[[Sequence[Record | None]], Sequence[Record | None]]


class CustomVJP(Record):
    """Gives `values` as they are, and sends their gradients through `pullback` to `arguments`.

    Its inputs are the values, detached, and then the arguments.
    """

    __slots__ = ("pullback",)

    def __init__(self, op: Expr, inputs: tuple[Record, ...], pullback: Pullback) -> None:
        super().__init__(op, inputs)
        self.pullback = pullback

    @property
    def arguments(self) -> tuple[Record, ...]:
        assert isinstance(self.op, CustomGradient)
        return self.inputs[len(self.op.values) :]

    def with_inputs(self, inputs: Sequence[Record], **changes: Any) -> Record:
        op = self.op.with_inputs([x.placeholder for x in inputs])
        return CustomVJP(op, tuple(inputs), self.pullback)


def with_custom_vjp(
    values: Sequence[Record], arguments: Sequence[Record], pullback: Pullback
) -> list[Record]:
    """The same values, whose gradients skip what computed them and go to `pullback`."""
    inputs = (*[apply(Detach, [x]) for x in values], *arguments)
    types = tuple([x.placeholder for x in inputs])
    op = CustomGradient(types[: len(values)], types[len(values) :])
    return results_of(CustomVJP(op, inputs, pullback))


def forwarded_value(record: Record) -> Record | None:
    """If it is a result of `with_custom_vjp`: the value that it stands for."""
    op = record.op
    if type(op) is Result and type(op.operation) is CustomGradient:
        return record.inputs[0].inputs[op.number]
    return None


def straight_through(source: Record, value: Record) -> Record:
    """It has the elements of `value`, and its gradient goes to `source` as it is."""
    return with_custom_vjp([value], [source], tuple)[0]


def is_straight_through(record: Record) -> bool:
    return isinstance(record, CustomVJP) and record.pullback is tuple


def results_of(operation: Record) -> list[Record]:
    """Of a MultiResult. Call it when that is recorded, since it cannot be computed as a leaf."""
    assert isinstance(operation.op, MultiResult)
    return [Record(op, (operation,)) for op in operation.op.results()]


def apply(kind: Callable[..., Expr], inputs: Sequence[Record], *attributes: Any) -> Record:
    """Records a primitive whose fields are its inputs, then its attributes."""
    return Record(kind(*[x.placeholder for x in inputs], *attributes), tuple(inputs))


def scalar(value: complex | Index, dtype: DType) -> Record:
    if isinstance(value, complex):
        if not dtype.is_complex:
            raise DTypeError(f"{dtype} cannot hold the complex number {value}")
        return scalar(value.real, real_of(dtype)).with_imag(value.imag)
    if dtype.is_complex:
        return scalar(value, real_of(dtype)).with_imag(0)
    return Record(IndexValue(value, dtype) if isinstance(value, Index) else const(value, dtype))


def full(shape: Shape, value: Number, dtype: DType) -> Record:
    return scalar(value, dtype).expand(shape)


def positions(shape: Shape, axis: int, dtype: DType = int64) -> Record:
    """Each element's coordinate along `axis`."""
    line = tuple(n if i == axis else 1 for i, n in enumerate(shape))
    return Record(Iota(shape[axis], dtype)).reshape(line).expand(shape)


def stored(buffer: Stored, placeholder: Placeholder) -> Record:
    record = Record(placeholder)
    record.buffer = buffer
    return record
