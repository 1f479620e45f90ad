"""The Module: what each graph pass takes and gives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import cached_property
from typing import NamedTuple

from weftgrad.codegen.nest import Nest
from weftgrad.compiler.layout import Layout
from weftgrad.ir import watching
from weftgrad.ir.dtype import DType
from weftgrad.ir.expr import Expr
from weftgrad.ir.graph.control import ControlFlow
from weftgrad.ir.graph.exchanges import Communication
from weftgrad.ir.graph.graph import Graph
from weftgrad.ir.graph.primitives import Slot
from weftgrad.ir.index import Size, Var
from weftgrad.ir.kernel.dots import DotInstruction
from weftgrad.ir.kernel.statements import Buffer, Kernel, Load
from weftgrad.ir.node import Node, find, ir_node, postorder
from weftgrad.ir.plan import Placement, Plan
from weftgrad.ir.rewrite import RuleSet, rewrite
from weftgrad.ir.target import Target

Devices = tuple[str, ...]


class Stage(IntEnum):
    """How far a Module has been compiled. `verifier.py` lists what holds at each stage."""

    RECORDED = auto()
    CANONICAL = auto()
    LOWERED = auto()
    MATERIALIZED = auto()
    FUSED = auto()
    NESTED = auto()
    PLANNED = auto()


@ir_node
class Opaque(Expr):
    """What a loop or a branch leaves in the buffer that this is stored to."""

    reads: tuple[Load, ...]  # All of each buffer that it only reads.
    dtype: DType

    def infer(self) -> None:
        self.derive(shape=())


class Block(NamedTuple):
    """A compiled body. It runs while `counter` is below `trips`, and `flag` is as `wanted`."""

    ops: Sequence[FusedOp]
    counter: Var
    trips: Size | None
    flag: Buffer | None
    swaps: Mapping[int, tuple[Buffer, Buffer]]  # For a double-buffered carry: now, and next.
    wanted: bool = True


@dataclass(eq=False)
class FusedOp:
    """Nodes that are computed together: a loop nest for a template, a transfer, or control flow."""

    nest: Nest
    devices: Devices
    # For a buffer that is written only in part: the one whose elements it must hold beforehand.
    bases: Mapping[Buffer, Buffer] = field(default_factory=dict)
    communication: Communication | None = None  # Then the nest only says what is read and written.
    members: tuple[Expr, ...] = ()  # The materialised nodes that it computes.
    control: ControlFlow | None = None  # Then, too, the nest only says what is read and written.
    blocks: tuple[Block, ...] = ()  # Its bodies, once they are compiled.

    @cached_property
    def loads(self) -> list[Load]:
        return find(Load, self.nest)

    @cached_property
    def loaded(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads))

    @cached_property
    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.nest.stores]

    @cached_property
    def reads(self) -> list[Buffer]:
        read = [*self.loaded, *self.bases.values()]
        return [buffer for buffer in dict.fromkeys(read) if buffer not in self.writes]


@dataclass(frozen=True, eq=False)
class Module:
    """A graph on its way to a Plan. A pass returns a changed copy, or the module itself."""

    graph: Graph
    targets: Mapping[str, Target]  # Of each of the graph's devices.
    generate: Callable[[Nest, Target], list[Kernel]]  # Picks a template and runs it.
    optimize: bool = True
    stage: Stage = Stage.RECORDED
    verify: bool = False  # Whether each pass's result is checked.

    placements: tuple[Placement, ...] = ()  # Of each output, as sharding decides.
    layout: Layout = field(default_factory=Layout)
    # From MATERIALIZED on: the nodes that have a buffer, in topological order, and why they do.
    buffers: Mapping[Expr, Buffer] = field(default_factory=dict)
    reasons: Mapping[Expr, str] = field(default_factory=dict)
    # From FUSED on: the kernels in running order, and whose memory a buffer reuses, if any.
    ops: Sequence[FusedOp] = ()
    aliases: Mapping[Buffer, Buffer] = field(default_factory=dict)
    plan: Plan | None = None

    def with_outputs(self, outputs: Sequence[Expr]) -> Module:
        graph = self.graph.replace(outputs=tuple(outputs))
        return self if graph is self.graph else replace(self, graph=graph)

    def rewritten(self, rules: RuleSet) -> Module:
        """With the rules applied to its graph until none matches."""
        became: dict[Node, Expr] = {}
        outputs = rewrite(self.graph.outputs, rules, became)
        watching.watcher.replaced(became.items())
        return self.with_outputs(outputs)

    @property
    def inputs(self) -> list[Buffer]:
        return [self.buffers[slot] for slot in self.graph.slots]

    @property
    def outputs(self) -> list[Buffer]:
        return [self.buffers[node] for node in self.graph.outputs]

    @property
    def overwrites(self) -> dict[Buffer, Buffer]:
        """For an output that is an input's next value: that input, which donates its memory."""
        inputs, outputs = self.inputs, self.outputs
        return {outputs[output]: inputs[slot] for output, slot in self.graph.overwrites}

    def writers(self) -> dict[Buffer, int]:
        """For each buffer that is written: the position in `ops` of its last writer."""
        return {buffer: i for i, op in enumerate(self.ops) for buffer in op.writes}

    def readers(self) -> defaultdict[Buffer, list[int]]:
        """For each buffer: the positions in `ops` of its readers, in order."""
        readers: defaultdict[Buffer, list[int]] = defaultdict(list)
        for i, op in enumerate(self.ops):
            for buffer in op.reads:
                readers[buffer].append(i)
        return readers

    @property
    def all_ops(self) -> list[FusedOp]:
        """With those in bodies, at any depth."""
        return postorder(self.ops, lambda op: [x for block in op.blocks for x in block.ops])

    @property
    def is_for_gpus(self) -> bool:
        return all(target.threads for target in self.targets.values())

    @property
    def dots(self) -> list[DotInstruction]:
        """Those that every target has."""
        first, *others = (target.dots for target in self.targets.values())
        return [dot for dot in first if all(dot in other for other in others)]

    @cached_property
    def constants(self) -> set[Expr]:
        """The nodes that depend on `constant_inputs` alone, and so can be computed once."""
        graph = self.graph
        slots = graph.constant_inputs if self.optimize and len(self.targets) == 1 else ()
        found: set[Expr] = {graph.slots[number] for number in slots}
        for node in graph.users if found else ():
            read = [x for x in node.inputs if x.kinds & Slot.bit]
            if read and found.issuperset(read) and not node.symbols:
                found.add(node)
        return found

    @property
    def most_buffers(self) -> int | None:
        """How many arguments a kernel may have on every target, if any has a limit."""
        return min((t.most_buffers for t in self.targets.values() if t.most_buffers), default=None)
