"""Each row of `operations.py` against torch: plain, in float64, and under each transform."""

from functools import partial

import numpy as np
import pytest
from operations import OURS, TABLE, assert_all_close, expected, listed, with_gradients

from weftgrad import Context, Tensor, TinyJit, vmap

rows = pytest.mark.parametrize("name", TABLE)


def tensors(arrays, device=None):
    return [Tensor(a, device) for a in arrays]


def varied(arrays):
    """Other values, which keep a matrix regular or positive, and offsets in order."""
    return [a * a.dtype.type(0.9) if a.dtype.kind in "fc" else a for a in arrays]


@pytest.mark.slow(keep=12)
@rows
def test_values_and_gradients(name):
    function, arrays = TABLE[name]
    assert_all_close(with_gradients(function, *tensors(arrays)), expected(function, *arrays))


@pytest.mark.slow(keep=2, sample=30)
@pytest.mark.parametrize(
    "name", [x for x in TABLE if not x.startswith(("istft", "f.digamma"))][::3]
)
def test_in_double_precision(name):
    """But for a window of float32, and torch's trigamma, which has only 9 digits."""
    function, arrays = TABLE[name]
    arrays = [a.astype(np.result_type(a, "d")) if a.dtype.kind in "fc" else a for a in arrays]
    assert_all_close(with_gradients(function, *tensors(arrays)), expected(function, *arrays), 1e-11)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", [*TABLE][1::3])
def test_replayed(name):
    function, arrays = TABLE[name]
    jitted = TinyJit(partial(with_gradients, function))
    for _ in range(3):
        results = jitted(*tensors(arrays := varied(arrays)))
    assert jitted.replays
    assert_all_close(results, expected(function, *arrays))


@pytest.mark.slow(keep=2, sample=30)
@pytest.mark.parametrize("name", [*TABLE][2::3])
def test_mapped(name):
    function, first = TABLE[name]
    examples = first, varied(first)
    got = vmap(partial(with_gradients, function))(
        *tensors(map(np.stack, zip(*examples, strict=True)))
    )
    each = [expected(function, *arrays) for arrays in examples]
    assert_all_close(got, [np.stack(x) for x in zip(*each, strict=True)])


@pytest.mark.slow(keep=2, sample=20)
@pytest.mark.parametrize("name", [*TABLE][::4])
def test_mapped_over_a_symbolic_size(name):
    function, arrays = TABLE[name]
    jitted = TinyJit(vmap(lambda *given: listed(function(OURS, *given))))
    for count in (13, 22, 23, 26, 14):
        got = jitted(*tensors(np.stack([a] * count) for a in arrays))
    assert jitted.replays
    assert_all_close([y[-1] for y in got], expected(function, *arrays)[: len(got)])


@pytest.mark.slow(keep=1, sample=14)
@pytest.mark.parametrize("name", [*TABLE][1::8])
def test_sharded(name):
    function, arrays = TABLE[name]
    given = [Tensor(np.stack([a, a])).shard(("CPU", "CPU:1"), 0) for a in arrays]
    got = vmap(lambda *given: listed(function(OURS, *given)))(*given)
    assert_all_close([y[1] for y in got], expected(function, *arrays)[: len(got)])


@pytest.mark.slow(keep=1, sample=14)
@pytest.mark.parametrize("name", [*TABLE][2::8])
def test_without_optimizations(name):
    function, arrays = TABLE[name]
    with Context(NOOPT=1):
        assert_all_close(with_gradients(function, *tensors(arrays)), expected(function, *arrays))
