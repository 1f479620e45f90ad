"""A sample of torch's own database of operators, with gradients. The tool runs all of it."""

import zlib
from functools import partial

import pytest
import torch
from torch_support import QUIET_TORCH, check_function
from torch_support import fresh_torch as fresh_torch

pytestmark = [QUIET_TORCH, pytest.mark.slow]

# Those with lowerings of some length. Of the rest, a hash picks one in so many.
CHOSEN = """
    addmm baddbmm native_layer_norm native_batch_norm nn.functional.group_norm nn.functional.conv2d
    nn.functional.conv_transpose1d nn.functional.max_pool2d nn.functional.avg_pool3d
    nn.functional.adaptive_max_pool2d nn.functional.cross_entropy nn.functional.embedding
    nn.functional.scaled_dot_product_attention nn.functional.gelu nn.functional.pad.reflect
    nn.functional.bilinear histc grid_sampler_2d __getitem__ index_put index_add
    scatter_reduce.amax masked_scatter diagonal_scatter slice_scatter as_strided unfold fft.ifft
    fft.irfft2 nanmedian kthvalue searchsorted cdist nextafter var_mean log_softmax
"""
ONE_IN, GROUPS = 12, 6


@pytest.fixture(scope="module")
def database():
    """Importing it takes seconds, and freezes flags of torch's that other tests may set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        import check_torch_operators

    return check_torch_operators


@pytest.mark.parametrize("name", CHOSEN.split())
def test_an_operator_needs_no_fallback(name, database):
    verdict = database.check(name, most=4)
    assert verdict.outcome == "native", verdict


@pytest.mark.parametrize("group", range(GROUPS))
def test_other_operators_are_right(group, database):
    names = [x for x in database.OPERATORS if zlib.crc32(x.encode()) % (ONE_IN * GROUPS) == group]
    verdicts = [database.check(name, most=3) for name in names]
    assert verdicts and not [x for x in verdicts if x.outcome in ("wrong", "error")]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("name", ["sub", "pow", "addmm", "sum", "index_add"])
def test_other_dtypes(name, dtype, database):
    assert database.check(name, most=4, dtype=dtype).outcome == "native"


def test_a_reflected_grid_meets_the_elements_where_torchs_does():
    """Its gradient jumps there, so a place must be rounded in the same way.

    This is in three dimensions. For two, torch has a vectorised kernel that rounds otherwise.
    """
    places = ((torch.arange(-40, 41) * 2 + 1) / 13 - 1)[:, None] + torch.arange(-8, 9) * 2.0**-24
    grid = torch.stack([places, places * 0, places * 0], -1)[None, None].requires_grad_()
    sample = partial(
        torch.nn.functional.grid_sample, padding_mode="reflection", align_corners=False
    )
    check_function(lambda x, grid: sample(x, grid), [torch.randn(1, 1, 1, 1, 13), grid])


def test_a_wrong_lowering_is_found(database, monkeypatch):
    from weftgrad.frontends.torch import lowering

    monkeypatch.setattr(lowering, "lowering_for", lambda op: lambda out, x, *_: x * 1.001)
    assert database.check("clone").outcome == "wrong"
