"""Memory shared with other libraries, without a copy: DLPack both ways, and raw addresses.

A shared Storage keeps its address. Our writes to it are computed at once. Theirs show in later
operations, and not in earlier ones: see `lazy/snapshots.py`.

NumPy makes and takes the DLPack capsules, and so manages their lifetimes. Types that it lacks pass
as unsigned integers, and a GPU's memory as the CPU's, with the capsule changed on the way. NumPy
never reads through such an array, and nothing here may.
"""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from weftgrad.errors import DeviceError, DTypeError, JitError
from weftgrad.ir.coordinates import flatten
from weftgrad.ir.dtype import OF_TENSORS, DType, real_of
from weftgrad.ir.graph import views
from weftgrad.ir.graph.primitives import Marker, Placeholder
from weftgrad.ir.index import Axis, Bound, Shape, evaluate, stride_of, symbols_of
from weftgrad.ir.node import substitute
from weftgrad.ir.plan import Placement
from weftgrad.lazy import writes
from weftgrad.lazy.realize import compute, in_place
from weftgrad.lazy.record import stored
from weftgrad.lazy.sizes import value_of
from weftgrad.lazy.storage import Cell, Storage, ViewCell
from weftgrad.lazy.tracing import current, refuse_in_body
from weftgrad.lazy.transfers import devices_of
from weftgrad.runtime.backend import Accelerator, Backend
from weftgrad.runtime.buffer import DeviceBuffer, ExportedMemory, donate_or_copy
from weftgrad.runtime.device import LOCK, Device
from weftgrad.tensor import host
from weftgrad.tensor.arguments import to_int, to_shape
from weftgrad.tensor.promotion import DTypeLike, dtypes, to_dtype

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

# From dlpack.h: kDLCPU, kDLCUDA, kDLUInt, and the DLDataTypeCode of each float that NumPy lacks.
_CPU, _CUDA, _UNSIGNED = 1, 2, 1
_PINNED = 3, 11  # kDLCUDAHost and kDLROCMHost, which are the CPU's memory too.
_CODES = {"bfloat16": 4, "fp8e4m3": 10, "fp8e4m3fnuz": 11, "fp8e5m2": 12, "fp8e5m2fnuz": 13}
_HEADER_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_NO_STREAM, _LEGACY_STREAM = -1, 1  # The second is the one that the CUDA back end works on.

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _header(capsule: Any) -> _Header:
    if (name := _capsule_name(capsule)) not in _HEADER_OFFSETS:
        raise BufferError(f"a capsule named {name!r} is used up, or is not DLPack's")
    return _Header.from_address(_capsule_pointer(capsule, name) + _HEADER_OFFSETS[name])


class SharingMixin:
    def __dlpack_device__(self: Tensor) -> tuple[int, int]:
        if isinstance(self.device, tuple):
            raise BufferError(f"a tensor on {self.device} has no one address: call .to(device)")
        kind, _, index = Device.canonicalize(self.device).partition(":")
        return (_CUDA, int(index or 0)) if kind == "CUDA" else (_CPU, 0)

    def __dlpack__(self: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
        """Realizes and shares. A view that strides cannot describe is copied.

        On a GPU, the consumer's `stream` is made to wait for the values.
        """
        refuse_in_body("share a tensor")
        if current.trace:
            raise JitError(
                "a jitted function cannot share a tensor: return it, and share it outside"
            )
        device, backend, stream = self.__dlpack_device__(), Device[self.device], None
        if device[0] == _CPU and not self.device.startswith("CPU"):  # DLPack has no name for it.
            if copy is False:
                raise BufferError(f"a tensor on {self.device} cannot be shared without a copy")
            return self.to("CPU").__dlpack__(**options)
        if device[0] == _CUDA:
            stream, wanted = options.pop("stream", None), options.pop("dl_device", None)
            if stream is not None and (type(stream) is not int or stream < _NO_STREAM):
                raise TypeError(f"a stream is None, -1 or a CUDA stream's handle, not {stream!r}")
            if wanted == (_CPU, 0) and copy is not False:
                return self.to("CPU").__dlpack__(**options)
            if wanted not in (None, device):
                raise BufferError(f"cannot share DLPack device {device}'s memory with {wanted}")
        capsule = self._capsule(copy, options)
        if stream and stream != _NO_STREAM and isinstance(backend, Accelerator):
            backend.hand_over(stream)
        return capsule

    def _capsule(self: Tensor, copy: bool | None, options: dict[str, Any]) -> Any:
        layout = None if copy else _strided(self._cell)
        if layout is None and copy is False:
            raise BufferError(f"this view of shape {self._shape} cannot be shared without a copy")
        cell = self._cell if layout else self.clone()._cell
        layout = layout or _strided(cell)
        assert layout is not None
        dtype, (start, strides) = cell.value.dtype, layout
        address, owner = _pin(cell.storage)
        interface = {
            "version": 3,
            "data": (address + start * dtype.itemsize, False),
            "typestr": np.dtype(host.carrier_of(dtype).name).str,
            "shape": tuple(map(value_of, self._shape)),
            "strides": tuple(stride * dtype.itemsize for stride in strides),
        }
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
        capsule = array.__dlpack__(**options)
        if not dtype.fmt:
            _header(capsule).code = _CODES[dtype.name]
        _header(capsule).device = self.__dlpack_device__()
        return capsule

    @classmethod
    def from_dlpack(cls: type[Tensor], source: Any, *, copy: bool | None = None) -> Tensor:
        """Shares the memory of a NumPy array, a torch tensor or the like.

        Memory with gaps, repeats or a backward axis is copied, unless `copy` is False. So is a
        GPU's that does not start at a multiple of 16 bytes. Writes to a tensor over read-only
        memory go to memory of its own.
        """
        if isinstance(source, cls):
            return source.clone() if copy else source.detach()
        array, dtype, device = _borrow(source)
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        dense, backend = array.transpose(order), Device[device]
        address, alignment = (
            dense.ctypes.data,
            max(real_of(dtype).itemsize, backend.target.alignment),
        )
        if not dense.size and device != "CPU":  # Its address need not be the device's.
            return cls._of(host.from_array(array, backend), device).bitcast(dtype)
        if dtype is dtypes.bool and device == "CPU" and dense.view(np.uint8).max(initial=0) > 1:
            if copy is False:
                raise BufferError("cannot share bools whose bytes are not all 0 or 1")
            copy = True
        if dense.flags.c_contiguous and not copy and (address % alignment == 0 or not dense.size):
            whole = cls._over(address, dense.shape, dtype, dense, dense.flags.writeable, device)
        elif copy is False:
            layout = f"shape {array.shape} with strides {array.strides} at {address:#x}"
            raise BufferError(f"cannot share {layout}: it is not dense and aligned to {alignment}")
        elif device != "CPU" and dense.flags.c_contiguous:
            buffer = backend.allocator.allocate(dense.nbytes)
            backend.allocator.raw.copy(source=address, to=buffer.address, nbytes=dense.nbytes)
            backend.synchronize()  # The source may be freed, and reused on another stream.
            whole = cls._of(stored(buffer, Placeholder(dtype, dense.shape)), device)
        else:
            readable = array if device == "CPU" else _downloaded(array, backend)
            return cls._of(host.from_array(readable, backend), device).bitcast(dtype)
        return whole if order == sorted(order) else whole.permute(np.argsort(order).tolist())

    @classmethod
    def from_blob(
        cls: type[Tensor],
        ptr: int,
        shape: Any,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> Tensor:
        """Shares dense memory at an address, which must stay valid while anything may read it."""
        sizes = tuple(map(to_int, to_shape([shape])))
        dtype = to_dtype(dtype or dtypes.default_float)
        alignment = max(dtype.itemsize, Device[device].target.alignment)
        if to_int(ptr) <= 0 or ptr % alignment:
            raise ValueError(f"{ptr:#x} is not an address of {dtype}, a multiple of {alignment}")
        return cls._over(int(ptr), sizes, dtype, None, True, Device.canonicalize(device))

    @classmethod
    def _over(
        cls: type[Tensor],
        address: int,
        shape: tuple[int, ...],
        dtype: DType,
        owner: Any,
        writable: bool,
        device: str,
    ) -> Tensor:
        buffer = Device[device].allocator.borrow(address, math.prod(shape) * dtype.itemsize, owner)
        tensor = cls._of(stored(buffer, Placeholder(dtype, shape)), device)
        tensor._cell.storage.share(ExportedMemory(buffer) if writable else None)
        return tensor


def _borrow(source: Any) -> tuple[np.ndarray[Any, Any], DType, str]:
    """An array over the source's memory, the dtype that its bits stand for, and its device."""
    if not hasattr(source, "__dlpack__"):
        raise DTypeError(f"{type(source).__name__} has no __dlpack__: copy it with Tensor(...)")
    kind, index = map(int, source.__dlpack_device__())
    if kind not in (_CPU, _CUDA, *_PINNED):
        raise DeviceError(f"only CPU and CUDA memory can be shared, not DLPack's {(kind, index)}")
    device = Device.canonicalize(f"CUDA:{index}" if kind == _CUDA else "CPU")
    stream = {"stream": _LEGACY_STREAM} if kind == _CUDA else {}
    names: list[str] = []

    def disguised(**options: Any) -> Any:
        capsule = source.__dlpack__(**options | stream)
        header = _header(capsule)
        names.extend(name for name, number in _CODES.items() if number == header.code)
        header.code, header.device = _UNSIGNED if names else header.code, (_CPU, 0)
        return capsule

    methods = {"__dlpack__": staticmethod(disguised), "__dlpack_device__": lambda _: (_CPU, 0)}
    array = np.from_dlpack(type("Disguised", (), methods)())
    if (dtype := OF_TENSORS.get(names[0] if names else array.dtype.name)) is None:
        raise DTypeError(
            f"cannot make a tensor from {array.dtype}. It takes {', '.join(OF_TENSORS)}"
        )
    return array, dtype, device


def _downloaded(array: np.ndarray[Any, Any], backend: Backend) -> np.ndarray[Any, Any]:
    """A copy on the host of an array that lies on a device, with its gaps."""
    start, stop = np.lib.array_utils.byte_bounds(array)
    backend.allocator.raw.download(source=start, to=memoryview(data := bytearray(stop - start)))
    return np.ndarray(array.shape, array.dtype, data, array.ctypes.data - start, array.strides)


def _pin(storage: Storage) -> tuple[int, Any]:
    """Pins the Storage to a fixed address. Gives that, and the owner of the memory."""
    with LOCK:
        place = storage.device or Device.DEFAULT
        compute({storage.value: place}, realize=True)
        if storage.exported is None:
            # Earlier expressions keep the old record, and with it the old values.
            record = writes.untracked(storage, storage.value)
            record.differentiated = storage.value.differentiated
            storage.set(record, provisional=True)
            compute({record: place}, realize=True)
            # A constant may have been computed on another device than it now counts as being on.
            buffers, record.buffer = [in_place(record, Placement(devices_of(place))).buffer], None
            try:
                donate_or_copy(buffers, 0)  # An earlier expression or a clone may share the buffer.
            finally:
                record.buffer = buffers[0]
            assert isinstance(record.buffer, DeviceBuffer)
            storage.share(ExportedMemory(record.buffer))
        assert isinstance(storage.value.buffer, DeviceBuffer)
        return storage.value.buffer.address, storage.exported


def _strided(cell: Cell) -> tuple[int, list[int]] | None:
    """The view's offset into its Storage and its strides, or None if strides cannot describe it."""
    axes = tuple(Axis(f"i{i}", value_of(size)) for i, size in enumerate(cell.value.shape))
    at: Shape = axes
    for view in reversed(cell.chain() if isinstance(cell, ViewCell) else []):
        if isinstance(view.op, views.Slice):
            at = view.op.locate(at, view.arguments[0].size)
        elif isinstance(view.op, views.View):
            at = view.op.locate(at)
        elif not isinstance(view.op, Marker):  # It is a part of complex numbers.
            return None
    offset = flatten(at, cell.storage.value.shape)
    values = {x: x.value for x in symbols_of(offset) if isinstance(x, Bound)}
    offset = substitute(offset, values)
    strides = [n for axis in axes if isinstance(n := stride_of(offset, axis), int)]
    if len(strides) < len(axes) or not symbols_of(offset) <= set(axes):
        return None
    # torch aborts the process when it is given a negative stride.
    return (
        (evaluate(offset, dict.fromkeys(axes, 0)), strides)
        if min(strides, default=0) >= 0
        else None
    )
