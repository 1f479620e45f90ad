"""Outlining: records a function once, and each further call of it as a single operation.

A model repeats a few functions hundreds of times. Tracing it, and finding its plan in the cache,
take time by the operation. The compiler inlines the calls again, so the kernels are the same.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.control import Call, Parameter, Subgraph
from weftgrad.ir.node import postorder
from weftgrad.lazy.record import Example, Record
from weftgrad.tensor import Tensor
from weftgrad.transforms.trees import leaves_by_path, map_results


class Outliner:
    """For one trace, on one device, with no gradients. A function may read only its arguments."""

    def __init__(self) -> None:
        self._bodies: dict[Hashable, Subgraph] = {}

    def __call__(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        leaves = leaves_by_path(arguments)
        kinds = (x._value.placeholder if isinstance(x, Tensor) else x for x in leaves.values())
        key = function, *leaves, *kinds
        if key not in self._bodies:
            self._bodies[key] = _recorded(function, arguments)
        tensors = [x for x in leaves.values() if isinstance(x, Tensor)]
        records = tuple([x._value for x in tensors])
        call = Call(tuple([x.placeholder for x in records]), self._bodies[key])
        return Tensor._of(Record(call, records), tensors[0].device)


def _recorded(function: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Subgraph:
    nodes: dict[Record, Expr] = {}

    def parameter(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        record = Record(Example(x._value.dtype, x._shape))
        nodes[record] = Parameter(len(nodes), record.dtype, record.shape)
        return Tensor._of(record, x.device)

    result = function(*map_results(parameter, arguments))._value
    for record in postorder([result], lambda x: x.inputs):
        if record not in nodes:
            nodes[record] = record.op.with_inputs([nodes[x] for x in record.inputs])
    return Subgraph((nodes[result],))
