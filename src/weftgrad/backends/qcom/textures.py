"""Images as Adreno wants them: rows at a pitch in ordinary memory, and a descriptor of those."""

from __future__ import annotations

from typing import NamedTuple

from weftgrad.backends.qcom.packets import Dword, halves
from weftgrad.errors import ShapeError
from weftgrad.ir.kernel.images import CHANNELS, Image, Images
from weftgrad.runtime.linking import Word

_FORMATS = {2: 0x62, 4: 0x82}  # Four floats of this many bytes.
_CHANNELS_IN_ORDER = 0x6888  # Its bit 3 is reported to be set, but Mesa has no meaning for it.
_TWO_DIMENSIONS = 1 << 29
# It takes coordinates in texels, and gives the border's colour outside on all three axes.
# Qualcomm's compiler gives a sampler two slots, and the second stays empty.
SAMPLERS = (3 << 5 | 3 << 8 | 3 << 11, 0x30, 0, 0), (0, 0, 0, 0)


def _alignment_bits(height: int) -> int:
    return 6 if height == 1 else max(6, 12 - height.bit_length())


def adreno_pitch(width: int, height: int, itemsize: int) -> int:
    """As Qualcomm's runtime is reported to choose it. The hardware may only need 64 to divide it.

    Low images get a coarser alignment. A row that is close below a round size gets one step more.
    """
    bits, item_bits = _alignment_bits(height), itemsize.bit_length() - 1
    step, row, grain = 1 << bits, CHANNELS * itemsize * width, 512 // itemsize
    slack = max(1, 8 // item_bits + 1 - height // 32) if bits == 6 else step >> item_bits + 2
    round_width = min(1 << (width - 1).bit_length(), width + -width % grain)
    is_close = width > grain // 2 and round_width - width < slack
    return row + -row % step + step * is_close


IMAGES = Images(1 << 14, adreno_pitch)


class Layout(NamedTuple):
    width: int
    height: int
    pitch: int
    itemsize: int

    @classmethod
    def of(cls, image: Image) -> Layout:
        if max(image.width, image.height) > IMAGES.most_side or image.pitch % 64:
            raise ShapeError(
                f"an image on QCOM has sides of at most {IMAGES.most_side} and a pitch that 64 "
                f"divides, but {image.name} is {image.width} x {image.height} with pitch "
                f"{image.pitch}"
            )
        return cls(image.width, image.height, image.pitch, image.dtype.itemsize)

    def descriptor(self, address: Word, is_written: bool) -> list[Dword]:
        # A kernel that was written by hand may have a finer pitch than the rule gives.
        bits = min(_alignment_bits(self.height), (self.pitch & -self.pitch).bit_length() - 1)
        return [
            _FORMATS[self.itemsize] << 22 | (0 if is_written else _CHANNELS_IN_ORDER),
            self.height << 15 | self.width,
            _TWO_DIMENSIONS | self.pitch << 7 | bits - 6,
            0,
            *halves(address),
            *(0x40000000, 13),  # Drivers that work are reported to set these. Nobody says why.
            *[0] * 8,
        ]
