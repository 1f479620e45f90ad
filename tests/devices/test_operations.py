import zlib

import pytest
from operations import TABLE, assert_all_close, expected, with_gradients

from weftgrad import Tensor
from weftgrad.support.settings import EMU_TARGET, HOPPER

# The emulator would take minutes over the loops of the larger matrices.
SMALL = [
    name
    for name, (_, arrays) in TABLE.items()
    if arrays[0].shape[-1] < 32 or not name.startswith(("linalg", "eigh", "svd", "lstsq"))
]


@pytest.mark.slow(keep=1, sample=10)
@pytest.mark.parametrize("share", range(2))
def test_a_share_of_the_table(share, device):
    """Each emulated target takes other rows. A real device takes them all."""
    own = zlib.crc32(f"{EMU_TARGET.value}{HOPPER.value}".encode())
    names = SMALL[share::2] if device not in ("EMU", "CPU") else SMALL[(own + share) % 40 :: 40]
    for name in names:
        function, arrays = TABLE[name]
        try:
            assert_all_close(
                with_gradients(function, *map(Tensor, arrays)), expected(function, *arrays)
            )
        except Exception as error:
            error.add_note(name)
            raise
