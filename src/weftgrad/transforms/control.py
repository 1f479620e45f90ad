"""`scan`, `while_loop` and `cond`: loops and branches that are compiled, and not unrolled.

Each calls its functions on stand-in tensors to record them, and gives lazy results. Arguments and
results may be tensors, arrays or numbers, within tuples, lists, dicts and dataclasses.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from weftgrad.errors import DeviceError, DTypeError, ShapeError, TransformError
from weftgrad.ir.dtype import bool_
from weftgrad.ir.index import Size
from weftgrad.lazy.control.operations import Branches, Loop
from weftgrad.lazy.record import Record, scalar
from weftgrad.lazy.sizes import equal, same_shape
from weftgrad.lazy.tracing import Scope
from weftgrad.lazy.transfers import Place
from weftgrad.tensor import Tensor
from weftgrad.tensor.arguments import to_shape
from weftgrad.tensor.promotion import promote
from weftgrad.transforms.trees import leaves_by_path, map_results, with_leaves

Function = Callable[..., Any]
Leaves = dict[str, Tensor]  # By their paths.


def scan(
    f: Function, init: Any, xs: Any = None, length: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Calls `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, as a compiled loop.

    It gives the last carry, and the `y`s stacked. The carry keeps its shapes and dtypes. Without
    `xs`, `x` is None and `length` says how often. `reverse` goes from the end, and `y`s stay in the
    order of their `x`s.
    """
    carries, items = _tensors(init, "init"), _tensors(xs, "xs")
    count = _length(items, length)
    while True:
        with Loop(count, bool(reverse)) as loop:
            parameters = [loop.carry(x._value) for x in carries.values()]
            slices = [loop.item(x._value.fitted((count,))) for x in items.values()]
            pair = f(_stand_ins(init, carries, parameters), _stand_ins(xs, items, slices))
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise TransformError(f"scan's function must give (carry, y), not {pair!r:.80}")
            new, ys = _tensors(pair[0], "carry"), _tensors(pair[1], "y")
            is_settled = _update(loop, parameters, carries, _promoted(new, carries, pair[0]))
        if is_settled:
            break
        carries = _promoted(carries, new, init)
    device = _device([*carries.values(), *items.values(), *new.values(), *ys.values()])
    lasts, stacks = loop.finish([y._value for y in ys.values()])
    return _results(init, carries, lasts, device), _results(pair[1], ys, stacks, device)


def while_loop(cond: Function, body: Function, init: Any) -> Any:
    """Calls `carry = body(carry)` for as long as `cond(carry)` is true, as a compiled loop.

    The carry keeps its shapes and dtypes. The result has no gradient.
    """
    carries = _tensors(init, "init")
    while True:
        with Loop(None) as loop:
            goes_on = loop.carry(scalar(True, bool_))
            parameters = [loop.carry(x._value) for x in carries.values()]
            new = _tensors(given := body(_stand_ins(init, carries, parameters)), "carry")
            if _update(loop, parameters, carries, _promoted(new, carries, given)):
                values = [loop.next[x] for x in parameters]
                again = _predicate(cond(_stand_ins(init, carries, values)), "while_loop's cond")
                loop.update(goes_on, again._value)
                break
        carries = _promoted(carries, new, init)
    # The loop is rotated: its body ends with the test, so the first test comes before it.
    with Scope(is_body=True):
        values = [x._value for x in carries.values()]
        first = _predicate(cond(_stand_ins(init, carries, values)), "while_loop's cond")
    loop.initial[goes_on] = first._value
    device = _device([first, again, *carries.values(), *new.values()])
    return _results(init, carries, loop.finish()[0][1:], device)


def cond(pred: Any, if_true: Function, if_false: Function, *operands: Any) -> Any:
    """Gives `if_true(*operands)` or `if_false(*operands)`, and computes only that one.

    `pred` has one element, and Python does not read it. Both functions are recorded, and must give
    the same shapes and dtypes.
    """
    predicate = _predicate(pred, "cond's pred")

    def copies() -> Any:
        return map_results(lambda x: x.clone() if isinstance(x, Tensor) else x, operands, True)

    with Branches() as branches:
        structure = if_true(*copies())
        yes = {path: x.clone() for path, x in _tensors(structure, "result").items()}
        no = _tensors(other := if_false(*copies()), "result")
        sides = "from if_true", "from if_false"
        _check_structure(yes, no, "result", *sides)
        yes, no = _promoted(yes, no, structure), _promoted(no, yes, other)
        _check_types(yes, no, "result", *sides)
    device = _device([predicate, *yes.values(), *no.values()])
    values = ([side[path]._value.fitted(x._shape) for path, x in yes.items()] for side in (yes, no))
    return _results(structure, yes, branches.finish(predicate._value, *values), device)


def _tensors(tree: Any, name: str) -> Leaves:
    leaves = {}
    for path, leaf in leaves_by_path(tree).items():
        try:
            leaves[path] = leaf if isinstance(leaf, Tensor) else Tensor(leaf)
        except DTypeError as error:
            raise DTypeError(f"{name}{path} must be a tensor: {error}") from None
    return leaves


def _length(items: Leaves, given: Any) -> Size:
    lengths = {} if given is None else {"length": to_shape([given])[0]}
    for path, x in items.items():
        if not x.ndim:
            raise ShapeError(f"cannot scan xs{path}, which is a scalar")
        lengths[f"xs{path}"] = x._value.shape[0]
    if not lengths:
        raise ShapeError("scan needs either xs or a length")
    count = next(iter(lengths.values()))
    if not all(equal(size, count) for size in lengths.values()):
        listed = ", ".join(f"{name} has {size}" for name, size in lengths.items())
        raise ShapeError(f"scan needs one length, but {listed}")
    return count


def _predicate(given: Any, name: str) -> Tensor:
    x = _tensors(given, name).get("")
    if x is None or x.numel() != 1:
        raise ShapeError(f"{name} must have one element, but is {given!r:.80}")
    return (x if x.dtype is bool_ else x.ne(0)).reshape(())


def _stand_ins(tree: Any, models: Leaves, values: Sequence[Record]) -> Any:
    """Tensors of their own, so that a write to one changes nothing else."""
    pairs = zip(models.values(), values, strict=True)
    return with_leaves(tree, [x._copy(value.new_variable(), x._cell.device) for x, value in pairs])


def _results(tree: Any, models: Leaves, values: Sequence[Record], device: Place | None) -> Any:
    pairs = zip(models.values(), values, strict=True)
    return with_leaves(tree, [x._copy(value, device) for x, value in pairs])


def _device(tensors: Iterable[Tensor]) -> Place | None:
    devices = list(dict.fromkeys(x._cell.device for x in tensors if x._cell.device))
    if len(devices) > 1:
        raise DeviceError(
            f"a loop or a branch has tensors on different devices, {devices[0]} and {devices[1]}: "
            "use .to() before it"
        )
    return devices[0] if devices else None


def _update(loop: Loop, parameters: Sequence[Record], old: Leaves, new: Leaves) -> bool:
    """Passes the carries on. False if a Python number has met its dtype, and must start in that."""
    sides = "going in", "coming out"
    _check_structure(old, new, "carry", *sides)
    if any(x is not old[path] for path, x in _promoted(old, new, None).items()):
        return False
    _check_types(old, new, "carry", *sides)
    for parameter, path in zip(parameters, old, strict=True):
        loop.update(parameter, new[path]._value.fitted(parameter.shape))
    return True


def _promoted(leaves: Leaves, others: Leaves, tree: Any) -> Leaves:
    """Each weakly typed one takes its counterpart's dtype, as it would in arithmetic.

    `tree` is what they were made from. Its floats have more bits than they have.
    """
    promoted, given = dict(leaves), leaves_by_path(tree)
    for path, x in leaves.items():
        other = others.get(path, x)
        if x._weak and x.dtype is not other.dtype is promote(x.dtype, other.dtype):
            exact = given[path] if isinstance(given.get(path), float) else x
            promoted[path] = Tensor(exact, x._cell.device, other._value.dtype)
            promoted[path]._weak = other._weak
    return promoted


def _check_structure(first: Leaves, second: Leaves, name: str, here: str, there: str) -> None:
    if first.keys() != second.keys():
        ours, theirs = (", ".join(name + path for path in x) or "nothing" for x in (first, second))
        raise TransformError(
            f"the {name} must keep its structure, but has {ours} {here}, and {theirs} {there}"
        )


def _check_types(first: Leaves, second: Leaves, name: str, here: str, there: str) -> None:
    for path, x in first.items():
        a, b = x._value, second[path]._value
        if a.dtype is not b.dtype or not same_shape(a.shape, b.shape):
            ours, theirs = (f"{y.dtype.name}{list(y.shape)}" for y in (a, b))
            kind = ShapeError if a.dtype is b.dtype else DTypeError
            raise kind(
                f"{name}{path} must keep its shape and dtype, but is {ours} {here}, "
                f"and {theirs} {there}"
            )
