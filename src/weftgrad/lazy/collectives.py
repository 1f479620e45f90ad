"""Records collectives between processes (all-reduce and broadcast), in program order."""

from __future__ import annotations

from weftgrad.errors import ShapeError, TransformError
from weftgrad.ir.graph.exchanges import ProcessCollective
from weftgrad.ir.graph.primitives import Detach
from weftgrad.lazy.realize import compute
from weftgrad.lazy.record import Record, apply
from weftgrad.lazy.sizes import pin_unbounded
from weftgrad.lazy.tracing import current, refuse_in_body


def across_processes(value: Record, root: int | None, device: str) -> Record:
    """The sum of every process's value, or the value of `root`.

    It is not lazy, or a process that never read the result would leave the others waiting. It is
    computed at once, or in a jitted function, on every call.
    """
    if any(scope.examples is not None for scope in current.scopes):
        raise TransformError("processes cannot communicate under vmap: return the value first")
    refuse_in_body("communicate with other processes")
    if (value := value.fitted(tuple(map(pin_unbounded, value.shape)))).placeholder.free:
        raise ShapeError(f"processes can only exchange fixed shapes, not {value.shape}")
    if 0 in value.shape:
        return value.new_variable()
    trace = current.trace
    earlier = [apply(Detach, [trace.collective])] if trace and trace.collective else []
    op = ProcessCollective(value.placeholder, tuple(x.placeholder for x in earlier), root, device)
    result = Record(op, (value, *earlier))
    if trace:
        trace.collective = result
    else:
        compute({result: device}, realize=False)
    return result
