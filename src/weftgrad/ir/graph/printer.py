"""A graph as text, one node to a line, with constants written where they are used.

%0: float32[8, 64] = input(0)
%1: float32[8, 64] = mul(%0, 2.0)
%2: float32[8, 1] = reduce(%1, combiner=add, axes=[1])
return %2
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from weftgrad.ir.attention import Argument, ScoreModifier
from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import Const, Expr, Op
from weftgrad.ir.graph.control import Subgraph
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import Contract, Slot
from weftgrad.ir.graph.results import MultiResult
from weftgrad.ir.kernel.statements import Sealed
from weftgrad.ir.node import postorder

_SAID_ELSEWHERE = "op", "dtype", "shape"  # By the operation's name, and by its type.


def print_graph(graph: Graph, notes: Mapping[Expr, str] | None = None) -> str:
    """`notes` become comments on their nodes' lines."""
    lines = _lines(names := names_of(graph), notes or {})
    into = {output: f" into input({slot})" for output, slot in graph.overwrites}
    outputs = [text_of(x, names.__getitem__) + into.get(i, "") for i, x in enumerate(graph.outputs)]
    return "\n".join([*lines, f"return {', '.join(outputs)}"])


def _lines(names: Mapping[Expr, str], notes: Mapping[Expr, str]) -> list[str]:
    """A subgraph is indented under its operation, and has names of its own."""
    lines = []
    for node, name in names.items():
        note = f"  # {notes[node]}" if node in notes else ""
        lines.append(f"{name}: {type_of(node)} = {call_of(node, names.__getitem__)}{note}")
        for field, body in zip(node.field_names, node.fields, strict=True):
            if isinstance(body, Subgraph):
                own = _numbered(body.nodes)
                outputs = ", ".join(text_of(x, own.__getitem__) for x in body.outputs)
                inner = [*_lines(own, {}), f"return {outputs}"]
                lines += [f"    {field}:", *(f"        {line}" for line in inner)]
    return lines


def names_of(graph: Graph) -> dict[Expr, str]:
    return _numbered(graph.users)


def _numbered(nodes: Iterable[Expr]) -> dict[Expr, str]:
    shown = (node for node in nodes if not isinstance(node, Const))
    return {node: f"%{number}" for number, node in enumerate(shown)}


def type_of(node: Expr) -> str:
    if isinstance(node, MultiResult):
        return f"({', '.join(map(type_of, node.results()))})"
    return f"{node.dtype.name}{list(node.shape)}"


def operation_of(node: Expr) -> str:
    if isinstance(op := getattr(node, "op", None), Op):
        return op.value
    kind = "Input" if isinstance(node, Slot) else type(node).__name__
    return "".join(f"_{c.lower()}" if c.isupper() else c for c in kind)[1:]


def call_of(node: Expr, name_of: Callable[[Expr], str]) -> str:
    """Its operation, its inputs, and then each attribute that is not at its default."""
    if isinstance(node, Slot):
        return f"input({node.number})"
    arguments = [text_of(x, name_of) for x in node.inputs]
    if isinstance(node, Contract):
        return f"contract({', '.join([*arguments, *_einsum(node)])})"
    for name, value in zip(node.field_names, node.fields, strict=True):
        first = value[0] if isinstance(value, tuple) and value else value
        is_default = name in node.defaults and value == node.defaults[name]
        if not (isinstance(first, Expr | Subgraph) or is_default or name in _SAID_ELSEWHERE):
            arguments.append(f"{name}={text_of(value, name_of)}")
    return f"{operation_of(node)}({', '.join(arguments)})"


def _einsum(node: Contract) -> list[str]:
    """Its formula, with a letter for each label, and an equation for each of its windows."""

    def letters(*labels: int) -> str:
        return "".join(chr(ord("a") + label) if label < 26 else f"<{label}>" for label in labels)

    formula = f"{letters(*node.left_labels)},{letters(*node.right_labels)}->{letters(*node.labels)}"
    return [f'"{formula}"'] + [
        f"{letters(w.image)}={w.stride}*{letters(w.position)}+{w.dilation}*{letters(w.tap)}"
        + f"{-w.padding:+}" * bool(w.padding)
        for w in node.windows
    ]


def text_of(value: Any, name_of: Callable[[Expr], str]) -> str:
    """Of an operand or an attribute."""
    match value:
        case Const(float(number), dtype):
            shorter = (float(f"{number:.{digits}g}") for digits in range(3, 10))
            return repr(next((x for x in shorter if dtype.convert(x) == number), number))
        case Const(number):
            return repr(number)
        case Argument(number):
            return f"extra{number}" if number else "score"
        case Expr():
            return name_of(value)
        case DType():
            return value.name
        case Sealed():
            return value.kernel.name
        case ScoreModifier(body):
            return _formula(body)
        case tuple():
            return f"[{', '.join(text_of(item, name_of) for item in value)}]"
    return str(value)


def _formula(body: Expr) -> str:
    texts: dict[Expr, str] = {}
    for node in postorder([body], lambda node: node.inputs):
        texts[node] = call_of(node, texts.__getitem__)
    return text_of(body, texts.__getitem__)
