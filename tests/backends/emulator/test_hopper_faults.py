"""Each check on asynchronous work, by planting one fault in a kernel that is right without it."""

import numpy as np
import pytest
from emulation import emulate
from kernel_support import parsed

from weftgrad.errors import CompilerError, EmulationError
from weftgrad.ir.kernel.parser import parse_kernel
from weftgrad.ir.kernel.printer import print_kernel

# y = x @ x.T, for x of 64 x 256, through a ring of two slots.
PRODUCT = f"""
s: shared[float16, 8192]
out: shared[float16, 4096]
full: shared[uint64, 2]
empty: shared[uint64, 2]
w: block[8]
l: block[32]
with roles(((full, 1), (empty, 4))):
    with role(128, 0):
        sums: float32[32] = float32(0.0)
        for i in range(0, 4):
            await_phase(full, i%2, i//2, (s,))
            _tile = descriptor(s, 4096*(i%2), False, 4096, 512)
            wgmma(sums, _tile, _tile, 64, 0 < i)
            await_products(0, (sums,))
            arrive(empty, i%2, 0)
        for p in range(0, 4):
            part: float32[8] = shuffle(sums, sums, 0, 1, 2, 3, 4, 5, 6, 7)
            sums = shuffle(sums, sums, {", ".join(map(str, range(8, 40)))})
            _chunk = lookup(xor(value(2*p + l//16, int32), value(l%8, int32)), 7)
            stmatrix(out, 1024*w + 64*(l%16) + 8*_chunk, cast(part, float16))
        bulk_store(out, 1024*w, tensor_map(y, 0, (64, 64), (64, 1), (16, 64)), (16*w, 0))
        await_stores(0)
    with role(1, 0):
        for k in range(0, 4):
            await_phase(empty, k%2, 1 - k//2, ())
            arrive(full, k%2, 8192)
            _x = tensor_map(x, 0, (64, 256), (256, 1), (64, 64))
            bulk_load(s, 4096*(k%2), _x, (0, 64*k), full, k%2)
"""
COPY = """
s: shared[float16, 512]
t: block[64]
async_copy(s, 8*t, x, 8*t, t < 60)
await_copies(0, (s,))
barrier(s)
y[8*t + lane(8)] = s[504 - 8*t + lane(8)]
"""
X = np.random.default_rng(0).integers(-2, 3, (64, 256)).astype(np.float16)


def run(body, target="sm_90"):
    emulate(body, target, x=X.ravel(), y=(y := np.zeros(4096, np.float16)))
    return y.reshape(64, 64)


def test_they_are_right_as_they_stand():
    assert np.array_equal(run(PRODUCT), X @ X.T)
    want = np.concatenate([X.reshape(-1, 8)[:60], np.zeros((4, 8))])[::-1]
    assert np.array_equal(run(COPY).reshape(-1, 8)[:64], want)


@pytest.mark.parametrize("body", [PRODUCT, COPY])
def test_text_reads_back(body):
    kernel = parsed("x: float16[16384], y: float16[4096]", body)
    assert parse_kernel(print_kernel(kernel)) is kernel


WAIT, RELEASE = "await_products(0, (sums,))", "arrive(empty, i%2, 0)"
NEXT = "\n            "
# What is there, what takes its place, and what the error must say.
PLANTED = {
    "no wait for a tile": (
        "await_phase(full, i%2, i//2, (s,))",
        "pass",
        "an uninitialised value",
    ),
    "no wait for a slot": (
        "await_phase(empty, k%2, 1 - k//2, ())",
        "pass",
        "missing wait.* write of s",
    ),
    "the first lap's phase again": ("i%2, i//2, (s,)", "i%2, 0, (s,)", "deadlock"),
    "the producer's first phase again": ("1 - k//2", "1", "wrong phase: its write of s"),
    "the other phase": ("i%2, i//2, (s,)", "i%2, 1 - i//2, (s,)", "deadlock"),
    "both wait": ("1 - k//2", "k//2", r"deadlock: .*empty\[0\].*warpgroup 0 for full\[0\]"),
    "too few bytes": ("k%2, 8192", "k%2, 4096", "wrong byte count: .* 4096 too many"),
    "too many bytes": ("k%2, 8192", "k%2, 8208", "deadlock.* expects 16 more bytes"),
    "too few arrivals": ("(empty, 4)", "(empty, 8)", "deadlock.* 4 of 8 arrivals"),
    "too many arrivals": ("(empty, 4)", "(empty, 1)", "more than its 1 arrivals"),
    "released while in use": (WAIT + NEXT + RELEASE, RELEASE + NEXT + WAIT, "read by a product"),
    "sums in flight": (
        WAIT,
        WAIT + NEXT + "wgmma(sums, _tile, _tile, 16, 0 < i)" + NEXT + "sums = sums",
        "sums belongs to",
    ),
    "sums not named": (WAIT, "await_products(0, ())", "does not name sums"),
    "no wait for a store": ("await_stores(0)", "pass", "role ends during a bulk store"),
    "staged result in flight": (
        "await_stores(0)",
        "out[1024*w + l] = float16(0.0)",
        "read by a bulk store",
    ),
    "another warp's tile": (
        "bulk_store(out, 1024*w,",
        "bulk_store(out, 3072 - 1024*w,",
        "no fence",
    ),
    "an odd corner": ("(0, 64*k)", "(0, 64*k + 3)", "illegal instruction"),
    "a store before the start": ("(16*w, 0)", "(16*w - 1, 0)", "illegal instruction"),
    "an odd tile": ("s, 4096*(k%2),", "s, 4064*(k%2),", "not aligned to 128 bytes"),
    "a tile past the end": ("s, 4096*(k%2),", "s, 4160*(k%2),", "out of bounds"),
    "an odd row": ("+ 8*_chunk", "+ 4*_chunk", "not aligned to 16 bytes"),
    "part of a warpgroup": (RELEASE, f"if w < 1: {RELEASE}", "only some of the 128"),
    "warps that disagree": ("s, 4096*(i%2), F", "s, 4096*(w%2), F", "differs among 128"),
    "no wait for a copy": ("await_copies(0,", "await_copies(1,", "before the end of a copy"),
    "a wait after the barrier": (
        "await_copies(0, (s,))\nbarrier(s)",
        "barrier(s)\nawait_copies(0, (s,))",
        "a race on s",
    ),
    "an odd copy": ("x, 8*t,", "x, 4*t,", "not aligned to 16 bytes"),
}
REFUSED = {
    "an odd stride": ("(256, 1)", "(260, 1)", "multiples of 16 bytes"),
    "a tall box": ("(256, 1), (64, 64)", "(256, 1), (257, 64)", "too long"),
    "a wide box": ("(256, 1), (64, 64)", "(256, 1), (64, 128)", "lines of 64"),
    "a map past the end": ("(64, 256), (256", "(65, 256), (256", "exceeds its buffer"),
    "a barrier in a role": ("await_stores(0)", "barrier(out)", "a role cannot have a Barrier"),
    "idle threads": ("block[8]", "block[12]", "a block of 8 x 32"),
    "too many registers": ("role(128, 0)", "role(128, 256)", "registers"),
    "an odd depth": ("_tile, 64,", "_tile, 24,", "no product of 64 x 64 x 24"),
    "no roles": ("barrier(s)", "await_stores(0)", "belongs in the roles"),
}


@pytest.mark.parametrize("name", PLANTED | REFUSED)
def test_planted_fault(name):
    right, wrong, message = (PLANTED | REFUSED)[name]
    (body,) = [body for body in (PRODUCT, COPY) if body.count(right) == 1]
    with pytest.raises(EmulationError if name in PLANTED else CompilerError, match=message):
        run(body.replace(right, wrong))


@pytest.mark.parametrize(("body", "lack"), [(PRODUCT, "warpgroups"), (COPY, "asynchronous copies")])
def test_an_older_target_refuses(body, lack):
    with pytest.raises(EmulationError, match=f"has no {lack}"):
        run(body, "sm_75")
