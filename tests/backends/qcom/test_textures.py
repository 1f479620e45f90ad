"""Pitched textures, from the host through a kernel and back."""

import numpy as np
import pytest
from adreno_model import adreno
from kernel_support import parsed, run_in_place
from support import check

from weftgrad import Context, Device
from weftgrad.backends.qcom.textures import Layout, adreno_pitch
from weftgrad.codegen.passes import Options
from weftgrad.errors import ShapeError
from weftgrad.ir.dtype import float16, float32
from weftgrad.ir.kernel.images import CHANNELS, Image
from weftgrad.ir.plan import Access, Execute, Memory
from weftgrad.runtime.executable import Executable
from weftgrad.runtime.programs import compile_program
from weftgrad.runtime.run import run


@pytest.mark.parametrize(
    ("width", "height", "itemsize", "pitch"),
    [(8, 4, 4, 512), (100, 64, 4, 1600), (128, 64, 4, 2112), (1, 1, 2, 64), (250, 2, 2, 3072)],
)
def test_the_pitch(width, height, itemsize, pitch):
    assert adreno_pitch(width, height, itemsize) == pitch


class Texture:
    """An image that the host fills or reads. Pass `buffer` for a kernel's argument `image`."""

    def __init__(self, allocator, name, dtype, width, height):
        pitch = adreno_pitch(width, height, dtype.itemsize)
        self.image = Image(name, dtype, width, height, pitch)
        self._layout, self._memory = Layout.of(self.image), allocator.raw
        self.buffer = allocator.allocate(self.image.nbytes)

    def _texels(self):
        """A view that skips the end of each row, so that NumPy copies row by row."""
        width, height, pitch, itemsize = self._layout
        rows = self._memory.window(self.buffer.address, self.image.nbytes)
        strides = pitch, CHANNELS * itemsize, itemsize
        return np.ndarray((height, width, CHANNELS), f"<f{itemsize}", rows, strides=strides)

    def upload(self, texels):
        self._texels()[...] = texels

    def download(self):
        return self._texels().copy()


def declared(image):
    return f"{image.name}: image[{image.dtype.name}, {image.width}, {image.height}, {image.pitch}]"


def test_rows_are_copied_at_the_pitch_that_kernels_use():
    texels = np.arange(1, 61, dtype=np.float16).reshape(3, 5, 4)
    with adreno(), Context(IMAGE=1):
        backend = Device["QCOM"]
        small = Texture(backend.allocator, "small", float16, 5, 3)
        large = Texture(backend.allocator, "large", float32, 7, 5)
        small.upload(texels)
        body = "y: grid[5]\nx: block[7]\n"
        body += "store_texel(large, x, y, texel(small, x - 1, y - 1, bool(True)))"
        kernel = parsed(f"{declared(small.image)}, {declared(large.image)}", body)
        accesses = Access(0, 0, small.image.nbytes, False), Access(1, 0, large.image.nbytes, True)
        program = compile_program(kernel, backend, Options())
        executable = Executable([program], [Execute("QCOM", accesses, 0)], Memory(("QCOM",) * 2))
        executable.allocate()
        run(executable, [small.buffer, large.buffer])
        check(large.download(), np.pad(texels, ((1, 1), (1, 1), (0, 0))))


def test_more_textures_than_are_loaded_ahead():
    names = [f"a{i}" for i in range(18)]
    heading = ", ".join(f"{name}: image[float32, 1, 2, 64]" for name in names)
    body = "\n".join(
        f"out[{4 * i} + lane(4)] = texel({name}, 0, 1, bool(True))" for i, name in enumerate(names)
    )
    arguments = {name: np.full(32, i, np.float32) for i, name in enumerate(names)}
    arguments["out"] = out = np.zeros(72, np.float32)
    with adreno(), Context(IMAGE=1):
        kernel = parsed(f"out: float32[72], {heading}", body)
        run_in_place(Device["QCOM"], kernel, Options(), arguments)
    check(out, np.arange(18).repeat(4))


@pytest.mark.parametrize("sizes", ["1, 2, 32", "1, 16385, 64"])
def test_an_image_that_no_descriptor_fits_is_refused(sizes):
    kernel = parsed(
        f"a: image[float32, {sizes}], b: float32[4]", "store_texel(a, 0, 0, b[lane(4)])"
    )
    with adreno(), Context(IMAGE=1), pytest.raises(ShapeError, match="an image on QCOM has"):
        Device["QCOM"].compile(kernel)
