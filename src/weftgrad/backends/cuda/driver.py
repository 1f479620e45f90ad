"""Checked calls of NVIDIA's driver, and the context that they run in.

Work goes on the context's legacy default stream, which is torch's default too, or on a stream for
copies that this one has waited for by the end of the batch. So it runs in the order in which it was
asked for, by any thread of either library, and memory may be reused as soon as its last use has
been queued. A thread may put its work on another library's stream for a while: see `on_stream`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from cuda.bindings import driver as cu

from weftgrad.errors import DeviceError
from weftgrad.runtime.backend import AbsentError
from weftgrad.runtime.forks import refuse_forked_child
from weftgrad.runtime.garbage import Garbage
from weftgrad.runtime.waiting import wait_until

STREAM = cu.CUstream(cu.CU_STREAM_LEGACY)
_MOST_NAMED = 8  # Kernels, in an error.
_HARMLESS = (
    cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
    cu.CUresult.CUDA_ERROR_TOO_MANY_PEERS,
)


class DriverError(DeviceError):
    """A driver call that failed, with its `CUresult` as `status`."""

    def __init__(self, message: str, status: Any) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), int(self.status))


def call(function: Callable[..., Any], *arguments: Any, about: str = "") -> Any:
    """Gives the result, if the call has one. `about` names the kernel for an error."""
    result = function(*arguments)
    if result[0]:
        _check(result[0], f"{function.__name__} for {about}" if about else function.__name__)
    return result[-1]


def _check(status: Any, subject: str) -> None:
    if status:
        text = cu.cuGetErrorString(status)[1] or b"no description"
        raise DriverError(f"{subject} failed with {status.name}: {text.decode()}", status)


def start_driver() -> int:
    """Gives the number of GPUs."""
    try:
        call(cu.cuInit, 0)
    except DriverError as error:
        raise AbsentError(str(error)) from None
    except RuntimeError as error:  # The bindings load the library on their first call.
        raise AbsentError("NVIDIA's driver (libcuda or nvcuda.dll) is not installed") from error
    count: int = call(cu.cuDeviceGetCount)
    return count


class _Streams(threading.local):
    current = STREAM


class Context:
    """A GPU's primary context, which every library in the process shares.

    It is current inside `with`, and only there: the thread's current context is also what torch
    takes for its current device.
    """

    def __init__(self, index: int, may_use_graphs: Callable[[], bool]) -> None:
        self.name = f"CUDA:{index}" if index else "CUDA"
        self.index, self.gpus = index, start_driver()
        if index >= self.gpus:
            raise AbsentError(f"there is no {self.name}: the number of GPUs is {self.gpus}")
        self.device = call(cu.cuDeviceGet, index)
        self.last_kernels: Sequence[str] = ()
        self.may_use_graphs = may_use_graphs
        self.batches = 0  # Submitted so far: what the device's timeline will reach.
        self._peers: set[Context] = {self}
        self._process = os.getpid()
        self._garbage, self._streams = Garbage(), _Streams()

    def attribute(self, name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        value: int = call(cu.cuDeviceGetAttribute, which, self.device)
        return value

    @cached_property
    def handle(self) -> Any:
        """Retained for good, but only on first use: a GPU may admit one process at a time."""
        return call(cu.cuDevicePrimaryCtxRetain, self.device)

    def check_process(self) -> None:
        refuse_forked_child(self.name, self._process)

    def __enter__(self) -> None:
        self.check_process()
        call(cu.cuCtxPushCurrent, self.handle)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            call(cu.cuCtxPopCurrent)
            return
        cu.cuCtxPopCurrent()  # Should this fail too, the first error is the one to report.
        if isinstance(error, DriverError) and _is_kernel_fault(error.status):
            late = "A kernel's fault shows in a later call."
            error.args = (f"{error}. {late} {self._suspects()}. With DEBUG=2, each is waited for.",)

    @property
    def stream(self) -> Any:
        """Where this thread's work goes."""
        return self._streams.current

    @contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """An event on each side keeps all our work in one order, which shared temporaries need."""
        self.order(first=STREAM, then=stream)
        try:
            self._streams.current = stream
            yield
        finally:
            self._streams.current = STREAM
            self.order(first=stream, then=STREAM)

    def order(self, *, first: Any, then: Any) -> None:
        """Makes one stream wait for all that is queued on another."""
        with self:
            call(cu.cuEventRecord, self._fence, first)
            call(cu.cuStreamWaitEvent, then, self._fence, 0)

    @cached_property
    def _fence(self) -> Any:
        return self.event(self)

    def _suspects(self) -> str:
        names = list(dict.fromkeys(self.last_kernels))
        listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
        return f"The last launched on {self.name}: {listed or 'none'}"

    def release_with(
        self, owner: object, release: Callable[..., Any], handle: Any, needs: object = None
    ) -> None:
        """Frees a handle once its owner is gone and the GPU has been waited for."""
        self._garbage.release_with(owner, partial(call, release, handle), needs)

    def wait(self) -> None:
        """Until all queued work is done. The context must be current."""
        self._garbage.collect(lambda: self.wait_for(cu.cuStreamQuery, self.stream))

    def wait_for(self, query: Callable[..., Any], handle: Any) -> None:
        """Polls, since the driver's own waits have no time-out and do not end on Ctrl-C."""

        def is_done() -> bool:
            if (status := query(handle)[0]) == cu.CUresult.CUDA_ERROR_NOT_READY:
                return False
            _check(status, query.__name__)
            return True

        late = (
            f"the compute queue of {self.name} has not given signal {self.batches} of its timeline"
        )
        wait_until(is_done, lambda: f"{late}. {self._suspects()}")

    @cached_property
    def copy_stream(self) -> Any:
        return call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    @cached_property
    def clock(self) -> Any:
        return self.event(self, timed=True)

    def enable_peer_access(self, other: Context) -> None:
        """Where the two GPUs allow it. Otherwise copies from `other` go through the host."""
        if other not in self._peers and call(cu.cuDeviceCanAccessPeer, self.device, other.device):
            (status,) = cu.cuCtxEnablePeerAccess(other.handle, 0)
            if status not in _HARMLESS:
                _check(status, "cuCtxEnablePeerAccess")
        self._peers.add(other)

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
