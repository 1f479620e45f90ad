"""Makes a run part of torch's own work: on its threads, and on its current CUDA stream."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from weftgrad.frontends.torch.tensors import device_name
from weftgrad.runtime.backend import Streamed
from weftgrad.runtime.checks import raise_failed_check
from weftgrad.runtime.device import Device
from weftgrad.runtime.function import CompiledFunction
from weftgrad.runtime.teams import Borrowed, openmp_of
from weftgrad.support.settings import Context

_TEAM = openmp_of(torch._C.__file__)


@cache
def with_threads(count: int) -> Context:
    return Context(NUM_CPU_THREADS=count)


def run(function: CompiledFunction, device: Any, *arguments: Any) -> None:
    """The arguments are those of `on_memory`. The caller holds the devices' lock."""
    if device.type == "cuda":
        backend = Device[device_name(device)]
        assert isinstance(backend, Streamed)
        with backend.on_stream(torch.cuda.current_stream(device).cuda_stream):
            function.on_memory(*arguments)
            # torch reads the results without us, so an error that waited would never be raised.
            raise_failed_check(wait=True)
        return
    try:
        Borrowed.team = _TEAM
        function.on_memory(*arguments)
    finally:
        Borrowed.team = None
    raise_failed_check()
