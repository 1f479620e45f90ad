"""The primitives that are neither elementwise nor views."""

from __future__ import annotations

from dataclasses import dataclass

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import DType, int64
from weftgrad.ir.expr import Expr, Op, common_dtype, common_shape, require_real
from weftgrad.ir.graph.views import with_axis
from weftgrad.ir.index import Shape, Size, add
from weftgrad.ir.node import ir_node
from weftgrad.ir.plan import Placement

# ---- Leaves ----


@ir_node
class Slot(Expr):
    """An input of the graph: dense, row-major memory."""

    number: int
    dtype: DType
    shape: Shape


@ir_node
class Placeholder(Expr):
    """Stands for any tensor of this type, where an operation is described without its inputs."""

    dtype: DType
    shape: Shape


@ir_node
class Empty(Expr):
    """A tensor whose elements will all be overwritten."""

    dtype: DType
    shape: Shape


@ir_node
class Iota(Expr):
    """0, 1, ... length - 1."""

    length: Size
    dtype: DType = int64

    def infer(self) -> None:
        self.derive(shape=(self.length,))


# ---- Operations that keep every value ----


class Marker(Expr):
    """Has the values of `source`, and tells autograd or the compiler something about them."""

    source: Expr

    def infer(self) -> None:
        self.derive(dtype=self.source.dtype, shape=self.source.shape)


@ir_node
class Identity(Marker):
    """Another variable with the same value. Only autograd tells them apart."""

    source: Expr


@ir_node
class Detach(Marker):
    """No gradient passes."""

    source: Expr


@ir_node
class Contiguous(Marker):
    """Its value is stored, not recomputed by each reader."""

    source: Expr


@ir_node
class Checked(Marker):
    """Integers that must be in [low, size), or equal `ignored`. `lazy/checks.py` tests them."""

    source: Expr
    low: Size
    size: Size
    ignored: int | None
    message: str
    error: type[Exception] = ShapeError


@ir_node
class Transfer(Marker):
    """The same tensor on other devices, or split otherwise. `origin` has those of `source`."""

    source: Expr
    origin: tuple[str, ...]
    destination: tuple[str, ...]
    axis: int | None

    @property
    def placement(self) -> Placement:
        return Placement(self.destination, self.axis)


# ---- Anchors: what a kernel is built around ----


@ir_node
class Reduce(Expr):
    """Folds `axes` of `source` with `combiner`. Each folded axis stays, with size 1."""

    source: Expr
    combiner: Op
    axes: tuple[int, ...]

    def infer(self) -> None:
        if self.combiner not in (Op.ADD, Op.MUL):
            require_real(self.source.dtype, self.combiner)
        shape = tuple(1 if i in self.axes else n for i, n in enumerate(self.source.shape))
        self.derive(dtype=self.source.dtype, shape=shape)


@dataclass(frozen=True)
class Window:
    """Ties three labels of a contraction: image = position * stride + tap * dilation - padding."""

    image: int
    position: int
    tap: int
    stride: int
    dilation: int
    padding: int


@ir_node
class Contract(Expr):
    """Sums products of two tensors' elements: matmul, einsum, convolution and their gradients.

    Each axis of `left`, `right` and the result has a label, a position in `sizes`. The sum runs
    over all values of the labels that satisfy `windows`. Every label is on two or three of the
    tensors, except that a window's three labels are each on one. Nothing here singles out the
    result, so a gradient is the same contraction with two tensors changing places.

    The compiler may give it an `accumulator`. That is then the result's dtype, and the operands
    keep their own, which are narrower.
    """

    left: Expr
    right: Expr
    left_labels: tuple[int, ...]
    right_labels: tuple[int, ...]
    labels: tuple[int, ...]
    sizes: Shape
    windows: tuple[Window, ...] = ()
    accumulator: DType | None = None

    def infer(self) -> None:
        for operand, labels in ((self.left, self.left_labels), (self.right, self.right_labels)):
            if operand.shape != (expected := tuple(self.sizes[label] for label in labels)):
                raise ShapeError(f"a contraction's operand is {operand.shape}, not {expected}")
        shape = tuple(self.sizes[label] for label in self.labels)
        self.derive(dtype=self.accumulator or common_dtype(self.left, self.right), shape=shape)

    @property
    def summed(self) -> tuple[int, ...]:
        both = dict.fromkeys(self.left_labels + self.right_labels)
        return tuple(label for label in both if label not in self.labels)


@ir_node
class GroupedProduct(Expr):
    """A matrix product for each group g, which spans bounds[g] to bounds[g + 1] of one axis.

    [N, K] by [G, K, M] gives [N, M], with the rows in groups. [K, N] by [N, M] gives [G, K, M],
    with the sum in groups. The groups cover that axis in order, and no axis has the size 1.
    """

    left: Expr
    right: Expr
    bounds: Expr

    def infer(self) -> None:
        (rows, depth), (*stacked, own_depth, columns) = self.left.shape, self.right.shape
        groups = self.bounds.shape[0] - 1
        if depth != own_depth or stacked not in ([], [groups]):
            raise ShapeError(f"{groups} groups do not fit {self.left.shape} by {self.right.shape}")
        shape = (rows, columns) if stacked else (groups, rows, columns)
        self.derive(dtype=common_dtype(self.left, self.right), shape=shape)

    @property
    def cuts_rows(self) -> bool:
        return len(self.shape) == 2


@ir_node
class Overlap(Expr):
    """Overlap-add (col2im): the transpose of Unfold, so each is the other's gradient."""

    source: Expr
    axis: int
    length: Size
    step: int
    dilation: int

    def infer(self) -> None:
        shape = with_axis(self.source.shape[:-1], self.axis, self.length)
        self.derive(dtype=self.source.dtype, shape=shape)

    @property
    def is_disjoint(self) -> bool:
        """Whether each element comes from at most one window, so that nothing is added."""
        size = self.source.shape[-1]
        return self.dilation == 1 and isinstance(size, int) and size <= self.step


@ir_node
class Scan(Expr):
    """y[i] = combiner(y[i - 1], source[i]) along `axis`."""

    source: Expr
    combiner: Op
    axis: int

    def infer(self) -> None:
        if self.combiner is not Op.ADD:
            require_real(self.source.dtype, f"a running {self.combiner}")
        self.derive(dtype=self.source.dtype, shape=self.source.shape)


@ir_node
class Recurrence(Expr):
    """y[i] = decay[i] * y[i - 1] + source[i], from zero. Its gradient is one run backwards."""

    source: Expr
    decay: Expr
    axis: int

    def infer(self) -> None:
        self.derive(dtype=common_dtype(*self.inputs), shape=common_shape(*self.inputs))


@ir_node
class Argsort(Expr):
    """The positions of the `count` smallest unsigned `keys` along `axis`. Equal ones keep order."""

    keys: Expr
    axis: int
    count: Size
    dtype: DType

    def infer(self) -> None:
        self.derive(shape=with_axis(self.keys.shape, self.axis, self.count))


@ir_node
class Gather(Expr):
    """Each element of `index` picks along `axis`. An index out of range reads 0."""

    source: Expr
    index: Expr
    axis: int

    def infer(self) -> None:
        _check_index(self.source, self.index, self.axis)
        self.derive(dtype=self.source.dtype, shape=self.index.shape)


class Write(Expr):
    """`old` with some elements changed. Doing that in place is the planner's choice."""

    old: Expr
    new: Expr


@ir_node
class Scatter(Write):
    """Combines each element of `new` into the place along `axis` that `index` names, in order.

    With no combiner it replaces, so the last one stays. An index out of range writes nothing.
    """

    old: Expr
    index: Expr
    new: Expr
    axis: int
    combiner: Op | None

    def infer(self) -> None:
        _check_index(self.old, self.index, self.axis)
        if self.combiner not in (None, Op.ADD):
            require_real(self.old.dtype, f"a scatter by {self.combiner}")
        if self.index.shape != self.new.shape:
            raise ShapeError(f"cannot scatter {self.new.shape} by indices {self.index.shape}")
        self.derive(dtype=common_dtype(self.old, self.new), shape=self.old.shape)


@ir_node
class Update(Write):
    """Replaces the elements that `region` sees: a chain of views over a Placeholder like `old`."""

    old: Expr
    region: Expr
    new: Expr

    def infer(self) -> None:
        if self.region.shape != self.new.shape:
            raise ShapeError(f"cannot write {self.new.shape} over {self.region.shape}")
        self.derive(dtype=common_dtype(self.old, self.new), shape=self.old.shape)


@ir_node
class Concat(Expr):
    parts: tuple[Expr, ...]
    axis: int

    def infer(self) -> None:
        first = self.parts[0].shape
        for part in self.parts:
            if len(part.shape) != len(first) or _differ_outside(first, part.shape, self.axis):
                raise ShapeError(f"cannot join {first} and {part.shape} along axis {self.axis}")
        length = add(*(part.shape[self.axis] for part in self.parts))
        self.derive(dtype=common_dtype(*self.parts), shape=with_axis(first, self.axis, length))


def _differ_outside(a: Shape, b: Shape, axis: int) -> bool:
    return with_axis(a, axis, 0) != with_axis(b, axis, 0)


def _check_index(tensor: Expr, index: Expr, axis: int) -> None:
    if len(tensor.shape) != len(index.shape) or _differ_outside(tensor.shape, index.shape, axis):
        raise ShapeError(f"indices {index.shape} do not fit {tensor.shape} outside axis {axis}")
