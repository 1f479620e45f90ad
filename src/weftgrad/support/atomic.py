"""Writes a file so that a reader, or a crash, finds either the old contents or the new."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives a temporary file to fill. If the block ends well, that takes the place of `path`.

    An existing file keeps its permissions, and a symbolic link keeps pointing to it.
    """
    target = Path(os.path.realpath(path))
    if os.path.lexists(target) and not target.is_file():
        raise OSError(f"cannot write to {path}: it exists, and is not a regular file")
    partial = target.with_name(f".weftgrad-{os.urandom(8).hex()}.partial")
    try:
        partial.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        model = (target if target.exists() else partial).stat()  # A new file follows the umask.
        partial.chmod(0o600)
        yield partial
        with partial.open("rb") as file:
            with suppress(OSError):  # Only root may give a file away.
                os.fchown(file.fileno(), model.st_uid, model.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(model.st_mode))
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut, on the file systems that can."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
