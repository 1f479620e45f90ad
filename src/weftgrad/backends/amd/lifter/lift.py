"""Takes a kernel's control-flow graph, and gives kernel IR that runs one wave until it must stop.

That is a loop around a switch, with a case for each block. It serves any control flow, and lets a
wave leave at a barrier and come back later. Divergence needs nothing: the exec mask is only data.
"""

from __future__ import annotations

from dataclasses import dataclass

from weftgrad.backends.amd.isa.disassembler import text_of
from weftgrad.backends.amd.isa.instruction import Instruction, Kind
from weftgrad.backends.amd.lifter.flow import Block, Graph, Program
from weftgrad.backends.amd.lifter.meanings import meaning_of
from weftgrad.backends.amd.lifter.meanings.control import BLOCK, FUEL, go_to
from weftgrad.backends.amd.lifter.meanings.lanes import apply_dpp, with_indexing
from weftgrad.backends.amd.lifter.registers import Registers, UnsettledError
from weftgrad.backends.amd.lifter.routines.table import Routine
from weftgrad.backends.amd.lifter.state import (
    HEADER,
    ROUTINES,
    SCALARS,
    SPARES,
    VECTORS,
    Header,
    header,
)
from weftgrad.backends.amd.lifter.step import Lifting, Step, UnsupportedError
from weftgrad.codegen.builder import Builder
from weftgrad.errors import FormatError
from weftgrad.ir.dtype import int32, uint32, uint64
from weftgrad.ir.expr import const
from weftgrad.ir.kernel.statements import Kernel
from weftgrad.ir.target import Target

# After so many blocks a wave lets the others run. One of them may hold a lock that it waits for.
BLOCKS_IN_A_TURN = 4096


@dataclass(frozen=True)
class Lifted:
    kernel: Kernel
    routines: list[Routine]  # In the order of their table.
    registers: int  # The vector registers that a wave needs in memory.


def _halves_of(instruction: Instruction) -> tuple[Instruction, ...]:
    return (instruction, instruction.second) if instruction.second else (instruction,)


def _refusal(program: Program, instruction: Instruction, why: object) -> FormatError:
    text, data = text_of(instruction, program.architecture), instruction.data.hex(" ")
    where = f"at {instruction.offset:#x} in {program.name}"
    return FormatError(f"cannot lift `{text}` ({data}) {where}: {why}")


def check_known(program: Program, graph: Graph) -> None:
    """Much quicker than lifting, so it can be done for every kernel of a file."""
    for instruction in graph.instructions:
        if not all(meaning_of(half.name) for half in _halves_of(instruction)):
            raise _refusal(program, instruction, "the lifter does not have this instruction")


def _registers_used(graph: Graph, kind: Kind) -> int:
    halves = [half for whole in graph.instructions for half in _halves_of(whole)]
    if kind is Kind.VECTOR and any("rel" in i.name or "gpr_idx" in i.name for i in halves):
        return 256
    return max(
        (x.number + x.count for i in halves for x in i.operands if x.kind is kind), default=0
    )


def lift(program: Program, graph: Graph, target: Target) -> Lifted:
    check_known(program, graph)
    if program.mode & 15:
        raise FormatError(f"cannot lift {program.name}: it does not round floats to the nearest")
    b = Builder("wave", target)
    vectors = max(_registers_used(graph, Kind.VECTOR), 1)  # The first has the thread's ids.
    spares = vectors + _registers_used(graph, Kind.ACCUMULATOR)
    lifting = Lifting(program, graph, Registers(b, program.wave), vectors, spares, program.mode)
    b.assign(BLOCK, header(Header.BLOCK).cast(uint32))
    b.assign(FUEL, const(BLOCKS_IN_A_TURN, int32))
    with b.while_(FUEL > 0):
        with b.switch(BLOCK) as case:
            for number, block in enumerate(graph.blocks.values()):
                with case(number):
                    _lift_block(block, lifting)
        b.assign(FUEL, FUEL - 1)
    b.store(HEADER, int(Header.BLOCK), BLOCK.cast(uint64))
    kernel = b.finish().replace(buffers=(HEADER, SCALARS, VECTORS, ROUTINES))
    return Lifted(kernel, list(lifting.routines), spares + SPARES)


def _lift_block(block: Block, lifting: Lifting) -> None:
    registers, last = lifting.registers, block.instructions[-1]
    if last.end in lifting.graph.blocks:
        go_to(lifting, last.end)  # Unless its last instruction says otherwise.
    for instruction in block.instructions:
        try:
            try:
                _lift_instruction(instruction, lifting)
            except UnsettledError:
                registers.settle()
                _lift_instruction(instruction, lifting)
        except UnsupportedError as why:
            raise _refusal(lifting.program, instruction, why) from None
        if registers.is_full:
            registers.settle()
    registers.write_back()
    if lifting.graph.exits(block) and (lifting.mode != lifting.program.mode or lifting.indexed):
        raise _refusal(lifting.program, last, "a float mode or an index is in force beyond it")
    lifting.mode, lifting.indexed = lifting.program.mode, 0


def _lift_instruction(instruction: Instruction, lifting: Lifting) -> None:
    steps = [Step(half, lifting) for half in _halves_of(instruction)]
    for step in steps:
        meaning = meaning_of(step.name)
        assert meaning is not None
        apply_dpp(step)
        if lifting.indexed and step.name.startswith("v_"):
            with_indexing(step, meaning)
        else:
            meaning(step)
    for step in steps:
        step.commit()
