"""WMMA and MFMA: unpacks A, B and C from the lanes, multiplies, and packs D."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import cache

from weftgrad.backends.amd.lifter.bits import clipped, field, halves, joined, long, signed, unsigned
from weftgrad.backends.amd.lifter.routines.faults import record_fault
from weftgrad.backends.amd.lifter.routines.table import SITE, Routine, register
from weftgrad.backends.amd.lifter.state import HEADER, VECTORS, WORK_BYTES, Fault
from weftgrad.codegen.builder import Builder
from weftgrad.ir.dtype import BY_NAME, UNSIGNED, DType, float32, float64, int64, uint32
from weftgrad.ir.expr import Expr, IndexValue
from weftgrad.ir.index import Lane, Lookup, Size, Var
from weftgrad.ir.kernel.statements import Buffer, Load

A, B, C, D, PICKS = map(register, (*"abcd", "picks"))
C_STEP = Var("c_step", 0, 1)  # 0 if all of C is in one register, or pair, as a constant is.
# The lane that each lane takes its part of B from, for each value of `blgp`.
_B_LANES: tuple[Callable[..., Size], ...] = (
    lambda i: i,
    lambda i: i % 32,
    lambda i: i % 32 + 32,
    lambda i: (i + 16) % 64,
    *(lambda i, row=row: i % 16 + 16 * row for row in range(4)),
)


@dataclass(frozen=True)
class Factor:
    kind: str  # The name of a float dtype, "xf32", or "int" or "uint".
    bits: int
    registers: int
    negated: int = 0  # A bit for the even elements, and one for the odd.

    @property
    def per_lane(self) -> int:
        return 32 * self.registers // self.bits


@dataclass(frozen=True)
class Product:
    family: str  # "gfx1100", "gfx1201" or "gfx942".
    wave: int
    m: int  # Also n.
    k: int
    blocks: int  # Separate products.
    a: Factor
    b: Factor
    result: str  # The name of its dtype.
    high_half: bool = False  # Where RDNA3 has a result of 16 bits.
    c_sign: int = 0  # A bit for its negative, and one for its magnitude.
    saturates: bool = False
    sharing: int = 1  # So many blocks take the A of the one whose number among them is `shared`.
    shared: int = 0
    b_lanes: int = 0
    # A sparse A has two of each four elements, and PICKS says which, from this bit of each lane.
    first_pick: int | None = None

    @property
    def k_of_a(self) -> int:
        return self.k if self.first_pick is None else self.k // 2

    def place_in_c(self, lane: Size, e: Size) -> tuple[Size, Size]:
        """The block and the row of a lane's element `e`. Its column is the lane's own."""
        m, group = self.m, lane // self.m
        if self.family == "gfx1100":
            return 0, self.wave // 16 * e + group
        if self.family == "gfx1201":
            return 0, 8 * (group % 2) + 4 * (group // 2) + e
        if self.result == "float64":
            return (0, 4 * e + group) if m == 16 else (group % 4, group // 4)
        if m == 4:
            return group, e
        return e // (m * m // 64), e % (m * m // 64) // 4 * (256 // m) + 4 * group + e % 4


def _number(bits: Expr, kind: str, width: int, wide: DType) -> Expr:
    if kind in ("int", "uint"):
        return signed(field(bits, 0, width, extend=kind == "int")).cast(wide)
    if kind == "xf32":
        return (bits & 0xFFFF_E000).bitcast(float32)
    return bits.cast(UNSIGNED[width]).bitcast(BY_NAME[kind]).cast(wide)


class _Writer:
    def __init__(self, b: Builder, product: Product, work: Buffer) -> None:
        self.b, self.p, self.work = b, product, work
        self.lanes = Lane(product.m)  # A row of B or C, or a column of A.
        self.factor_size = product.blocks * product.k * product.m
        self.dtype = BY_NAME[product.result]

    def held(self, first: Size, lanes: Size, bits: int) -> Expr:
        low, high = (Load(VECTORS, (first + i) * self.p.wave + lanes) for i in range(2))
        return joined(low, high) if bits == 64 else low

    def unpack(self, factor: Factor, first: Var, depth: int, start: int, pattern: int) -> None:
        """As [block, k, row of A or column of B]. Any order of k will do that both share."""
        p, b = self.p, self.b
        each, per_lane = max(32 // factor.bits, 1), factor.per_lane
        with (
            b.loop(0, p.blocks * depth // per_lane) as group,
            b.loop(0, per_lane // each) as number,
        ):
            lanes = _B_LANES[pattern](group * p.m + self.lanes)
            bits = self.held(first + number * (1 + (factor.bits == 64)), lanes, factor.bits)
            for i in range(each):
                value = _number(bits >> i * factor.bits, factor.kind, factor.bits, self.work.dtype)
                k = group // p.blocks * per_lane + number * each + i
                place = start + (group % p.blocks * p.k + k) * p.m + self.lanes
                b.store(self.work, place, -value if factor.negated >> i % 2 & 1 else value)

    def check_copies(self, factor: Factor, first: Var) -> None:
        """RDNA3 wants each row of 16 lanes to hold the same, and promises nothing otherwise."""
        b, wave = self.b, self.p.wave
        with b.loop(0, factor.registers) as number, b.loop(16, wave) as lane:
            own, model = (self.held(first + number, i, 32) for i in (lane, lane % 16))
            with b.if_(own.ne(model)):
                record_fault(b, long(Fault.UNEQUAL_HALVES), long(0))

    def elements(self) -> Iterator[tuple[Size, Size, int, Size]]:
        """Of C and D: the lanes, their register and first bit, and the place in `work`."""
        p, b, bits = self.p, self.b, self.dtype.bitsize
        each = 2 if bits == 16 and p.family == "gfx1201" else 1
        count = p.blocks * p.m * p.m // p.wave
        with b.loop(0, p.wave // p.m) as group, b.loop(0, count // each) as number:
            for i in range(each):
                block, row = p.place_in_c(group * p.m, number * each + i)
                place = 2 * self.factor_size + (block * p.m + row) * p.m + self.lanes
                shift = 16 * (i or p.high_half)
                yield group * p.m + self.lanes, number * (1 + (bits == 64)), shift, place

    def read_c(self) -> None:
        for lanes, number, shift, place in self.elements():
            bits = self.held(C + number * C_STEP, lanes, self.dtype.bitsize) >> shift
            value = (
                bits.cast(UNSIGNED[self.dtype.bitsize]).bitcast(self.dtype).cast(self.work.dtype)
            )
            value = abs(value) if self.p.c_sign & 2 else value
            self.b.store(self.work, place, -value if self.p.c_sign & 1 else value)

    def k_in_b(self, row: Size, k: Size) -> Size:
        """For element `k` of those that A has in a row."""
        p = self.p
        if p.first_pick is None:
            return k
        picks = self.held(PICKS, k // p.a.per_lane * p.m + row, 32)
        place = IndexValue.make(p.first_pick + 2 * (k % p.a.per_lane), uint32)
        return k // 2 * 4 + Lookup(picks >> place & 3, 3)

    def multiply(self) -> None:
        p, b, work = self.p, self.b, self.work
        with b.loop(0, p.blocks) as block, b.loop(0, p.m // 4) as rows:
            a_block = block // p.sharing * p.sharing + p.shared
            first = 2 * self.factor_size + (block * p.m + 4 * rows) * p.m + self.lanes
            sums = [b.local(Load(work, first + i * p.m)) for i in range(4)]
            with b.loop(0, p.k_of_a) as k:
                for i, total in enumerate(sums):
                    row_of_b = block * p.k + self.k_in_b(4 * rows + i, k)
                    right = Load(work, self.factor_size + row_of_b * p.m + self.lanes)
                    left = Load(work, (a_block * p.k + k) * p.m + 4 * rows + i)
                    is_float = work.dtype.is_float
                    b.assign(total, left.fma(right, total) if is_float else left * right + total)
            for i, total in enumerate(sums):
                b.store(work, first + i * p.m, total)

    def write_d(self) -> None:
        dtype = self.dtype
        for lanes, number, shift, place in self.elements():
            value: Expr = Load(self.work, place)
            value = clipped(value, dtype.min, dtype.max) if self.p.saturates else value
            bits = unsigned(value.cast(dtype))
            if dtype.bitsize == 16:
                other = self.held(D + number, lanes, 32) & 0xFFFF_0000 >> shift
                bits = other | bits.cast(uint32) << shift
            for i, part in enumerate(halves(bits) if dtype.bitsize == 64 else (bits,)):
                self.b.store(VECTORS, (D + number + i) * self.p.wave + lanes, part)


@cache
def multiply(product: Product) -> Routine:
    result = BY_NAME[product.result]
    dtype = float32 if result.is_float and result is not float64 else result
    dtype = int64 if product.saturates else dtype
    work = Buffer("work", dtype, WORK_BYTES // dtype.itemsize)

    def write(b: Builder) -> None:
        writer = _Writer(b, product, work)
        if product.family == "gfx1100":
            writer.check_copies(product.a, A)
            writer.check_copies(product.b, B)
        writer.unpack(product.a, A, product.k_of_a, 0, 0)
        writer.unpack(product.b, B, product.k, writer.factor_size, product.b_lanes)
        writer.read_c()
        writer.multiply()
        writer.write_d()

    facts = [x for fact in astuple(product) for x in (fact if isinstance(fact, tuple) else [fact])]
    name = "_".join(["multiply", *(str(int(x) if isinstance(x, bool) else x) for x in facts)])
    return Routine(name, (SITE, A, B, C, C_STEP, D, PICKS), write, (HEADER, VECTORS, work))
