"""Kernels that differ only in numbers share code, and each still gives its own bits."""

import random
from dataclasses import replace

import numpy as np
import pytest
from kernel_support import parsed
from support import check, normal, stored

from weftgrad import Context, Tensor, Variable
from weftgrad.backends.cpu.processor import BASELINES
from weftgrad.codegen import sharing
from weftgrad.ir.kernel.printer import print_kernel
from weftgrad.lazy import plans, realize
from weftgrad.lazy.families import Families
from weftgrad.runtime import programs
from weftgrad.runtime.cache import Recent

WIDE, NARROW = BASELINES["avx512"].target(2), BASELINES["avx2"].target(2)


def families(body, *numbers, target=WIDE):
    kernels = [parsed("y: float32[9999], x: float32[9999]", body.format(n=n)) for n in numbers]
    return list(sharing.families(kernels, target))


def test_numbers_in_one_ratio_take_one_argument():
    body = """
        for i in range(0, {n}):
            y[i] = add(x[2*{n}*i + {n}], x[i + 3])"""
    ((kernel, members),) = families(body, 25, 27, 42)
    assert list(members.values()) == [(25,), (27,), (42,)]
    assert "x[2*(shared.0*i) + shared.0], x[i + 3]" in print_kernel(kernel).replace(
        "i*shared.0", "shared.0*i"
    )


def test_kernels_share_only_within_the_devices_limit_on_arguments():
    body = "y[{n}] = x[{n}*{n}]"
    assert len(families(body, 25, 27, target=replace(WIDE, most_variables=2))) == 1
    assert len(families(body, 25, 27, target=replace(WIDE, most_variables=1))) == 2


def test_a_kernel_like_no_other_is_left_as_it_is():
    ((kernel, members),) = families("y[0] = x[{n}]", 5)
    assert members == {kernel: ()}


LOOP = "for i in range(0, 50):\n    "
LONG = "".join(f"\n    y[i + {100 * k}] = x[i + {100 * k}]" for k in range(1, 30))


@pytest.mark.parametrize(
    ("body", "numbers", "count"),
    [
        ("y[lane(8)] = x[{n}*lane(8)]", (1, -1, 2, 3), 3),
        (LOOP + "y[i] = x[i//{n}]", (3, 5), 2),
        (LOOP + "y[i] = x[i//{n}]" + LONG, (3, 5), 1),
        (LOOP + "y[i] = x[i + {n}]", (100, 200), 1),
        (LOOP.replace("50", "2") + "y[i] = x[i + {n}]", (100, 200), 2),
        (LOOP + "y[i] = x[i + {n}]" + LONG, (1, 2), 2),
        ("y[lane(8)] = x[lane(8)//{n}]", (2, 3), 2),
        ("y[0] = mul(x[0], float32({n}))", (3, 0.1, -0.0), 1),
        ("y[0] = div(x[0], float32({n}))", (3, 5, 4), 2),
        ("y[0] = pow(x[0], float32({n}))", (2, 3), 2),
        ("y[lane(32), lane(32) - {n} < 0] = x[lane(32)]", (3, 4, 20, 21), 3),
        (LOOP + "for j in range(i, min(i + 4, {n})):\n        y[j] = x[i]", (7, 99), 1),
    ],
)
def test_what_makes_code_faster_stays_compiled_in(body, numbers, count):
    assert len(families(body, *numbers)) == count


def test_kernels_that_seldom_run_share_even_their_divisors():
    kernels = [parsed("y: float32[50]", LOOP + f"y[i] = y[i//{n}]") for n in (3, 5)]
    assert len(list(sharing.families(kernels, WIDE, rare=kernels))) == 1


def test_a_constant_mask_stays_where_the_processor_has_no_masks():
    body = "y[lane(8), lane(8) - {n} < 0] = x[lane(8)]"
    assert [len(families(body, 3, 4, target=target)) for target in (WIDE, NARROW)] == [1, 2]


def convolution(n, rng):
    x, w = stored(normal(2, n, 12, 12)), stored(normal(n + 1, n, 3, 3))
    return x.conv2d(w, padding=1).relu()


def normalisation(n, rng):
    x = stored(normal(rng.choice([700, 1500, 2100]), n))
    return (x - x.mean(0)) / x.std(0)


def gather(n, rng):
    index = stored(np.arange(n, dtype=np.int32)[::-1].copy())
    return stored(normal(90, n + 2))[index].T.contiguous()


def symbolic(n, rng):
    return stored(normal(40, n))[: Variable("rows", 0, 40).bind(17)].exp().sum(0)


PROGRAMS = {
    "convolution": convolution,
    "normalisation": normalisation,
    "gather": gather,
    "symbolic": symbolic,
    "product": lambda n, rng: stored(normal(12 * rng.randrange(2, 8), n)) @ stored(normal(n, 67)),
    "softmax": lambda n, rng: (stored(normal(rng.randrange(2, 900), n)) * (1 / n)).softmax(),
    "pooling": lambda n, rng: stored(normal(n, 1, 90, 91)).pad((1, 1, 1, 1)).max_pool2d(3, 2),
    "scan": lambda n, rng: stored(normal(n, n + 9)).cumsum(1),
    "sort": lambda n, rng: stored(normal(n, 50)).sort()[0],
    "integers": lambda n, rng: (Tensor.arange(32 * n, dtype="int64") + (-n << 40)).flip(0),
    "random": lambda n, rng: Tensor.rand(n, 40),
}


@pytest.mark.slow(keep=5)
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", PROGRAMS)
def test_shared_code_gives_the_same_bits(name, seed, monkeypatch):
    def computed(group):
        monkeypatch.setattr(programs, "families", group)
        monkeypatch.setattr(programs, "_programs", Recent(1024))
        monkeypatch.setattr(plans, "_plans", Recent(8))
        monkeypatch.setattr(realize, "families", Families())
        rng = random.Random(seed)
        Tensor.manual_seed(seed)
        results = [
            PROGRAMS[name](n, rng) for n in rng.sample(range(33 + 16 * seed, 48 + 16 * seed), 5)
        ]
        with Context(CACHELEVEL=0):
            Tensor.realize(*results)
        return [result.numpy() for result in results]

    found = []
    shared = computed(lambda *x: found.extend(more := [*sharing.families(*x)]) or more)
    alone = computed(lambda kernels, *_: [*map(sharing.Family.of_one, kernels)])
    assert any(len(family.members) > 1 for family in found)
    for got, want in zip(shared, alone, strict=True):
        assert got.tobytes() == want.tobytes()


def test_shared_code_and_its_numbers_come_back_from_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    arrays = [normal(n) for n in (1024, 2048, 3072)]
    for _ in range(2):
        monkeypatch.setattr(programs, "_programs", kept := Recent(8))
        monkeypatch.setattr(plans, "_plans", Recent(8))
        monkeypatch.setattr(realize, "families", Families())
        Tensor.realize(*(results := [stored(x) * 0.3 for x in arrays]))
        for got, x in zip(results, arrays, strict=True):
            check(got, x * np.float32(0.3))
        assert len({program.code.image for program in kept._entries.values()}) == 1
        monkeypatch.setattr(programs, "_compile", None)
