"""RNN, GRU and LSTM, with torch's arguments and weight names. Each direction of a layer is a scan.

The input's part of the gates does not depend on the state, so it is one large product before the
loop, and a step multiplies only the state.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar

from weftgrad.errors import ShapeError
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import check_choice
from weftgrad.transforms.control import scan

State = list[Tensor]  # The hidden state first.


class _Recurrent:
    """The layers, directions and weights. A subclass has the cell, which makes one step."""

    _gates: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
    ) -> None:
        if min(input_size, hidden_size, num_layers) < 1:
            sizes = f"{input_size}, {hidden_size} and {num_layers}"
            raise ShapeError(
                f"input_size, hidden_size and num_layers must be positive, not {sizes}"
            )
        if not 0 <= proj_size < hidden_size:
            raise ShapeError(f"proj_size must be in [0, {hidden_size}), not {proj_size}")
        if not 0 <= dropout <= 1:
            raise ShapeError(f"dropout is a probability, and cannot be {dropout}")
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.bidirectional = num_layers, bidirectional
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout

        rows, width, bound = self._gates * hidden_size, self._widths[0], 1 / math.sqrt(hidden_size)
        for layer in range(num_layers):
            features = width * len(self._suffixes(layer)) if layer else input_size
            shapes = {"weight_ih": [rows, features], "weight_hh": [rows, width]}
            shapes |= {"bias_ih": [rows], "bias_hh": [rows]} if bias else {}
            shapes |= {"weight_hr": [proj_size, hidden_size]} if proj_size else {}
            for suffix in self._suffixes(layer):
                for name, shape in shapes.items():
                    setattr(self, name + suffix, Tensor.uniform(*shape, low=-bound, high=bound))

    @property
    def _widths(self) -> list[int]:
        """Of each part of the state."""
        return [self.hidden_size]

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + bool(self.bidirectional)]

    def _run(self, x: Tensor, given: State | None) -> tuple[Tensor, State]:
        name = type(self).__name__
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            axes = "batch, time" if self.batch_first else "time, batch"
            wanted = f"[{axes}, {self.input_size}] or [time, {self.input_size}]"
            raise ShapeError(f"this {name} takes {wanted}, but the input is {x.shape}")
        is_swapped = self.batch_first and x.ndim == 3
        x = x.transpose(0, 1) if is_swapped else x
        count = self.num_layers * len(self._suffixes(0))
        shapes = [(count, *x.shape[1:-1], width) for width in self._widths]
        if given is not None and (theirs := [part.shape for part in given]) != shapes:
            raise ShapeError(f"for this input the {name}'s state is {shapes}, and not {theirs}")

        lasts: list[State] = []
        for layer in range(self.num_layers):
            x, outputs = x.dropout(self.dropout) if layer else x, []
            for suffix in self._suffixes(layer):
                first = given and [part[len(lasts)] for part in given]
                last, output = self._through_time(x, first, suffix)
                lasts.append(last)
                outputs.append(output)
            x = Tensor.cat(*outputs, dim=-1)
        state = [Tensor.stack(*parts) for parts in zip(*lasts, strict=True)]
        return x.transpose(0, 1) if is_swapped else x, state

    def _through_time(self, x: Tensor, first: State | None, suffix: str) -> tuple[State, Tensor]:
        def weight(name: str) -> Any:
            return getattr(self, name + suffix, None)

        def step(state: State, from_input: Tensor) -> tuple[State, Tensor]:
            h, *rest = self._cell(from_input, state[0].linear(weight("weight_hh").T, late), state)
            h = h @ weight("weight_hr").T if self.proj_size else h
            state = [new.cast(old.dtype) for new, old in zip([h, *rest], state, strict=True)]
            return state, state[0]

        # Where the two parts of the gates are only added, so are their biases, and just once.
        early, late = weight("bias_ih"), weight("bias_hh")
        if self.bias and not isinstance(self, GRU):
            early, late = early + late, None
        projected = x.linear(weight("weight_ih").T, early)
        zeros = [Tensor.zeros(*x.shape[1:-1], n, dtype=projected.dtype) for n in self._widths]
        return scan(step, first or zeros, projected, reverse=suffix.endswith("reverse"))

    def _cell(self, from_input: Tensor, from_state: Tensor, state: State) -> State:
        raise NotImplementedError


class RNN(_Recurrent):
    """An Elman network: `h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        check_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        self.nonlinearity = nonlinearity
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )

    def __call__(self, x: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The last layer's output at each time, and the last state of each layer and direction."""
        output, (h,) = self._run(x, None if hx is None else [hx])
        return output, h

    def _cell(self, from_input: Tensor, from_state: Tensor, state: State) -> State:
        total = from_input + from_state
        return [total.relu() if self.nonlinearity == "relu" else total.tanh()]


class GRU(_Recurrent):
    """Gated recurrent units. The weights stack the reset, update and new gates."""

    _gates = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional
        )

    def __call__(self, x: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The last layer's output at each time, and the last state of each layer and direction."""
        output, (h,) = self._run(x, None if hx is None else [hx])
        return output, h

    def _cell(self, from_input: Tensor, from_state: Tensor, state: State) -> State:
        x, h = from_input.chunk(3, -1), from_state.chunk(3, -1)
        reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
        new = (x[2] + reset * h[2]).tanh()
        return [new + update * (state[0] - new)]


class LSTM(_Recurrent):
    """Long short-term memory. The weights stack the input, forget, cell and output gates."""

    _gates = 4

    @property
    def _widths(self) -> list[int]:
        return [self.proj_size or self.hidden_size, self.hidden_size]

    def __call__(
        self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The last layer's output at each time, and the last (h, c) of each layer and direction."""
        if not (hx is None or isinstance(hx, tuple | list)):
            raise ShapeError("an LSTM's state is a pair of tensors, (h, c)")
        output, (h, c) = self._run(x, None if hx is None else list(hx))
        return output, (h, c)

    def _cell(self, from_input: Tensor, from_state: Tensor, state: State) -> State:
        admit, keep, new, emit = (from_input + from_state).chunk(4, -1)
        c = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return [emit.sigmoid() * c.tanh(), c]
