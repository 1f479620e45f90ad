"""tinygrad's `UOp`, as far as it means a symbolic size. weftgrad's own IR is not public."""

from typing import Any

from weftgrad.ir.index import Bound, Index
from weftgrad.lazy.sizes import unwrapped
from weftgrad.tensor.arguments import Variable

__all__ = ["UOp", "sint"]


class _SizeType(type):
    def __instancecheck__(cls, thing: Any) -> bool:
        """A size that the JIT has made symbolic by itself stays an int, as it is in other calls."""
        size = unwrapped(thing)
        symbols = size.symbols if isinstance(size, Index) else ()
        return any(isinstance(x.var if isinstance(x, Bound) else x, Variable) for x in symbols)

    def __getattr__(cls, name: str) -> Any:
        raise AttributeError(f"UOp has no {name}: in weftgrad it stands only for symbolic sizes")


class UOp(metaclass=_SizeType):
    """For annotations and `isinstance`: a Variable, bound or not, or arithmetic on one."""

    variable = Variable

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("a UOp cannot be built: use Variable, or weftgrad.kernel for a kernel")


sint = int | UOp
