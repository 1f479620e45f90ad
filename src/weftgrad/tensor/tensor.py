"""The Tensor class: TensorBase, which holds the state, and a mixin for each family of methods.

A mixin inherits nothing and imports no other mixin. Its methods are annotated `self: Tensor`, so
they may call any other. No two define the same name, so their order here only orders the reference.
"""

from __future__ import annotations

from typing import Any, NoReturn

from weftgrad.errors import DTypeError
from weftgrad.ir.graph.primitives import Detach
from weftgrad.lazy.storage import ViewCell
from weftgrad.support.settings import TRAINING, Context
from weftgrad.tensor import modes
from weftgrad.tensor.base import TensorBase
from weftgrad.tensor.ops.attention import AttentionMixin
from weftgrad.tensor.ops.casts import CastMixin
from weftgrad.tensor.ops.comparisons import ComparisonMixin
from weftgrad.tensor.ops.complex import ComplexMixin
from weftgrad.tensor.ops.construction import ConstructionMixin
from weftgrad.tensor.ops.convolution import ConvolutionMixin
from weftgrad.tensor.ops.creation import CreationMixin
from weftgrad.tensor.ops.ctc import CtcMixin
from weftgrad.tensor.ops.custom_kernels import CustomKernelMixin
from weftgrad.tensor.ops.devices import DeviceMixin
from weftgrad.tensor.ops.distributions import DistributionMixin
from weftgrad.tensor.ops.elementwise import ElementwiseMixin
from weftgrad.tensor.ops.functions import FunctionMixin
from weftgrad.tensor.ops.gradients import GradientMixin
from weftgrad.tensor.ops.grouped import GroupedMixin
from weftgrad.tensor.ops.indexing import IndexingMixin
from weftgrad.tensor.ops.layers import LayerMixin
from weftgrad.tensor.ops.linalg import LinalgMixin
from weftgrad.tensor.ops.losses import LossMixin
from weftgrad.tensor.ops.movement import MovementMixin
from weftgrad.tensor.ops.pooling import PoolingMixin
from weftgrad.tensor.ops.products import ProductMixin
from weftgrad.tensor.ops.reading import ReadingMixin
from weftgrad.tensor.ops.reductions import ReductionMixin
from weftgrad.tensor.ops.resampling import ResamplingMixin
from weftgrad.tensor.ops.sampling import SamplingMixin
from weftgrad.tensor.ops.scans import ScanMixin
from weftgrad.tensor.ops.scattering import ScatterMixin
from weftgrad.tensor.ops.sharing import SharingMixin
from weftgrad.tensor.ops.statistics import StatisticsMixin
from weftgrad.tensor.ops.views import ViewMixin
from weftgrad.tensor.ops.writing import WritingMixin


class _TensorType(type):
    """Properties of the class itself, so that assigning to one is never a silent no-op."""

    @property
    def training(cls) -> bool:
        return bool(TRAINING)

    @training.setter
    def training(cls, on: bool) -> None:
        TRAINING.value = on

    def _refuse_no_grad(cls, *_: object) -> NoReturn:
        raise AttributeError(
            "there is no Tensor.no_grad: use `with weftgrad.no_grad():` or `@weftgrad.no_grad()`"
        )

    no_grad = property(_refuse_no_grad, _refuse_no_grad)


class _DataProperty(property):
    def __call__(self, tensor: Tensor) -> Any:
        """For `Tensor.data(x)`, as a method may be called."""
        return tensor.data()


class Tensor(
    TensorBase,
    ConstructionMixin,
    ReadingMixin,
    WritingMixin,
    DeviceMixin,
    CastMixin,
    ViewMixin,
    MovementMixin,
    ElementwiseMixin,
    ComparisonMixin,
    FunctionMixin,
    ComplexMixin,
    CreationMixin,
    DistributionMixin,
    ReductionMixin,
    ScanMixin,
    StatisticsMixin,
    ScatterMixin,
    IndexingMixin,
    SamplingMixin,
    ProductMixin,
    GroupedMixin,
    ConvolutionMixin,
    PoolingMixin,
    ResamplingMixin,
    LinalgMixin,
    LossMixin,
    CtcMixin,
    LayerMixin,
    AttentionMixin,
    SharingMixin,
    CustomKernelMixin,
    GradientMixin,
    metaclass=_TensorType,
):
    """A lazy array. Operations only record what to do, until `realize` or a read needs values."""

    @staticmethod
    def train(mode: bool = True) -> Context:
        """The same as `Context(TRAINING=1)`."""
        return Context(TRAINING=mode)

    def _get_data(self) -> Any:
        """As in torch, the tensor detached. As in tinygrad, `data()` gives a memoryview."""
        data = _Data.__new__(_Data)._attach(self.detach()._cell)
        data._weak = self._weak
        return data

    def _set_data(self, new: Tensor) -> None:
        """Like `replace` under `no_grad`. So a `data` that was kept can be put back later."""
        if not isinstance(new, Tensor):
            raise TypeError(f"a tensor's data must be a Tensor, not {type(new).__name__}")
        if self.requires_grad and not new.dtype.is_inexact:
            raise DTypeError(f"this tensor requires a gradient, and cannot become {new.dtype}")
        cell = new._cell
        while isinstance(cell, ViewCell) and type(cell.op) is Detach and cell is not self._cell:
            cell = cell.parent
        if cell is self._cell:  # `w.data -= step` has written through the view already.
            return
        with modes.no_grad():
            self.replace(new.clone())
        grad = self._cell.grad
        if grad is not None and (grad.dtype, grad.device) != (self._value.dtype, self.device):
            self.grad = grad.cast(self._value.dtype).to(self.device)

    data = _DataProperty(_get_data, _set_data)


class _Data(Tensor):
    """What `x.data` gives: a detached view, which is also callable, for tinygrad's `x.data()`."""

    def __call__(self) -> memoryview:
        return self.numpy().data

    def __getattr__(self, name: str) -> Any:
        hint = ": write with `x.data.assign(value)`, `+=` and the like" * name.endswith("_")
        raise AttributeError(f"a tensor has no attribute {name!r}{hint}")
