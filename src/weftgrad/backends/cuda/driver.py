"""Checked calls of NVIDIA's driver, and the context that they run in.

All work goes on the context's legacy default stream, which is torch's default too. So it runs in
the order in which it was asked for, by any thread of either library, and memory may be reused as
soon as its last use has been queued.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from cuda.bindings import driver as cu

from weftgrad.errors import DeviceError

STREAM = cu.CUstream(cu.CU_STREAM_LEGACY)
_MOST_NAMED = 8  # Kernels, in an error.


class DriverError(DeviceError):
    def __init__(self, message: str, status: Any) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), int(self.status))


def call(function: Callable[..., Any], *arguments: Any, about: str = "") -> Any:
    """Gives the result, if the call has one. `about` names the kernel for an error."""
    result = function(*arguments)
    if status := result[0]:
        text = cu.cuGetErrorString(status)[1] or b"no description"
        subject = f"{function.__name__} for {about}" if about else function.__name__
        raise DriverError(f"{subject} failed with {status.name}: {text.decode()}", status)
    return result[-1]


def start_driver() -> int:
    """Gives the number of GPUs."""
    try:
        call(cu.cuInit, 0)
    except DriverError:
        raise
    except RuntimeError as error:  # The bindings load the library on their first call.
        raise DeviceError("NVIDIA's driver (libcuda) is not installed") from error
    count: int = call(cu.cuDeviceGetCount)
    return count


class Context:
    """A GPU's primary context, which every library in the process shares.

    It is current inside `with`, and only there: the thread's current context is also what torch
    takes for its current device.
    """

    def __init__(self, index: int) -> None:
        self.name = f"CUDA:{index}" if index else "CUDA"
        self.gpus = start_driver()
        if index >= self.gpus:
            raise DeviceError(f"there is no {self.name}: the number of GPUs is {self.gpus}")
        self.device = call(cu.cuDeviceGet, index)
        self.last_kernels: Sequence[str] = ()
        self._handle: Any = None
        self._process = os.getpid()
        self._garbage: deque[tuple[Callable[..., Any], Any]] = deque()

    def attribute(self, name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        value: int = call(cu.cuDeviceGetAttribute, which, self.device)
        return value

    def retain(self) -> None:
        """For the life of the process. The driver frees everything when that ends."""
        self._handle = call(cu.cuDevicePrimaryCtxRetain, self.device)

    def check_process(self) -> None:
        if self._process != os.getpid():
            raise DeviceError(
                f"{self.name} was opened before this process was forked, and cannot be used in "
                "it. Start processes with multiprocessing's 'spawn', or use the CPU in them."
            )

    def __enter__(self) -> None:
        self.check_process()
        call(cu.cuCtxPushCurrent, self._handle)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            call(cu.cuCtxPopCurrent)
            return
        cu.cuCtxPopCurrent()  # Should this fail too, the first error is the one to report.
        if isinstance(error, DriverError) and _is_kernel_fault(error.status):
            error.args = (f"{error}. {self._suspects()}",)

    def _suspects(self) -> str:
        names = list(dict.fromkeys(self.last_kernels))
        listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
        return (
            f"A kernel's fault shows in a later call. The last launched on {self.name}: "
            f"{listed or 'none'}. With DEBUG=2, each is waited for."
        )

    def release_with(self, owner: object, release: Callable[..., Any], handle: Any) -> None:
        """Frees a handle once its owner is gone and the GPU has been waited for.

        An owner may die in any thread, in a forked child or at exit, so that only leaves a note.
        """
        weakref.finalize(owner, self._garbage.append, (release, handle))

    def wait(self) -> None:
        """Until all queued work is done. The context must be current."""
        unused = []
        with suppress(IndexError):
            while True:  # Before waiting: what dies later may have work queued later.
                unused.append(self._garbage.popleft())
        call(cu.cuStreamSynchronize, STREAM)
        for release, handle in unused:
            call(release, handle)

    def collect(self) -> None:
        if self._garbage:
            self.wait()

    def event(self, owner: object, timed: bool = False) -> Any:
        flags = cu.CUevent_flags
        kind = flags.CU_EVENT_DEFAULT if timed else flags.CU_EVENT_DISABLE_TIMING
        event = call(cu.cuEventCreate, int(kind))
        self.release_with(owner, cu.cuEventDestroy, event)
        return event


def _is_kernel_fault(status: Any) -> bool:
    """Illegal address, time-out, and assert to launch failure: these leave the context unusable."""
    return int(status) in (700, 702, 710, *range(714, 720))
