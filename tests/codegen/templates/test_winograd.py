import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import against_torch, check, close, normal, stored, supported_isas

from weftgrad import Context, Tensor, TinyJit
from weftgrad.backends.emulator import backend
from weftgrad.codegen.templates.cpu import winograd
from weftgrad.codegen.templates.cpu.winograd import POINTS, transforms
from weftgrad.helpers import profile_events


def uses_winograd(function):
    profile_events()
    with Context(PROFILE=1):
        function()
    return any(event.name.startswith("winograd") for event in profile_events())


@pytest.mark.parametrize("side", POINTS)
def test_the_transforms_give_a_correlation(side):
    image, weights, results = map(np.array, transforms(side))
    x, w = normal(side + 2, dtype=np.float64), normal(3, dtype=np.float64)
    check(results @ ((image @ x) * (weights @ w)), np.correlate(x, w), atol=1e-12)


def layer(convolve, groups, padding):
    return lambda x, w, b: (convolve(x, w, b, groups=groups, padding=padding) + 1).tanh()


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("seed", range(12))
def test_any_size_with_its_epilogue_and_gradients(seed, monkeypatch):
    monkeypatch.setattr(winograd, "WORTHWHILE", 10)
    rng = random.Random(seed)
    groups, channels, outputs = rng.choice([1, 1, 2]), rng.randint(40, 70), rng.choice([32, 47, 64])
    x = normal(rng.randint(2, 3), groups * channels, rng.randint(15, 24), rng.randint(15, 24))
    w, options = normal(groups * outputs, channels, 3, 3) / 30, (groups, rng.choice([0, 1, (2, 1)]))
    functions = layer(Tensor.conv2d, *options), layer(torch.conv2d, *options)
    with Context(WINO=1 + seed % 2, CPU_ISA=rng.choice(supported_isas()).replace("neon", "native")):
        assert uses_winograd(lambda: against_torch(*functions, x, w, normal(len(w))))


@pytest.mark.parametrize(("level", "most"), [(0, 1.5e-6), (1, 1.5e-6), (2, 1e-5)])
def test_the_default_is_as_accurate_as_the_direct_method(level, most, monkeypatch):
    monkeypatch.setattr(winograd, "WORTHWHILE", 10)  # Or the choice would depend on the machine.
    x, w = normal(1, 128, 28, 28), normal(128, 128, 3, 3)
    exact = torch.conv2d(torch.tensor(x).double(), torch.tensor(w).double()).numpy()
    with Context(WINO=level):
        y = stored(x).conv2d(stored(w))
        assert uses_winograd(y.realize) == (level > 0)
    assert np.abs(y.numpy() - exact).max() < most * np.abs(exact).max()


def test_the_method_does_not_depend_on_the_number_of_threads():
    x, w, results = stored(normal(1, 18, 19, 28)), stored(normal(63, 18, 3, 3)), []
    for threads in (1, 2, 7):
        with Context(NUM_CPU_THREADS=threads):
            results.append(x.conv2d(w, padding=1).numpy().tobytes())
    assert len(set(results)) == 1


def assert_as_direct(x, w, upstream, level=1):
    """The value and both gradients are infinite or NaN just where sums in float64 are."""
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, w)]
    want = torch.conv2d(*leaves, padding=1)
    expected = want, *torch.autograd.grad(want, leaves, torch.tensor(upstream).double())
    with Context(WINO=level):
        y = (x := stored(x)).conv2d(w := stored(w), padding=1)
        results = y, *y.gradient(x, w, gradient=stored(upstream))
        assert uses_winograd(lambda: Tensor.realize(*results))
    for got, right in zip(results, expected, strict=True):
        close(got, right)


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("poisoned", ["image", "weights", "upstream"])
def test_infinities_and_nans_reach_what_they_would_in_a_direct_sum(poisoned, level, monkeypatch):
    monkeypatch.setattr(winograd, "WORTHWHILE", 10)
    arrays = {"image": normal(2, 40, 13, 15), "weights": normal(70, 40, 3, 3)}
    arrays["upstream"] = normal(2, 70, 13, 15)
    if poisoned == "weights":
        arrays[poisoned][[3, 69, 20], [5, 39, 7], 1, 1] = np.inf, -np.inf, np.nan
    else:
        places = [0, 0, 1, 1], [0, 9, 39, 5], [4, 5, 11, 9], [4, 6, 13, 2]
        arrays[poisoned][places] = np.inf, -np.inf, np.inf, np.nan
    assert_as_direct(*arrays.values(), level)


def test_an_overflow_in_the_transforms_does_not_show(monkeypatch):
    monkeypatch.setattr(winograd, "WORTHWHILE", 10)
    x = np.full((1, 40, 16, 16), 3e38, "f")
    assert_as_direct(x, normal(32, 40, 3, 3) / 1e4, normal(1, 32, 16, 16) / 1e4)


def test_an_infinity_stays_one_at_the_default_settings():
    x = np.ones((1, 64, 56, 56), "f")
    x[0, 0, 20, 20] = np.inf
    y = stored(x).conv2d(stored(np.ones((64, 64, 3, 3), "f")), padding=1).numpy()
    assert (y[0, :, 19:22, 19:22] == np.inf).all() and np.isfinite(y).sum() == y.size - 64 * 9


@pytest.mark.slow
@pytest.mark.parametrize("side", POINTS)
def test_the_emulator_finds_no_stray_access(side, monkeypatch):
    monkeypatch.setattr(winograd, "WORTHWHILE", 10)
    monkeypatch.setattr(winograd, "POINTS", {side: POINTS[side]})
    target = replace(backend.VARIANTS["amx"], matrix=(), cores=1, winograd=side)
    monkeypatch.setitem(backend.VARIANTS, "amx", target)
    x, w = normal(1, 18, 13, 15), normal(15, 18, 3, 3)
    x[0, 17, -1, -1] = x[0, 0, 0, 0] = np.inf
    with Context(DEV="EMU", EMU_TARGET="amx", WINO=side // 2):
        weight, results = stored(w), []
        convolve = TinyJit(lambda x: x.conv2d(weight))
        assert uses_winograd(lambda: results.append(convolve(stored(x))))
    check(*results, torch.conv2d(torch.tensor(x), torch.tensor(w)), atol=1e-3)
