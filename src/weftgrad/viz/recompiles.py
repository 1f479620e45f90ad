"""Takes the plans of a recording, and says of those that repeat an earlier one what had changed."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from weftgrad.ir.expr import Const, Expr
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.printer import operation_of
from weftgrad.ir.graph.results import MultiResult
from weftgrad.ir.index import Var, hint
from weftgrad.viz.compiled import Compilation
from weftgrad.viz.lines import Line

MOST_COMPARED = 8  # Earlier plans. The one that differs in the fewest ways gives the cause.


class Change(NamedTuple):
    what: str  # The same for all changes of a kind.
    detail: str = ""
    line: Line | None = None


_NOTHING = Change("nothing changed", "a plain run would have loaded the earlier plan from disk")


class Recompile(NamedTuple):
    earlier: Compilation
    change: Change


def recompiles(plans: Iterable[Compilation]) -> dict[Compilation, Recompile]:
    """A plan repeats one with the same operations, or with the same callers and most of them."""
    found: dict[Compilation, Recompile] = {}
    recent: defaultdict[Any, deque[Compilation]] = defaultdict(lambda: deque(maxlen=MOST_COMPARED))
    for plan in plans:
        alike, siblings = recent[plan.asked.operations], recent[plan.asked.stack]
        candidates = alike or [other for other in siblings if _overlap(plan, other)]
        changes = [(other, list(_changes(plan, other))) for other in candidates]
        if changes and plan.asked.ops:
            closest, own = min(changes, key=lambda pair: len({x.what for x in pair[1]}))
            found[plan] = Recompile(closest, own[0] if own else _NOTHING)
        alike.appendleft(plan)
        siblings.appendleft(plan)
    return found


def _lines(plan: Compilation) -> dict[Line, None]:
    return {line: None for _, line in plan.asked.operations if line}


def _overlap(plan: Compilation, other: Compilation) -> bool:
    own, others = Counter(plan.asked.operations), Counter(other.asked.operations)
    return 3 * (own & others).total() > own.total() + others.total()


def _graph(plan: Compilation) -> Graph:
    return plan.scopes[0].passes[0].module.graph


def _type(op: Expr) -> str:
    """With the values that symbolic sizes had."""
    return f"{op.dtype.name}{[*map(hint, op.shape)]}"


def _changes(plan: Compilation, earlier: Compilation) -> Iterator[Change]:
    """The likeliest cause first."""
    now, before, graph, old_graph = plan.asked, earlier.asked, _graph(plan), _graph(earlier)
    for name, value in now.settings.items():
        if value != before.settings.get(name):
            yield Change(f"the setting {name} changed")
    ranges, count = _ranges(graph.variables, old_graph.variables), len(now.inputs)
    # Then the earlier plan could have taken these sizes.
    is_in_range = bool(graph.variables) and graph.variables == old_graph.variables
    is_in_range &= graph.slots[:count] == old_graph.slots[:count]

    def types(new: Expr, old: Expr, line: Line | None) -> Iterator[Change]:
        if new is old or isinstance(new, MultiResult):
            return
        whose = f"the {operation_of(new)}" if line else "an input"
        detail = f"{whose} is {_type(new)}, and was {_type(old)}{ranges}"
        if new.dtype is not old.dtype:
            yield Change("a dtype changed", detail, line)
        if [*map(hint, new.shape)] != [*map(hint, old.shape)] and not is_in_range:
            yield Change("a shape changed", detail, line)

    if count == len(before.inputs):
        for new, old in zip(now.inputs, before.inputs, strict=True):
            yield from types(new, old, None)
    if now.operations != before.operations:
        yield _other_operations(plan, earlier)
        return
    if count != len(before.inputs):
        yield Change("the inputs changed", f"there are {count}, and were {len(before.inputs)}")
    ops = list(zip(now.ops, before.ops, now.operations, strict=True))
    for new, old, (_, line) in ops:
        yield from types(new, old, line)
    for new, old, (name, line) in ops:
        if isinstance(old, Const) and new is not old:
            detail = "" if isinstance(new, Const) else "it is an input from now on"
            yield Change("a number changed", detail, line)
        elif new is not old and not (name == "const" or new.free or old.free or is_in_range):
            yield Change("an operation's arguments changed", f"those of the {name}", line)

    if graph.variables != old_graph.variables:
        yield Change("the range of a size changed", ranges.removeprefix("; "))
    places = [(x.placements[:count], {*x.destinations}) for x in (graph, old_graph)]
    if places[0] != places[1]:
        yield Change("a device changed")
    if graph.outputs != old_graph.outputs:
        yield Change("the operands or the results changed")
    if graph.overwrites != old_graph.overwrites:
        yield Change("other inputs could be overwritten")
    if graph.constant_inputs != old_graph.constant_inputs:
        yield Change("other inputs were constant", "a tensor that has changed is not prepacked")


def _other_operations(plan: Compilation, earlier: Compilation) -> Change:
    what, own, others = "the operations changed", _lines(plan), _lines(earlier)
    if added := [line for line in own if line not in others]:
        return Change(what, "the earlier plan had none from there", added[0])
    if dropped := [line for line in others if line not in own]:
        return Change(what, "only the earlier plan had any from there", dropped[0])
    now, before = plan.asked.operations, earlier.asked.operations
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
