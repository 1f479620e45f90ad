"""The device suite's programs as CUDA: compiled for sm_75 to sm_120, and run on the fake."""

import itertools
import re

import numpy as np
import pytest
from cuda_support import fake_driver
from device_programs import FOR_ASYNC_COPIES, FOR_WARPGROUPS, PROGRAMS
from support import check

pytest.importorskip("cuda.bindings._internal.driver", reason="the fake needs later bindings")
from fake_cuda import Card

from weftgrad import Context, Device, Tensor, TinyJit, Variable
from weftgrad.backends.cuda.compiler import Compiler
from weftgrad.runtime import programs


@pytest.mark.slow(keep=3, sample=30)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_on_sm_90(name):
    with fake_driver(Card(90, most_shared_bytes=227 << 10)):
        PROGRAMS[name].check()


@pytest.mark.slow(keep=1, sample=10)
@pytest.mark.parametrize("name", FOR_WARPGROUPS | FOR_ASYNC_COPIES)
def test_hopper_program(name):
    with fake_driver(Card(90, most_shared_bytes=227 << 10)) as driver, Context(HOPPER=1):
        (FOR_WARPGROUPS | FOR_ASYNC_COPIES)[name].check()
        assert driver.calls["cuTensorMapEncodeTiled"] or name in FOR_ASYNC_COPIES


def test_without_a_self_test_hopper_is_off_unless_it_is_asked_for():
    with fake_driver(Card(90, most_shared_bytes=227 << 10)) as driver:
        FOR_WARPGROUPS["odd width"].check()
        assert not driver.calls["cuTensorMapEncodeTiled"]


def test_a_graph_gets_new_tensor_maps_with_new_inputs():
    with fake_driver(Card(90)) as driver, Context(HOPPER=1):
        w = Tensor.eye(64).half().realize()
        twice = TinyJit(lambda x: ((x @ w) + 1) @ w)
        inputs = [Tensor.full((16, 64), i).half().contiguous().realize() for i in range(7)]
        results = [twice(x) for x in inputs]
        assert [np.unique(y.numpy()).tolist() for y in results] == [[i + 1] for i in range(7)]
        assert (
            driver.calls["cuGraphExecKernelNodeSetParams"]
            and driver.calls["cuTensorMapEncodeTiled"]
        )


@pytest.mark.slow
def test_tensor_maps_follow_symbolic_sizes_down_to_zero():
    with fake_driver(Card(90)) as driver, Context(HOPPER=1):
        w, rows = Tensor.eye(64).half().realize(), Variable("rows", 0, 300)
        twice = TinyJit(lambda x, n: ((x[:n] @ w) + 1).contiguous() @ w)
        x = Tensor(array := np.arange(300 * 64).reshape(300, 64) % 100).half().realize()
        sizes = [5, 300, 17, 0, 129, 0, 1]
        for n, y in zip(sizes, [twice(x, rows.bind(n)) for n in sizes], strict=True):
            check(y, array[:n] + 1)
        assert driver.calls["cuGraphLaunch"] and driver.calls["cuTensorMapEncodeTiled"] > 10


# Each compute capability, and the KiB of shared memory that a block may have there.
CARDS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}
# CI builds each share of the kernels for one card, and `make test-rest` all for all.
BUILDS = [
    pytest.param(card, share, marks=pytest.mark.slow(sample=None if share == number else 0))
    for number, card in enumerate(CARDS)
    for share in range(len(CARDS))
]


@pytest.mark.parametrize(("capability", "share"), BUILDS)
def test_nvrtc_compiles_every_kernel(capability, share, monkeypatch):
    """Many to a call, since most of a small kernel's time goes to starting the compiler."""
    sources, numbers = {}, itertools.count()
    # No kernel runs here, so nothing would ever end a while loop.
    every = PROGRAMS | FOR_WARPGROUPS | FOR_ASYNC_COPIES
    finite = [x for name, x in every.items() if "while" not in name]
    card = Card(capability, most_shared_bytes=CARDS[capability] << 10)
    with fake_driver(card), Context(HOPPER=1), monkeypatch.context() as patch:
        gpu = Device["CUDA"]
        if not gpu.compiler.is_native:
            pytest.skip(f"this NVRTC does not know sm_{capability}")
        patch.setattr(programs, "_programs", programs.cache.Recent(1024))
        patch.setattr(gpu.compiler, "image", lambda text, _: sources.setdefault(text, b""))
        patch.setattr(gpu.queues, "link", lambda *_: Idle())
        for program in finite[share :: len(CARDS)]:
            Tensor.realize(*program.results())
    source = re.sub(r" kernel_", lambda _: f" kernel{next(numbers)}_", "".join(sources))
    image = Compiler(capability, is_specific=capability == 90).image(source, "the suite")
    assert len(set(re.findall(rb"\.text\.kernel\d+_", image))) == len(sources) > 10


class Idle:
    """A link that runs nothing."""

    def reserve(self):
        pass

    def submit(self, entries):
        pass
