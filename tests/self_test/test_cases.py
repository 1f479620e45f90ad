"""The self-test's cases are right, and run the instructions that they are there to try."""

import re

import numpy as np
import pytest

from weftgrad import Context, Tensor
from weftgrad.runtime.self_test import KernelFamily
from weftgrad.self_test.cases import CASES, Case
from weftgrad.self_test.child import check

# The emulated target for each family, and a word that each of its products has.
TARGETS = {
    KernelFamily.PLAIN: ({"EMU_TARGET": "sm_75"}, ""),
    KernelFamily.GRAPHS: ({}, ""),
    KernelFamily.IMAGES: ({}, "texel"),
    KernelFamily.MATRIX: ({}, "mma"),
    KernelFamily.ASYNC_COPIES: ({"HOPPER": 1}, "async_copy"),
    KernelFamily.WARPGROUP_PRODUCTS: ({"EMU_TARGET": "sm_90"}, "wgmma"),
    KernelFamily.WARPGROUP_ATTENTION: ({"EMU_TARGET": "sm_90"}, "wgmma"),
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("family", KernelFamily)
def test_a_familys_cases_pass_and_use_it(family, capsys):
    settings, word = TARGETS[family]
    for case in CASES[family]:
        with Context(DEV="EMU", DEBUG=4, **settings):
            check(case)
        kernels = re.split("^def ", capsys.readouterr().out, flags=re.M)[1:]
        names = [text.partition("(")[0] for text in kernels]
        products = [
            x for x, n in zip(kernels, names, strict=True) if "contract" in n or "atten" in n
        ]
        assert not word or (products and all(word in text for text in products)), names


@pytest.mark.parametrize("got", [[1, 2.1], [1, np.nan], [1, 2, 2]])
def test_a_wrong_result_fails(got):
    with pytest.raises(AssertionError, match="result 1"):
        check(Case("wrong", lambda _: [(Tensor(got), np.array([1.0, 2.0]))], 0.01))
