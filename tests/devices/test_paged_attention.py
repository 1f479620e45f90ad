"""Paged attention against torch, which gets each token's keys as one matrix."""

import numpy as np
import pytest
import torch
from support import check, normal, stored

from weftgrad import Tensor
from weftgrad.ir.attention import PAGE_SIZE
from weftgrad.lazy.attention import attend_paged

CASES = {  # Query heads for each key head, features, dtype, window, softcap and lengths.
    "grouped heads": (3, 16, "float32", 0, 0, [1, 17, 140]),
    "a window and a cap": (1, 10, "float32", 20, 1.5, [5, 150, 64]),
    "narrow and wide": (2, 136, "float16", 0, 0, [33]),
}


def problem(group, size, lengths):
    """Each token has its own shuffled pages. What no token may read is NaN."""
    width = -(-max(lengths) // PAGE_SIZE)
    table = np.random.default_rng(0).permutation(len(lengths) * width).reshape(-1, width)
    keys, values = (normal(2, table.size, PAGE_SIZE, size, seed=seed) for seed in (1, 2))
    for pages, length in zip(table, lengths, strict=True):
        unused = np.arange(length, width * PAGE_SIZE)
        for x in keys, values:
            x[:, pages[unused // PAGE_SIZE], unused % PAGE_SIZE] = np.nan
    return normal(len(lengths), 2, group, size), keys, values, table


def attended(q, keys, values, table, lengths, dtype="float32", window=0, softcap=0):
    floats = [stored(x.astype(dtype)) for x in (q, keys.swapaxes(2, 3).copy(), values)]
    operands = [*floats, *(stored(np.int32(x)) for x in (table, lengths))]
    result = attend_paged([x._value for x in operands], 0.3, window, softcap)
    return Tensor._of(result, operands[0].device).numpy()


def expected(q, keys, values, table, lengths, window=0, softcap=0):
    for own, pages, length in zip(torch.tensor(q), table, lengths, strict=True):
        seen = slice(max(length - window, 0) if window else 0, length)
        k, v = (torch.tensor(x[:, pages]).flatten(1, 2)[:, seen] for x in (keys, values))
        scores = own @ k.mT * 0.3
        yield ((scores / softcap).tanh() * softcap if softcap else scores).softmax(-1) @ v


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", CASES)
def test_each_token_sees_its_own_keys(name):
    group, size, dtype, window, softcap, lengths = CASES[name]
    given = *problem(group, size, lengths), lengths
    want = torch.stack(list(expected(*given, window, softcap)))
    check(attended(*given, dtype, window, softcap), want, atol=1e-5 if "32" in dtype else 1e-2)


@pytest.mark.slow
def test_a_token_gets_the_same_bits_in_any_batch(device):
    lengths = [300, 2300 if device == "CPU" else 130, 7]
    q, keys, values, table = problem(2, 8, lengths)
    together = attended(q, keys, values, table, lengths)
    check(together, torch.stack(list(expected(q, keys, values, table, lengths))), atol=1e-5)
    for i, length in enumerate(lengths):
        pages = table[i : i + 1, : -(-length // PAGE_SIZE)]
        check(attended(q[i : i + 1], keys, values, pages, [length]), together[i : i + 1])


@pytest.mark.slow
def test_a_wrong_table_or_length_reads_nothing_out_of_bounds():
    q, (keys, values) = normal(3, 1, 1, 8), normal(2, 1, 2, PAGE_SIZE, 8)
    got = attended(q, keys, values, [[-5], [10**9], [0]], [10**9, 3, -1])
    want = list(expected(q[:2], keys, values, [[0], [1]], [PAGE_SIZE, 3]))
    check(got, torch.stack([*want, want[0] * 0]), atol=1e-5)
