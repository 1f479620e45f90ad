"""A Module as text: its graph, then its fused loop nests, and last its plan's steps."""

from __future__ import annotations

from collections import Counter

from weftgrad.codegen.nest import Axes, Fold, Invoke
from weftgrad.compiler.module import FusedOp, Module, Stage
from weftgrad.ir.attention import Argument
from weftgrad.ir.expr import TRUE, Cast, Const, Expr
from weftgrad.ir.graph.control import ControlFlow
from weftgrad.ir.graph.printer import call_of, operation_of, print_graph, text_of
from weftgrad.ir.index import Size
from weftgrad.ir.kernel.statements import Load, Store
from weftgrad.ir.node import postorder
from weftgrad.ir.plan import End, Execute, Memory, Plan, Repeat, Step


def print_module(module: Module) -> str:
    if module.plan is not None:
        return _plan(module.plan)
    if module.stage >= Stage.FUSED:
        aliases = [f"{new.name} reuses {old.name}" for new, old in module.aliases.items()]
        return "\n".join([*(_fused(op, len(module.targets) > 1) for op in module.ops), *aliases])
    notes = {node: f"order {order}" for node, order in module.layout.permuted.items()}
    for node, buffer in module.buffers.items():
        stored = f"in {buffer.name}: {module.reasons[node]}"
        notes[node] = f"{notes[node]}, {stored}" if node in notes else stored
    return print_graph(module.graph, notes)


def _ranges(axes: Axes) -> str:
    return ", ".join(f"{axis.name} < {axis.extent}" for axis in axes)


def _fused(op: FusedOp, with_devices: bool) -> str:
    """Folds and shared values get names, which keeps the text linear in the nest's size."""
    nest, where = op.nest, f" on {', '.join(op.devices)}" * with_devices
    if op.communication:
        transfer = call_of(op.communication, lambda x: op.reads[0].name)
        return f"{op.writes[0].name} = {transfer}"
    if op.control:
        return _control(op, op.control, with_devices)
    lines = [f"{nest.anchor}({_ranges((*nest.axes, *nest.inner))}){where}:"]
    lines += [f"{new.name} starts as {old.name}" for new, old in op.bases.items()]
    roots = [x for store in nest.stores for x in (store.value, store.mask)]
    order = postorder(roots, lambda node: node.inputs)
    uses = Counter([*roots, *(x for node in order for x in node.inputs)])
    texts: dict[Expr, str] = {}

    def element(access: Load | Store) -> str:
        condition = "" if access.mask is TRUE else f" if {texts[access.mask]}"
        return f"{access.buffer.name}[{access.offset}{condition}]"

    named = 0
    for node in order:
        match node:
            case Const() | Argument():
                texts[node] = text_of(node, texts.__getitem__)
            case Load():
                texts[node] = element(node)
            case Cast(x, dtype):
                texts[node] = f"{dtype.name}({texts[x]})"
            case Fold(combiner, axes, body):
                texts[node] = f"fold({combiner}, {texts[body]} for {_ranges(axes)})"
            case Invoke(code, arguments):
                texts[node] = f"{code.kernel.name}({', '.join(b.name for b in arguments)})"
            case _:
                texts[node] = call_of(node, texts.__getitem__)
        is_inner_fold = isinstance(node, Fold) and node not in roots
        if is_inner_fold or (uses[node] > 1 and not isinstance(node, Const | Load)):
            lines.append(f"t{named} = {texts[node]}")
            texts[node], named = f"t{named}", named + 1
    lines += [f"{element(store)} = {texts[store.value]}" for store in nest.stores]
    return "\n    ".join(lines)


def _control(op: FusedOp, node: ControlFlow, with_devices: bool) -> str:
    results, operands = (", ".join(b.name for b in x) for x in (op.writes, op.reads))
    lines = [f"{results} = {operation_of(node)}({operands})"]
    for ops, counter, trips, flag, swaps, wanted in op.blocks:
        lines.append(f"{_header(counter.name, trips, flag.name if flag else None, wanted)}:")
        lines += [f"    {line}" for x in ops for line in _fused(x, with_devices).split("\n")]
        lines += [f"    swap({now.name}, {then.name})" for now, then in swaps.values()]
    return "\n    ".join(lines)


def _header(counter: str, trips: Size | None, flag: str | None, wanted: bool) -> str:
    if not flag:
        return f"for {counter} < {trips}"
    return f"{'while' if trips is None else 'if'} {'not ' * (not wanted)}{flag}"


def _plan(plan: Plan) -> str:
    lines = _steps(plan, plan.steps, plan.memory)
    for prepack in plan.prepacks:
        lines.append(f"when {' or '.join(f'input{i}' for i in prepack.weights)} changes:")
        lines += [f"    {line}" for line in _steps(plan, prepack.steps, prepack.memory)]
    return "\n".join(lines)


def _steps(plan: Plan, steps: tuple[Step, ...], memory: Memory) -> list[str]:
    counts = {"input": memory.inputs, "output": len(memory.fresh), "arena": len(memory.arenas)}
    regions = [f"{kind}{i}" for kind, count in counts.items() for i in range(count)]
    lines, depth = [], 0
    for step in steps:
        name = plan.kernels[step.kernel].name if isinstance(step, Execute) else type(step).__name__
        spans = [
            f"{'writes ' * written}{regions[region]}[{offset}:{offset + nbytes}]"
            for region, offset, nbytes, written in step.accesses
        ]
        if isinstance(step, Repeat):
            header = _header(f"loop{depth}", step.trips, "".join(spans), step.wanted)
            lines.append(f"{'    ' * depth}{header}:")
        elif not isinstance(step, End):
            lines.append(f"{'    ' * depth}{step.device}: {name}({', '.join(spans)})")
        depth += isinstance(step, Repeat) - isinstance(step, End)
    return lines
