"""What a function given to `Tensor.custom_kernel` writes its kernel with.

It is the templates' builder, with every index and dtype checked. The modules are internal.
"""

from weftgrad.kernel.arrays import Array
from weftgrad.kernel.builder import Builder
from weftgrad.kernel.values import Local, Value

__all__ = ["Array", "Builder", "Local", "Value"]
