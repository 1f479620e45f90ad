"""The device suite's programs as CUDA: compiled for three generations, and run on the fake."""

import itertools
import re

import numpy as np
import pytest
from cuda_support import fake_driver
from device_programs import FOR_ASYNC_COPIES, FOR_WARPGROUPS, PROGRAMS

pytest.importorskip("cuda.bindings._internal.driver", reason="the fake needs later bindings")
from fake_cuda import Card

from weftgrad import Context, Device, Tensor, TinyJit
from weftgrad.backends.cuda.compiler import Compiler
from weftgrad.runtime import programs


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_on_sm_90(name):
    with fake_driver(Card(90, most_shared_bytes=227 << 10)):
        PROGRAMS[name].check()


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", FOR_WARPGROUPS | FOR_ASYNC_COPIES)
def test_hopper_program(name):
    with fake_driver(Card(90, most_shared_bytes=227 << 10)) as driver, Context(HOPPER=1):
        (FOR_WARPGROUPS | FOR_ASYNC_COPIES)[name].check()
        assert driver.calls["cuTensorMapEncodeTiled"] or name in FOR_ASYNC_COPIES


def test_hopper_is_off_unless_it_is_asked_for():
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


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize(("capability", "shared_kib"), [(75, 64), (80, 163)])
def test_nvrtc_compiles_every_kernel(capability, shared_kib, part, monkeypatch):
    """Many to a call, since most of a small kernel's time goes to starting the compiler."""
    sources, numbers = {}, itertools.count()
    # No kernel runs here, so nothing would ever end a while loop.
    finite = [x for name, x in PROGRAMS.items() if "while" not in name]
    with fake_driver(Card(capability, most_shared_bytes=shared_kib << 10)):
        gpu = Device["CUDA"]
        monkeypatch.setattr(programs, "_programs", programs.cache.Recent(1024))
        monkeypatch.setattr(gpu.compiler, "image", lambda text, _: sources.setdefault(text, b""))
        monkeypatch.setattr(gpu.queues, "link", lambda *_: Idle())
        # Only kernels of 16-bit floats differ between sm_80 and the other two.
        chosen = [x for x in finite if capability == 75 or "16" in x.dtype]
        for program in chosen[part::4]:
            Tensor.realize(*program.results())
    source = re.sub(r" kernel_", lambda _: f" kernel{next(numbers)}_", "".join(sources))
    least = 10 if capability == 75 else 2
    image = Compiler(capability).image(source, "the suite")
    assert len(set(re.findall(rb"\.text\.kernel\d+_", image))) == len(sources) > least


class Idle:
    """A link that runs nothing."""

    def reserve(self):
        pass

    def submit(self, entries):
        pass
