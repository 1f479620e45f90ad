"""OnnxRunner: takes a model file, checks each call's inputs, and gives the model's outputs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from weftgrad.errors import DTypeError, ShapeError, WeftgradError
from weftgrad.formats.input import InputFile, Source
from weftgrad.frontends.onnx.graph import OnnxGraph, ValueSpec
from weftgrad.frontends.onnx.loading import load
from weftgrad.frontends.onnx.replay import Replayer
from weftgrad.frontends.onnx.values import Value, describe
from weftgrad.frontends.onnx.weights import Weights
from weftgrad.ir.dtype import DType
from weftgrad.runtime.cache import Recent
from weftgrad.runtime.device import LOCK, Device
from weftgrad.tensor import Tensor
from weftgrad.tensor.promotion import concrete

MOST_CHOICES = 16  # Of outputs, whose compiled functions are kept.


@runtime_checkable
class ModelProto(Protocol):
    """`onnx.ModelProto`, without the slow import."""

    def SerializeToString(self) -> bytes: ...  # noqa: N802


class OnnxRunner:
    """An ONNX model as a function from named inputs to named outputs.

    It is compiled once, for all sizes of its dynamic dimensions and of what depends on its data.
    """

    def __init__(self, model_path: Source | bytes | ModelProto, *, mmap: bool = False) -> None:
        """Takes a path, a file's bytes, also as a vector of uint8, or an `onnx.ModelProto`.

        `mmap` is as in `safe_load`.
        """
        with _opened(model_path, mmap) as file:
            path = model_path if isinstance(model_path, str | os.PathLike) else None
            self._weights = Weights(file, path)
            graph, self.metadata = load(file, self._weights)
        self._graph = graph
        self._inputs = {name: graph.specs[name] for name in graph.inputs}
        # An input that has an initializer may be given, and need not be.
        self.graph_inputs = {k: v for k, v in self._inputs.items() if k not in graph.constants}
        self.graph_outputs = tuple(graph.outputs)
        self.output_specs = {name: graph.specs[name] for name in graph.outputs}
        self._reset_compiled()

    def _reset_compiled(self) -> None:
        self._replayer = Replayer(self._graph, self._weights.name, self._weights.device)
        self._choices: Recent[tuple[str, ...], tuple[OnnxGraph, Replayer]] = Recent(MOST_CHOICES)

    def _external_files(self) -> list[str]:
        return [str(path) for path in self._weights.external]

    def to(self, device: str | None) -> Self:
        """Moves the weights. Inputs are then copied to that device, and outputs lie on it."""
        with LOCK:
            self._weights.to(Device.canonicalize(device))
            self._reset_compiled()
        return self

    def __call__(
        self, inputs: Mapping[str, Any], debug: int = 0, *, outputs: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Takes tensors or arrays, and gives computed tensors. `debug` prints each node.

        With `outputs`, it computes only the values of those names, which may be intermediate ones.
        Inputs that they do not depend on may be left out.
        """
        graph, replayer = (self._graph, self._replayer) if outputs is None else self._part(outputs)
        values = self._checked(inputs, graph.inputs)
        try:
            return replayer(values, debug)
        except ShapeError as error:
            if clash := self._conflicting_dimension(values):
                raise ShapeError(f"{clash}, so: {error}") from None
            raise

    def _part(self, outputs: Sequence[str]) -> tuple[OnnxGraph, Replayer]:
        if isinstance(outputs, str):
            raise DTypeError(f"outputs are a list of names: pass [{outputs!r}]")
        if known := self._choices.get(names := tuple(outputs)):
            return known
        whole = self._graph
        values = {*whole.inputs, *whole.constants, *(x for n in whole.nodes for x in n.outputs)}
        unknown = [repr(name) for name in names if not name or name not in values]
        if unknown or not names:
            problem = f"no value is named {', '.join(unknown)}" if names else "outputs is empty"
            raise ShapeError(f"{problem}: {self._weights.name} gives {', '.join(whole.outputs)}")
        part = whole.giving(list(dict.fromkeys(names)))
        replayer = Replayer(part, self._weights.name, self._weights.device)
        return self._choices.put(names, (part, replayer))

    def _conflicting_dimension(self, values: Mapping[str, Value]) -> str | None:
        """Only a hint: many models give one name to dimensions that may differ."""
        seen: dict[str, tuple[int, str]] = {}
        for name, value in values.items():
            sizes = value.shape if isinstance(value, Tensor) else ()
            for label, size in zip(self._inputs[name].shape or (), sizes, strict=False):
                if isinstance(label, str) and seen.setdefault(label, (size, name))[0] != size:
                    return "{} is {} in {!r} but {} in {!r}".format(label, *seen[label], size, name)
        return None

    def _checked(self, inputs: Mapping[str, Any], used: Sequence[str]) -> dict[str, Value]:
        if not isinstance(inputs, Mapping):
            raise DTypeError(
                f"inputs are a dict by name, not {type(inputs).__name__}: {self._signature}"
            )
        required = [x for x in used if x in self.graph_inputs and not self._inputs[x].is_optional]
        problems = [f"no input is named {name!r}" for name in inputs if name not in self._inputs]
        if missing := [repr(name) for name in required if inputs.get(name) is None]:
            problems.append(f"{', '.join(missing)} {'are' if missing[1:] else 'is'} missing")
        if problems:
            raise ShapeError(f"{', and '.join(problems)}: {self._signature}")
        values: dict[str, Value] = {}
        for name in used:
            spec = self._inputs[name]
            if (given := inputs.get(name)) is None:
                values |= {name: None} if name in self.graph_inputs else {}
            elif not spec.is_sequence:
                values[name] = self._tensor(name, given, spec)
            elif isinstance(given, list | tuple):
                values[name] = [self._tensor(name, item, spec) for item in given]
            else:
                raise DTypeError(f"the input {name!r} is a {spec}: pass a list")
        return values

    @property
    def _signature(self) -> str:
        listed = ", ".join(f"{name}: {spec}" for name, spec in self.graph_inputs.items())
        return f"{self._weights.name} takes {listed or 'no inputs'}"

    def _tensor(self, name: str, given: Any, spec: ValueSpec) -> Tensor:
        device = self._weights.device
        if narrow := spec.sub_byte:  # A wider dtype could hold values that this type does not.
            if str(getattr(given, "dtype", None)) != narrow.numpy_name:
                raise DTypeError(f"the input {name!r} must be {spec}: pass an array of ml_dtypes")
            given = np.asarray(given).astype(narrow.carrier.name)
        if isinstance(given, Tensor):
            tensor = given if given.device == device else given.to(device)
        else:
            try:
                tensor = Tensor(given, device, _dtype_for_numbers(given, spec))
            except WeftgradError as error:
                raise type(error)(f"the input {name!r}: {error}") from None
        dtype = concrete(tensor.dtype)
        if spec.dtype and dtype is not spec.dtype and not _widens(dtype, spec.dtype):
            raise DTypeError(f"the input {name!r} must be {spec}, not {dtype.name}: cast it")
        if tensor.dtype is not (wanted := spec.dtype or dtype):
            tensor = tensor.cast(wanted)
        fits = spec.shape is None or (
            len(spec.shape) == tensor.ndim
            and all(
                not isinstance(n, int) or n == m
                for n, m in zip(spec.shape, tensor.shape, strict=True)
            )
        )
        if not fits:
            raise ShapeError(f"the input {name!r} must be {spec}, not {describe(tensor)}")
        return tensor


@contextmanager
def _opened(model: Source | bytes | ModelProto, mmap: bool) -> Iterator[InputFile]:
    data = model.SerializeToString() if isinstance(model, ModelProto) else model
    if isinstance(data, str | os.PathLike | Tensor):
        with InputFile.open(data, mmap) as file:
            yield file
    elif isinstance(data, bytes | bytearray | memoryview):
        # Read-only, so that weights are copied out of it. Released, so that it can be freed.
        view = memoryview(data).toreadonly().cast("B")
        with view, InputFile.open(view, name="the model's bytes") as file:
            yield file
    else:
        raise DTypeError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")


def _dtype_for_numbers(given: Any, spec: ValueSpec) -> DType | None:
    """Python's numbers have no width, so they take the one that a float input declares."""
    has_dtype = isinstance(given, np.ndarray | np.generic)
    return spec.dtype if not has_dtype and spec.dtype and spec.dtype.is_float else None


def _widens(narrow: DType, wide: DType) -> bool:
    """Integers are int32 here by default, and int64 in most models."""
    return narrow.is_int and wide.is_int and wide.min <= narrow.min and narrow.max <= wide.max
