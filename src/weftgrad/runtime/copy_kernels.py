"""Takes a Plan, and turns the copies that no queue can make into kernels."""

from __future__ import annotations

from dataclasses import replace

from weftgrad.codegen.nest import Anchor, Nest
from weftgrad.ir.dtype import uint8, uint16, uint32
from weftgrad.ir.index import Axis, high
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load, Store
from weftgrad.ir.plan import Copy, Execute, Plan
from weftgrad.ir.target import Target
from weftgrad.runtime.device import Device
from weftgrad.runtime.scheduler import family_of


def with_copy_kernels(plan: Plan) -> Plan:
    """A device that has queues, but none for copies, copies with a kernel."""
    families = {name: Device[name].queues for name in plan.memory.devices}
    kernels, steps = list(plan.kernels), list(plan.steps)
    numbers: dict[tuple[int, Target], int] = {}
    for i, step in enumerate(steps):
        if not isinstance(step, Copy) or (queues := families[step.device]) is None:
            continue
        if not queues.has_copy_queue and family_of(step, plan.memory.devices, families):
            key = step.accesses[0].fixed_nbytes, Device[step.device].target
            if key not in numbers:
                numbers[key] = len(kernels)
                kernels.append(_copy_kernel(*key))
            kernel = kernels[numbers[key]]
            accesses = tuple(step.accesses[buffer in kernel.writes] for buffer in kernel.arguments)
            steps[i] = Execute(step.device, accesses, numbers[key])
    return replace(plan, kernels=tuple(kernels), steps=tuple(steps))


def _copy_kernel(nbytes: int, target: Target) -> Kernel:
    from weftgrad.codegen.templates import generate  # Like the compiler, only when it is needed.

    word = next(dtype for dtype in (uint32, uint16, uint8) if nbytes % dtype.itemsize == 0)
    i = Axis("i0", nbytes // word.itemsize)
    source, to = (Buffer(name, word, high(i.extent)) for name in ("source", "to"))
    (kernel,) = generate(Nest(Anchor.MAP, (i,), (), (Store(to, i, Load(source, i)),)), target)
    return kernel.replace(name=f"copy_{nbytes}")
