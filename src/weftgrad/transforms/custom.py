"""Functions whose backward pass is not the one that their operations would give.

Each is a custom VJP. The results take their values from what the function recorded, and send their
gradients through a pullback to what the function read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from weftgrad.errors import GradientError, ShapeError
from weftgrad.ir import watching
from weftgrad.ir.graph.views import After
from weftgrad.ir.node import postorder
from weftgrad.lazy.autograd.backward import pull_back
from weftgrad.lazy.autograd.rules import Gradients
from weftgrad.lazy.control.body import Control
from weftgrad.lazy.record import CustomVJP, Example, Pullback, Record, apply, full, with_custom_vjp
from weftgrad.lazy.tracing import Scope
from weftgrad.tensor.ops.custom_kernels import FunctionCall, gradients_given
from weftgrad.tensor.tensor import Tensor
from weftgrad.transforms.trees import leaves_of, map_results
from weftgrad.transforms.wrapping import Transformed

Function = Callable[..., Any]


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def _region(values: Sequence[Record], scope: Scope) -> tuple[list[Record], list[Record]]:
    """The records that a call made on the way to `values`, inputs first, and those that it read."""

    def is_outside(record: Record) -> bool:
        cell = record.cell()
        if cell is not None and (cell.serial < scope.start or cell.requires_grad):
            return True
        is_data = isinstance(record.op, Example) or (record.buffer and not record.inputs)
        # An older view's start, say, is a constant that no tensor holds.
        return bool(is_data or (record.serial < scope.start and (record.inputs or cell)))

    order = postorder(values, lambda record: () if is_outside(record) else record.inputs)
    return [r for r in order if not is_outside(r)], [r for r in order if is_outside(r)]


def _returned(result: Any, inputs: Sequence[Record], pullback: Pullback) -> Any:
    """`result`, with the gradients of its tensors going to `pullback`."""
    values = iter(with_custom_vjp([x._value for x in _tensors_in(result)], inputs, pullback))

    def redirect(leaf: Any) -> Any:
        return leaf._result(next(values)) if isinstance(leaf, Tensor) else leaf

    return map_results(redirect, result)


def checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Makes a function whose intermediate values are computed again for the backward pass.

    That trades time for memory. Python runs only once, so the random numbers are the same and
    writes happen once. Given arguments as well, it calls the new function on them.
    """

    checkpointed = Transformed(_checkpointed, function)
    return checkpointed(*args, **kwargs) if args or kwargs else checkpointed


def _checkpointed(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    with Scope() as scope:
        result = function(*args, **kwargs)
    values = [tensor._value for tensor in _tensors_in(result)]
    inside, read = _region(values, scope)
    # Noted now, since computing a record may clear its inputs.
    steps = [(record, record.op, record.inputs) for record in inside]

    def pullback(gradients: Gradients) -> Gradients:
        trigger = next(g for g in gradients if g is not None)
        recomputed = {x: apply(After, [x, trigger]) for x in read}
        for record, op, inputs in steps:
            new = tuple(recomputed[x] for x in inputs)
            with watching.watcher.in_place_of(record):
                if isinstance(record, CustomVJP):
                    recomputed[record] = CustomVJP(op, new, record.pullback)
                elif isinstance(record, Control):
                    recomputed[record] = record.with_inputs(new)
                else:
                    recomputed[record] = Record(op, new)
        seeds = zip((recomputed[value] for value in values), gradients, strict=True)
        return pull_back(seeds, [recomputed[x] for x in read])

    return _returned(result, read, pullback)


def custom_gradient(function: Function) -> Function:
    """Makes a function from one that gives its result and also its own backward function.

    `backward` takes the gradient of each tensor in the result, and gives one for each positional
    argument: a tensor, the same structure of tensors, or None. It may leave out the arguments that
    hold no tensor. Tensors that reach the function in another way get their ordinary gradients.
    """

    return Transformed(_customized, function)


def _customized(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    # Copies tell an argument from the same tensor in a closure, and are safe from later writes.
    args = map_results(lambda x: x.clone() if isinstance(x, Tensor) else x, args)
    arguments = [tensor._value for tensor in _tensors_in(args)]
    with Scope() as scope:
        pair = function(*args, **kwargs)
    if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
        raise GradientError(f"expected (result, backward function), not {pair!r:.80}")
    result, backward = pair
    outputs = [(tensor._value, tensor._cell.device) for tensor in _tensors_in(result)]
    values = [value for value, _ in outputs]
    others = [record for record in _region(values, scope)[1] if record not in arguments]

    def pullback(gradients: Gradients) -> Gradients:
        upstream = [
            Tensor._of(g or full(value.shape, 0, value.dtype), device)
            for g, (value, device) in zip(gradients, outputs, strict=True)
        ]
        ordinary = pull_back(zip(values, gradients, strict=True), others, stop=arguments)
        return *_checked(backward(*upstream), args), *ordinary

    return _returned(result, [*arguments, *others], pullback)


def _checked(given: Any, args: Sequence[Any]) -> Gradients:
    """What a user's backward function gave, as one gradient for each tensor in `args`."""
    holders = [arg for arg in args if _tensors_in(arg)]
    entries = given if isinstance(given, tuple | list) else [given]
    if len(holders) == 1 and len(entries) not in (1, len(args)):
        entries = [given]  # The only argument is itself a tuple or a list.
    if len(entries) not in (len(args), len(holders)):
        raise GradientError(f"a backward function gave {len(entries)} gradients, not {len(args)}")
    gradients: list[Record | None] = []
    for entry, arg in zip(entries, args if len(entries) == len(args) else holders, strict=True):
        tensors = _tensors_in(arg)
        if entry is None or not tensors:
            gradients += [None] * len(tensors)
            continue
        parts = _tensors_in(entry)
        if (got := [g.shape for g in parts]) != (wanted := [x.shape for x in tensors]):
            raise ShapeError(f"a backward function gave gradients of shapes {got}, not {wanted}")
        gradients += [
            g._value.cast(x._value.dtype).fitted(x._shape)
            for g, x in zip(parts, tensors, strict=True)
        ]
    return gradients


def function(
    body: Function | None = None,
    *,
    precompile: bool = False,
    precompile_backward: bool = False,
    allow_implicit: bool = False,
    grad_fxn: Function | None = None,
) -> Any:
    """tinygrad's decorator. `grad_fxn(gradient, call)` gives a gradient for each of `call.inputs`.

    The other options change nothing: equal layers always share kernels, and closures always work.
    """

    def decorate(body: Function) -> Function:
        if grad_fxn is None:
            return body

        @functools.wraps(body, updated=())
        def with_backward(*args: Any, **kwargs: Any) -> tuple[Any, Function]:
            call = FunctionCall(tuple(_tensors_in(args)), body(*args, **kwargs))

            def backward(*upstream: Tensor) -> Any:
                given = gradients_given(grad_fxn(*upstream, call), len(call.inputs))
                filled = (
                    x.zeros_like() if g is None else g
                    for g, x in zip(given, call.inputs, strict=True)
                )
                return map_results(lambda x: next(filled) if isinstance(x, Tensor) else None, args)

            return call.output, backward

        return custom_gradient(with_backward)

    return decorate if body is None else decorate(body)
