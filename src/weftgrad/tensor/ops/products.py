"""Matrix products and einsum. Like convolutions, they are contractions of two tensors."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import bool_, int32, widened
from weftgrad.ir.graph.primitives import Contract, Window
from weftgrad.ir.index import Shape, Size, hint, prod
from weftgrad.lazy.record import apply
from weftgrad.lazy.sizes import equal
from weftgrad.tensor.arguments import broadcast, broadcasts_to, is_repeated, unpacked
from weftgrad.tensor.formulas import Names, parse_einsum
from weftgrad.tensor.modes import product_type
from weftgrad.tensor.promotion import DTypeLike, concrete, promote, sum_type, to_dtype
from weftgrad.tensor.shortcuts import inline_cached

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

Labels = Sequence[int]
Sizes = dict[str, Size]


class ProductMixin:
    def _contract(
        self: Tensor,
        other: Tensor,
        labels: tuple[Labels, Labels, Labels],
        sizes: Shape,
        dtype: DTypeLike | None,
        windows: Sequence[Window] = (),
    ) -> Tensor:
        """Records a Contract. As in einsum, `labels` names the operands' and the result's axes.

        A label is a position in `sizes`. The operands are reshaped to fit their labels.
        """
        final = to_dtype(dtype) if dtype else concrete(promote(self.dtype, other.dtype))
        working = concrete(promote(self.dtype, other.dtype, final))
        working = int32 if working is bool_ else working
        if dtype is None and final.is_float:
            final = working = product_type(final)
        operands = [
            x._value.cast(working).reshape(tuple([sizes[i] for i in own]))
            for x, own in zip((self, other), labels, strict=False)
        ]
        product = apply(Contract, operands, *map(tuple, labels), sizes, tuple(windows))
        return self._result(product.cast(final), other)

    def _as_product_operand(self: Tensor) -> Tensor:
        """For a bias, which must not widen a product that `autocast` has narrowed."""
        dtype = self._value.dtype
        return self if product_type(dtype) is dtype else self.cast(product_type(dtype))

    @inline_cached
    def dot(self: Tensor, w: Tensor, dtype: DTypeLike | None = None) -> Tensor:
        """The matrix product, broadcast over leading axes. A vector acts as a row or a column."""
        w = self._tensor(w)
        left, right = self._shape, w._shape
        if not left or not right:
            raise ShapeError(f"cannot multiply {left} @ {right}: use * for a scalar")
        if not equal(left[-1], depth := right[-min(2, len(right))]):
            advice = (
                " Did you mean to transpose the right operand?"
                if equal(left[-1], right[-1])
                else ""
            )
            raise ShapeError(
                f"cannot multiply {left} @ {right}: the left operand has {left[-1]} columns "
                f"but the right has {depth} rows.{advice}"
            )
        try:
            batch = broadcast(left[:-2], right[:-2])
        except ShapeError:
            problem = "their leading axes differ"
            raise ShapeError(f"cannot multiply {left} @ {right}: {problem}") from None
        count = len(batch)
        rows, columns = [count] * (len(left) > 1), [count + 2] * (len(right) > 1)

        def batch_labels(shape: Shape) -> list[int]:
            numbered = enumerate(shape[:-2], count - len(shape[:-2]))
            return [i for i, n in numbered if not is_repeated(n, batch[i])]

        labels = (
            [*batch_labels(left), *rows, count + 1],
            [*batch_labels(right), count + 1, *columns],
            [*range(count), *rows, *columns],
        )
        return self._contract(w, labels, (*batch, left[-2] if rows else 1, depth, right[-1]), dtype)

    def matmul(
        self: Tensor, x: Tensor, reverse: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        """`self @ x`, or with `reverse`, `x @ self`. See `dot`."""
        return self._tensor(x).dot(self, dtype) if reverse else self.dot(x, dtype)

    @inline_cached
    def __matmul__(self: Tensor, x: Tensor) -> Tensor:
        return self.dot(x)

    def __rmatmul__(self: Tensor, x: Any) -> Tensor:
        return self.matmul(x, reverse=True)

    def __imatmul__(self: Tensor, x: Tensor) -> Tensor:
        return self._update(type(self).dot, x)

    def linear(self: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`weight` is (inputs, outputs), or a vector to scale by."""
        x = self * weight if weight.ndim == 1 else self.dot(weight)
        return x if bias is None else x + self._tensor(bias)._as_product_operand()

    # ---- Einsum ----

    @classmethod
    def einsum(
        cls: type[Tensor], formula: str, *operands: Any, dtype: DTypeLike | None = None
    ) -> Tensor:
        """Sums products over the axes that the result lacks: `einsum("ij,jk->ik", a, b)`.

        With no arrow, the result has the ellipsis and then the letters used once, in order.
        """
        tensors: list[Tensor] = [x if isinstance(x, cls) else cls(x) for x in unpacked(operands)]
        shapes = [x._shape for x in tensors]
        inputs, output = parse_einsum(formula, shapes)
        sizes = _label_sizes(formula, inputs, shapes)
        if len(tensors) > 1 and not dtype:
            tensors = [x._as_product_operand() for x in tensors]
        final = to_dtype(dtype or promote(*(x.dtype for x in tensors)))
        if len(tensors) == 1 and len(sizes) > len(output) and not dtype:
            count = prod(size for name, size in sizes.items() if name not in output)
            final = sum_type(final, count)
        partial = widened(concrete(promote(final, *(x.dtype for x in tensors))))

        terms = [x._without_repeats(own, sizes) for x, own in zip(tensors, inputs, strict=True)]
        for i, (x, own) in enumerate(terms):
            needed = _still_needed([names for _, names in terms], [i], output)
            if alone := [axis for axis, name in enumerate(own) if name not in needed]:
                terms[i] = x.sum(alone, dtype=partial), needed
        while len(terms) > 1:
            remaining = [names for _, names in terms]
            pair = _cheapest_pair(remaining, output, sizes)
            is_last = len(terms) == 2
            kept = output if is_last else _still_needed(remaining, pair, output)
            (b, right), (a, left) = terms.pop(pair[1]), terms.pop(pair[0])
            numbered = [[list(sizes).index(name) for name in own] for own in (left, right, kept)]
            labels = numbered[0], numbered[1], numbered[2]
            product = a._contract(b, labels, tuple(sizes.values()), final if is_last else partial)
            terms.append((product, kept))
        result, names = terms[0]
        return result.permute([names.index(name) for name in output]).cast(final)

    def _without_repeats(self: Tensor, names: Names, sizes: Sizes) -> tuple[Tensor, Names]:
        """Takes the diagonal where a name comes twice, and drops the axes that are broadcast."""
        x = self
        for name in dict.fromkeys(names):
            while len(axes := [i for i, other in enumerate(names) if other == name][:2]) == 2:
                x = x.diagonal(0, *axes)
                names = [other for i, other in enumerate(names) if i not in axes] + [name]
        names = [
            name for name, n in zip(names, x._shape, strict=True) if not is_repeated(n, sizes[name])
        ]
        return x.reshape([sizes[name] for name in names]), names


def _label_sizes(formula: str, inputs: Sequence[Names], shapes: Sequence[Shape]) -> Sizes:
    """A size of 1 is broadcast between operands, but not within one."""
    sizes: Sizes = {}
    for names, shape in zip(inputs, shapes, strict=True):
        own: Sizes = {}
        for name, size in zip(names, shape, strict=True):
            known = own.get(name, sizes.get(name, 1))
            grows = name not in own and broadcasts_to((known,), (size,))
            if not (
                grows or (equal(size, known) if name in own else broadcasts_to((size,), (known,)))
            ):
                problem = f"{name!r} has both the sizes {known} and {size}"
                raise ShapeError(f"{formula!r} does not fit the shapes {shapes}: {problem}")
            own[name] = size
            sizes[name] = size if grows else sizes[name]
    return sizes


def _still_needed(terms: Sequence[Names], chosen: Collection[int], output: Names) -> Names:
    """The names in the chosen terms that another term or the result has too."""
    elsewhere = set(output).union(*(names for i, names in enumerate(terms) if i not in chosen))
    own = dict.fromkeys(name for i in chosen for name in terms[i])
    return [name for name in own if name in elsewhere]


def _cheapest_pair(terms: Sequence[Names], output: Names, sizes: Sizes) -> tuple[int, int]:
    """Greedy: the pair whose product shrinks the data most. Outer products come last."""

    def volume(names: Collection[str]) -> int:
        return hint(prod(sizes[name] for name in names))

    def cost(pair: tuple[int, int]) -> tuple[bool, int, int]:
        left, right = (set(terms[i]) for i in pair)
        growth = volume(_still_needed(terms, pair, output)) - volume(left) - volume(right)
        return left.isdisjoint(right), growth, volume(left | right)

    return min(itertools.combinations(range(len(terms)), 2), key=cost)
