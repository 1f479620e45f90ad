import importlib
import pstats
import re

import pytest

from weftgrad import Context, helpers
from weftgrad.helpers import Profiling, Timing, colored, profile_marker

MODULES = {
    "tensor": "Tensor dtypes",
    "dtype": "dtypes DType",
    "device": "Device",
    "engine.jit": "TinyJit JitError",
    "nn.optim": "Optimizer OptimizerGroup SGD Adam AdamW LAMB LARS Muon",
    "nn.state": "get_state_dict get_parameters load_state_dict safe_save safe_load",
    "helpers": "getenv fetch colored Context trange Timing DEBUG tqdm prod Profiling DEV OSX WINO "
    "GlobalCounters profile_marker round_up partition flatten TRAINING JIT BEAM",
}


@pytest.mark.parametrize("module", MODULES)
def test_the_paths_that_programs_import(module):
    assert set(MODULES[module].split()) <= set(dir(importlib.import_module(f"weftgrad.{module}")))


def test_small_tools():
    assert [helpers.round_up(n, 4) for n in (-5, 0, 1, 4, 5)] == [-4, 0, 4, 4, 8]
    assert helpers.partition(iter(range(5)), lambda n: n % 2) == ([1, 3], [0, 2, 4])
    assert helpers.flatten([(1, [2]), [], "a"]) == [1, [2], "a"]
    assert [helpers.prod(x) for x in ([], (2, 3), [0.5, 3])] == [1, 6, 1.5]


@Context(NO_COLOR=0)
def test_colored():
    assert colored("a", "red") == "\x1b[31ma\x1b[0m"
    assert colored(1, "BLUE", background=True) == "\x1b[104m1\x1b[0m"
    assert colored("a", None) == "a"
    with Context(NO_COLOR=1):
        assert colored("a", "red") == "a"
    with pytest.raises(ValueError, match="'pink' is not a colour"):
        colored("a", "pink")


def test_timing(capsys):
    with Timing("sum ", on_exit=lambda ns: f", {ns} ns") as timing:
        sum(range(1000))
    assert capsys.readouterr().out == f"sum {timing.et / 1e6:6.2f} ms, {timing.et} ns\n"
    assert Timing(enabled=False)(abs)(-1) == 1 and capsys.readouterr().out == ""


def test_profiling(capsys, tmp_path):
    with Profiling(frac=1, fn=(saved := str(tmp_path / "profile"))):
        helpers.round_up(1, 2)
    assert re.search(r"helpers\.py:\d+\(round_up\)", capsys.readouterr().out)
    assert "round_up" in pstats.Stats(saved).get_stats_profile().func_profiles
    with Profiling(enabled=False):
        profile_marker("unseen")
    with Context(DEBUG=2):
        profile_marker("epoch 1")
    assert capsys.readouterr().out == "---- epoch 1 ----\n"
