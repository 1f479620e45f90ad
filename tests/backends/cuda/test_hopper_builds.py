"""What ptxas makes of the Hopper kernels at real sizes. `tools/build_for_hopper.py` does more."""

import re
from dataclasses import replace

import pytest
from kernel_support import generated_kernels

pytest.importorskip("cuda.bindings")

from weftgrad import Tensor, Variable, dtypes
from weftgrad.backends.cuda.compiler import Compiler
from weftgrad.backends.emulator.targets import TARGETS
from weftgrad.codegen.passes import Options, lower
from weftgrad.codegen.render.c.dialects import CUDA
from weftgrad.codegen.render.c.kernel import render
from weftgrad.ir.kernel.cost import estimate

H100 = replace(TARGETS["sm_90"], cores=132)
N = Variable("n", 1, 4000).bind(3000)


def empty(*shape):
    return Tensor.empty(*shape, dtype=dtypes.bfloat16).realize()


def attention(features, length=4000, has_mask=False):
    q, k, v, pull = (empty(2, heads, 4000, features)[:, :, :length] for heads in (16, 4, 4, 16))
    mask = empty(2, 1, 4000, 4000)[..., :length, :length] if has_mask else None
    y = q.scaled_dot_product_attention(k, v, mask, is_causal=not has_mask, enable_gqa=True)
    return Tensor.cat(*(x.flatten() for x in y.gradient(q, k, v, gradient=pull)))


def spelled_out():
    """Its scores are rounded to float16, and one instruction would do for a head."""
    q, k, v = (Tensor.empty(200, 260, 16, dtype=dtypes.half).realize() for _ in range(3))
    return (q @ k.mT).softmax(-1) @ v


def sources(tensor):
    kernels = generated_kernels(tensor, H100)
    texts = [render(lower(kernel, H100, Options(verify=True)), CUDA) for kernel in kernels]
    return [text for text in texts if "wgmma" in text]


CASES = {
    "square": (lambda: empty(4096, 4096) @ empty(4096, 4096), 1),
    "layer": (lambda: (empty(8000, 768) @ empty(3072, 768).T + empty(3072)).gelu(), 1),
    "symbolic rows": (lambda: empty(4000, 768)[:N] @ empty(768, 768), 1),
    "masked symbolic attention": (lambda: attention(64, N, has_mask=True), 3),
    "spelled-out attention": (spelled_out, 1),
    "attention 128": (lambda: attention(128), 3),
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", CASES)
def test_no_spills_and_no_notes(name):
    make, count = CASES[name]
    logs = [Compiler(90, is_specific=True).report(source, name) for source in sources(make())]
    assert len(logs) == count
    for log in logs:
        assert " 0 bytes spill stores" in log and not re.search(r"C75\d\d", log), log
        # With fewer, `setmaxnreg` would wait for ever for registers that the task does not have.
        assert "Used 168 registers" in log


def test_every_wait_for_a_barrier_ends_in_a_trap():
    (source,) = sources(empty(256, 256) @ empty(256, 256))
    ptx = Compiler(90, is_specific=True).ptx(source, "product")
    waits = [line for line in ptx.splitlines() if "try_wait" in line]
    bounded = r"AGAIN:.*%globaltimer_hi.*setp\.lt\.s32 p, ticks, 3; @p bra AGAIN; trap;"
    assert len(waits) >= 2 and all(re.search(bounded, line) for line in waits)


def test_a_note_from_ptxas_becomes_a_warning():
    (source,) = sources(empty(256, 256) @ empty(256, 256))
    with pytest.warns(RuntimeWarning, match=r"will be slow: \(C75"):
        Compiler(90, is_specific=True).image(source.replace("wgmma_wait<0>();", ""), "hasty")


def test_the_cost_of_a_persistent_kernel():
    (kernel,) = generated_kernels(CASES["square"][0](), H100)
    cost = estimate(kernel)
    assert cost.ops == pytest.approx(2 * 4096**3, rel=0.01) and cost.touched == 3 * 2 * 4096**2
