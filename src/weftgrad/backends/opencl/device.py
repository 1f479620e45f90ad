"""Finds a device among all platforms, and gives checked calls of it, and waits that end."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property

import pyopencl as cl

from weftgrad.backends.opencl.facts import is_cpu
from weftgrad.errors import DeviceError
from weftgrad.runtime.backend import AbsentError
from weftgrad.runtime.forks import refuse_forked_child
from weftgrad.runtime.waiting import wait_until

NAP_SECONDS = 1e-4


@cache
def _first_process() -> int:
    return os.getpid()


def check_process() -> None:
    refuse_forked_child("OpenCL", _first_process())


def all_devices() -> list[cl.Device]:
    """GPUs first, and otherwise in the platforms' order."""
    check_process()
    devices: list[cl.Device] = []
    with suppress(cl.Error):  # OpenCL reports an empty list as an error.
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    usable = [device for device in devices if device.available and device.compiler_available]
    return sorted(usable, key=lambda device: not device.type & cl.device_type.GPU)


class Connection:
    """A context for one device, and its one queue, which runs all work in order."""

    def __init__(self, index: int) -> None:
        self.name, devices = f"CL:{index}" if index else "CL", all_devices()
        if not devices:
            raise AbsentError(
                "no OpenCL platform has a device. Install your GPU's OpenCL driver, or PoCL."
            )
        if index >= len(devices):
            raise AbsentError(f"there is no {self.name}: the number of devices is {len(devices)}")
        self.device = devices[index]
        self._is_cpu = is_cpu(self.device)
        self.last_event: cl.Event | None = None
        self.last_kernel = "none"  # For errors, since a kernel's fault shows only in a later call.

    @cached_property
    def context(self) -> cl.Context:
        """Made only after the self-test, since a GPU may admit one process at a time."""
        with self.calls("opening"):
            return cl.Context([self.device])

    @cached_property
    def queue(self) -> cl.CommandQueue:
        with self.calls("opening"):
            profiling = cl.command_queue_properties.PROFILING_ENABLE
            return cl.CommandQueue(self.context, self.device, profiling)

    @contextmanager
    def calls(self, doing: str) -> Iterator[None]:
        check_process()
        try:
            yield
        except cl.Error as error:
            raise DeviceError(f"{doing} failed on {self.name}: {error}") from None

    def wait(self) -> None:
        """Polls, since OpenCL's own waits have no time-out and do not end on Ctrl-C."""
        suspect = f"(last kernel: {self.last_kernel})"
        with self.calls(f"waiting {suspect}"):
            self.queue.flush()
            if (event := self.last_event) is None:
                return
            wait_until(
                lambda: self._has_ended(event), lambda: f"{self.name} {suspect} is still busy"
            )
            if (status := event.command_execution_status) < 0:
                raise DeviceError(f"{self.name} {suspect} stopped with the error {status}")

    def _has_ended(self, event: cl.Event) -> bool:
        if event.command_execution_status <= cl.command_execution_status.COMPLETE:
            return True
        if self._is_cpu:  # Spinning would take a core from the kernels.
            time.sleep(NAP_SECONDS)
        return False
