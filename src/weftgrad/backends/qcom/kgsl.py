"""A connection to the kernel's driver: one context, its memory, and its submissions."""

from __future__ import annotations

import errno
import os
from ctypes import Structure, addressof, c_uint32, sizeof
from dataclasses import dataclass
from typing import TypeVar

from weftgrad.backends.qcom import ioctls
from weftgrad.backends.qcom.chips import identify
from weftgrad.backends.qcom.system import System
from weftgrad.errors import DeviceError
from weftgrad.runtime.forks import refuse_forked_child
from weftgrad.runtime.waiting import wait_until

S = TypeVar("S", bound=Structure)

PATH = "/dev/kgsl-3d0"
PAGE_BITS = 12
PRIORITY = 8  # The middle one of 15.
SLEEP_MILLISECONDS = 100  # Of one call. Between calls, time-outs and Ctrl-C are heeded.
# The kernel reports a fault with one of these. Then the context takes no more work.
_FAULTS = errno.EDEADLK, errno.EPROTO


class KgslError(DeviceError):
    def __init__(self, message: str, number: int | None = None) -> None:
        super().__init__(message)
        self.number = number


@dataclass(frozen=True)
class Mapping:
    id: int
    address: int  # The same for the GPU and the host.
    nbytes: int


class Kgsl:
    """The open KGSL device, with one GPU context."""

    def __init__(self, system: System) -> None:
        self._system, self._process = system, os.getpid()
        self._context: int | None = None
        self._failure = ""
        self.last_kernel = "none"  # For errors, since a kernel's fault shows only in a later call.
        try:
            self._file = system.open(PATH)
        except OSError as error:
            raise DeviceError(f"cannot open Adreno's {PATH}: {error.strerror}") from None
        try:
            info = ioctls.DeviceInfo()
            self._call(ioctls.GetProperty(ioctls.PROP_DEVICE_INFO, addressof(info), sizeof(info)))
            self.chip = identify(info.chip_id)
            self._create_context()
            self._ask_for_full_speed()
        except BaseException:
            self.close()
            raise

    def _create_context(self) -> None:
        flags = (
            ioctls.CONTEXT_PREAMBLE  # We set all state ourselves. This and the next are required.
            | ioctls.CONTEXT_NO_GMEM_ALLOC
            | ioctls.CONTEXT_NO_FAULT_TOLERANCE  # Or the kernel would skip work, or repeat it.
            | ioctls.CONTEXT_PWR_CONSTRAINT
            | PRIORITY << ioctls.CONTEXT_PRIORITY_SHIFT
            | ioctls.CONTEXT_PREEMPT_STYLE_FINEGRAIN << ioctls.CONTEXT_PREEMPT_STYLE_SHIFT
        )
        self._context = self._call(ioctls.CreateContext(flags)).drawctxt_id

    def _ask_for_full_speed(self) -> None:
        """Otherwise the clock rises only once the governor has noticed the load."""
        level = c_uint32(ioctls.CONSTRAINT_PWR_MAX)
        kind = ioctls.CONSTRAINT_PWRLEVEL
        wish = ioctls.Constraint(kind, self._context, addressof(level), sizeof(level))
        self._call(ioctls.SetProperty(ioctls.PROP_PWR_CONSTRAINT, addressof(wish), sizeof(wish)))

    def close(self) -> None:
        if self._context is not None:
            self._call(ioctls.DestroyContext(self._context))
        self._system.close(self._file)

    def check(self) -> None:
        """Raises if the GPU cannot be used. A forked child has none of the mappings."""
        refuse_forked_child("QCOM", self._process)
        if self._failure:
            raise DeviceError(self._failure)

    def _call(self, struct: S) -> S:
        self.check()
        while True:
            try:
                self._system.ioctl(self._file, ioctls.REQUESTS[type(struct)], addressof(struct))
                return struct
            except InterruptedError:
                continue
            except OSError as error:
                if error.errno in _FAULTS:
                    self._failure = (
                        "the GPU faulted or hung, and the kernel has ended QCOM's context (last "
                        f"kernel submitted: {self.last_kernel}). Its tensors are lost."
                    )
                failure = f"KGSL's call {type(struct).__name__} failed: {error.strerror}"
                raise KgslError(self._failure or failure, error.errno) from None

    def map(self, nbytes: int, cache_mode: int) -> Mapping:
        flags = ioctls.MEMFLAGS_USE_CPU_MAP | PAGE_BITS << ioctls.MEMALIGN_SHIFT
        flags |= cache_mode << ioctls.CACHEMODE_SHIFT
        nbytes += -nbytes % (1 << PAGE_BITS)
        if nbytes >= 1 << 32:  # More than the kernel takes, and ctypes would cut it to 64 bits.
            raise MemoryError
        try:
            made = self._call(ioctls.Allocate(nbytes, flags))
        except KgslError as error:
            if error.number == errno.ENOMEM:
                raise MemoryError from None
            raise
        try:
            address = self._system.mmap(self._file, made.mmapsize, made.id << PAGE_BITS)
        except OSError as error:
            self._call(ioctls.Free(id=made.id))
            kind = MemoryError if error.errno == errno.ENOMEM else DeviceError
            raise kind(f"cannot map {nbytes:,} bytes of QCOM: {error.strerror}") from None
        return Mapping(made.id, address, made.mmapsize)

    def unmap(self, mapping: Mapping) -> None:
        self._system.munmap(mapping.address, mapping.nbytes)
        self._call(ioctls.Free(id=mapping.id))

    def submit(self, address: int, nbytes: int) -> int:
        """Queues the packets that are there, and gives the kernel's number for them."""
        packets = ioctls.CommandObject(gpuaddr=address, size=nbytes, flags=ioctls.CMDLIST_IB)
        request = ioctls.Submit(cmdlist=addressof(packets), cmdsize=sizeof(packets), numcmds=1)
        request.context_id = self._context
        return int(self._call(request).timestamp)

    def wait(self, submission: int) -> None:
        """Sleeps in the kernel, which spares the battery, until that submission is done."""

        def is_done() -> bool:
            try:
                self._call(ioctls.WaitForTimestamp(self._context, submission, SLEEP_MILLISECONDS))
            except KgslError as error:
                if error.number == errno.ETIMEDOUT:
                    return False
                raise
            return True

        wait_until(is_done, lambda: f"QCOM (last kernel: {self.last_kernel}) is still busy")
