"""The nodes of `ir/kernel/raw.py` as LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable

from weftgrad.codegen.render.llvm.text import Function, Value, element_of, type_of
from weftgrad.ir.kernel.raw import AddressOf, CallKernel, CompareSwap, Fence, LaneBits, Peek, Poke
from weftgrad.ir.kernel.statements import Kernel, Statement, statements_in
from weftgrad.ir.node import Node

Evaluate = Callable[[Node | int], Value]
RAW_STATEMENTS = Poke | CompareSwap | Fence | CallKernel


def make_room_for_calls(f: Function, kernel: Kernel) -> None:
    """In the first block, where it becomes part of the frame."""
    counts = [len(s.arguments) for s in statements_in(kernel.body) if isinstance(s, CallKernel)]
    if counts:
        f.do(f"%passed = alloca i64, i32 {max(counts)}")


def _pointer(f: Function, address: Value) -> Value:
    return f.convert("inttoptr", address, "ptr")


def raw_value(f: Function, node: AddressOf | Peek | LaneBits, value: Evaluate) -> Value:
    match node:
        case AddressOf(buffer):
            return f.convert("ptrtoint", value(buffer), "i64")
        case Peek(address, dtype, lanes):
            element, pointer = element_of(dtype), _pointer(f, value(address))
            return f.define(element, lanes, f"load {type_of(element, lanes)}, {pointer}, align 1")
        case LaneBits(condition):
            bits = value(condition)
            packed = f.define(f"i{bits.lanes}", 0, f"bitcast {bits} to i{bits.lanes}")
            return f.resize(packed, "i64", signed=False)


def raw_statement(
    f: Function, statement: Statement, value: Evaluate, symbols: dict[Node, Value]
) -> None:
    match statement:
        case Poke(address, x):
            f.do(f"store {value(x)}, {_pointer(f, value(address))}, align 1")
        case CompareSwap(address, seen, new):
            operands = f"{_pointer(f, value(address))}, {value(seen)}, {value(new)}"
            element = element_of(seen.dtype)
            pair = f.define(f"{{{element}, i1}}", 0, f"cmpxchg {operands} seq_cst seq_cst")
            symbols[seen] = f.define(element, 0, f"extractvalue {pair}, 0")
        case Fence():
            f.do("fence seq_cst")
        case CallKernel(_, address, arguments):
            for number, argument in enumerate(map(value, arguments)):
                word = argument if argument.element == "ptr" else f.resize(argument, "i64", False)
                place = f.define("ptr", 0, f"getelementptr i64, ptr %passed, i64 {number}")
                f.do(f"store {word}, {place}")
            f.do(f"call void {_pointer(f, value(address)).name}(ptr %passed, i64 0, ptr null)")
