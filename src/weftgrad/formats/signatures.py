"""Tells from a file's first bytes what it is, so that an error can say so."""

from __future__ import annotations

import re

# What a failed download or clone leaves in a file's place.
_STAND_INS = {
    rb"version https://git-lfs": "a Git LFS pointer, and not the file itself: run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|\?xml)": (
        "a web page (HTML or XML), and not the file itself: its download probably failed"
    ),
}
_KINDS = {
    rb"(?s).{4}\0{4}\{": "a safetensors file (use safe_load)",
    rb"PK\x03\x04": "a zip archive (if PyTorch saved it, use torch_load)",
    rb"\x80[\x02-\x05]": "a pickle (if PyTorch saved it, use torch_load)",
    rb"(?s).{257}ustar": "a tar archive",
    rb"GGUF": "a GGUF file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"\x1f\x8b": "compressed with gzip",
    rb"BZh[1-9]": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb'\s*\{\s*"': "JSON text",
}


def stand_in(head: bytes) -> str | None:
    return _first_match(_STAND_INS, head)


def kind_of(head: bytes) -> str | None:
    return _first_match(_KINDS, head)


def _first_match(table: dict[bytes, str], head: bytes) -> str | None:
    return next((kind for pattern, kind in table.items() if re.match(pattern, head)), None)
