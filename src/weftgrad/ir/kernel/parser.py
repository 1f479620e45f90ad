"""Reads the text that `printer.py` writes. Python's parser finds the structure; nothing runs."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable
from typing import Any

from weftgrad.errors import CompilerError, WeftgradError
from weftgrad.ir.dtype import BY_NAME, DType
from weftgrad.ir.expr import (
    UNARY,
    Binary,
    Bitcast,
    Cast,
    Expr,
    Fma,
    IndexValue,
    Op,
    Unary,
    Where,
    const,
    less,
)
from weftgrad.ir.index import Index, Lane, Lookup, Size, Var, counter, minimum
from weftgrad.ir.kernel.images import Image
from weftgrad.ir.kernel.printer import NAMES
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
    Shuffle,
    Space,
    Special,
    Statement,
    Store,
    Switch,
    WarpShuffle,
    While,
)

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_KINDS: dict[Any, str] = {
    Expr: "a typed value",
    Size: "an index",
    Local: "a local",
    Buffer: "a buffer",
    DType: "a dtype",
    Statement: "a statement",
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "lane": Lane,
    "lookup": Lookup,
    "min": minimum,
    "where": Where,
    "rarely": lambda *operands: Where(*operands, rare=True),  # type: ignore[misc]
    "fma": Fma,
    "cast": Cast,
    "bitcast": Bitcast,
    "value": IndexValue.make,
    "shuffle": lambda a, b, *picks: Shuffle(a, b, picks),
    "warp_shuffle": WarpShuffle,
    "mma": MatrixMultiply,
    "ballot": Ballot,
    **{kind: lambda *operands, kind=kind: Intrinsic(kind, operands) for kind in Special},
    **{name: kind for kind, name in NAMES.items()},
}


def parse_kernel(text: str) -> Kernel:
    try:
        body = ast.parse(text).body
    except SyntaxError as error:
        raise CompilerError(f"line {error.lineno}: {error.msg}") from None
    if len(body) != 1 or not isinstance(body[0], ast.FunctionDef):
        raise CompilerError("a kernel is a single `def`")
    return _Parser().kernel(body[0])


def parse_size(text: str, variables: Iterable[Var]) -> Size:
    """Reads the `str` of a size."""
    parser = _Parser()
    parser.names |= {var.name: var for var in variables}
    size: Size = parser.value(ast.parse(text, mode="eval").body)
    return size


class _Parser:
    def __init__(self) -> None:
        self.names: dict[str, Any] = dict(BY_NAME)
        self.buffers: list[Buffer] = []
        self.axes: dict[str, list[tuple[Var, Any]]] = {"grid": [], "block": []}

    def kernel(self, source: ast.FunctionDef) -> Kernel:
        variables, buffers = [], []
        for parameter in source.args.args:  # The variables first, since sizes use them.
            match parameter.annotation:
                case ast.Subscript(ast.Name("int"), ast.Tuple([_, _] | [_, _, _]) as bounds):
                    variables.append(Var(parameter.arg, *self.value(bounds)))
                    self.names[parameter.arg] = variables[-1]
                case _:
                    buffers.append(parameter)
        for parameter in buffers:
            match parameter.annotation:
                case ast.Subscript(ast.Name("image"), ast.Tuple([_, _, _, _]) as facts):
                    self.declare(Image(parameter.arg, *self.value(facts)))
                case ast.Subscript(dtype, length) if isinstance(
                    size := self.value(length), int | Index
                ):
                    self.declare(Buffer(parameter.arg, self.read(dtype, DType), size))
                case _:
                    raise _unreadable(parameter)
        body = self.block(source.body)
        grid, block = (tuple(axes) for axes in self.axes.values())
        return Kernel(source.name, tuple(self.buffers), tuple(variables), grid, block, body)

    def declare(self, buffer: Buffer) -> None:
        self.buffers.append(buffer)
        self.names[buffer.name] = buffer

    def block(self, source: list[ast.stmt]) -> Block:
        statements = []
        for line in source:
            try:
                statements.append(self.statement(line))
            except (WeftgradError, TypeError, AttributeError, ValueError, KeyError) as error:
                raise CompilerError(f"line {line.lineno}: {error}") from None
        return tuple(s for s in statements if s is not None)

    def statement(self, source: ast.stmt) -> Statement | None:
        value, read = self.value, self.read
        match source:
            case ast.Pass():
                pass
            case ast.AnnAssign(ast.Name(name), ast.Subscript(ast.Name(kind), size), None):
                if kind in self.axes:
                    self.names[name] = counter(name, 0, value(size))
                    self.axes[kind].append((self.names[name], value(size)))
                else:
                    dtype, count = value(size)
                    self.declare(Buffer(name, dtype, count, Space(kind)))
            case ast.AnnAssign(ast.Name(name), annotation, x) if x is not None:
                match annotation:
                    case ast.Subscript(dtype, lanes):
                        self.names[name] = Local(name, read(dtype, DType), (value(lanes),))
                    case _:
                        self.names[name] = Local(name, read(annotation, DType))
                return Assign(self.names[name], read(x, Expr))
            case ast.Assign([ast.Name(name)], x) if name.startswith("_"):
                self.names[name] = value(x)
            case ast.Assign([ast.Name() as local], x):
                return Assign(read(local, Local), read(x, Expr))
            case ast.Assign([ast.Subscript() as element], x):
                place = value(element)
                return Store(place.buffer, place.offset, read(x, Expr), place.mask)
            case ast.Expr(ast.Call(ast.Name("atomic"), [ast.Name(op), element, x])):
                place = value(element)
                combiner = Op(op.removesuffix("_"))
                return Atomic(combiner, place.buffer, place.offset, read(x, Expr))
            case ast.Expr(ast.Call(ast.Name("barrier"), buffers)):
                return Barrier(tuple(map(value, buffers)))
            case ast.Expr(ast.Call(ast.Name(name)) as call) if name in _FUNCTIONS:
                return read(call, Statement)  # type: ignore[no-any-return]
            case ast.With([ast.withitem(ast.Call(ast.Name("role" | "roles" as name), head))], body):
                return _FUNCTIONS[name](*map(value, head), self.block(body))  # type: ignore[no-any-return]
            case ast.Break():
                return Break()
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), [start, stop]), body, []):
                first, end = read(start, Size), read(stop, Size)
                self.names[name] = var = counter(name, first, end)
                return Loop(var, first, end, self.block(body))
            case ast.While(condition, body, []):
                return While(read(condition, Expr), self.block(body))
            case ast.If(ast.Call(ast.Name("rarely"), [condition]), yes, no):
                return If(read(condition, Expr), self.block(yes), self.block(no), rare=True)
            case ast.If(condition, yes, no):
                return If(read(condition, Expr), self.block(yes), self.block(no))
            case ast.Match(x, [*cases, ast.match_case(ast.MatchAs(None, None), None, default)]):
                subject = read(x, Expr)
                blocks = tuple((value(c.pattern), self.block(c.body)) for c in cases)
                return Switch(subject, blocks, self.block(default))
            case _:
                raise _unreadable(source)
        return None

    def read(self, source: ast.expr, kind: Any) -> Any:
        if not isinstance(found := self.value(source), kind):
            raise _unreadable(source, _KINDS[kind])
        return found

    def value(self, source: ast.AST) -> Any:
        value, read = self.value, self.read
        match source:
            case ast.Constant("nan" | "inf" | "-inf" as text):
                return float(text)
            case ast.Constant(number):
                return number
            case ast.MatchValue(x):
                return value(x)
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.Name(name):
                raise CompilerError(f"line {source.lineno}: {name} is not defined")
            case ast.Tuple(items):
                return tuple(map(value, items))
            case ast.UnaryOp(ast.USub(), x):
                return -value(x)
            case ast.BinOp(a, op, b) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(a), value(b))
            case ast.Compare(a, [ast.Lt()], [b]):
                return less(value(a), value(b))
            case ast.Subscript(buffer, ast.Tuple([offset, mask])):
                return Load(read(buffer, Buffer), read(offset, Size), read(mask, Expr))
            case ast.Subscript(buffer, offset):
                return Load(read(buffer, Buffer), read(offset, Size))
            case ast.Call(ast.Name(name), [x]) if name in BY_NAME:
                return const(value(x), BY_NAME[name])
            case ast.Call(ast.Name(name), arguments) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(value, arguments))
            case ast.Call(ast.Name(name), arguments):
                operation = Op(name.removesuffix("_"))
                node: Callable[..., Any] = Unary if operation in UNARY else Binary
                return node(operation, *map(value, arguments))
        raise _unreadable(source)


def _unreadable(source: Any, wanted: str = "kernel IR") -> CompilerError:
    return CompilerError(f"line {source.lineno}: `{ast.unparse(source)}` is not {wanted}")
