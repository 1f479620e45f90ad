"""The text of one LLVM function: types, constants, and a growing list of instructions."""

from __future__ import annotations

import itertools
import struct
from dataclasses import dataclass

from weftgrad.ir.dtype import DType, Number


@dataclass(slots=True)  # Not frozen, which would make each several times as slow to build.
class Value:
    """An operand. It formats as LLVM writes it, with its type first."""

    element: str
    lanes: int  # 0 for a scalar.
    name: str

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """How the type is spelled in the name of an intrinsic."""
        names = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
        element = names.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element

    def __str__(self) -> str:
        if self.lanes:
            return f"<{self.lanes} x {self.element}> {self.name}"
        return f"{self.element} {self.name}"


def type_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def element_of(dtype: DType) -> str:
    """Narrow floats are held as bits. LLVM's own types for them call helpers that a JIT lacks."""
    if dtype.is_float and dtype.bitsize >= 32:
        return "float" if dtype.bitsize == 32 else "double"
    return f"i{dtype.bitsize}"


def integer(value: int, element: str = "i64") -> Value:
    half = 1 << int(element[1:]) - 1
    return Value(element, 0, str((value + half) % (2 * half) - half))


def literal(value: Number, dtype: DType) -> Value:
    element = element_of(dtype)
    if dtype.kind == "bool":
        return Value(element, 0, "true" if value else "false")
    if dtype.is_int:
        return integer(int(value), element)
    if dtype.bitsize >= 32:  # Both are written as the bits of a double.
        return Value(element, 0, "0x" + struct.pack(">d", value).hex().upper())
    return integer(dtype.bits_of(value), element)


def integers(values: list[int] | tuple[int, ...], element: str = "i32") -> Value:
    return Value(element, len(values), f"<{', '.join(f'{element} {v}' for v in values)}>")


class Function:
    """A minimal IR builder: each method appends instructions, and gives the resulting Value."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: list[str] = []  # Definitions, for the module that holds it.
        self.label = "entry"
        self._numbers = itertools.count()
        self.start("entry")

    def fresh(self, hint: str = "t") -> str:
        return f"{hint}.{next(self._numbers)}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def define(self, element: str, lanes: int, instruction: str) -> Value:
        name = f"%t.{next(self._numbers)}"
        self.lines.append(f"  {name} = {instruction}")
        return Value(element, lanes, name)

    def constant(self, data: bytes | bytearray) -> Value:
        """A pointer to these bytes."""
        name, text = f"@{self.fresh('bytes')}", "".join(f"\\{byte:02x}" for byte in data)
        self.constants.append(f'{name} = private constant [{len(data)} x i8] c"{text}", align 64')
        return Value("ptr", 0, name)

    def spread(self, x: Value, lanes: int) -> Value:
        """A splat: `x` in every lane, unless it is a vector already."""
        if x.lanes or not lanes:
            return x
        if not x.name.startswith("%"):
            return Value(x.element, lanes, f"splat ({x})")
        vector = type_of(x.element, lanes)
        first = self.define(x.element, lanes, f"insertelement {vector} poison, {x}, i32 0")
        picks = f"<{lanes} x i32> zeroinitializer"
        return self.define(x.element, lanes, f"shufflevector {first}, {vector} poison, {picks}")

    def alike(self, *operands: Value) -> list[Value]:
        lanes = max([x.lanes for x in operands])
        return [self.spread(x, lanes) for x in operands]

    def binary(self, op: str, a: Value, b: Value | int) -> Value:
        b = integer(b, a.element) if isinstance(b, int) else b
        if a.lanes != b.lanes:
            a, b = self.alike(a, b)
        return self.define("i1" if "cmp" in op else a.element, a.lanes, f"{op} {a}, {b.name}")

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        yes, no = self.alike(self.spread(yes, condition.lanes), no)
        return self.define(yes.element, yes.lanes, f"select {condition}, {yes}, {no}")

    def convert(self, op: str, x: Value, element: str) -> Value:
        if x.element == element:
            return x
        return self.define(element, x.lanes, f"{op} {x} to {type_of(element, x.lanes)}")

    def resize(self, x: Value, element: str, signed: bool = True) -> Value:
        narrower = int(element[1:]) < int(x.element[1:])
        return self.convert("trunc" if narrower else "sext" if signed else "zext", x, element)

    def intrinsic(self, name: str, *operands: Value, flag: str = "") -> Value:
        x, *_ = alike = self.alike(*operands)
        arguments = ", ".join(map(str, alike)) + flag
        call = f"call {x.type} @llvm.{name}.{x.suffix}({arguments})"
        return self.define(x.element, x.lanes, call)

    def shuffle(self, a: Value, b: Value, picks: tuple[int, ...]) -> Value:
        if len(picks) == 1:
            source, lane = divmod(picks[0], a.lanes)
            return self.define(a.element, 0, f"extractelement {(a, b)[source]}, i32 {lane}")
        return self.define(a.element, len(picks), f"shufflevector {a}, {b}, {integers(picks)}")

    def fenced(self, x: Value) -> Value:
        """The same vector, with its origin hidden from instruction selection. It costs nothing."""
        if x.lanes < 2:
            return x
        if not x.element.startswith("i"):
            return self.intrinsic("arithmetic.fence", x)
        bits = int(x.element[1:])
        if spare := -x.lanes * bits % 64 // bits:  # Only floats can be fenced: fill whole pairs.
            filled = self.fenced(self.shuffle(x, x, (*range(x.lanes), *[0] * spare)))
            return self.shuffle(filled, filled, tuple(range(x.lanes)))
        element, lanes = ("double", x.lanes) if bits == 64 else ("float", x.lanes * bits // 32)
        floats = self.define(element, lanes, f"bitcast {x} to {type_of(element, lanes)}")
        return self.define(x.element, x.lanes, f"bitcast {self.fenced(floats)} to {x.type}")


class CpuFunction(Function):
    """A Function that works around bugs in LLVM's x86 instruction selection."""

    def intrinsic(self, name: str, *operands: Value, flag: str = "") -> Value:
        """A fence keeps LLVM from seeing a distance in `umax(a, b) - umin(a, b)`.

        Where no instruction does `umin`, and it knows that a >= b, LLVM 22 makes that a signed
        `abs(a - b)`, which is wrong from half of the range on.
        """
        result = super().intrinsic(name, *operands, flag=flag)
        return self.fenced(result) if name == "umin" and result.element != "i8" else result

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        """A fence hides from LLVM that one arm is part of the other.

        With AVX-512, LLVM 22 makes `c ? a & ~3 | b & 3 : a` a single masked `vpternlog`, and gives
        it the wrong truth table (llvm-project issue 157929).
        """
        yes, no = self.alike(self.spread(yes, condition.lanes), no)
        if no.element in ("i32", "i64") and no.name != f"splat ({no.element} 0)":
            no = self.fenced(no)
        return super().select(condition, yes, no)
