"""The back end for AMD GPUs. `compiler` makes machine code, and `hip` or `lifted` runs it."""

from __future__ import annotations

from weftgrad.runtime.backend import Backend
from weftgrad.support import settings


def open_backend(index: int) -> Backend:
    if settings.AMD_LIFT == "off":
        from weftgrad.backends.amd.hip.backend import HipBackend

        return HipBackend(index)
    from weftgrad.backends.amd.lifted import LiftedBackend

    return LiftedBackend(index)
