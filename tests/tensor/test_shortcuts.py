"""A method with an inline cache records the same on its second call as on its first."""

import itertools

import numpy as np
import pytest
from support import check, stored

from weftgrad import Context, Tensor
from weftgrad.errors import DeviceError
from weftgrad.ir.node import postorder

METHODS = sorted(
    name
    for name in dir(Tensor)
    if getattr(getattr(getattr(Tensor, name), "__code__", None), "co_name", "") == "shortcut"
)


def described(call):
    try:
        result = call()
    except Exception as error:
        return type(error), str(error)
    order = postorder([result._value], lambda record: record.inputs)
    ops = [(x.op, x.placeholder, x.buffer, [order.index(y) for y in x.inputs]) for x in order]
    return ops, result.dtype, result._cell.device


@pytest.mark.slow(keep=15)
@pytest.mark.parametrize("name", METHODS)
def test_in_every_mode_and_for_every_kind_of_operand(name):
    square = np.ones((2, 2))
    tensors = [stored(square.astype(kind)) for kind in ("float32", "float16", "int32", "bool")]
    tensors += [Tensor(1.5), Tensor(1.5, dtype="float32"), Tensor(square, "CPU:1"), tensors[0].T]
    others = [(), *((x,) for x in (*tensors, 0, 1, True, 1.0, 0.0, -0.0, float("nan"), 2**40))]
    modes = [{}, {"NO_GRAD": 1}, {"AUTOCAST": "bfloat16"}, {"DEFAULT_FLOAT": "float64"}]
    modes += [{"DEFAULT_INT": "int64"}, {"TRAINING": 1, "CHECK": 1}]
    method = getattr(Tensor, name)
    for x, other, mode in itertools.product(tensors, others, modes):
        with Context(**mode):
            expected = described(lambda x=x, other=other: method.__wrapped__(x, *other))
            for _ in range(2):
                assert described(lambda x=x, other=other: method(x, *other)) == expected


def test_there_are_such_methods_and_they_take_keywords():
    assert {"add", "__radd__", "__matmul__", "relu", "softmax"} <= set(METHODS)
    x = Tensor([[1.0, 2.0]])
    (
        check(x.sub(1, reverse=True), [[0, -1]]),
        check(x.sum(axis=1), [3]),
        check(x.add(other=x), [[2, 4]]),
    )


def test_each_call_is_a_variable_of_its_own():
    x = Tensor([1.0, 2.0])
    first, second, third = x * 2, x * 2, x * 2
    check(Tensor.stack(*(second + 3 * third).sum().gradient(first, second, third))[:, 0], [0, 1, 3])
    for _ in range(2):
        with pytest.raises(DeviceError):
            x + x.to("CPU:1")
