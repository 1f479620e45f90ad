"""The device suite's programs as CUDA: compiled for three generations, and run on the fake."""

import itertools
import re

import numpy as np
import pytest
from cuda_support import fake_driver
from device_programs import PROGRAMS
from support import check

pytest.importorskip("cuda.bindings._internal.driver", reason="the fake needs later bindings")
from fake_cuda import Card

from weftgrad import Device, Tensor
from weftgrad.backends.cuda.compiler import Compiler
from weftgrad.runtime import programs


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_on_sm_90(name):
    with fake_driver(Card(90, most_shared_bytes=227 << 10)):
        program = PROGRAMS[name]
        results = program.results()
        Tensor.realize(*results)
        for got, want in zip(results, program.expected(), strict=True):
            scale = float(np.abs(want).max()) if want.dtype.kind == "f" else 0
            check(got, want, atol=program.tolerance * scale)


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize(("capability", "shared_kib"), [(75, 64), (80, 163)])
def test_nvrtc_compiles_every_kernel(capability, shared_kib, part, monkeypatch):
    """Many to a call, since most of a small kernel's time goes to starting the compiler."""
    sources, numbers = {}, itertools.count()
    with fake_driver(Card(capability, most_shared_bytes=shared_kib << 10)):
        gpu = Device["CUDA"]
        monkeypatch.setattr(programs, "_programs", programs.cache.Recent(1024))
        monkeypatch.setattr(gpu, "_with_image", lambda code: sources.setdefault(code.source, code))
        monkeypatch.setattr(gpu.queues, "link", lambda *_: Idle())
        for program in list(PROGRAMS.values())[part::4]:
            Tensor.realize(*program.results())
    source = re.sub(r" kernel_", lambda _: f" kernel{next(numbers)}_", "".join(sources))
    image = Compiler(capability).image(source, "the suite")
    assert len(set(re.findall(rb"\.text\.kernel\d+_", image))) == len(sources) > 10


class Idle:
    """A link that runs nothing."""

    def reserve(self):
        pass

    def submit(self, entries):
        pass
