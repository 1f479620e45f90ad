"""The table of lowerings, and what they share.

    @lowers("addcmul")
    def addcmul(out, x, a, b, value): ...

A lowering takes the Type of the result, or a list of them, and then the arguments of the operator's
schema, with Tensors for tensors. That Type is from torch, so it settles promotion and shapes,
and the result is cast and reshaped to it afterwards. A Scalar may be a number, a symbolic size or a
Tensor with no axes. A lowering that raises leaves its node to torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from weftgrad.errors import WeftgradError
from weftgrad.ir.dtype import DType, bool_, widened
from weftgrad.ir.index import Shape
from weftgrad.lazy.autograd.backward import pull_back
from weftgrad.lazy.record import Record, full, scalar
from weftgrad.tensor import Tensor

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)
LOWERINGS: dict[str, Lowering] = {}  # By an ATen operator's name, or that of one overload.


class UnsupportedError(WeftgradError):
    """Arguments for which torch must run the operator. The message goes into the warning."""


class Type(NamedTuple):
    dtype: DType
    shape: Shape


def lowers(*names: str) -> Callable[[F], F]:
    def register(lowering: F) -> F:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def tensor(record: Record) -> Tensor:
    return Tensor._of(record, None)


def zeros(out: Type) -> Tensor:
    return tensor(full(out.shape, 0, out.dtype))


def to(dtype: DType, x: Any) -> Tensor:
    """A tensor or a Scalar, as a tensor of this dtype."""
    if isinstance(x, Tensor):
        drops_imag = x.dtype.is_complex and not (dtype.is_complex or dtype is bool_)
        return x if x.dtype is dtype else (x.real if drops_imag else x).cast(dtype)
    return tensor(scalar(x, dtype))


def wide(x: Tensor) -> Tensor:
    """In the dtype that torch computes in: float32, for a narrower float."""
    return to(widened(x.dtype), x)


def scaled(x: Tensor, by: Any) -> Tensor:
    return x if not isinstance(by, Tensor) and by == 1 else x * to(x.dtype, by)


def vjp(function: Callable[..., Tensor], inputs: Sequence[Tensor], g: Tensor) -> list[Any]:
    """The gradients of `function(*inputs)`, by our own rules, given `g` for that of its result."""
    variables = [tensor(x._value.new_variable()) for x in inputs]
    y = function(*variables)._value
    seed = g._value.cast(y.dtype).expand(y.shape)
    return [x and tensor(x) for x in pull_back([(y, seed)], [x._value for x in variables])]
