"""`weftgrad run`: runs an ONNX model once, on arrays from .npy files."""

from __future__ import annotations

import argparse
import zipfile
from tokenize import TokenError
from typing import Any

import numpy as np

from weftgrad.errors import WeftgradError
from weftgrad.files.atomic import replacing
from weftgrad.formats.mapping import MappedFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an .onnx file")
    parser.add_argument(
        "--input",
        action="extend",
        nargs="+",
        default=[],
        type=_name_and_path,
        metavar="NAME=FILE.npy",
        help="an input of the model, and the file with its array",
    )
    parser.add_argument("--output", metavar="FILE.npz", help="save all outputs there, by name")


def _name_and_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=FILE.npy")
    return name, path


def main(options: argparse.Namespace) -> None:
    from weftgrad.nn.onnx import OnnxRunner  # The other commands need not wait for it.

    inputs = {}
    for name, path in options.input:
        if name in inputs:
            raise WeftgradError(f"the input {name!r} is given twice")
        inputs[name] = _read_array(path)
    arrays = {}
    for name, output in OnnxRunner(options.model)(inputs).items():
        is_sequence = isinstance(output, list)
        for i, tensor in enumerate(output if is_sequence else [output]):
            label = f"{name}.{i}" if is_sequence else name
            if tensor is None:
                print(f"{label}: empty")
                continue
            arrays[label] = array = tensor.numpy()
            print(f"{label}: {tensor.dtype.name}{list(tensor.shape)}")
            if not options.output:
                print(np.array2string(array, threshold=100))
    if options.output:
        _write_arrays(options.output, arrays)


def _read_array(path: str) -> np.ndarray[Any, Any]:
    file = MappedFile(path, share=False)
    if not file.has(np.lib.format.MAGIC_PREFIX):
        raise file.mislabelled("a .npy file")
    try:  # Mapping it checks the header against the file's size, and unpickles nothing.
        array: np.ndarray[Any, Any] = np.load(path, mmap_mode="r")
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise file.fault(f"it is truncated, damaged or holds no numbers ({error})") from None
    return array


def _write_arrays(path: str, arrays: dict[str, np.ndarray[Any, Any]]) -> None:
    """`np.savez` takes names as keywords, and an output may well be called `file`."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
