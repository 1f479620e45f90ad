"""The back end for NVIDIA GPUs: NVRTC compiles, and the driver API runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from weftgrad.errors import DeviceError

if TYPE_CHECKING:
    from weftgrad.backends.cuda.backend import CudaBackend


def open_backend(index: int) -> CudaBackend:
    try:
        from weftgrad.backends.cuda.backend import CudaBackend
    except ImportError as error:
        raise DeviceError(f"CUDA needs `pip install 'weftgrad[cuda]'`: {error}") from None
    return CudaBackend(index)
