import itertools
import math

import pytest
import torch
from support import against_torch, check, close, normal, stored

from weftgrad import Context, GlobalCounters, Tensor, TinyJit, Variable
from weftgrad.ir.expr import Fma
from weftgrad.ir.node import find, substitute
from weftgrad.runtime import search


@pytest.fixture
def races(monkeypatch):
    races, race = [], search._time_candidates
    monkeypatch.setattr(search, "_time_candidates", lambda *x: races.append(race(*x)) or races[-1])
    return races


@pytest.mark.slow
def test_every_way_is_checked_and_the_result_is_right(races):
    with Context(BEAM=2):
        against_torch(lambda x, w: (x @ w.T).relu(), None, normal(37, 300), normal(45, 300))
        against_torch(Tensor.conv2d, torch.conv2d, normal(2, 48, 14, 15), normal(32, 48, 3, 3))
    assert races and max(map(max, races)) < math.inf


@pytest.mark.parametrize("dtype", ["bfloat16", "int32", "float64"])
def test_other_dtypes_weights_and_symbolic_sizes(dtype, races):
    a, b = ((normal(*shape) > 1).astype("int32") for shape in ((50, 40), (40, 33)))
    x, w = (stored(array).cast(dtype).realize() for array in (a, b))
    step = TinyJit(lambda x, n: x[:n] @ w)
    with Context(BEAM=1):
        for n in (50, 7, 20):
            check(step(x, Variable("n", 1, 50).bind(n)), a[:n] @ b)
    assert races and max(map(max, races)) < math.inf


def test_the_fastest_is_used_and_remembered(monkeypatch):
    races, race = [], search._time_candidates
    monkeypatch.setattr(
        search, "_time_candidates", lambda *x: races.append(race(*x)) or [3, 2, 1, 2, 2]
    )
    a, b = stored(normal(61, 59)), stored(normal(59, 57))
    GlobalCounters.reset()
    with Context(BEAM=1):
        close(a @ b, a.numpy() @ b.numpy())
        assert GlobalCounters.kernel_count <= 2  # The trials do not count.
        Tensor.realize(a @ b, a + 1)  # Another plan with the same product.
    assert len(races) == 1 and len(races[0]) == 5 and min(races[0]) > 0
    with Context(BEAM=1, IGNORE_BEAM_CACHE=1):
        Tensor.realize(a @ b, a + 2)
    assert len(races) == 2


def test_a_way_that_is_wrong_is_never_chosen(monkeypatch, races):
    def with_a_wrong_one(nest, target, alternatives=search.alternatives):
        *packing, kernel = right = next(alternatives(nest, target))
        step = find(Fma, kernel)[0]
        return itertools.chain([right, [*packing, substitute(kernel, {step: step.inputs[2]})]])

    monkeypatch.setattr(search, "alternatives", with_a_wrong_one)
    a, b = normal(23, 29), normal(29, 31)
    with Context(BEAM=1):
        close(stored(a) @ stored(b), a @ b)
    assert races[0][0] < races[0][1] == math.inf


def test_an_epilogue_may_magnify_the_rounding_of_a_sum():
    a, b = normal(32, 2048), normal(2048, 32)
    with Context(BEAM=1):
        got = (stored(a) @ (stored(b) * 0.1)).floor().numpy()
    assert abs(got + 0.5 - a @ (b * 0.1)).max() < 0.501


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_gpu_has_ways_to_choose_from(target, races):
    a, b = ((normal(*shape) > 1).astype("float16") for shape in ((130, 136), (136, 72)))
    with Context(DEV="EMU", EMU_TARGET=target, BEAM=1):
        check(stored(a) @ stored(b), a @ b)
    assert list(map(len, races)) == [5]
    assert max(races[0]) < math.inf
