"""The torch tensors of one call: how each must lie in memory, and where a new one comes from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from weftgrad.errors import ShapeError
from weftgrad.frontends.torch.nodes import Node, device_of, fake
from weftgrad.frontends.torch.symbols import Numbers, evaluate, expression
from weftgrad.frontends.torch.tensors import device_name, span
from weftgrad.runtime.device import Device

LEAST_CACHED_BYTES = 1 << 16  # malloc reuses smaller blocks by itself.

address_of = torch.Tensor.data_ptr
_FACTS = (
    attrgetter("shape", "dtype"),
    torch.Tensor.stride,
    torch.Tensor.is_conj,
    torch.Tensor.is_neg,
)


class Layout(NamedTuple):
    """With numbers for its sizes. By the two flags, torch conjugates and negates lazily."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, node: Node, numbers: Numbers) -> Layout:
        if not isinstance(x := fake(node), torch.Tensor):
            return cls((), (), torch.bool if isinstance(x, torch.SymBool) else torch.float64)
        shape, strides = (
            tuple([evaluate(expression(n), numbers) for n in own]) for own in (x.shape, x.stride())
        )
        return cls(shape, strides, x.dtype, x.is_conj(), x.is_neg())

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    def contiguous(self) -> Layout:
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        return self._replace(strides=tuple(strides))

    def allocated(self, device: Any) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def cached(self, _: Any) -> Any:
        """From our caching allocator. It must be dense, and its storage cannot be resized.

        malloc gives a step's gradients back to the system, and their page faults then take a tenth
        of the next step's time.
        """
        buffer = Device["CPU"].allocator.allocate(self.nbytes)
        memory = _bytes_at(buffer.address, (buffer.nbytes,), (1,), owner=buffer)
        return torch.frombuffer(memory, dtype=self.dtype).as_strided_(self.shape, self.strides)

    def array_at(self, address: int) -> Any:
        """Only for NumPy to reason about: the memory may be a GPU's."""
        size = self.dtype.itemsize
        return _bytes_at(address, (*self.shape, size), (*(n * size for n in self.strides), 1))

    def copy_of(self, x: Any, device: Any) -> Any:
        """An axis whose stride is 0 is taken to repeat."""
        own = tuple(slice(None if stride else 1) for stride in self.strides)
        copy = self.allocated(device)
        copy = copy.conj() if self.is_conj else copy
        copy = torch._neg_view(copy) if self.is_neg else copy
        copy[own].copy_(x.detach()[own])
        return copy


def _bytes_at(address: int, shape: Any, strides: Any, owner: object = None) -> Any:
    interface = {"data": (address, False), "typestr": "|u1", "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=owner))


class Expected:
    """The layouts that some inputs were traced with, as lists that a call can compare at once."""

    def __init__(self, inputs: Sequence[Node], numbers: Numbers, device: Any) -> None:
        self._inputs, self._device = inputs, device
        self._layouts = [Layout.of(node, numbers) for node in inputs]
        facts = [((x.shape, x.dtype), x.strides, x.is_conj, x.is_neg) for x in self._layouts]
        self._facts = [[own[i] for own in facts] for i in range(len(_FACTS))]
        self._extents = [span(x.shape, x.strides) * x.dtype.itemsize for x in self._layouts]
        self._scalars = [i for i, node in enumerate(inputs) if device_of(node) != device]
        self._alignment = Device[device_name(device)].target.alignment

    def conformed(self, given: list[Any]) -> list[Any]:
        """The same tensors, or a copy where a hook or a fallback has given another layout."""
        if self._scalars:
            given = given[:]
            for i in self._scalars:
                dtype = self._layouts[i].dtype
                given[i] = torch.as_tensor(given[i], dtype=dtype, device=self._device)
        is_same = [[*map(fact, given)] for fact in _FACTS] == self._facts
        addresses = [*map(address_of, given)]
        if is_same and all(addresses) and math.gcd(self._alignment, *addresses) == self._alignment:
            return given
        return [*map(self._conformed, given, self._layouts, self._inputs)]

    def _conformed(self, x: Any, layout: Layout, node: Node) -> Any:
        if (x.shape, x.dtype) != (layout.shape, layout.dtype):
            raise ShapeError(
                f"torch traced {node} as {layout.dtype} of shape {layout.shape}, "
                f"but it is {x.dtype} of shape {tuple(x.shape)}"
            )
        if not layout.nbytes:
            return x
        if not x.untyped_storage().nbytes():
            raise ShapeError(f"the storage of {node}, of shape {layout.shape}, has been freed")
        axes = zip(layout.shape, layout.strides, x.stride(), strict=True)
        fits = all(n == 1 or wanted == stride for n, wanted, stride in axes)
        fits &= (x.is_conj(), x.is_neg()) == (layout.is_conj, layout.is_neg)
        return (
            x if fits and not address_of(x) % self._alignment else layout.copy_of(x, self._device)
        )

    def refuse_overlap(self, addresses: Sequence[int], written: int) -> None:
        """Of the first so many inputs with any other.

        torch sees to inputs that overlapped when it traced, but has no guard against later ones.
        """
        earlier: list[tuple[int, int]] = []  # The end and the number of those that reach this far.
        for start, i in sorted(zip(addresses, range(len(addresses)), strict=True)):
            earlier = [pair for pair in earlier if pair[0] > start]
            for _, j in earlier:
                arrays = (self._layouts[k].array_at(addresses[k]) for k in (i, j))
                if min(i, j) < written and np.shares_memory(*arrays):
                    raise ShapeError(
                        "a compiled function writes to an input that shares memory with another, "
                        "which it did not when torch traced it. Pass a clone of one of them."
                    )
            earlier.append((start + self._extents[i], i))
