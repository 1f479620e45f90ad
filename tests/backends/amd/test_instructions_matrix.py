"""WMMA and MFMA, dense and sparse, with the layouts that AMD's matrix calculator prints."""

import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
from amd_support.machine import MACHINES, Wave, needs_assembler
from amd_support.reference.numbers import is_float, size_of, type_of
from amd_support.sampling import EVERYTHING, some

from weftgrad.backends.amd.isa.tables import opcodes

pytestmark = needs_assembler
A, B, C, D, PICKS = 4, 12, 20, 52, 84


@dataclass
class Shape:
    """Each method gives a lane, and the place of an element among those that the lane has."""

    architecture: str
    lanes: int
    name: str

    def __post_init__(self):
        found = re.fullmatch(r"v_[a-z]+_(\w+?)_(\d+)x\d+x(\d+)_(?:(\d+)b_)?(\w+)", self.name)
        self.m, self.k, self.blocks = (int(found[i] or 1) for i in (2, 3, 4))
        kinds = [kind.replace("xf", "f") for kind in found[5].split("_")]
        if self.architecture == "gfx942":
            kinds = [re.sub("(fp|bf)8", r"\1z8", kind) for kind in kinds]
        self.result, self.a, self.b = found[1], kinds[0], kinds[-1]
        self.is_sparse = "mac_" in self.name

    def factor(self, block, i, k):
        """Of row `i` of A, or column `i` of B. A sparse A's places count what it lacks too."""
        if self.architecture == "gfx1100":
            return i, k
        if self.architecture == "gfx942":
            each = self.k * self.m * self.blocks // 64
            return i + self.m * (block + self.blocks * (k // each)), k % each
        if size_of(self.a) == 16:
            run = self.k // 4
            if self.lanes == 64:
                return i + 16 * (k // run), k % run
            return i + 16 * (k // run % 2), k // (2 * run) * run + k % run
        half = self.k // 2
        if self.lanes == 32 or (self.a == "iu4" and half == 8 << self.is_sparse):
            return i + 16 * (k // half), k % half
        return i + 16 * (k // half) + 32 * (k % half // (half // 2)), k % (half // 2)

    def total(self, block, i, j):
        if self.architecture == "gfx1100":
            return 16 * i % self.lanes + j, 16 * i // self.lanes
        if self.architecture == "gfx1201" and self.lanes == 32:
            return 16 * (i // 8) + j, i % 8
        if self.architecture == "gfx1201":
            return 32 * (i // 4 % 2) + 16 * (i // 8) + j, i % 4
        if self.result == "f64":
            return 16 * (i % 4) + 4 * block + j, i // 4
        if self.m == 32:
            return 32 * (i // 4) % 64 + j, 16 * block + 4 * (i // 8) + i % 4
        return (16 * (i // 4) + j, 4 * block + i % 4) if self.m == 16 else (4 * block + j, i)


def registers_of(values, kind):
    """From values by lane and place."""
    if size_of(kind) == 4:
        values, kind = values[:, ::2] & 15 | values[:, 1::2] << 4, "i8"
    dtype = type_of(kind) if is_float(kind) else f"u{size_of(kind) // 8}"
    return np.ascontiguousarray(values.astype(dtype)).view(np.uint32).T


def random_factor(rng, shape, kind, registers, is_signed):
    """Floats are small and whole, so that no order of summing rounds."""
    size = size_of(kind)
    low, high = (-3, 4) if is_float(kind) else np.array([0, 2**size]) - is_signed * 2 ** (size - 1)
    values = rng.integers(low, high, (shape.lanes, 32 * registers // size))
    return values[np.arange(shape.lanes) % 16] if shape.architecture == "gfx1100" else values


def random_modifiers(chance, shape):
    found, is_integer = {}, not is_float(shape.result)
    if shape.is_sparse:
        sets = 32 * shape.lanes // (shape.k * shape.m)
        found["abid" if shape.architecture == "gfx942" else "index_key"] = chance.randrange(sets)
    elif shape.result == "f64":
        found["neg"] = [chance.getrandbits(1) for _ in range(3)]
    elif shape.architecture == "gfx942" and (shape.blocks > 1 or shape.name.endswith("_f32")):
        found["cbsz"] = chance.randrange(shape.blocks.bit_length())
        found |= {"abid": chance.randrange(1 << found["cbsz"]), "blgp": chance.randrange(8)}
    if shape.architecture == "gfx1100" and size_of(shape.result) == 16:
        found["op_sel"] = [0, 0, chance.getrandbits(1)]
    if shape.architecture != "gfx942":
        of_c = not is_integer and not shape.is_sparse
        for name in ("neg_lo", "neg_hi")[: 2 - is_integer]:
            allowed = [is_integer or size_of(shape.a) == 16] * 2 + [of_c]
            found[name] = [chance.getrandbits(1) * int(bit) for bit in allowed]
        found["clamp"] = chance.getrandbits(1) * is_integer
    return {key: value for key, value in found.items() if np.any(value)}


def check(shape, counts, modifiers, is_constant):
    rng, is_cdna = np.random.default_rng(0), shape.architecture == "gfx942"
    wave = Wave.random(shape.architecture, shape.lanes, rng, PICKS + 1)
    wave.turn_all_on()
    low, high = (modifiers.get(key, [0] * 3) for key in ("neg_lo", "neg_hi"))
    low, high = (
        (modifiers["neg"], [*modifiers["neg"][:2], 0]) if "neg" in modifiers else (low, high)
    )
    held = []
    for i, (first, kind) in enumerate(((A, shape.a), (B, shape.b))):
        values = random_factor(rng, shape, kind, counts[1 + i], is_cdna or low[i])
        wave.v[first : first + counts[1 + i]] = registers_of(values, kind)
        signs = np.resize([1 - 2 * low[i], 1 - 2 * high[i]], values.shape[1])
        held.append(values * signs if is_float(kind) else values)
    if shape.is_sparse:
        pairs = np.sort(rng.random((shape.lanes, 8, 4)).argsort()[..., :2]).reshape(shape.lanes, 16)
        wave.v[PICKS] = (pairs << 2 * np.arange(16)).sum(1)
        count, dense = held[0].shape[1], np.zeros_like(held[1])
        first = count * (modifiers.get("abid", 0) + modifiers.get("index_key", 0))
        places = np.arange(count) // 2 * 4 + pairs[:, first : first + count]
        np.put_along_axis(dense, places, held[0], 1)
        held[0] = dense

    # Neighbouring blocks share an A, as in the calculator. The CDNA3 manual's formula differs.
    block, row, k = np.indices((shape.blocks, shape.m, shape.k))
    sharing, pattern = 1 << modifiers.get("cbsz", 0), modifiers.get("blgp", 0)
    a = held[0][shape.factor(block - block % sharing + modifiers.get("abid", 0) % sharing, row, k)]
    lane, place = shape.factor(block, row, k)
    moved = [lane, lane % 32, lane % 32 + 32, (lane + 16) % 64]
    b = held[1][[*moved, *(lane % 16 + 16 * row for row in range(4))][pattern], place]

    # RDNA3 gives each result of 16 bits a whole register.
    lane, place = shape.total(*np.indices((shape.blocks, shape.m, shape.m)))
    if shape.architecture == "gfx1100" and size_of(shape.result) == 16:
        place = 2 * place + ("op_sel" in modifiers)
    old, c = rng.integers(-9, 9, (2, shape.lanes, counts[0] * 32 // size_of(shape.result)))
    if not is_float(shape.result):
        c = np.where(c < 0, -(2**31) - c, 2**31 - 1 - c)
    c = old if shape.is_sparse else np.full_like(c, 2) if is_constant else c
    for first, values in ((C, c), (D, old)):
        wave.v[first : first + counts[0]] = registers_of(values, shape.result)
    c = (abs(c) if high[2] else c)[lane, place] * (1 - 2 * low[2])
    total, expected = a @ b.transpose(0, 2, 1) + c, old.copy()
    expected[lane, place] = total.clip(-(2**31), 2**31 - 1) if "clamp" in modifiers else total

    firsts = D, A, B, PICKS if shape.is_sparse else C
    operands = [f"v[{n}:{n + count - 1}]" for n, count in zip(firsts, counts, strict=True)]
    if is_constant and not shape.is_sparse:
        operands[3] = "2.0" if is_float(shape.result) else "2"
    flags = " ".join(key if key == "clamp" else f"{key}:{x}" for key, x in modifiers.items())
    text = f"{shape.name} {', '.join(operands)} {flags}"
    found = wave.after(text).v[D : D + counts[0]]
    dtype = type_of(shape.result) if is_float(shape.result) else np.uint32
    assert (found.T.copy().view(dtype) == expected.astype(dtype)).all(), text


def products():
    for architecture, lanes in MACHINES:
        for name, form in opcodes(architecture).values():
            counts = [x.count_in_wave64 if lanes == 64 else x.count for x in form.parameters]
            if re.match("v_s?(wmma|mfma)", name) and ("mac_" not in name or counts[2] > counts[1]):
                shape = Shape(architecture, lanes, name)
                yield pytest.param(shape, counts, id=f"{architecture}-{lanes}-{name}")


@pytest.mark.parametrize(("shape", "counts"), some(products(), 12, 3))
def test_product(shape, counts):
    chance = random.Random(f"{shape}")
    for turn in range(3 if EVERYTHING else 1):
        modifiers = random_modifiers(chance, shape) if turn != 1 else {}
        check(shape, counts, modifiers, is_constant=turn == 2)


def test_rows_of_b_can_be_shared_within_a_block_of_32_lanes():
    check(Shape("gfx942", 64, "v_mfma_f32_32x32x2_f32"), [16, 1, 1, 16], {"blgp": 5}, True)
