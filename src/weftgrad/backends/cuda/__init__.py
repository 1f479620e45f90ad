"""The back end for NVIDIA GPUs: NVRTC compiles, and the driver API runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weftgrad.backends.nvidia import INSTALL
from weftgrad.runtime.backend import AbsentError

if TYPE_CHECKING:
    from weftgrad.backends.cuda.backend import CudaBackend


def open_backend(index: int) -> CudaBackend:
    try:
        from weftgrad.backends.cuda.backend import CudaBackend
    except ImportError as error:
        raise AbsentError(f"CUDA needs {INSTALL}: {error}") from None
    return CudaBackend(index)
