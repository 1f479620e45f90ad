"""A jitted function packs its weights once, and again whenever they change."""

import gc

import numpy as np
import pytest
from support import close, normal, run_python, stored

from weftgrad import Context, GlobalCounters, Tensor, TinyJit, from_dlpack, nn
from weftgrad.compiler import prepacking
from weftgrad.helpers import profile_events

X, W = normal(40, 96), normal(80, 96)


def packs(step, expected):
    """Whether this call packs. Its result must be right either way."""
    profile_events()
    with Context(PROFILE=1):
        close(step(stored(X)), X @ expected.T)
    return any(event.name.startswith("pack") for event in profile_events())


def settled(weight, array):
    step = TinyJit(lambda x: x @ weight.T)
    assert [packs(step, array) for _ in range(4)][2:] == [False, False]
    return step


@pytest.mark.parametrize("columns", [83, 2803])
def test_what_is_packed_once_is_not_worth_compiling_a_vector_transpose(columns):
    weight = stored(array := normal(columns, 96))
    step = TinyJit(lambda x: x @ weight.T)
    assert packs(step, array)
    (packer,) = step._functions[-1].executable.packers
    assert "shufflevector" not in packer.executable.programs[0].code.source


def zero_a_row(weight):
    weight[3] = 0


CHANGES = {
    "assign": lambda w: w.assign(w * 2).realize(),
    "lazy assign": lambda w: w.assign(w + 1),
    "through a view": zero_a_row,
    "another jitted function": lambda w: TinyJit(lambda: w.assign(-w))(),
    "replace": lambda w: w.replace(stored(W[::-1])),
    "load": lambda w: nn.state.load_state_dict({"w": w}, {"w": Tensor(W * 3)}, verbose=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_packed_again(change):
    step = settled(weight := stored(W), W)
    for _ in range(2):
        CHANGES[change](weight)
        expected = weight.clone().numpy()
        assert [packs(step, expected) for _ in range(4)][2:] == [False, False]


def test_a_weight_is_still_written_in_place():
    step = settled(weight := stored(W), W)
    address = weight._value.buffer.address
    weight.assign(weight * 2).realize()
    assert weight._value.buffer.address == address
    assert packs(step, W * 2)


def test_memory_that_another_library_can_write_is_packed_every_time():
    weight = from_dlpack(array := W.copy())
    step = TinyJit(lambda x: x @ weight.T)
    for _ in range(4):
        array += 1
        assert packs(step, array)


def test_a_weight_that_is_exported_later_is_packed_every_time():
    step = settled(weight := stored(W), W)
    array = np.from_dlpack(weight)
    for _ in range(3):
        array += 1
        assert packs(step, array)


def test_two_models_share_a_plan_but_not_their_packed_weights():
    first, second = settled(stored(W), W), settled(stored(-W), -W)
    assert not packs(first, W) and not packs(second, -W)


def test_a_tensor_that_changes_on_every_call_does_not_count_as_a_weight():
    weight, other = stored(W), stored(normal(96, 90))
    step = TinyJit(lambda x: (x @ weight.T, x @ other))
    for _ in range(5):
        other.assign(other + 1).realize()
        was_packed = packs(lambda x: step(x)[0], W)
    assert step.captured and not was_packed


def test_no_more_than_the_limit_is_kept_and_reset_frees_it(monkeypatch):
    monkeypatch.setattr(prepacking, "MOST_BYTES", limit := 5 * 64 * 64 * 4)
    weights = [stored(normal(64, 64, seed=i) / 8) for i in range(9)]
    step = TinyJit(lambda x: x.sequential([lambda x, w=w: x @ w.T for w in weights]))
    x = stored(normal(21, 64))
    gc.collect()
    before = GlobalCounters.mem_used
    for _ in range(3):
        close(step(x), np.linalg.multi_dot([x.numpy(), *(w.numpy().T for w in weights)]))
    assert 0 < GlobalCounters.mem_used - before <= limit
    step.reset()
    assert GlobalCounters.mem_used <= before


def test_a_second_process_finds_both_parts_of_the_plan(tmp_path):
    source = """
        from weftgrad import Tensor, TinyJit
        weight = Tensor.arange(64 * 64).reshape(64, 64).float().realize()
        step = TinyJit(lambda x: x @ weight.T)
        print([step(Tensor.full((9, 64), i).float().realize())[0, 1].item() for i in range(4)])"""
    printed = {run_python(source, XDG_CACHE_HOME=tmp_path) for _ in range(2)}
    assert printed == {f"{[i * 6112.0 for i in range(4)]}\n"}
