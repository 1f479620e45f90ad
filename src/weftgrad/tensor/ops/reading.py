"""Tensor methods that compute values, and copy them to the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from weftgrad.errors import JitError, ShapeError
from weftgrad.ir.dtype import float32
from weftgrad.ir.index import hint, prod
from weftgrad.lazy.realize import compute, compute_under_lock
from weftgrad.lazy.record import Record, forwarded_value
from weftgrad.lazy.sizes import equal
from weftgrad.lazy.tracing import current, refuse_in_body
from weftgrad.runtime.checks import raise_failed_check
from weftgrad.runtime.device import LOCK, Device
from weftgrad.runtime.interrupts import deferred_if_needed
from weftgrad.tensor import host

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor


class ReadingMixin:
    def realize(self: Tensor, *others: Tensor) -> Tensor:
        """Computes this tensor and the others now, in one plan."""
        tensors: list[Tensor] = [self, *others]
        roots = {tensor._to_realize(): tensor.device for tensor in tensors}
        if current.trace:
            current.trace.realized.update(roots)
        elif not current.scopes:
            compute(roots, realize=True)
        return self

    def _to_realize(self: Tensor) -> Record:
        """The record that `realize` computes: for a view, usually that of its whole Storage."""
        whole = self._cell.storage.value
        if forwarded_value(self._value):  # Even as a view, it has a history of its own.
            return self._value
        is_part = hint(self._numel()) < hint(prod(whole.shape))
        # A small part of a large expression does not need the rest, unless that has been written.
        if whole.buffer is None and is_part and not self._cell.storage.version:
            return self._value
        return whole

    def numpy(self: Tensor) -> np.ndarray[Any, Any]:
        """A copy of the values. bfloat16 and fp8, which NumPy lacks, come as float32."""
        if current.scopes:
            refuse_in_body("read a tensor's values (item, numpy, tolist)")
        if current.trace:
            raise JitError(
                "a jitted function cannot read a tensor's values (item, numpy, tolist), since "
                "later calls do not run Python. Return the tensor and read it outside."
            )
        with deferred_if_needed(), LOCK:
            value = self._value if self._value.dtype.fmt else self._value.cast(float32)
            compute_under_lock({value: self.device}, realize=False)
            array = host.to_array(value)
            raise_failed_check(wait=True)
            return array

    def tolist(self: Tensor) -> Any:
        """Computes it, and gives nested lists of Python numbers."""
        return self.numpy().tolist()

    def item(self: Tensor) -> Any:
        """Computes it, and gives its one element as a Python number."""
        if not equal(self._numel(), 1):
            raise ShapeError(f"item() needs exactly one element, but the shape is {self._shape}")
        return self.numpy().item()

    def __array__(
        self: Tensor, dtype: Any = None, copy: bool | None = None
    ) -> np.ndarray[Any, Any]:
        if copy is False:
            raise ValueError("a tensor is always copied when it becomes an array")
        return np.asarray(self.numpy(), dtype)

    def __str__(self: Tensor) -> str:
        """Computes it, and shows the values as NumPy does. `repr` never computes."""
        if current.trace or current.scopes:  # There are no values to show.
            return repr(self)
        values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        device = "" if self.device == Device.DEFAULT else f", device={self.device!r}"
        return f"Tensor({values}, dtype={self._value.dtype.name}{device})"

    def __format__(self: Tensor, spec: str) -> str:
        """With a format such as `.3f`, that of its one element."""
        return format(self.item(), spec) if spec else str(self)

    def _repr_pretty_(self: Tensor, printer: Any, _: bool) -> None:
        """For IPython and notebooks."""
        printer.text(str(self))

    def __float__(self: Tensor) -> float:
        return float(self.item())

    def __complex__(self: Tensor) -> complex:
        return complex(self.item())

    def __int__(self: Tensor) -> int:
        return int(self.item())
