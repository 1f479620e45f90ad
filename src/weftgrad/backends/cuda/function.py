"""A kernel that is loaded on a GPU: a generated one, or ready-made PTX or cubin."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from weftgrad.backends.cuda.dlpack import Pointer
from weftgrad.backends.cuda.driver import Context, call

Extents = int | tuple[int, ...]


class Function:
    """A `CUfunction` and its module, which stays loaded for as long as this object is held."""

    def __init__(self, context: Context, image: bytes | str, name: str, shared_bytes: int) -> None:
        self.name, self.shared_bytes, self._context = name, shared_bytes, context
        # PTX is a C string. It is held, since the driver may load code only when it is needed.
        image = (image.encode() if isinstance(image, str) else bytes(image)) + b"\0"
        with context:
            module = call(cu.cuModuleLoadData, image, about=name)
            context.release_with(self, cu.cuModuleUnload, module, needs=image)
            self.handle = call(cu.cuModuleGetFunction, module, name.encode(), about=name)
            if shared_bytes:  # More than 48 KiB, static memory included, must be asked for.
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call(cu.cuFuncSetAttribute, self.handle, limit, shared_bytes, about=name)

    def enqueue(self, grid: tuple[int, ...], block: tuple[int, ...], parameters: int) -> None:
        """`parameters` is the address of an array of pointers to values, which are copied now."""
        sizes = *grid, *block, self.shared_bytes
        stream = self._context.stream
        call(cu.cuLaunchKernel, self.handle, *sizes, stream, parameters, 0, about=self.name)

    def launch(self, grid: Extents, block: Extents, *arguments: Any) -> None:
        """Queues a run. Arguments are tensors, NumPy scalars or ctypes values, which have sizes."""
        values = [self._value_of(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * (len(values) + 1))(*map(ctypes.addressof, values))
        tasks, threads = _three(grid), _three(block)
        if 0 not in tasks:
            with self._context:
                self._context.last_kernels = (self.name,)
                self.enqueue(tasks, threads, ctypes.addressof(pointers))

    def _value_of(self, argument: Any) -> Any:
        if hasattr(argument, "__dlpack__"):
            return Pointer(argument, self._context.index, f"an argument of {self.name}")
        if isinstance(argument, np.generic):
            return ctypes.create_string_buffer(argument.tobytes())
        if isinstance(argument, ctypes._SimpleCData | ctypes.Array | ctypes.Structure):
            return argument
        kinds = "a tensor, a NumPy scalar or a ctypes value"
        raise TypeError(f"an argument of {self.name} must be {kinds}, not {argument!r}")


def _three(extents: Extents) -> tuple[int, ...]:
    given = extents if isinstance(extents, tuple) else (extents,)
    if len(given) > 3 or not all(0 <= extent < 2**31 for extent in given):
        raise ValueError(f"a launch takes up to three extents from 0 to 2**31 - 1, not {extents}")
    return (*map(int, given), 1, 1, 1)[:3]
