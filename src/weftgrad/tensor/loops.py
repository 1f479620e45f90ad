"""Compiled loops for Tensor's own methods. `transforms/control.py` has the checked, public ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from weftgrad.ir.dtype import bool_, int32
from weftgrad.ir.index import Size
from weftgrad.lazy.control.operations import Loop
from weftgrad.lazy.record import scalar

if TYPE_CHECKING:
    from weftgrad.tensor.tensor import Tensor

Step = Callable[..., Sequence["Tensor"]]


def scanned(
    items: Sequence[Tensor], step: Step, *carries: Tensor, reverse: bool = False
) -> list[Tensor]:
    """Runs `step(*slices, *carries)` along the first axis of `items`.

    That gives the next carries, and any more tensors. The results are the last carries, and each
    of those tensors stacked along a new first axis.
    """
    wrap, count = carries[0]._result, items[0]._shape[0]
    if count == 1:
        results = step(*(x[0] for x in items), *carries)
        return [*results[: len(carries)], *(x.unsqueeze(0) for x in results[len(carries) :])]
    with Loop(count, reverse) as loop:
        parameters = [loop.carry(x._value) for x in carries]
        results = step(*(wrap(loop.item(x._value)) for x in items), *map(wrap, parameters))
        for parameter, new in zip(parameters, results, strict=False):
            loop.update(parameter, new._value.fitted(parameter.shape))
    lasts, stacks = loop.finish([x._value for x in results[len(carries) :]])
    return [wrap(x, *items) for x in lasts + stacks]


def repeat(count: Size, step: Step, *carries: Tensor, reverse: bool = False) -> list[Tensor]:
    """The same, over the numbers from 0 to count - 1."""
    return scanned([carries[0].arange(count, dtype=int32)], step, *carries, reverse=reverse)


def repeat_while(goes_on: Callable[..., Tensor], step: Step, *carries: Tensor) -> list[Tensor]:
    """Runs `step(*carries)` once, and again for as long as `goes_on(*carries)`."""
    wrap = carries[0]._result
    with Loop(None) as loop:
        parameters = [loop.carry(x) for x in (scalar(True, bool_), *(x._value for x in carries))]
        results = step(*map(wrap, parameters[1:]))
        for parameter, new in zip(parameters, [goes_on(*results), *results], strict=True):
            loop.update(parameter, new._value.fitted(parameter.shape))
    return [*map(wrap, loop.finish()[0][1:])]
