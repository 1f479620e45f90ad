"""Tensor is one class over flat mixins, which between them define each name once."""

import importlib
import pickle
import pkgutil
from collections import Counter

from support import check

from weftgrad import Tensor
from weftgrad.tensor import ops
from weftgrad.tensor.base import TensorBase


class Bare:
    """Has the names that Python gives to every class."""

    annotated: int


class Subclass(Tensor):
    pass


def test_the_hierarchy_is_flat():
    assert Tensor.__bases__[0] is TensorBase
    assert Tensor.__mro__ == (Tensor, *Tensor.__bases__, object)
    assert all(base.__bases__ == (object,) for base in Tensor.__bases__)


def test_each_file_of_ops_has_one_mixin_and_tensor_lists_it():
    found = []
    for file in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        module = importlib.import_module(file.name)
        (mixin,) = (x for name, x in vars(module).items() if name.endswith("Mixin"))
        found.append(mixin)
    assert Counter(found) == Counter(Tensor.__bases__[1:])


def test_no_name_is_defined_twice():
    counts = Counter(name for kind in Tensor.__mro__[:-1] for name in vars(kind))
    assert {name for name, count in counts.items() if count > 1} <= vars(Bare).keys()


def test_methods_keep_a_subclass():
    x = Subclass([[1.0, 2.0]])
    results = [x + 1, x + 1, x.T, x[0], Tensor.sum(x), x.half(), Subclass.ones(2), x @ x.T]
    results += [*x.sum().gradient(x), pickle.loads(pickle.dumps(x))]
    assert {type(result) for result in results} == {Subclass}
    check(results[-1], [[1, 2]])
