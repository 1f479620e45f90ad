"""`grad`, `value_and_grad` and `jvp`: derivatives of functions, rather than of tensors.

Arguments and results may be tensors within tuples, lists, dicts and dataclasses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from weftgrad.errors import DTypeError, GradientError, ShapeError, TransformError
from weftgrad.lazy.autograd.backward import Backward, pull_back
from weftgrad.lazy.record import full
from weftgrad.lazy.tracing import Scope
from weftgrad.runtime.device import LOCK
from weftgrad.support.settings import Context
from weftgrad.tensor import Tensor
from weftgrad.tensor.ops.gradients import gradients_for
from weftgrad.transforms.trees import leaves_of, map_results, with_leaves
from weftgrad.transforms.wrapping import Transformed

Function = Callable[..., Any]


def _variable(item: Any) -> Tensor | None:
    """A new variable with this value, so that the same tensor in a closure counts as a constant."""
    if item is None:
        return None
    if not (isinstance(item, float) or (isinstance(item, Tensor) and item.dtype.is_inexact)):
        kind = item.dtype if isinstance(item, Tensor) else type(item).__name__
        raise DTypeError(f"a derivative is taken for float tensors, not for {kind}")
    tensor = item if isinstance(item, Tensor) else Tensor(item)
    return tensor.cast(tensor.dtype).requires_grad_()


def _call(function: Function, args: Sequence[Any], variables: Sequence[Tensor]) -> Any:
    with Context(NO_GRAD=0), Scope():
        result = function(*args)
    for variable in variables:
        variable.requires_grad = None
        if variable._cell.storage.earlier:
            raise TransformError(
                "a function cannot write to the argument that it is differentiated for: "
                "write x = x + 1 for x += 1, or clone it first"
            )
    return result


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Makes a function that gives a scalar function's value and its gradient. It sets no `grad`.

    The gradient is for the argument at `argnums`, or a tuple if that names several. With `has_aux`
    the function gives a pair, whose first item is the scalar.
    """
    return Transformed(_value_and_grad, function, argnums, has_aux)


def _value_and_grad(
    function: Function, argnums: int | Sequence[int], has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= i < len(args) for i in positions):
        raise TypeError(f"argnums is {argnums}, but there are {len(args)} positional arguments")
    chosen = {i % len(args): map_results(_variable, args[i]) for i in positions}
    trees = tuple(chosen[i % len(args)] for i in positions)
    variables = leaves_of(trees)
    given = [chosen.get(i, arg) for i, arg in enumerate(args)]
    result = _call(functools.partial(function, **kwargs), given, variables)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise GradientError(f"with has_aux the function must give a pair, not {result!r:.60}")
    value = result[0] if has_aux else result
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise GradientError(f"grad needs a function that gives a scalar, not {value!r:.80}")
    gradients = with_leaves(trees, value.gradient(*variables))
    return result, gradients[0] if isinstance(argnums, int) else gradients


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Like `value_and_grad`, but gives only the gradient, or with `has_aux` (gradient, aux)."""
    return Transformed(_grad, function, argnums, has_aux)


def _grad(
    function: Function, argnums: int | Sequence[int], has_aux: bool, /, *args: Any, **kwargs: Any
) -> Any:
    result, gradient = _value_and_grad(function, argnums, has_aux, *args, **kwargs)
    return (gradient, result[1]) if has_aux else gradient


def jvp(function: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """function(*primals), and its derivative in the direction of `tangents`.

    The backward pass is linear in the gradients that it starts from, so its own backward pass is
    the forward derivative. The first one is never computed, and no second set of rules is needed.
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp takes the arguments and their tangents as tuples: jvp(f, (x,), (v,))")
    args = map_results(_variable, tuple(primals))
    variables = leaves_of(args)
    directions = [t if isinstance(t, Tensor) else Tensor(t) for t in leaves_of(tangents)]
    if (shapes := [x.shape for x in variables]) != (given := [t.shape for t in directions]):
        raise ShapeError(f"tangents of shapes {given} do not fit primals of shapes {shapes}")
    result = _call(function, args, variables)

    outputs = leaves_of(result)
    if not all(isinstance(y, Tensor) for y in outputs):
        raise GradientError(f"jvp needs a function that gives tensors, not {result!r:.80}")
    starts = [full(y._shape, 0, y._value.dtype) for y in outputs]
    with LOCK, Context(NO_GRAD=0):
        seeds = [(y._value, u) for y, u in zip(outputs, starts, strict=True) if u.dtype.is_inexact]
        pulled = [g._value for g in gradients_for(Backward(*seeds), variables)]
        along = [
            (g, t._value.cast(g.dtype).fitted(g.shape))
            for g, t in zip(pulled, directions, strict=True)
        ]
        pushed = pull_back(along, starts)
    changes = [y._result(d or u) for y, d, u in zip(outputs, pushed, starts, strict=True)]
    return result, with_leaves(result, changes)
