"""Data-parallel training in several processes, which MPI starts: `mpiexec -n 2 python train.py`.

It is SPMD: every process must call the same functions here, in the same order, on tensors of the
same shapes. They work inside a jitted function. With no launcher there is one process, and they
change nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from weftgrad.errors import GradientError
from weftgrad.ir.dtype import DType, widened
from weftgrad.lazy.collectives import across_processes
from weftgrad.lazy.transfers import devices_of
from weftgrad.runtime.processes import world
from weftgrad.tensor import Tensor, dtypes
from weftgrad.tensor.arguments import to_int

__all__ = ["all_reduce", "average_gradients", "broadcast", "local_rank", "rank", "world_size"]

BUCKET_BYTES = 25 << 20


def rank() -> int:
    """This process's rank, from 0."""
    return world().rank


def local_rank() -> int:
    """Its rank among those on this machine, by which to pick a GPU."""
    return world().local_rank


def world_size() -> int:
    """How many processes there are."""
    return world().size


def all_reduce(tensor: Tensor) -> Tensor:
    """The sum over all processes, with the same bits in each. Its gradient is such a sum too.

    Narrow floats are added as float32, and bools are counted.
    """
    dtype: DType = tensor._value.dtype
    if dtype is dtypes.bool:
        return _across(tensor.cast(dtypes.default_int), None)
    carrier = widened(dtype) if dtype.itemsize != 2 or dtype.is_float else dtypes.int32
    return _across(tensor.cast(carrier), None).cast(dtype)


def broadcast(tensor: Tensor, root: int = 0) -> Tensor:
    """Overwrites the tensor with the values that it has in process `root`, and returns it."""
    if not 0 <= to_int(root) < world_size():
        raise ValueError(f"root must be a rank from 0 to {world_size() - 1}, not {root}")
    return tensor.assign(_across(tensor.detach(), to_int(root)).detach()).realize()


def _across(tensor: Tensor, root: int | None) -> Tensor:
    device = devices_of(tensor.device)[0]
    if world_size() == 1:
        return tensor.clone()
    if tensor.dtype.is_complex:
        return _across(tensor.view_as_real(), root).view_as_complex()
    result = Tensor._of(across_processes(tensor.to(device)._value, root, device), device)
    return result.shard_like(tensor) if isinstance(tensor.device, tuple) else result


def average_gradients(params: Iterable[Tensor], bucket_bytes: int = BUCKET_BYTES) -> None:
    """Replaces each `grad` by its mean over all processes. Call it before the optimiser's step.

    Gradients travel joined into buckets of up to this size, since each message has a fixed cost.
    Frozen tensors and buffers are left out.
    """
    trained = [
        p
        for p in {id(p): p for p in params}.values()
        # A hand-written step leaves `requires_grad` at None.
        if p.is_param and (p.grad is not None if p.requires_grad is None else p.requires_grad)
    ]
    for i, param in enumerate(trained):
        if param.grad is None:
            raise GradientError(
                f"trained parameter {i}, of shape {param.shape}, has no gradient to average in "
                f"rank {rank()}: call backward() first, or set its requires_grad to False"
            )
    if world_size() == 1:
        return
    pairs = [(param, param.grad.detach()) for param in reversed(trained) if param.grad is not None]
    buckets = list(_buckets(pairs, bucket_bytes))
    joined = [Tensor.cat(*(grad.flatten() for _, grad in bucket)) for bucket in buckets]
    if joined:  # Together, or each bucket would repeat the backward pass.
        Tensor.realize(*joined)
    for bucket, flat in zip(buckets, joined, strict=True):
        mean, start = all_reduce(flat.cast(widened(flat.dtype))) / world_size(), 0
        for param, grad in bucket:
            part = mean[start : (start := start + int(grad.numel()))]
            param.grad = part.reshape(grad.shape).cast(grad.dtype)


def _buckets(
    pairs: list[tuple[Tensor, Tensor]], most_bytes: int
) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Of (parameter, gradient), each of one dtype and device."""
    kinds: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for param, grad in pairs:
        kinds.setdefault((grad.dtype, grad.device), []).append((param, grad))
    for group in kinds.values():
        bucket: list[tuple[Tensor, Tensor]] = []
        total = 0
        for param, grad in group:
            if bucket and total + int(grad.nbytes()) > most_bytes:
                yield bucket
                bucket, total = [], 0
            bucket.append((param, grad))
            total += int(grad.nbytes())
        yield bucket
