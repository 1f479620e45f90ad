"""PyTorch's tensors as weftgrad's. Each is a storage, seen through an offset and strides."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from weftgrad.formats.input import InputFile
from weftgrad.formats.pickles import Refusal
from weftgrad.ir.dtype import OF_TENSORS, DType
from weftgrad.tensor import Tensor
from weftgrad.tensor.host import BY_ARRAY_NAME

# The older dtypes each have a class of storage, such as torch.HalfStorage.
_CLASSES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_LACKING = {
    "complex32": "complex32",
    "quantised": "_utils._rebuild_qtensor QInt8Storage QUInt8Storage QInt32Storage qint8 quint8",
    "sparse": "_utils._rebuild_sparse_tensor",
    "nested": "_utils._rebuild_nested_tensor",
    "meta": "_utils._rebuild_meta_tensor_no_storage",
    "float8_e8m0fnu": "float8_e8m0fnu",
    "float4_e2m1fn_x2": "float4_e2m1fn_x2",
    "bit-packed": "bits8 bits16 bits1x8 bits2x4 bits4x2",
}


@dataclass(eq=False)
class TorchStorage:
    """Bytes in a file. Tensors that share them are views of one, and see each other's writes."""

    file: InputFile
    offset: int
    nbytes: int
    dtype: DType
    _wholes: dict[DType, Tensor] = field(default_factory=dict)

    def tensor(
        self, dtype: DType, start: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Tensor:
        numbers = start, *shape, *strides
        if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in numbers):
            raise self.file.fault("it is inconsistent: a tensor has no valid shape and strides")
        self.file.check_shape(dtype, shape)
        if 0 in shape:
            return self.file.tensor(0, dtype, shape)
        count = self.nbytes // dtype.itemsize
        if (stop := start + _span(shape, strides)) > count:
            sizes = f"a tensor of shape {tuple(shape)} needs {stop:,} elements"
            raise self.file.fault(f"it is inconsistent: {sizes}, but its storage has {count:,}")
        is_whole = math.prod(shape) == count and _is_row_major(shape, strides)
        if (whole := self._wholes.get(dtype)) is None:
            whole = self.file.tensor(self.offset, dtype, shape if is_whole else [count])
            self._wholes[dtype] = whole
        if is_whole:
            return whole if whole.shape == tuple(shape) else whole.reshape(shape)
        return _strided(whole.reshape(-1).shrink([(start, stop)]), shape, strides)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _is_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


def _strided(flat: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """An axis is a row of windows, one stride apart, each as wide as the axes within it span.

    That holds in any order. With the longest stride first, windows overlap only where the tensor
    does repeat elements, so any other can be written through.
    """
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    order = sorted(moving, key=lambda axis: -strides[axis])
    view = flat
    for i, axis in enumerate(order):
        inner = order[i + 1 :]
        width = _span([shape[a] for a in inner], [strides[a] for a in inner])
        view = view.unfold(-1, width, strides[axis])
    view = view.reshape([shape[axis] for axis in order]).permute([order.index(a) for a in moving])
    return view.reshape([n if axis in moving else 1 for axis, n in enumerate(shape)]).expand(shape)


# ---- The constructors that a pickle may name. Hooks, attributes and requires_grad are dropped ----


def _tensor_v3(
    storage: TorchStorage,
    start: int,
    shape: Sequence[int],
    strides: Sequence[int],
    requires_grad: bool = False,
    hooks: Any = None,
    dtype: DType | None = None,
    flags: dict[str, bool] | None = None,
) -> Tensor:
    tensor = TorchStorage.tensor(storage, dtype or storage.dtype, start, shape, strides)
    flags = flags or {}  # torch too conjugates and negates lazily.
    tensor = tensor.conj() if flags.get("conj") else tensor
    return -tensor if flags.get("neg") else tensor


def _tensor_v2(storage: TorchStorage, *arguments: Any) -> Tensor:
    """The same arguments but for the dtype, which is the storage's."""
    arguments = (*arguments[:5], None, *arguments[5:])
    return _tensor_v3(storage, *arguments)


def _parameter(data: Any = None, *_: Any, state: Sequence[Any] = ()) -> Tensor:
    """In old files, the tensor came first in the state."""
    if not isinstance(tensor := state[0] if state else data, Tensor):
        raise ValueError("a parameter holds no tensor")
    return tensor


def _with_attributes(rebuild: Callable[..., Any], _: Any, arguments: Any, attributes: Any) -> Any:
    return rebuild(*arguments)


def _device(kind: str, index: int | None = None) -> str:
    return kind if index is None else kind + f":{index:d}"


def _text(text: Any) -> str:
    if not isinstance(text, str):
        raise ValueError("a version or a layout is not a string")
    return text


NAMES: dict[str, Any] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch.Tensor": None,  # It is only ever an argument to that.
    "torch.Size": tuple,
    "torch.device": _device,
    "torch.torch_version.TorchVersion": _text,
    "torch.serialization._get_layout": _text,
    # All that we need of a class of storage or tensor is its dtype.
    "torch.storage.UntypedStorage": OF_TENSORS["uint8"],
    **{f"torch.{name}": dtype for name, dtype in BY_ARRAY_NAME.items()},
    **{
        f"{module}.{prefix}{kind}": OF_TENSORS[name]
        for prefix, name in _CLASSES.items()
        for module in ("torch", "torch.cuda")
        for kind in ("Storage", "Tensor")
    },
    **{
        f"torch.{name}": Refusal(f"it holds {kind} tensors, which weftgrad lacks")
        for kind, names in _LACKING.items()
        for name in names.split()
    },
}
