"""Takes the plans of a recording, and says of those that repeat an earlier one what had changed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.printer import operation_of
from weftgrad.ir.graph.results import MultiResult
from weftgrad.ir.index import Var, hint
from weftgrad.viz.compiled import Compilation
from weftgrad.viz.lines import Line


class Change(NamedTuple):
    what: str  # The same for all changes of a kind.
    detail: str = ""
    line: Line | None = None


class Recompile(NamedTuple):
    earlier: Compilation
    change: Change


def recompiles(plans: Iterable[Compilation]) -> dict[Compilation, Recompile]:
    """A plan repeats one with the same operations, or the same callers and most of its lines."""
    found: dict[Compilation, Recompile] = {}
    by_operations: dict[Any, Compilation] = {}
    by_stack: dict[Any, list[Compilation]] = {}
    for plan in plans:
        operations, siblings = _operations(plan), by_stack.setdefault(plan.asked.stack, [])
        similar = (other for other in reversed(siblings) if _overlap(plan, other))
        if operations and (earlier := by_operations.get(operations) or next(similar, None)):
            found[plan] = Recompile(earlier, next(_changes(plan, earlier)))
        by_operations[operations] = plan
        siblings.append(plan)
    return found


def _operations(plan: Compilation) -> tuple[tuple[str, Line | None], ...]:
    return tuple((operation_of(op), line) for op, line in plan.asked.ops)


def _lines(plan: Compilation) -> dict[Line, None]:
    return {line: None for _, line in plan.asked.ops if line}


def _overlap(plan: Compilation, other: Compilation) -> bool:
    own, others = _lines(plan), _lines(other)
    return 2 * len(own.keys() & others.keys()) > min(len(own), len(others))


def _graph(plan: Compilation) -> Graph:
    return plan.scopes[0].passes[0].module.graph


def _type(op: Expr) -> str:
    """With the values that symbolic sizes had."""
    return "" if isinstance(op, MultiResult) else f"{op.dtype.name}{[*map(hint, op.shape)]}"


def _changes(plan: Compilation, earlier: Compilation) -> Iterator[Change]:
    """The likeliest cause first."""
    now, before, graph, old_graph = plan.asked, earlier.asked, _graph(plan), _graph(earlier)
    for name, value in now.settings.items():
        if value != before.settings[name]:
            yield Change(f"the setting {name} changed")
    ranges = _ranges(graph.variables, old_graph.variables)

    def types(new: Expr, old: Expr, line: Line | None) -> Iterator[Change]:
        if _type(new) != _type(old):
            what = "a shape changed" if new.dtype is old.dtype else "a dtype changed"
            whose = f"the {operation_of(new)}" if line else "an input"
            yield Change(what, f"{whose} is {_type(new)}, and was {_type(old)}{ranges}", line)

    if has_as_many := len(now.inputs) == len(before.inputs):
        for new, old in zip(now.inputs, before.inputs, strict=True):
            yield from types(new, old, None)
    if _operations(plan) != _operations(earlier):
        yield _other_operations(plan, earlier)
    if not has_as_many:
        yield Change(
            "the inputs changed", f"there are {len(now.inputs)}, and were {len(before.inputs)}"
        )
    ops = [(new, old, line) for (new, line), (old, _) in zip(now.ops, before.ops, strict=True)]
    for triple in ops:
        yield from types(*triple)
    for new, old, line in ops:
        if isinstance(new, Const) and new is not old:
            is_loaded = len(graph.slots) > len(old_graph.slots)
            yield Change("a number changed", "it is an input from now on" * is_loaded, line)
    for new, old, line in ops:
        if new is not old and not (new.free or old.free):
            yield Change(
                "an operation's arguments changed", f"those of the {operation_of(new)}", line
            )

    if graph.variables != old_graph.variables:
        yield Change("the range of a size changed", ranges.removeprefix("; "))
    if (graph.placements, {*graph.destinations}) != (
        old_graph.placements,
        {*old_graph.destinations},
    ):
        yield Change("a device changed")
    if graph.outputs != old_graph.outputs:
        yield Change("the operands or the results changed")
    if graph.overwrites != old_graph.overwrites:
        yield Change("other inputs could be overwritten")
    if graph.constant_inputs != old_graph.constant_inputs:
        yield Change("other inputs were constant", "a tensor that has changed is not prepacked")
    yield Change("nothing changed", "a plain run would have loaded the earlier plan from disk")


def _other_operations(plan: Compilation, earlier: Compilation) -> Change:
    what, own, others = "the operations changed", _lines(plan), _lines(earlier)
    if added := [line for line in own if line not in others]:
        return Change(what, "the earlier plan had none from there", added[0])
    if dropped := [line for line in others if line not in own]:
        return Change(what, "only the earlier plan had any from there", dropped[0])
    now, before = _operations(plan), _operations(earlier)
    (new, line), (old, _) = next(
        (x for x in zip(now, before, strict=False) if x[0] != x[1]), (now[-1],) * 2
    )
    if len(now) == len(before):
        return Change(what, f"{new} is in the place of {old}", line)
    return Change(what, f"there are {len(now)}, and were {len(before)}", line)


def _ranges(now: Sequence[Var], before: Sequence[Var]) -> str:
    if now:
        return "; this plan takes sizes " + ", ".join(f"from {x.low:,} to {x.high:,}" for x in now)
    return "; this plan is for these sizes alone" * bool(before)
