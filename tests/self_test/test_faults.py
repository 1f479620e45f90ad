"""A wrong kernel, a hang and a crash, planted in the real child process."""

import os

import fake_hip
import numpy as np
import pytest
from cuda_support import fake_driver
from device_programs import FOR_WARPGROUPS
from runtimes import needs, needs_posix
from support import check

pytest.importorskip("cuda.bindings._internal.driver", reason="the fake needs later bindings")
from fake_cuda import Card

from weftgrad import Context, Device, Tensor, TinyJit
from weftgrad.cli.main import main
from weftgrad.errors import DeviceError, DeviceWarning
from weftgrad.runtime import device, self_test
from weftgrad.runtime.self_test import KernelFamily
from weftgrad.support import supervising

try:
    from weftgrad.backends.opencl.device import all_devices
except ImportError:
    all_devices = list

pytestmark = pytest.mark.slow
START = "= task_index();"  # Every kernel has this, near its start.
FEW_ON_CUDA = "few_cases(); driver = cuda(); from weftgrad.backends.cuda import backend"
FEW_ON_OPENCL = (
    "few_cases(); from weftgrad.codegen.render.c import opencl, opencl_vectors as vectors"
)


def h100():
    return fake_driver(Card(90, most_shared_bytes=227 << 10))


def one_warning(words):
    """The target, which is asked for twice."""
    with pytest.warns(DeviceWarning, match=words) as caught:
        targets = [Device[None].target for _ in range(2)]
    assert len(caught) == 1 and targets[0] == targets[1]
    return targets[0]


def test_a_sound_card_gets_hoppers_kernels_by_itself_and_is_tested_once(plant, tmp_path):
    children = plant("few_cases(); note_instructions(cuda())")
    with h100() as driver, Context(CACHELEVEL=2):
        assert Device["CUDA"].target.threads.attends_by_warpgroups
        with Context(CACHELEVEL=0):
            FOR_WARPGROUPS["odd width"].check()
        assert driver.calls["cuTensorMapEncodeTiled"]
    with h100(), Context(CACHELEVEL=2):
        assert Device["CUDA"].target.threads.attends_by_warpgroups
    assert children == [[x for x in KernelFamily if x is not KernelFamily.IMAGES]]
    launches = dict.fromkeys((tmp_path / "launches").read_text().splitlines())
    assert [x for x in launches if x.startswith(("contract", "output"))] == [
        *(f"contract {x}" for x in ("none", "mma_16", "async_copy", "wgmma")),
        "output wgmma",
    ]


def test_a_wrong_wgmma_and_a_crash_in_graphs_give_way(plant):
    children = plant(
        FEW_ON_CUDA,
        "rewrite(backend, '>> 4 & 0x3fff', '+ 16 >> 4 & 0x3fff')",
        "driver.read_node = crash",
    )
    with h100() as driver:
        target = one_warning(r"warpgroup products: in the case .* values of result 1 are wrong")
        assert target.threads.has_async_copies and not target.threads.has_warpgroups
        w, twice = Tensor.eye(64).half().realize(), TinyJit(lambda x, w: (x @ w + 1) @ w)
        with pytest.warns(DeviceWarning, match="graphs: .*'replay', .* signal 11") as caught:
            for i in range(5):
                check(twice(w * i, w), np.eye(64) * i + 1)
        assert len(caught) == 1
        assert not driver.calls["cuTensorMapEncodeTiled"] + driver.calls["cuGraphCreate"]
    assert [tried[0] for tried in children] == [KernelFamily.PLAIN, KernelFamily.MATRIX]


def test_a_card_that_hangs_in_a_matrix_instruction_multiplies_without(plant, monkeypatch):
    monkeypatch.setattr(self_test, "WAIT_SECONDS", 0.2)
    plant(FEW_ON_CUDA, "on_launch(driver, 'mma_16', hang_the_card)")
    with h100():
        target = one_warning("matrix instructions: .* gave up after")
        assert not target.matrix and not target.threads.has_async_copies
        FOR_WARPGROUPS["odd width"].check()


def test_a_driver_that_hangs_is_stopped_and_the_cpu_is_the_default(plant, monkeypatch, tmp_path):
    def hasty(child, seconds, wait=supervising._wait):  # Time flies, but only once the child hangs.
        return wait(child, seconds / 100 if (tmp_path / "hanging").exists() else seconds)

    monkeypatch.setattr(supervising, "_wait", hasty)
    children = plant(FEW_ON_CUDA, "on_launch(driver, 'atomic_add', hang_the_driver)")
    with h100() as driver, Context(DEV="", CACHELEVEL=2):
        monkeypatch.setitem(device.DRIVER_FILES, "CUDA", (os.devnull,))
        monkeypatch.setattr(Device, "_preferred", None)
        with pytest.warns(DeviceWarning, match="uses the CPU.*Fake GPU 0.*'indexing', it hung"):
            assert Device.DEFAULT == "CPU"
        with pytest.raises(DeviceError, match="plain kernels: in the case 'indexing', it hung"):
            Tensor([1], "CUDA")
    assert len(children) == 1 and not driver.calls["cuDevicePrimaryCtxRetain"]


def test_amd_does_without_a_wrong_matrix_instruction(plant):
    plant(
        "few_cases(); hip(); from weftgrad.backends.amd import compiler",
        "rewrite(compiler, 'wmma.f32.16x16x16.bf16', 'wmma.no.such')",
    )
    with fake_hip.fake_hip(fake_hip.Card()):
        assert not one_warning("AMD .* matrix instructions: in the case 'bfloat16 product'").matrix


@needs(all_devices(), "needs pyopencl and an OpenCL device, such as PoCL")
@needs_posix("signals")
@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (" < 900", " < 800", "of the 7 values of result 1 are wrong"),
        (START, START + "for (volatile int i = 1; i;);", "gave up after"),
        (
            START,
            START + "*(volatile __global int*)(get_group_id(0) + 8) = 1;",
            r"died of signal 11 \(Seg",
        ),
    ],
    ids=["wrong", "hang", "crash"],
)
def test_a_real_driver_is_refused(old, new, words, plant, monkeypatch):
    monkeypatch.setattr(self_test, "WAIT_SECONDS", 2 if "for" in new else 60)
    edit = f"{old!r}, {new!r}"
    children = plant(FEW_ON_OPENCL, f"rewrite(opencl, {edit}); rewrite(vectors, {edit})")
    for _ in range(2):
        with pytest.raises(DeviceError, match=f"CL .* did not pass .* plain kernels: .*{words}"):
            Tensor([1.0], "CL")
    assert len(children) == 1


@needs(all_devices(), "needs pyopencl and an OpenCL device, such as PoCL")
def test_the_report_tests_again_and_textures_give_way_to_buffers(plant, capsys):
    plant(FEW_ON_OPENCL, "rewrite(opencl, 'read_imagef(', '2 * read_imagef(')")
    assert main(["devices", "--check", "CL"]) == 1
    _, versions, _, card, plain, images = capsys.readouterr().out.splitlines()
    assert versions.startswith("Python 3") and card.startswith("CL: ") and plain.endswith("passed")
    assert images.split()[0] == "images" and "FAILED: in the case 'textures'" in images

    children = plant("raise SystemExit")
    with Context(DEV="CL"):
        assert not Device["CL"].target.images  # Unless they are asked for, there is no warning.
        with Context(IMAGE=1):
            assert not one_warning("images: .* wrong").images
    assert len(children) == 1
    assert main(["devices", "--check", "CL"]) == 1
    assert "CL is refused" in capsys.readouterr().out
