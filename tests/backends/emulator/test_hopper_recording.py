"""The emulator against raw registers and shared memory that were recorded on an H100."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from emulation import emulate

with np.load(Path(__file__).parent / "data/mma_golden.npz") as file:
    RECORDED = dict(file)


def cases(prefix):
    return sorted({key.split(".")[0] for key in RECORDED if key.startswith(prefix)})


def fields(case):
    return {
        key.split(".")[1]: x.copy() for key, x in RECORDED.items() if key.startswith(f"{case}.")
    }


def halves(array):
    return np.ascontiguousarray(array).view(ml_dtypes.bfloat16).ravel()


def with_roles(shared, consumer, producer="pass", arrivals=1, **arrays):
    """Runs a warpgroup and a thread, on shared memory that starts as the recorded bytes."""
    size = shared.size // 2
    indented = ["\n        ".join(part.splitlines()) for part in (consumer, producer)]
    body = f"""
s: shared[bfloat16, {size}]
full: shared[uint64, 1]
w: block[8]
l: block[32]
_t = 32*w + l
for i in range(0, {size // 256}):
    s[256*i + _t] = start[256*i + _t]
with roles(((full, {arrivals}),)):
    with role(128, 0):
        {indented[0]}
    with role(1, 0):
        {indented[1]}"""
    emulate(body, "sm_90", start=halves(shared), **arrays)


def test_the_recording_is_whole():
    assert [len(cases(x)) for x in ("wgmma", "tma_load", "tma_store", "ldmatrix")] == [9, 5, 1, 2]


@pytest.mark.parametrize("case", cases("wgmma"))
def test_wgmma(case):
    r = fields(case)
    a_transposed, b_transposed, adds = map(bool, r["flags"])
    n, depth = r["d"].shape[1], 16 * len(r["desc_b"])

    def descriptor(bits, is_transposed):
        start, leading, stride = ((int(bits[0]) >> shift & 0x3FFF) * 8 for shift in (0, 16, 32))
        offset = start - r["shared_base"][0] // 2
        return f"descriptor(s, {offset}, {is_transposed}, {leading}, {stride})"

    held = halves(r["a"].transpose(1, 0, 2)) if "a" in r else halves(np.zeros(depth * 32, "u4"))
    a = "held" if "a" in r else descriptor(r["desc_a"], a_transposed)
    sums = r["c"].view(np.float32).ravel()
    consumer = f"""sums: float32[{n}] = c[{n}*_t + lane({n})]
held: bfloat16[{depth // 2}] = a[{depth // 2}*_t + lane({depth // 2})]
wgmma(sums, {a}, {descriptor(r["desc_b"], b_transposed)}, {depth}, bool({adds}))
await_products(0, (sums,))
c[{n}*_t + lane({n})] = sums"""
    with_roles(r["shared"], consumer, a=held, c=sums)
    assert np.array_equal(sums, r["d"].view(np.float32).ravel())


def tensor_map(r):
    shape, box, corner = (tuple(map(int, x)) for x in (r["shape"], r["box"], r["xy"][::-1]))
    return f"tensor_map(x, 0, {shape}, ({r['matrix'].shape[1]}, 1), {box}), {corner}"


@pytest.mark.parametrize("case", cases("tma_load"))
def test_bulk_load(case):
    r = fields(case)
    got, each = halves(np.zeros_like(r["shared"])), r["shared"].size // 256
    consumer = (
        f"await_phase(full, 0, 0, (s,))\ny[{each}*_t + lane({each})] = s[{each}*_t + lane({each})]"
    )
    load = f"bulk_load(s, {r['offset'] // 2}, {tensor_map(r)}, full, 0)"
    producer = f"arrive(full, 0, {2 * r['box'].prod()})\n{load}"
    with_roles(np.full_like(r["shared"], 0xFF), consumer, producer, x=halves(r["matrix"]), y=got)
    assert np.array_equal(got.view(np.uint8), r["shared"])


def test_a_bulk_store_clips_only_to_16_bytes():
    r = fields("tma_store_edge")
    matrix = r["matrix"].copy()
    with_roles(r["shared"], f"bulk_store(s, 0, {tensor_map(r)})\nawait_stores(0)", x=halves(matrix))
    assert np.array_equal(matrix, r["matrix_after"])
    assert (matrix != r["matrix"])[:, r["shape"][1] :].any()


ROW = "lookup(rows[l], 504)"


@pytest.mark.parametrize("case", cases("ldmatrix"))
def test_ldmatrix(case):
    r = fields(case)
    got, rows = halves(np.zeros((128, 4), np.uint32)), r["offsets"] // 2
    consumer = f"y[8*_t + lane(8)] = ldmatrix(s, {ROW}, {case.endswith('trans')})"
    with_roles(r["shared"], consumer, rows=rows, y=got)
    assert np.array_equal(got.view(np.uint32).reshape(4, 32, 4), [r["d"]] * 4)


def test_stmatrix():
    r = fields("stmatrix_x4")
    got = halves(np.zeros_like(r["shared"]))
    consumer = f"if w < 1:\n    stmatrix(s, {ROW}, a[8*l + lane(8)])\narrive(full, 0, 0)"
    producer = "await_phase(full, 0, 0, (s,))\ny[lane(512)] = s[lane(512)]"
    arrays = {"rows": r["offsets"] // 2, "a": halves(r["a"]), "y": got}
    with_roles(np.full_like(r["shared"], 0xFF), consumer, producer, arrivals=4, **arrays)
    assert np.array_equal(got.view(np.uint8), r["shared"])
