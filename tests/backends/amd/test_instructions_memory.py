"""Loads, stores and atomics in each space, against a lane at a time in plain Python."""

import random
import re

import numpy as np
import pytest
from amd_support.machine import MACHINES, USUAL, Wave, needs_assembler
from amd_support.reference.floats import least, most
from amd_support.reference.numbers import is_float, join, size_of, split
from amd_support.sampling import EVERYTHING, some

from weftgrad.backends.amd.isa.instruction import M0
from weftgrad.backends.amd.isa.tables import opcodes
from weftgrad.backends.amd.lifter.meanings import meaning_of
from weftgrad.errors import KernelError

pytestmark = needs_assembler
GFX1100, GFX1201, GFX942 = USUAL
EACH = 64  # Bytes of memory for each lane.
OWN, WIDE, DATA, RESULT = 4, 6, 8, 12  # An offset, the same as an address, and two of 4 registers.
RAW_BUFFER = 0x3102_4000  # A descriptor's last word, with a format for either family.


def memory_in(space):
    """Code that copies memory to LDS or scratch, and code that copies it back."""
    if space not in ("ds", "scratch"):
        return "", ""
    start, end = [], []
    for at in range(0, EACH, 16):
        data, there = "v[16:19]", f"s[2:3] offset:{at}"
        start.append(f"global_load_dwordx4 {data}, v1, {there}")
        if space == "ds":
            start.append(f"ds_write_b128 v1, {data} offset:{at}")
            end.append(f"ds_read_b128 {data}, v1 offset:{at}")
        else:
            start.append(f"scratch_store_dwordx4 off, {data}, s19 offset:{at}")
            end.append(f"scratch_load_dwordx4 {data}, off, s19 offset:{at}")
        end.append(f"global_store_dwordx4 v1, {data}, {there}")
    before = ["s_mov_b64 s[16:17], exec", "s_mov_b64 exec, -1", "s_mov_b32 s19, 0"]
    before += ["v_mov_b32 v2, v1", f"v_mul_u32_u24 v1, {EACH}, v0"]
    after = ["v_mov_b32 v1, v2", "s_mov_b64 exec, s[16:17]"]
    return ["\n".join([*before, *lines, *after]) for lines in (start, end)]


class Setting:
    """A wave in which each lane points into its own part of memory, and a descriptor in s[4:7]."""

    def __init__(self, machine, seed=0):
        self.rng = np.random.default_rng(seed)
        self.wave = wave = Wave.random(*machine, self.rng, 20)
        self.memory = self.rng.integers(0, 256, EACH * wave.lanes, np.uint8)
        self.own = self.rng.permutation(wave.lanes) * EACH
        base = self.memory.ctypes.data
        wave.v[OWN] = self.own
        wave.v[WIDE : WIDE + 2] = (self.own + base).view(np.uint32).reshape(-1, 2).T
        wave.s[4:9] = base % 2**32, base >> 32, self.memory.size, RAW_BUFFER, 8
        self.lanes = np.flatnonzero(wave.on).tolist()

    def expect(self):
        self.v, self.bytes = self.wave.v.copy(), bytearray(self.memory)

    def read(self, address, nbytes, signed=False):
        return int.from_bytes(self.bytes[address : address + nbytes], "little", signed=signed)

    def write(self, address, nbytes, value):
        self.bytes[address : address + nbytes] = (value % 256**nbytes).to_bytes(nbytes, "little")

    def get(self, first, lane, count=1):
        return join(self.wave.v[first : first + count, lane].tolist(), "u32")

    def put(self, first, lane, count, value):
        self.v[first : first + count, lane] = split(value, "u32", count)

    def run(self, text, space="global"):
        start, end = memory_in(space)
        sizes = {"lds_bytes": self.memory.size, "scratch_bytes": EACH}
        return self.wave.after(f"{start}\n{text}\n{end}", self.memory, **sizes)

    def check(self, text, space="global"):
        found = self.run(text, space)
        assert found.v[4:16].tolist() == self.v[4:16].tolist(), text
        assert self.memory.tobytes() == self.bytes, text


def registers(first, count):
    return f"v[{first}:{first + count - 1}]"


def addressing(setting, space, chance):
    """The operands before the data and after it, and the address of each lane. It is 16 in."""
    own, wide = f"v{OWN}", registers(WIDE, 2)
    forms = {
        "ds": [(own, " offset:16")],
        "flat": [(wide, " offset:16")],
        "global": [(wide, ", off offset:16"), (own, ", s[2:3] offset:16")],
        "scratch": [(own, ", off offset:8"), ("off", ", s8 offset:8"), (own, ", s8")],
        "buffer": [(own, ", s[4:7], s8 offen offset:8")],
    }
    if space == "scratch":
        setting.wave.v[OWN], setting.own = 8, np.arange(setting.wave.lanes) * EACH
    return *chance.choice(forms[space]), (setting.own + 16).tolist()


def cases(pattern, share):
    found = [
        pytest.param(machine, name, form, id=f"{machine[0]}-{name}")
        for machine in USUAL
        for name, form in opcodes(machine[0]).values()
        if re.fullmatch(pattern, name) and meaning_of(name)
    ]
    return some(found, share)


@pytest.mark.parametrize(
    ("machine", "name", "form"),
    cases(r"(ds|global|flat|scratch|buffer)_(load|store|read|write)_(?!2|addtid|lds|tr).*", 47),
)
def test_loads_and_stores(machine, name, form):
    s, space, is_load = Setting(machine), name.split("_")[0], re.search("load|read", name)
    before, after, addresses = addressing(s, space, random.Random(name))
    count = next(x.count for x in form.parameters if x.slot in ("vdst", "vdata", "data0"))
    nbytes = (
        1 if re.search(r"\D8|byte", name) else 2 if re.search("[biu]16|short", name) else 4 * count
    )
    shift = 16 * ("_hi" in name)
    s.expect()
    for lane in s.lanes:
        if not is_load:
            s.write(addresses[lane], nbytes, s.get(DATA, lane, count) >> shift)
            continue
        value = s.read(addresses[lane], nbytes, bool(re.search("_i(8|16)|sbyte|sshort", name)))
        if "d16" in name:  # With ECC, which CDNA3 has, the other half is cleared.
            kept = 0 if s.wave.is_cdna else s.get(DATA, lane) & 0xFFFF_0000 >> shift
            value = value % 2**16 << shift | kept
        s.put(DATA, lane, count, value)
    operands = [registers(DATA, count), before][:: 1 if is_load or space == "buffer" else -1]
    s.check(f"{name} {', '.join(operands)}{after}", space)


UPDATES = {
    "swap|wrxchg|storexchg": lambda old, x, y: x,
    "cmpswap|cmpstore": lambda old, x, y: x if old == y else old,
    "cmpst": lambda old, x, y: y if old == x else old,
    "(pk_)?add": lambda old, x, y: old + x,
    "sub": lambda old, x, y: old - x,
    "rsub": lambda old, x, y: x - old,
    "csub|sub_clamp": lambda old, x, y: max(old - x, 0),
    "cond_sub": lambda old, x, y: old - x if old >= x else old,
    "wrap": lambda old, x, y: old - x if old >= x else old + y,
    "inc": lambda old, x, y: old + 1 if old < x else 0,
    "dec": lambda old, x, y: old - 1 if 0 < old <= x else x,
    "[su]?min(_num)?": lambda old, x, y: least(old, x),
    "[su]?max(_num)?": lambda old, x, y: most(old, x),
    "and": lambda old, x, y: old & x,
    "or": lambda old, x, y: old | x,
    "xor": lambda old, x, y: old ^ x,
    "mskor": lambda old, x, y: old & ~x | y,
}
ATOMIC = rf"(ds|\w+?_atomic)_({'|'.join(UPDATES)})(_rtn)?(?:_(?P<kind>(bf|[biuf])\d+)|_x2)?"


def check_atomic(machine, name):
    s, chance, match = Setting(machine), random.Random(name), re.fullmatch(ATOMIC, name)
    space, operation = name.split("_")[0], match[2]
    kind = match["kind"] or f"{'i' if operation[:2] == 'sm' else 'u'}{64 if 'x2' in name else 32}"
    count, size = max(size_of(kind) // 32, 1), size_of(kind)
    update = next(f for names, f in UPDATES.items() if re.fullmatch(names, operation))
    # Pairs of lanes meet at one address. They take their turns in order here, which they may.
    s.wave.v[OWN : WIDE + 2], s.own = (
        s.wave.v[OWN : WIDE + 2, ::2].repeat(2, 1),
        s.own[::2].repeat(2),
    )
    before, after, addresses = addressing(s, space, chance)
    pool = [0, 1, 7, -1, 2 ** (size - 1), 0x1234_5678_9ABC]
    if is_float(kind):
        pool = [0.0, -0.0, 0.0, -0.0, 1.5, -3.0, 0.1] + [np.nan] * ("add" not in name)

    def some_words():
        bits = join(chance.choices(pool, k=32 * count // size), kind)
        return np.array(split(bits, "u32", count), np.uint32)

    for lane, address in enumerate(addresses):
        s.memory[address : address + 4 * count] = some_words().view(np.uint8)
        s.wave.v[DATA : DATA + 2 * count, lane] = *some_words(), *some_words()
    has_two = bool(re.match("cmp|mskor|wrap", operation))
    returns = "rtn" in name if space == "ds" else "sub_" in name or chance.random() < 0.7
    s.expect()
    for lane in s.lanes:
        old = s.read(addresses[lane], 4 * count)
        given = old, s.get(DATA, lane, count), s.get(DATA + count, lane, count)
        parts = (split(bits, kind, 32 * count // size) for bits in given)
        s.write(addresses[lane], 4 * count, join(map(update, *parts), kind))
        if returns:
            s.put(DATA if space == "buffer" else RESULT, lane, count, old)
    data = [registers(DATA, count << has_two)]
    if space == "ds":
        data = [registers(DATA + count * i, count) for i in range(1 + has_two)]
    elif returns:
        after += {"gfx1100": " glc", "gfx1201": " th:TH_ATOMIC_RETURN", "gfx942": " sc0"}[
            machine[0]
        ]
    operands = [registers(RESULT, count)] * returns + [before, *data]
    s.check(f"{name} {', '.join([*data, before] if space == 'buffer' else operands)}{after}", space)


@pytest.mark.parametrize(("machine", "name", "form"), cases(f"(?!s_){ATOMIC}", 53))
def test_atomics(machine, name, form):
    check_atomic(machine, name)


def test_an_atomic_minimum_takes_minus_zero_for_less_than_zero():
    check_atomic(GFX1201, "global_atomic_min_num_f32")


def test_a_load_of_half_a_register_clears_the_other_half_on_cdna():
    s = Setting(GFX942)
    s.expect()
    for lane in s.lanes:
        s.put(DATA, lane, 1, s.read(s.own[lane], 2) << 16)
    s.check(f"global_load_short_d16_hi v{DATA}, v{OWN}, s[2:3]")


@pytest.mark.parametrize("machine", some(USUAL, 3, 2), ids=str)
def test_pairs_in_lds(machine):
    s, address = Setting(machine), OWN + 1
    s.wave.v[address], s.wave.v[RESULT + 3] = s.own % 256, s.own
    s.expect()
    for lane in s.lanes:
        s.write(s.own[lane] + 8, 8, s.get(DATA, lane, 2))
        s.write(s.own[lane] + 40, 8, s.get(DATA + 2, lane, 2))
        s.write(s.own[lane] + 4, 4, s.get(DATA + (not s.wave.is_cdna), lane))
    for lane in s.lanes:
        at = s.own[lane]
        s.put(RESULT, lane, 4, s.read(at + 40, 8) | s.read(at, 8) << 64)
        s.put(OWN, lane, 2, s.read(at % 256 + 768, 4) | s.read(at % 256 + 256, 4) << 32)
        s.put(WIDE, lane, 2, s.read(at + 12, 4) | s.read(at + 4, 4) << 32)
    text = """
        ds_write2_b64 v4, v[8:9], v[10:11] offset0:1 offset1:5
        ds_write2_b32 v4, v8, v9 offset0:1 offset1:1
        v_mov_b32 v6, v4
        ds_read2_b32 v[6:7], v6 offset0:3 offset1:1
        ds_read2_b64 v[12:15], v15 offset0:5
        ds_read2st64_b32 v[4:5], v5 offset0:3 offset1:1"""
    s.check(text, "ds")


def test_loads_into_lds():
    s = Setting(GFX942)
    s.wave.s[6] = limit = s.memory.size // 2
    s.expect()
    loaded = [(s.read(at + 4, 4), s.read(at, 1, True), s.read(at + 8, 4)) for at in s.own]
    for lane in s.lanes:
        word, byte, checked = loaded[lane]
        s.write(256 + 4 + 4 * lane, 4, word)
        s.write(1024 + 4 * lane, 4, byte)
        s.write(2048 + 4 * lane, 4, checked * bool(s.own[lane] < limit))
    text = """
        s_mov_b32 m0, 256
        global_load_lds_dword v4, s[2:3] offset:4
        s_mov_b32 m0, 1024
        global_load_lds_sbyte v[6:7], off
        s_mov_b32 m0, 2048
        buffer_load_dword v4, s[4:7], s8 offen lds"""
    s.check(text, "ds")


def test_addresses_from_the_lane():
    s = Setting(GFX1100)
    s.wave.s[M0] = 0x7_0100
    s.expect()
    for lane in s.lanes:
        s.put(RESULT, lane, 1, s.read(8 + 4 * lane, 4))
        s.write(0x100 + 12 + 4 * lane, 4, s.get(DATA, lane))
    s.check("global_load_addtid_b32 v12, s[2:3] offset:8\nds_store_addtid_b32 v8 offset:12", "ds")


@pytest.mark.parametrize("machine", USUAL if EVERYTHING else USUAL[1:], ids=str)
def test_each_word_of_a_buffer_access_is_checked(machine):
    """A raw buffer ends in the middle of one lane's words. The load overwrites its own offset."""
    s = Setting(machine)
    s.wave.s[6] = limit = sorted(s.own[s.lanes])[len(s.lanes) // 2] + 42
    s.wave.v[RESULT] = s.own
    s.wave.v[[OWN, RESULT], s.lanes[0]], s.own[s.lanes[0]] = 2**31, 2**31
    s.expect()
    for lane in s.lanes:
        for i, at in enumerate(range(s.own[lane] + 32, s.own[lane] + 48, 4)):
            s.put(RESULT + i, lane, 1, s.read(at, 4) if at + 4 <= limit else 0)
            if at + 4 <= limit:
                s.write(at, 4, s.get(DATA + i, lane))
    s.check("""
        buffer_load_dwordx4 v[12:15], v12, s[4:7], s8 offen offset:24
        buffer_store_dwordx4 v[8:11], v4, s[4:7], s8 offen offset:24""")


@pytest.mark.parametrize("machine", some(USUAL, 3, 1), ids=str)
def test_a_buffer_of_records(machine):
    s, scale = Setting(machine), 4 if machine == GFX1201 else 1
    s.wave.v[OWN], s.wave.v[OWN + 1] = s.own // EACH, np.arange(s.wave.lanes) % 5 * 16
    s.wave.s[5] |= EACH // scale << 16
    s.wave.s[6:8] = 20, RAW_BUFFER & ~(3 << 28) | (scale == 4) << 18
    s.expect()
    for lane in s.lanes:
        index, offset = s.wave.v[OWN : OWN + 2, lane].tolist()
        fits = index < 20 and (s.wave.is_cdna or offset < EACH)
        s.put(RESULT, lane, 1, s.read(index * EACH + offset + 8, 4) * fits)
    s.check(text := "buffer_load_dword v12, v[4:5], s[4:7], s8 idxen offen")
    s.wave.s[5] |= 1 << 30 + s.wave.is_cdna
    with pytest.raises(KernelError, match="swizzles"):
        s.run(text)


def test_scalar_loads():
    s = Setting(GFX1201)
    s.wave.s[6], s.memory[9:12] = 24, 0x90
    s.expect()
    found = s.run("""
        s_load_i8 s9, s[2:3], 9
        s_load_u16 s10, s[2:3], s8 offset:2
        s_buffer_load_b128 s[12:15], s[4:7], s8 offset:8
        s_load_b96 s[16:18], s[2:3], 0x22""")
    assert found.s[9:11].tolist() == [0xFFFF_FF90, 0x9090]
    assert found.s[12:16].tolist() == [s.read(16, 4), s.read(20, 4), 0, 0]
    assert found.s[16:19].tolist() == [s.read(at, 4) for at in (32, 36, 40)]


@pytest.mark.parametrize("machine", [m for m in MACHINES if m[0] == "gfx1201"], ids=str)
def test_transposing_loads(machine):
    """Lane 16h + 8r + k has rows 8r to 8r + 7 of column 8h + k. Lanes get rows, as WMMA wants."""
    s, text = Setting(machine), ""
    s.wave.turn_all_on()
    s.wave.v[OWN, 32:] = 2**31  # These addresses are not used.
    s.expect()
    for first, size in ((DATA, 2), (RESULT, 1)):
        matrix = np.zeros((16, 16), f"u{size}")
        for lane, (h, r, k) in enumerate(np.ndindex(2, 2, 8)):
            matrix[8 * r : 8 * r + 8, 8 * h + k] = s.memory[s.own[lane] :][: 8 * size].view(
                matrix.dtype
            )
        lanes = np.concatenate(np.hsplit(matrix, 2))
        lanes = np.concatenate(np.hsplit(lanes, s.wave.lanes // 32)).view(np.uint32).T
        s.v[first : first + len(lanes)] = lanes
        text += f"global_load_tr_b{64 * size} {registers(first, len(lanes))}, v4, s[2:3]\n"
    s.check(text)
