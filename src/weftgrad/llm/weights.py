"""Lays out a checkpoint's weights for the device, and multiplies by them in any layout."""

from __future__ import annotations

from weftgrad.formats.quantized import Quantized
from weftgrad.ir.dtype import DType
from weftgrad.llm.checkpoint import Weight
from weftgrad.llm.interleaved import Interleaved, has_byte_dots
from weftgrad.runtime.device import Device
from weftgrad.tensor import Tensor

Prepared = Weight | Interleaved


def prepared(weight: Weight, dtype: DType, exact: bool, in_place: bool) -> Prepared:
    """Casts a wider matrix down. A narrower one stays, since decoding is memory-bound."""
    device = Device[Device.DEFAULT]
    device.allocator.free_cache()  # The weight before, in the file's layout.
    if isinstance(weight, Quantized):
        is_rounded = len(weight.shape) == 2 and not (exact or in_place)
        if is_rounded and has_byte_dots(device.target):
            return Interleaved.of(weight, device.target)
        return weight
    if weight.ndim > 1 and weight.dtype.itemsize > dtype.itemsize:
        weight = weight.cast(dtype)
    return (weight if in_place else weight.contiguous()).realize()


def values_of(weight: Prepared, dtype: DType) -> Tensor:
    """In the compute dtype. The cast or dequantisation fuses into its consumer."""
    return (weight if isinstance(weight, Tensor) else weight.float()).cast(dtype)


def product(x: Tensor, weight: Prepared) -> Tensor:
    if isinstance(weight, Interleaved):
        return weight.linear(x).cast(x.dtype)
    return x @ values_of(weight, x.dtype).T
