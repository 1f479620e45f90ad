"""Asynchronous statements as calls of the functions in `cuda_asynchronous.py`."""

from __future__ import annotations

from collections.abc import Sequence

from weftgrad.codegen.render.c.cuda_asynchronous import descriptor_bits, wgmma
from weftgrad.codegen.render.c.dialects import Dialect
from weftgrad.codegen.render.c.expressions import Expressions
from weftgrad.errors import CompilerError
from weftgrad.ir.index import Size
from weftgrad.ir.kernel.asynchronous import (
    WARP,
    WARPGROUP,
    Arrive,
    AsyncCopy,
    Await,
    AwaitCopies,
    AwaitProducts,
    AwaitStores,
    BulkLoad,
    BulkStore,
    Descriptor,
    GroupMultiply,
    Roles,
    StoreMatrices,
)
from weftgrad.ir.kernel.statements import Buffer, Local, Statement


class Asynchronous(Expressions):
    """The C renderer's second layer: the statements of `ir/kernel/asynchronous.py`."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self.arrays: dict[Local, str] = {}  # The locals that products take, which are C arrays.
        self.helpers: dict[str, str] = {}
        self.is_alone = False  # In a role of one thread.

    def address(self, buffer: Buffer, offset: Size) -> str:
        return f"&{self.element(buffer, offset)}"

    def call(self, function: str, *arguments: object, condition: str = "") -> None:
        text = f"{function}({', '.join(map(str, arguments))});"
        self.write(f"if ({condition}) {text}" if condition else text)

    def asynchronous(self, statement: Statement) -> None:
        match statement:
            case AsyncCopy(buffer, offset, source, source_offset, mask):
                on, start = self.scalar(mask), self.symbols[source][0]
                origin = f"{on} ? {self.address(source, source_offset)} : {start}"
                self.call("async_copy", self.address(buffer, offset), origin, f"{on} ? 16 : 0")
            case AwaitCopies(pending):
                self.call(f"await_copies<{pending}>")
            case StoreMatrices(buffer, offset, value):
                self.call("stmatrix", self.address(buffer, offset), *self.words(value, 8))
            case Roles():
                self.roles(statement)
            case Arrive(barriers, index, nbytes):
                arguments = self.address(barriers, index), *[nbytes] * bool(nbytes)
                if not self.is_alone:
                    self.call("warp_barrier")
                one = "" if self.is_alone else f"thread_index() % {WARP} == 0"
                self.call("arrive", *arguments, condition=one)
            case Await(barriers, index, parity):
                self.call("await_phase", self.address(barriers, index), self.index(parity))
            case BulkLoad(tiles, offset, tensor, corner, barriers, index):
                ends = self.address(tiles, offset), *self.symbols[tensor]
                self.call("bulk_load", *ends, self.address(barriers, index), *self.corner(corner))
            case BulkStore(tiles, offset, tensor, corner):
                ends = self.address(tiles, offset), *self.symbols[tensor]
                self.call("fence_for_engines")
                self.call("warp_barrier")
                self.call("bulk_store", *ends, *self.corner(corner), condition="is_elected()")
            case AwaitStores(pending):
                self.call(f"await_stores<{pending}>")
                self.call("warp_barrier")  # Only the elected thread had any to wait for.
            case GroupMultiply():
                self.group_multiply(statement)
            case AwaitProducts(pending, freed):
                self.call(f"wgmma_wait<{pending}>")
                for local in freed:
                    self.call("pin", self.arrays[local])
            case _:
                raise CompilerError(f"the C renderer cannot run {type(statement).__name__}")

    def corner(self, corner: Sequence[Size]) -> list[str]:
        return [self.index(x) for x in reversed(corner)]

    def roles(self, roles: Roles) -> None:
        """ptxas moves registers only between the branches of one if and else."""
        with self.braces("if (thread_index() == 0)"):
            for barriers, count in roles.barriers:
                for index in range(barriers.max_size):
                    self.call("init_barrier", self.address(barriers, index), count)
        self.call("fence_for_engines")
        self.call("barrier")
        warp, first = self.define("u32", f"warp_shuffle(thread_index() / {WARP}, 0)", "warp"), 0
        for number, role in enumerate(roles.body, 1):
            end = first + role.warpgroups * WARPGROUP // WARP
            test = "" if number == len(roles.body) else f"if ({warp} < {end})"
            with self.braces(f"{'else ' * bool(first)}{test}"):
                if role.registers:
                    verb = "take" if role.registers > roles.registers else "keep"
                    self.call(f"{verb}_registers<{role.registers}>")
                self.is_alone = role.threads == 1
                with self.braces(f"if ({warp} == {first} && is_elected())" * self.is_alone):
                    self.block(role.body)
            first = end

    def group_multiply(self, product: GroupMultiply) -> None:
        def steps(x: Descriptor | Local) -> list[str]:
            depths = range(0, product.depth, 16)
            if isinstance(x, Local):
                return [f"{self.arrays[x]} + {depth // 4}" for depth in depths]
            address = f"shared_address({self.address(x.tiles, x.offset)}) >> 4 & 0x3fff"
            first = self.define("u64", f"({address}) | {descriptor_bits(x):#x}ull")
            return [f"{first} + {2 * x.advance(depth) // 16}" for depth in depths]

        name, text = wgmma(product)
        self.helpers[name] = text
        pairs, adds = (
            zip(steps(product.a), steps(product.b), strict=True),
            self.scalar(product.adds),
        )
        for local in (x for x in (product.sums, product.a) if isinstance(x, Local)):
            self.call("pin", self.arrays[local])
        self.call("wgmma_fence")
        for number, (a, b) in enumerate(pairs):
            self.call(name, self.arrays[product.sums], a, b, "true" if number else adds)
        self.call("wgmma_commit")
