"""Data sets, as uint8 tensors: training images and labels, then test images and labels."""

from __future__ import annotations

from importlib.resources import files

from weftgrad.tensor import Tensor


def digits(device: str | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """1,797 handwritten digits of 1 x 8 x 8 pixels from 0 to 16. Every fifth is for testing.

    They ship with weftgrad: Optical Recognition of Handwritten Digits, by E. Alpaydin and
    C. Kaynak, UCI Machine Learning Repository, CC BY 4.0.
    """
    text = files("weftgrad.nn").joinpath("digits.txt").read_text("ascii")
    rows = [line.split() for line in text.splitlines() if not line.startswith("#")]

    def tensors(chosen: list[list[str]]) -> tuple[Tensor, Tensor]:
        pixels = bytes(int(pixel, 17) for _, image in chosen for pixel in image)
        labels = bytes(int(label) for label, _ in chosen)
        return Tensor(pixels, device).reshape(-1, 1, 8, 8), Tensor(labels, device)

    return *tensors([row for i, row in enumerate(rows) if i % 5]), *tensors(rows[::5])
