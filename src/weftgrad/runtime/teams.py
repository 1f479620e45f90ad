"""Another library's OpenMP threads, which CPU kernels can run on in place of our own workers."""

from __future__ import annotations

import ctypes
from typing import NamedTuple


class OpenMP(NamedTuple):
    """The addresses of `GOMP_parallel` and `omp_get_thread_num`."""

    parallel: int
    thread_number: int


def openmp_of(library: str) -> OpenMP | None:
    """That of the runtime which this library links, if any. GNU's, LLVM's and Intel's will do."""
    loaded = ctypes.CDLL(library)
    try:
        functions = loaded.GOMP_parallel, loaded.omp_get_thread_num
    except AttributeError:
        return None
    return OpenMP(*(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions))


class Borrowed:
    team: OpenMP | None = None  # For the runs of whoever holds the devices' lock.
