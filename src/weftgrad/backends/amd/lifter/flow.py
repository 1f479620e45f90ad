"""Takes machine code and where it starts, and gives its control-flow graph."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from weftgrad.backends.amd.isa.decoder import decode
from weftgrad.backends.amd.isa.instruction import Instruction, Kind
from weftgrad.errors import FormatError

MOST_INSTRUCTIONS = 200_000  # Of one kernel, with the functions that it calls.
CALLS = ("s_call_b64", "s_swappc_b64")
COMPUTED_JUMPS = ("s_setpc_b64", "s_swappc_b64")
BARRIERS = ("s_barrier", "s_barrier_wait")  # A wave stops there, to go on in another block.
_ENDS = ("s_endpgm", "s_sethalt", "s_setpc_b64")
_BREAKPOINT = 3  # The trap that does nothing without a debugger.


@dataclass(frozen=True)
class Program:
    """The code of one kernel, and all that its meaning depends on."""

    name: str
    architecture: str
    wave: int
    code: bytes  # From the start of its image, so that offsets are addresses in that.
    entry: int
    mode: int  # Bits 0 to 3 say how floats round, and 4 to 7 which subnormals are kept.
    text: tuple[range, ...]  # The parts of `code` that are instructions.
    pointed_to: tuple[int, ...] = ()  # Functions whose addresses are in data.


@dataclass(frozen=True)
class Block:
    """A basic block."""

    instructions: list[Instruction]
    successors: tuple[int, ...]  # But for computed ones.


@dataclass(frozen=True)
class Graph:
    """The control-flow graph of the reachable blocks."""

    blocks: dict[int, Block]  # By their offset, with the entry first.
    computed: list[int]  # Where a computed jump may land.

    @cached_property
    def numbers(self) -> dict[int, int]:
        return {offset: number for number, offset in enumerate(self.blocks)}

    def exits(self, block: Block) -> tuple[int, ...]:
        is_computed = block.instructions[-1].name in COMPUTED_JUMPS
        return tuple(self.computed) if is_computed else block.successors

    @property
    def instructions(self) -> list[Instruction]:
        return [i for block in self.blocks.values() for i in block.instructions]


def is_branch(instruction: Instruction) -> bool:
    """Whether its last operand is the distance to its target."""
    return instruction.name.startswith(("s_cbranch_", "s_branch", "s_call_b64"))


def target_of(branch: Instruction) -> int:
    words = branch.operands[-1].number
    return branch.end + 4 * (words - (words >> 15 << 16))


def is_trap(instruction: Instruction) -> bool:
    return instruction.name == "s_trap" and instruction.operands[0].value != _BREAKPOINT


def _successors(instruction: Instruction) -> tuple[int, ...] | None:
    """None for an instruction that does not end its block."""
    name = instruction.name
    if is_branch(instruction):
        target = target_of(instruction)
        return (target,) if name == "s_branch" else (target, instruction.end)
    if name in _ENDS or is_trap(instruction):
        return ()
    return (instruction.end,) if name in BARRIERS or name in CALLS else None


def _address_made(start: Instruction, found: dict[int, Instruction]) -> int:
    """Code finds a function, or the far end of a branch, by adding a constant to its own place."""
    at = start.end
    while following := found.get(at):
        operands = following.operands
        if following.name in ("s_add_u32", "s_add_co_u32", "s_sub_u32", "s_sub_co_u32"):
            is_constant = operands[2].kind in (Kind.LITERAL, Kind.INTEGER)
            if is_constant and operands[1].value == start.operands[0].value:
                sign = 1 if "add" in following.name else -1
                return (start.end + sign * operands[2].number) % 2**32
        if _successors(following) is not None:
            break
        at = following.end
    return start.end


def find_graph(program: Program) -> Graph:
    found: dict[int, Instruction] = {}
    starts, computed, waiting = {program.entry}, set[int](), [program.entry]

    def is_text(offset: int) -> bool:
        return offset % 4 == 0 and any(offset in part for part in program.text)

    def reach(offsets: Collection[int]) -> None:
        waiting.extend(offsets)
        starts.update(offsets)

    while waiting:
        at, places = waiting.pop(), []
        while at not in found:
            if not is_text(at):
                raise FormatError(f"{program.name} runs out of its code, at {at:#x}")
            if len(found) == MOST_INSTRUCTIONS:
                raise FormatError(f"{program.name} has over {MOST_INSTRUCTIONS:,} instructions")
            found[at] = instruction = decode(program.code, at, program.architecture, program.wave)
            if instruction.name == "s_getpc_b64":
                places.append(instruction)
            if instruction.name in CALLS:
                computed.add(instruction.end)
            if instruction.name in COMPUTED_JUMPS:
                computed.update(program.pointed_to)
                reach(program.pointed_to)
            if (successors := _successors(instruction)) is not None:
                reach(successors)
                break
            at = instruction.end
        else:
            starts.add(at)
        made = [offset for i in places if is_text(offset := _address_made(i, found))]
        computed.update(made)
        reach(made)

    order = sorted(starts, key=lambda offset: (offset != program.entry, offset))
    return Graph({start: _block_at(start, found, starts) for start in order}, sorted(computed))


def _block_at(start: int, found: dict[int, Instruction], starts: set[int]) -> Block:
    instructions = [last := found[start]]
    while (successors := _successors(last)) is None and last.end not in starts:
        instructions.append(last := found[last.end])
    return Block(instructions, (last.end,) if successors is None else successors)
