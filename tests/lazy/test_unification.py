"""Equations between sizes are solved, and a plan takes just the sizes that satisfy them."""

import pytest

from weftgrad.ir.dtype import float32
from weftgrad.ir.graph.primitives import Placeholder
from weftgrad.ir.graph.views import Reshape
from weftgrad.ir.index import UNBOUNDED, Var
from weftgrad.lazy.unification import unify

a, b, c = (Var(name, 1, UNBOUNDED) for name in "abc")


def solved(old, new, *values):
    op = Reshape(Placeholder(float32, old), new)
    return unify([(op, op)], dict(zip((a, b, c), values, strict=False)), lambda n: 100 * n)


@pytest.mark.parametrize(
    ("old", "new", "values", "symbols", "fits", "misfit"),
    [
        ((a, 8), (b, 8), (3, 3), "v0 v0", (5, 5), (5, 6)),
        ((a,), (b + c,), (5, 2, 3), "v0+v1 v0 v1", (9, 8, 1), (9, 8, 2)),
        ((a - 1,), (b,), (4, 3), "v0+1 v0", (2, 1), (2, 2)),
        ((a, 8), (b, c, 8), (6, 2, 3), "v0*v1 v0 v1", (20, 4, 5), (20, 4, 4)),
        ((a, b), (c, 7, b), (14, 5, 2), "7*v1 v0 v1", (21, 4, 3), (22, 4, 3)),
        ((a,), (a // 2, 2), (6,), "2*v0", (10,), (7,)),
        ((a, a), (49,), (7,), "7", (7,), (8,)),
    ],
)
def test_equations(old, new, values, symbols, fits, misfit):
    binding = solved(old, new, *values)
    for size, wanted in zip(binding.symbols.values(), symbols.split(), strict=True):
        assert size == eval(wanted, {var.name: var for var in binding.variables})
    assert binding.sizes(values) is not None and binding.sizes(fits) is not None
    assert binding.sizes(misfit) is None


def test_a_range_leaves_no_axis_empty_and_ends_with_the_headroom():
    frames = (a - 400) // 320 + 1
    (var,) = (binding := solved((frames, 2), (2 * frames,), 1000)).variables
    assert (var.low, var.hint, var.high) == (400, 1024, 102_400)
    assert binding.sizes([399]) is binding.sizes([102_401]) is None
