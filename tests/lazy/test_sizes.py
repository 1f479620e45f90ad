"""A symbolic size gives the answers that its number would, with or without a replay."""

import copy
import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from support import check, close, normal, stored

from weftgrad import GlobalCounters, Tensor, TinyJit, Variable
from weftgrad.errors import ShapeError

pytestmark = pytest.mark.filterwarnings("ignore::weftgrad.errors.JitWarning")

USES = {
    "==": lambda n: (n == 0, n == 3, n == 3, n != 1, n == 3.0, n == "3", n == None),  # noqa: E711
    "<": lambda n: (n < 4, n <= 4, n > 4, n >= 4, n > 4, n < 2.5, n < n + 1),
    "truth": lambda n: (bool(n), not n - 3, bool(n % 2)),
    "in": lambda n: (n in (1, 5), n in {3: 0}, [1, 3, 8].count(n)),
    "sums": lambda n: (n + 1, 2 - n, -n * 3, +n, abs(n - 4), n**2, sum([n, n]), math.prod([n, n])),
    "division": lambda n: (n // 2, (n - 6) // 4, n % 3, 17 // (n + 1), n // -2, divmod(n, 3)),
    "floats": lambda n: (1 / (n + 1), n / 2, n * 0.5, (n + 1) ** -0.5, 2**n, math.sqrt(n)),
    "rounding": lambda n: (int(n), float(n), round(n), math.ceil(n), math.floor(n / 2)),
    "bits": lambda n: (n << 1, n >> 1, n & 3, 4 | n, n ^ 1, ~n, n.bit_length()),
    "min": lambda n: (min(n, 4), max(2, n), sorted([4, n, 2])),
    "range": lambda n: (len(range(n)), [7] * n, "abcdefghijk"[n], "abcdefghijk"[:n]),
    "text": lambda n: (str(n), repr(n), f"{n:03}", "%d" % n),  # noqa: UP031
    "numpy": lambda n: (np.zeros(n).size, int(np.int64(2) * n), int(np.prod([n, 2]))),
    "type": lambda n: (isinstance(n, int), isinstance(n, float), Fraction(n, 2).denominator),
    "copies": lambda n: (copy.deepcopy(n), pickle.loads(pickle.dumps(n))),
}
SIZES = 3, 5, 8, 3, 1, 0, 4, 9, 2, 5, 1, 4


@pytest.mark.parametrize("name", USES)
def test_a_variable_acts_as_an_int(name):
    for n in SIZES:
        assert USES[name](Variable("n", 0, 9).bind(n)) == USES[name](n)


@pytest.mark.parametrize("name", USES)
def test_what_python_learns_of_a_size_is_guarded(name):
    by_shape, by_variable = TinyJit(lambda x: USES[name](x.shape[0])), TinyJit(USES[name])
    for n in SIZES:
        assert repr(by_shape(stored(np.ones(n)))) == repr(USES[name](n))
        assert repr(by_variable(Variable("n", 0, 9).bind(n))) == repr(USES[name](n))


def test_dividing_by_a_size_of_zero_raises():
    with pytest.raises(ZeroDivisionError):
        _ = 4 // Variable("n").bind(0)


METHODS = {
    "len": lambda x: x * len(x),
    "iter": lambda x: Tensor.stack(*x),
    "chunk": lambda x: x.chunk(2)[-1],
    "split": lambda x: x.split(2)[-1],
    "roll": lambda x: x.roll(2, 0),
    "squeeze": lambda x: x.squeeze(),
    "against one": lambda x: x + Tensor.ones(7, 1)[: 1 if x.shape[0] > 1 else 7],
    "diagonal": lambda x: x.diagonal(),
    "linspace": lambda x: Tensor.linspace(0, 1, x.shape[0]),
    "eye": lambda x: Tensor.eye(x.shape[0]) @ x,
    "interpolate": lambda x: x.T.interpolate((2 * x.shape[0] + 1,)),
    "rearrange": lambda x: x.rearrange("n (a b) -> (n a) b", a=2),
    "searchsorted": lambda x: x[:, 0].sort()[0].searchsorted(x[:, 1]),
    "topk": lambda x: x.topk(min(x.shape[0], 2), 0)[0],
    "bytes": lambda x: x.T.contiguous().bitcast("uint8").bitcast("int32"),
    "narrow": lambda x: (x > 0).cast("int8").maximum(x.shape[0]) + x.shape[0] * 100,
    "qr": lambda x: x.qr("reduced")[1],
    "list": lambda x: Tensor([x.shape[0], 2]),
}


@pytest.mark.slow(keep=6)
@pytest.mark.parametrize("name", METHODS)
def test_methods_take_a_symbolic_size_as_they_take_its_number(name):
    jitted, whole = TinyJit(METHODS[name]), stored(normal(9, 4))
    for n in (3, 5, 1, 2, 4):
        want = METHODS[name](stored(normal(9, 4)[:n]))
        for got in jitted(whole[:n]), METHODS[name](whole[: Variable("n").bind(n)]):
            assert got.dtype is want.dtype
            close(got, want.numpy())


def test_two_variables_of_one_value_are_unified(compiled):
    x = stored(normal(9, 4))
    for n in (3, 5, 9):
        a, b = Variable("a", 1, 9).bind(n), Variable("b", 1, 9).bind(n - 1)
        close(x[:a] + x[:b].cat(x[:1]), normal(9, 4)[:n] + normal(9, 4)[[*range(n - 1), 0]])
    assert [len(graph.variables) for graph in compiled] == [1]


def test_sizes_that_do_not_fit_are_named_by_their_numbers():
    x = stored(normal(9, 4))
    with pytest.raises(ShapeError, match=r"\(3, 4\) and \(5, 4\)"):
        x[: Variable("a").bind(3)] + x[: Variable("b").bind(5)]


def test_memory_follows_the_value_and_not_the_bound():
    x, rows = stored(normal(1, 256)), Variable("n", 1, 1 << 20).bind(8)
    GlobalCounters.reset()
    before = GlobalCounters.mem_used
    y = ((x.expand(rows, 256) * 2).contiguous() @ x.T * x).realize()
    assert y._value.buffer.nbytes == 8 * 256 * 4
    assert GlobalCounters.mem_peak_per_device[y.device] - before < 64 << 10


def test_a_symbolic_tensor_is_shared_in_place():
    x = (stored(normal(9, 4))[: Variable("n").bind(3)] * 2).realize()
    np.from_dlpack(x.T, copy=False)[1] = 0
    check(x, normal(9, 4)[:3] * np.float32([2, 0, 2, 2]))


def test_a_variable_needs_no_bound(compiled):
    for n in (3, 1, 30_000, 2_000_000, 7, 0):
        check(Tensor.ones(Variable("n").bind(n)).contiguous().sum(), np.float32(n))
    assert len(compiled) == 2  # A plan is for sizes up to 64 times the first, or 32,768.
