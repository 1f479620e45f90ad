import importlib
import pstats
import re

import numpy as np
import pytest
import torch
from support import check, normal, run_python

from weftgrad import Context, Device, Tensor, TinyJit, UOp, Variable, dtype, dtypes, helpers, nn
from weftgrad.errors import DTypeError, SettingError
from weftgrad.helpers import Profiling, Timing, colored, profile_marker

MODULES = {
    "tensor": "Tensor dtypes cast _to_np_dtype",
    "dtype": "dtypes DType DTypeLike _from_np_dtype _to_np_dtype _from_torch_dtype _to_torch_dtype",
    "uop.ops": "UOp",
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


def test_tools_for_arguments_names_and_addresses():
    assert helpers.argfix(2, 3) == helpers.argfix([2, 3]) == (2, 3)
    with pytest.raises(ValueError, match="one sequence"):
        helpers.argfix((2,), 3)
    assert helpers.dedup([3, 1, 3, 2, 1]) == [3, 1, 2]
    model = {"layers": [nn.Linear(1, 1)], "7": {8: "x"}}
    assert helpers.get_child(model, "layers.0.weight") is model["layers"][0].weight
    assert helpers.get_child(model, "7.8") == "x"
    array = np.arange(4, dtype=np.uint8)
    helpers.to_mv(array.ctypes.data + 1, 2)[:] = b"ab"
    assert array.tolist() == [0, 97, 98, 3]


def test_a_programs_own_setting_is_read_overridden_and_guarded():
    source = """
        from weftgrad import Context, Tensor, TinyJit
        from weftgrad.helpers import ContextVar
        SCALE, QUIET = ContextVar("SCALE", 1), ContextVar("QUIET", True)
        scaled = TinyJit(lambda x: x * SCALE.value)
        results = [scaled(Tensor([1])).item() for _ in range(4)]
        with Context(SCALE=5, CHECK_OOB=0):
            print(bool(QUIET), scaled.replays, *results, scaled(Tensor([1])).item())"""
    assert run_python(source, SCALE=3, QUIET=0) == "False 2 3 3 3 3 5\n"
    with pytest.raises(SettingError, match="weftgrad's own"):
        helpers.ContextVar("DEBUG", 0)


def test_diskcache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls = []
    double, triple = (
        helpers.diskcache(lambda n: calls.append(n) or [2 * n]),
        helpers.diskcache(lambda n: [3 * n]),
    )
    assert [double(1), double(1), double(2), triple(1), calls] == [[2], [2], [4], [3], [1, 2]]
    for path in (tmp_path / "weftgrad" / "results").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert [double(1), double(1), calls] == [[2], [2], [1, 2, 1]]
    helpers.diskcache_clear()
    assert [double(1), calls] == [[2], [1, 2, 1, 1]]


@pytest.mark.parametrize("ours", [*dtypes.all, *dtypes.complexes], ids=str)
def test_dtype_converters(ours):
    assert dtype._from_torch_dtype(dtype._to_torch_dtype(ours)) is ours
    array = Tensor.zeros(0, dtype=ours).numpy()
    assert dtype._to_np_dtype(ours) is array.dtype.type
    assert dtype._from_np_dtype(array.dtype) is Tensor(array).dtype


def test_dtypes_that_a_library_or_a_device_lacks():
    with pytest.raises(DTypeError, match="complex32"):
        dtype._from_torch_dtype(torch.complex32)
    assert Device["CPU"].renderer.supported_dtypes() == {*dtypes.all, *dtypes.complexes}
    with Context(EMU_TARGET="metal"):
        lacking = {*dtypes.all, *dtypes.complexes} - Device["EMU"].renderer.supported_dtypes()
    assert lacking == {dtypes.float64, dtypes.complex128}


def test_a_uop_is_a_size_that_the_program_made_symbolic():
    n = UOp.variable("n", 1, 9)
    assert all(isinstance(x, UOp) for x in (n, n.bind(3), n.bind(3) + 1, Variable("m").bind(1)))
    assert not any(isinstance(x, UOp) for x in (3, Tensor(3), None))
    is_uop = TinyJit(lambda x: x.sum() * isinstance(x.shape[0], UOp))
    assert [is_uop(Tensor.ones(n).contiguous()).item() for n in range(2, 7)] == [0] * 5
    with pytest.raises(AttributeError, match="only for symbolic sizes"):
        UOp.range(4)


def test_pool_gives_each_window():
    image = normal(2, 5, 7)
    windows = np.lib.stride_tricks.sliding_window_view(image, (2, 5), (1, 2))
    check(Tensor(image)._pool((2, 3), (2, 1), (1, 2)), windows[:, ::2, :, :, ::2])
