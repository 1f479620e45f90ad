"""Kernel IR as text. The syntax is a subset of Python's, and `parser.py` reads it back.

Names such as `_3` only abbreviate an expression that is long or used twice.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from weftgrad.errors import CompilerError
from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import (
    TRUE,
    Binary,
    Bitcast,
    Cast,
    Const,
    Expr,
    Fma,
    IndexValue,
    Negative,
    Unary,
    Where,
)
from weftgrad.ir.index import Index, Size, Var
from weftgrad.ir.kernel import asynchronous
from weftgrad.ir.kernel.available import Available
from weftgrad.ir.kernel.dots import DOT_NAMES
from weftgrad.ir.kernel.images import IMAGE_NAMES, Image
from weftgrad.ir.kernel.raw import RAW_NAMES
from weftgrad.ir.kernel.statements import (
    Assign,
    Atomic,
    Ballot,
    Barrier,
    Block,
    Break,
    Buffer,
    If,
    Intrinsic,
    Kernel,
    Load,
    Local,
    Loop,
    MatrixMultiply,
    Prefetch,
    Require,
    Shuffle,
    Statement,
    Store,
    Switch,
    WarpShuffle,
    While,
)
from weftgrad.ir.node import Node, postorder, walk

# Of the nodes that are written as a call on their fields.
NAMES = (
    asynchronous.NAMES
    | RAW_NAMES
    | IMAGE_NAMES
    | DOT_NAMES
    | {Require: "require", Prefetch: "prefetch"}
)
_LONGEST_INLINE = 48


def print_kernel(kernel: Kernel) -> str:
    return _Printer(kernel).text()


def _name_of(op: str) -> str:
    return f"{op}_" if op in ("and", "or", "not", "min") else op  # Python, or an index, has these.


def _range_of(var: Var) -> str:
    return f"{var.low}, {var.high}" + ("" if var.hint is None else f", {var.hint}")


def _type_of(argument: Buffer) -> str:
    if isinstance(argument, Image):
        return (
            f"image[{argument.dtype.name}, {argument.width}, {argument.height}, {argument.pitch}]"
        )
    return f"{argument.dtype.name}[{argument.size}]"


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 1
        self.names: Available[str] = Available()
        self.count = 0
        self.declared: set[Local] = set()
        self.uses = Counter(child for node in walk(kernel) for child in node.children)

    def text(self) -> str:
        k = self.kernel
        parameters = [f"{b.name}: {_type_of(b)}" for b in k.arguments]
        parameters += [f"{v.name}: int[{_range_of(v)}]" for v in k.variables]
        for b in k.buffers:
            if b not in k.arguments:
                self.line(f"{b.name}: {b.space}[{b.dtype.name}, {b.size}]")
        for kind, axes in (("grid", k.grid), ("block", k.block)):
            for var, extent in axes:
                self.line(f"{var.name}: {kind}[{self.value(extent)}]")
        self.depth = 0
        self.block(k.body)
        return "\n".join([f"def {k.name}({', '.join(parameters)}):", *self.lines, ""])

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def block(self, block: Block, heading: str | None = None) -> None:
        if heading:
            self.line(heading)
        self.depth += 1
        outer = set(self.declared)
        with self.names.scope():
            for statement in block:
                self.statement(statement)
                self.names.overwrite(statement.writes)
            if not block:
                self.line("pass")
        self.declared = outer
        self.depth -= 1

    def statement(self, statement: Statement) -> None:
        value = self.value
        match statement:
            case Assign(local, x) if local in self.declared:
                self.line(f"{local.name} = {value(x)}")
            case Assign(local, x):
                self.declared.add(local)
                lanes = "".join(f"[{n}]" for n in local.shape)
                self.line(f"{local.name}: {local.dtype.name}{lanes} = {value(x)}")
            case Store(buffer, offset, x, mask):
                self.line(f"{self.element(buffer, offset, mask)} = {value(x)}")
            case Atomic(op, buffer, offset, x):
                self.line(
                    f"atomic({_name_of(op)}, {self.element(buffer, offset, TRUE)}, {value(x)})"
                )
            case Barrier(buffers):
                self.line(f"barrier({', '.join(b.name for b in buffers)})")
            case Break():
                self.line("break")
            case Loop(var, start, stop, body):
                heading = f"for {var.name} in range({value(start)}, {value(stop)}):"
                self.names.overwrite(statement.writes)
                self.block(body, heading)
            case While(condition, body):
                self.names.overwrite(statement.writes)
                self.block(body, f"while {self.inline(condition)}:")
            case If(condition, yes, no, rare):
                text = value(condition)
                self.block(yes, f"if rarely({text}):" if rare else f"if {text}:")
                if no:
                    self.block(no, "else:")
            case Switch(x, cases, default):
                self.line(f"match {value(x)}:")
                self.depth += 1
                for label, body in (*cases, ("_", default)):
                    self.block(body, f"case {label}:")
                self.depth -= 1
            case _ if statement.blocks():  # The last field is the block.
                heading = NAMES[type(statement)] + self.field(statement.fields[:-1])
                self.block(statement.blocks()[0], f"with {heading}:")
            case _:
                self.line(self.spell(statement))

    def field(self, field: Any) -> str:
        if isinstance(field, tuple):
            return f"({', '.join(map(self.field, field))}{',' * (len(field) == 1)})"
        if isinstance(field, str):
            return repr(field)
        return field.name if isinstance(field, DType) else self.value(field)

    def element(self, buffer: Buffer, offset: Size, mask: Expr) -> str:
        condition = "" if mask is TRUE else f", {self.value(mask)}"
        return f"{buffer.name}[{self.value(offset)}{condition}]"

    def inline(self, root: Node) -> str:
        """Without abbreviations, for an expression that is evaluated more than once."""
        with self.names.scope():
            for node in walk(root):
                self.names[node] = self.spell(node)
            return self.names[root]

    def value(self, root: Node | int) -> str:
        if isinstance(root, int):
            return str(root)
        if root not in self.names:
            for node in postorder([root], lambda n: [c for c in n.children if c not in self.names]):
                text = self.spell(node)
                shared = self.uses[node] > 1 and node.children and len(text) > 16
                if shared or (len(text) > _LONGEST_INLINE and node is not root):
                    self.line(f"_{self.count} = {text}")
                    text, self.count = f"_{self.count}", self.count + 1
                self.names[node] = text
        return self.names[root]

    def spell(self, node: Node) -> str:
        def call(name: str, *arguments: Node | int | str) -> str:
            texts = (a if isinstance(a, str) else self.value(a) for a in arguments)
            return f"{name}({', '.join(texts)})"

        match node:
            case Buffer(name) | Local(name):
                return name
            case Index():
                return node.show(self.value)
            case Const(value, dtype):
                return call(dtype.name, repr(value if math.isfinite(value) else str(value)))
            case Load(buffer, offset, mask):
                return self.element(buffer, offset, mask)
            case Unary(op) | Binary(op):
                return call(_name_of(op), *node.inputs)
            case Where(rare=rare):
                return call("rarely" if rare else "where", *node.inputs)
            case Fma():
                return call("fma", *node.inputs)
            case Cast(x, dtype) | Bitcast(x, dtype):
                return call(type(node).__name__.lower(), x, dtype.name)
            case IndexValue(index, dtype):
                return call("value", index, dtype.name)
            case Negative(index):
                return f"{self.value(index)} < 0"
            case Shuffle(a, b, picks):
                return call("shuffle", a, b, *picks)
            case WarpShuffle():
                return call("warp_shuffle", *node.inputs)
            case MatrixMultiply():
                return call("mma", *node.fields)
            case Ballot(condition):
                return call("ballot", condition)
            case Intrinsic(kind, operands):
                return call(kind, *operands)
            case _ if type(node) in NAMES:
                return call(NAMES[type(node)], *map(self.field, node.fields))
        raise CompilerError(f"{type(node).__name__} does not belong in a kernel")
