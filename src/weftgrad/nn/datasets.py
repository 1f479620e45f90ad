"""Data sets, as uint8 tensors: training images and labels, then test images and labels."""

from __future__ import annotations

import os
from importlib.resources import files
from pathlib import Path

from weftgrad.tensor import Tensor

__all__ = ["cifar", "digits", "mnist"]

Splits = tuple[Tensor, Tensor, Tensor, Tensor]

# The addresses and checksums are those that torchvision lists.
_MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
_MNIST_MD5S = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
_FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
_FASHION_MD5S = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
_CIFAR_MD5S = {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}


def mnist(
    device: str | None = None,
    fashion: bool = False,
    *,
    folder: str | os.PathLike[str] | None = None,
) -> Splits:
    """60,000 and 10,000 images of 1 x 28 x 28 pixels. They are downloaded once, or are in `folder`.

    MNIST's handwritten digits are by Y. LeCun, C. Cortes and C. Burges. Fashion-MNIST's clothes are
    by H. Xiao, K. Rasul and R. Vollgraf, of Zalando, under the MIT licence.
    """
    from weftgrad.formats.mnist import read_mnist  # Here, to keep `import weftgrad` quick.

    name, url, md5s = "MNIST", _MNIST_URL, _MNIST_MD5S
    if fashion:
        name, url, md5s = "FashionMNIST", _FASHION_URL, _FASHION_MD5S
    root = _downloaded(name, url, md5s) if folder is None else Path(folder).expanduser()
    return read_mnist([root / name / "raw", root / "raw", root], device)  # As torchvision has it.


def cifar(device: str | None = None, *, folder: str | os.PathLike[str] | None = None) -> Splits:
    """50,000 and 10,000 images of 3 x 32 x 32 pixels. They are downloaded once, or are in `folder`.

    CIFAR-10 is by A. Krizhevsky, V. Nair and G. Hinton.
    """
    from weftgrad.formats.cifar import read_cifar

    if folder is None:
        folder = _downloaded("CIFAR10", _CIFAR_URL, _CIFAR_MD5S)
    return read_cifar(Path(folder).expanduser(), device)


def _downloaded(dataset: str, url: str, md5s: dict[str, str]) -> Path:
    """The folder in the cache that then holds these files."""
    from weftgrad.support.download import DownloadError, fetch_checked

    try:
        paths = [fetch_checked(url + name, md5, name, dataset) for name, md5 in md5s.items()]
    except DownloadError as error:
        raise DownloadError(f"{error}. If you have the files, name their folder") from None
    return paths[0].parent


def digits(device: str | None = None) -> Splits:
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
