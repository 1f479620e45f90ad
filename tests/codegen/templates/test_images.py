"""Images in kernel IR, and the products that use them, on the emulator."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from device_programs import PROGRAMS, Program
from kernel_support import generated_kernels, parsed
from support import close, normal, stored

from weftgrad import Context, Device, GlobalCounters, Tensor, TinyJit
from weftgrad.backends.emulator import run_kernel
from weftgrad.errors import CompilerError, EmulationError
from weftgrad.ir.kernel.images import Image
from weftgrad.ir.kernel.verifier import verify


@pytest.fixture(autouse=True)
def with_images():
    with Context(DEV="EMU", IMAGE=1):
        yield


def images_of(tensor):
    kernels = generated_kernels(tensor, Device["EMU"].target)
    return list(dict.fromkeys(b for k in kernels for b in k.arguments if isinstance(b, Image)))


def test_outside_the_border_and_under_a_false_mask_is_zero():
    kernel = parsed(
        "out: float32[100], picture: image[float16, 2, 3, 24]",
        """
        y: grid[5]
        x: grid[5]
        out[20*y + 4*x + lane(4)] = texel(picture, x - 1, y - 1, x + y - 5 < 0)""",
    )
    rows, out = np.arange(1, 37, dtype=np.float16), np.ones((5, 5, 4), np.float32)
    run_kernel(kernel, Device["EMU"].target, [out, rows])
    want = np.pad(rows.reshape(3, 3, 4)[:, :2], ((1, 1), (1, 2), (0, 0)))
    want[3, 2] = 0
    assert (out == want).all()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a[0] = float32(1.0)", "has only texels"),
        ("store_texel(a, 0, 0, texel(a, 0, 0, bool(True)))", "read and written"),
    ],
)
def test_what_a_texture_cannot_do(body, words):
    with pytest.raises(CompilerError, match=words):
        verify(parsed("a: image[float32, 1, 1, 16]", body))


def test_a_store_outside_the_border_is_a_fault():
    body = "store_texel(a, 1, 0, b[lane(4)])"
    kernel = parsed("a: image[float32, 1, 2, 32], b: float32[4]", body)
    with pytest.raises(EmulationError, match="out of bounds"):
        run_kernel(kernel, Device["EMU"].target, [np.zeros(16, "f4"), np.zeros(4, "f4")])


@pytest.mark.parametrize(
    "name",
    ["matmul", "half matmul", "epilogue", "tiny matmul", "batches", "convolution", "groups"],
)
def test_device_programs(name):
    assert images_of(PROGRAMS[name].results()[0])
    PROGRAMS[name].check()


@pytest.mark.parametrize(
    ("options", "x", "w"),
    [
        ({"padding": 1}, (3, 3, 11, 13), (6, 3, 3, 3)),
        ({"stride": 2}, (2, 9, 7, 8), (5, 9, 1, 1)),
        ({"padding": (3, 0), "dilation": 2, "stride": (1, 3)}, (1, 8, 6, 17), (4, 8, 2, 3)),
        ({"padding": 2}, (2, 1, 9, 9), (7, 1, 5, 5)),
    ],
)
def test_convolutions_and_their_gradients(options, x, w):
    program = Program(
        lambda x, w: x.conv2d(w, **options).relu(),
        lambda x, w: F.conv2d(x, w, **options).relu(),
        [x, w],
    )
    assert images_of(program.results()[0])
    program.check()


def test_a_convolution_holds_its_source_and_not_its_windows():
    x, w = stored(normal(1, 8, 20, 20)), stored(normal(8, 8, 3, 3))
    source, _ = images_of(x.conv2d(w, padding=1))
    assert x.numel() <= 4 * source.width * source.height < 1.25 * x.numel()


def test_halves_stay_halves():
    x = stored(normal(9, 9).astype(np.float16))
    assert [image.dtype.name for image in images_of(x @ x)] == ["float16"] * 2


def test_the_zeros_that_fill_a_texel_meet_no_infinity():
    a, b = normal(6, 5), normal(5, 7)
    a[1, 4], b[0, 2] = np.inf, np.nan
    close(
        (stored(a).exp() + 1) @ (stored(b) + 1), torch.tensor(np.exp(a) + 1) @ torch.tensor(b + 1)
    )


def test_jitted_weights_are_put_in_their_image_once():
    w = stored(normal(8, 8))
    step = TinyJit(lambda x: x @ w)
    for i in range(5):
        x = Tensor(array := normal(5, 8, seed=i)).realize()
        GlobalCounters.reset()
        result = step(x).realize()
        count = GlobalCounters.kernel_count
        close(result, array @ normal(8, 8))
    assert count == 2
