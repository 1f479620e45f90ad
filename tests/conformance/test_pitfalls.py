"""Behaviour that a lazy, fusing tensor compiler easily gets wrong without a word.

Expected values are numpy's, computed in place, or PyTorch's, written out.
"""
# Each lambda in a loop is called within its own turn.
# ruff: noqa: B023

import functools
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from weftgrad import Context, Tensor, TinyJit, dtypes, nn
from weftgrad.errors import JitError, ShapeError

NAN, INF = float("nan"), float("inf")


def f32(values):
    return np.array(values, dtype=np.float32)


def stored(array):
    """A tensor whose values sit in a buffer of its own, so that nothing can be folded away."""
    return Tensor(np.array(array)).contiguous().realize()


def check(got, want, rtol=0.0, atol=0.0):
    """Same shape and values; NaN equals NaN; exact unless a tolerance is given."""
    got, want = got.numpy() if isinstance(got, Tensor) else np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    if rtol or atol:
        np.testing.assert_allclose(got, want, rtol=rtol, atol=atol)
    else:
        np.testing.assert_array_equal(got, want)


def own_process(test):
    """Runs the test in a fresh interpreter: it may crash, or it measures the whole process."""

    @functools.wraps(test)
    def run():
        done = subprocess.run(
            [sys.executable, __file__, test.__name__], capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, f"exit status {done.returncode}\n{done.stderr[-2000:]}"

    return run


# ---- NaN and infinity ----


def test_max_and_min_propagate_nan():
    """A NaN wins max, min, maximum and minimum, wherever it stands."""
    a = np.arange(35, dtype=np.float32).reshape(5, 7) - 9
    a[0, 0] = a[1, 3] = a[3, 6] = NAN
    x, twos = stored(a), stored(np.full_like(a, 2))
    check(x.max(axis=1), a.max(axis=1))
    check(x.min(axis=0), a.min(axis=0))
    check(twos.maximum(x), np.maximum(2, a))
    check(x.minimum(twos), np.minimum(a, 2))


def test_padding_is_not_fed_through_earlier_ops():
    """Padding added after 1/x, log or exp holds the fill value, also once sliced and reduced."""
    a = f32([[0.5, 2, 4], [8, 0.25, 1]])
    widths = ((1, 1), (2, 1))
    for op, ref in ((Tensor.reciprocal, np.reciprocal), (Tensor.log, np.log), (Tensor.exp, np.exp)):
        check(
            op(stored(a)).pad(widths)[:3, 1:].sum(axis=0),
            np.pad(ref(a), widths)[:3, 1:].sum(axis=0),
            rtol=1e-5,
            atol=1e-6,
        )
    check(stored(a).pad(widths, value=-INF), np.pad(a, widths, constant_values=-INF))


# ---- Integer division and modulo ----


def test_floor_division_and_modulo_signs():
    """// rounds down and % takes the divisor's sign, for tensor and for constant divisors."""
    a = np.arange(-13, 14, dtype=np.int32)
    for d in (4, -4, 5, -5):
        for divisor in (d, stored(np.full_like(a, d))):
            check(stored(a) // divisor, a // d)
            check(stored(a) % divisor, a % d)
    check((Tensor.arange(27) - 13) // 4, a // 4)
    check((Tensor.arange(27) - 13) % 4, a % 4)


@own_process
def test_integer_zero_divisor_does_not_kill_the_process():
    """A zero divisor gives 0, and leaves the other elements right."""
    a, b = np.array([17, 5, -9], dtype=np.int32), np.array([3, 0, 2], dtype=np.int32)
    for op in (lambda p, q: p // q, lambda p, q: p % q):
        check(op(stored(a[::2]), stored(b[::2])), op(a[::2], b[::2]))
        check(op(stored(a), stored(b)), np.insert(op(a[::2], b[::2]), 1, 0))


# ---- Casts ----


def test_narrowing_cast_survives_fusion():
    """Casting down and straight back up still rounds, truncates or wraps."""
    a = f32([0.1, -1 / 3, 2049, 1000.3, -7.9])
    check(stored(a).half().float() * 2, a.astype(np.float16).astype(np.float32) * 2)
    check(
        stored(a).cast(dtypes.bfloat16).float() * 2,
        f32([0.10009765625, -0.333984375, 2048, 1000, -7.90625]) * 2,
    )
    check(stored(a).cast(dtypes.int32).float(), np.trunc(a))
    n = np.array([300, -1, 128], dtype=np.int32)
    check(
        stored(n).cast(dtypes.int8).cast(dtypes.int32) + 1, n.astype(np.int8).astype(np.int32) + 1
    )


# ---- Low-precision accumulation ----


def test_half_mean_whose_sum_exceeds_half_range():
    """A float16 mean is right when only the running total would overflow float16."""
    a = np.random.default_rng(1).uniform(30, 50, (3, 6000)).astype(np.float16)
    mean = stored(a).mean(axis=1)
    assert mean.dtype == dtypes.float16
    check(mean, a.astype(np.float64).mean(axis=1), rtol=2e-3)


# ---- Constant folding ----


def test_float_identities_keep_nan():
    """x*0, x-x and x/x are not constants: they are NaN for some x."""
    a = f32([2, 0, INF, -INF, NAN])
    x = stored(a)
    with np.errstate(invalid="ignore"):
        check(x * 0, a * 0)
        check(x - x, a - a)
        check(x / x, a / a)


# ---- 32-bit index overflow ----


def test_positions_beyond_int32_in_a_lazy_tensor():
    """A few elements picked from 2.5 billion that are never stored come from the right places."""
    n, stride = 50_000, 99_999_989
    rng = np.random.default_rng(3)
    rows, columns = rng.integers(0, 100, (2, n), dtype=np.uint8)
    flat = (stored(rows).reshape(n, 1) + stored(columns).reshape(1, n)).reshape(n * n)
    positions = np.arange(11, n * n, stride, dtype=np.int64)
    check(flat[11::stride], rows[positions // n] + columns[positions % n])


# ---- Empty tensors ----


def test_reductions_over_no_elements():
    """Over an empty axis sum is 0, prod is 1, and mean and variance are NaN."""
    x = stored(np.zeros((0, 3), dtype=np.float32))
    check(x.sum(axis=0), np.zeros(3))
    check(x.prod(axis=0), np.ones(3))
    check(x.sum(axis=1), np.zeros(0))
    check(x.mean(axis=0), np.full(3, NAN))
    for statistic in x.var_mean(axis=0):
        check(statistic, np.full(3, NAN))


# ---- Views and in-place writes ----


def test_expression_built_before_a_write_sees_old_values():
    """A result depends on the values at the time it was written down, not when it is computed."""
    a = np.arange(6, dtype=np.float32)
    x, patch = stored(a), stored(f32([-1, -1]))
    tripled = x * 3
    x[2:4].assign(patch)
    x.realize()
    check(x, f32([0, 1, -1, -1, 4, 5]))
    check(tripled, a * 3)


def test_assign_from_own_transpose_or_flip():
    """The right-hand side of an assign is read in full before the target is overwritten."""
    a = np.arange(96 * 96, dtype=np.float32).reshape(96, 96)
    for rearranged, want in ((lambda t: t.T + 1, a.T + 1), (lambda t: t + t.flip(0), a + a[::-1])):
        x = stored(a)
        check(x.assign(rearranged(x)), want)


# ---- Repeated indices in setitem ----


def test_setitem_with_repeated_indices_keeps_the_last():
    """The last value written to a position stays, also when it is zero or NaN."""
    want = np.full(6, 9, dtype=np.float32)
    where, values = np.array([4, 1, 4, 1, 5, 5], dtype=np.int32), f32([7, 3, 0, NAN, INF, 2])
    x = stored(want)
    x[stored(where)] = stored(values)
    want[where] = values
    check(x, want)


# ---- Gradients at ties and at zero ----


def test_tied_maxima_share_the_gradient():
    """Equal candidates of maximum, and of max over an axis, split the gradient evenly."""
    p, q = stored(f32([1, 5, 0, -2])), stored(f32([3, 5, 0, -4]))
    p.maximum(q).sum().backward()
    check(p.grad, [0, 0.5, 0.5, 1])
    check(q.grad, [1, 0.5, 0.5, 0])
    x = stored(f32([[4, 1, 4, 2], [6, 6, 6, 6]]))
    x.max(axis=1).sum().backward()
    check(x.grad, [[0.5, 0, 0.5, 0], [0.25] * 4])


def test_power_gradients_at_zero_base():
    """At a base of zero, neither the base nor the exponent gets a NaN gradient."""
    base, exponent = stored(f32([0, 0, 0, 3])), stored(f32([1, 2, 3.5, 2]))
    (base**exponent).sum().backward()
    check(base.grad, [1, 0, 0, 6], rtol=1e-5)
    check(exponent.grad, [0, 0, 0, 9 * np.log(3)], rtol=1e-5)
    x = stored(f32([0, 2]))
    (x**0 + x**2).sum().backward()
    check(x.grad, [0, 4], rtol=1e-5)


# ---- Random numbers under the JIT ----


def test_jit_draws_fresh_random_numbers():
    """No draw repeats, within a call or across calls, also after an unrealized draw outside."""
    Tensor.manual_seed(5)
    outside = Tensor.rand(32)

    @TinyJit
    def two_draws(offset):
        return (offset + Tensor.rand(32)).realize(), (offset + Tensor.rand(32)).realize()

    draws = [
        t.numpy().tobytes()
        for _ in range(5)
        for t in two_draws(stored(np.zeros(32, dtype=np.float32)))
    ]
    draws.append(outside.numpy().tobytes())
    assert len(set(draws)) == 11


# ---- Stale values and overwritten outputs under the JIT ----


def test_jit_results_outlive_later_calls():
    """A result that the caller still holds keeps its value when the function is called again."""
    square = TinyJit(lambda x: (x * x).realize())
    results = [square(stored(f32([i, -i - 1]))) for i in range(6)]
    for i, result in enumerate(results):
        check(result, [i * i, (i + 1) ** 2])


def test_jit_follows_python_number_arguments():
    """A changed Python number is used, and never the captured one."""
    scale = TinyJit(lambda x, factor: (x * factor).realize())
    a = f32([1, -2, 4])
    for _ in range(3):
        check(scale(stored(a), 0.5), a * 0.5)
    for factor in (3.0, -1.0, 0.5):
        check(scale(stored(a), factor), a * factor)


def test_jit_does_not_freeze_a_value_read_on_the_host():
    """A branch on .item() is refused on every call, since a replay could not follow it."""

    @TinyJit
    def oriented(x):
        return (x * 2 if x.sum().item() > 0 else x * -2).realize()

    for sign in (1, 1, 1, -1, 1, -1):
        with pytest.raises(JitError, match="a jitted function cannot read a tensor's values"):
            oriented(stored(f32([1, 3]) * sign))


# ---- Deep graphs ----


@own_process
def test_long_unrealized_chain():
    """Fifteen hundred dependent ops evaluate under the default recursion limit."""
    a, b = np.arange(4, dtype=np.int32), np.array([3, -1, 0, 8], dtype=np.int32)
    x, increment = stored(a), stored(b)
    for _ in range(1500):
        x = x + increment
    check(x, a + 1500 * b)


# ---- State dicts ----


def test_load_state_dict_refuses_a_wrong_shape():
    """A weight that would only broadcast or reshape to fit is an error; the right shape loads."""
    layer = nn.Linear(3, 5, bias=False)
    w = np.arange(15, dtype=np.float32).reshape(5, 3)
    for wrong in (w[:1], w.reshape(3, 5), w.ravel()):
        message = f"'weight' has shape (5, 3) in the model, but {wrong.shape} in the state dict"
        with pytest.raises(ShapeError, match=re.escape(message)):
            nn.state.load_state_dict(layer, {"weight": stored(wrong)}, verbose=False)
    nn.state.load_state_dict(layer, {"weight": stored(w)}, verbose=False)
    check(layer(stored(np.eye(3, dtype=np.float32))), w.T, rtol=1e-6)


# ---- Memory ----


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from procfs")
@own_process
def test_training_loop_memory_is_flat():
    """Twenty-five more steps with a 4 MB batch each, and no JIT, keep none of those alive."""

    def resident_mb():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    weight = stored(np.ones(1024, dtype=np.float32))
    optimizer = nn.optim.SGD([weight], lr=10.0)
    sizes, losses = [], []
    with Context(TRAINING=1):
        for _ in range(30):
            optimizer.zero_grad()
            loss = (Tensor(np.ones((1024, 1024), dtype=np.float32)) * weight).square().mean()
            loss.backward()
            losses.append(loss.item())
            optimizer.step()
            sizes.append(resident_mb())
    assert losses[-1] < losses[0] / 2
    assert sizes[-1] - max(sizes[:5]) < 50


# ---- Threads ----


@own_process
def test_work_moves_between_threads():
    """Tensors made on one thread can be used on another, one thread at a time, with new kernels."""
    a = np.arange(12, dtype=np.int32).reshape(3, 4)
    x = stored(a)
    check(x.sum(axis=0), a.sum(axis=0))
    for _ in range(2):
        unseen = random.randrange(2, 10**7)  # a constant that no kernel cache is likely to hold
        with ThreadPoolExecutor(1) as worker:
            result = worker.submit(lambda: (x * unseen).max(axis=1).realize()).result()
        check(result + 1, (a * unseen).max(axis=1) + 1)


if __name__ == "__main__":  # entry point of own_process
    globals()[sys.argv[1]].__wrapped__()
