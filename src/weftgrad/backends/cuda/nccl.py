"""NVIDIA's library for collectives between GPUs. The numbers and signatures are from nccl.h."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from weftgrad.backends.cuda.driver import STREAM, Context
from weftgrad.errors import DistributedError

_SUM = 0
_TYPES = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
_TYPES |= {"float32": 7, "float64": 8}


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


@cache
def library() -> Any:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        nccl = ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)
    except DynamicLibNotFoundError:
        raise DistributedError(
            "GPUs in several processes need `pip install 'weftgrad[nccl]'`"
        ) from None
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = ctypes.c_char_p
    return nccl


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        reasons = library().ncclGetErrorString(status), library().ncclGetLastError(None)
        raise DistributedError(f"{name} failed: {b'. '.join(filter(None, reasons)).decode()}")


def unique_id() -> bytes:
    _call("ncclGetUniqueId", ctypes.byref(made := UniqueId()))
    return bytes(made)


class Communicator:
    """The `Channel` of one GPU. Collectives go on the compute stream, in order with batches."""

    def __init__(self, context: Context, invitation: bytes, rank: int, size: int) -> None:
        self._context, self._handle = context, c_void_p()
        with context:
            known = UniqueId.from_buffer_copy(invitation)
            _call("ncclCommInitRank", ctypes.byref(self._handle), c_int(size), known, c_int(rank))

    def _enqueue(self, name: str, source: int, to: int, count: int, kind: int, last: int) -> None:
        buffers = c_void_p(source), c_void_p(to), c_size_t(count)
        with self._context:
            _call(name, *buffers, c_int(kind), c_int(last), self._handle, c_void_p(int(STREAM)))

    def all_reduce(self, source: int, to: int, count: int, dtype: str) -> None:
        self._enqueue("ncclAllReduce", source, to, count, _TYPES[dtype], _SUM)

    def broadcast(self, source: int, to: int, nbytes: int, root: int) -> None:
        self._enqueue("ncclBroadcast", source, to, nbytes, _TYPES["uint8"], root)
