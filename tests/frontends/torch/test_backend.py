"""The back end as torch sees it: options, fallbacks, errors, threads and source lines."""

import re
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support import run_python
from torch_support import QUIET_TORCH, check_function, compiled, same, variable
from torch_support import fresh_torch as fresh_torch
from viewing import Page

import weftgrad
from weftgrad.errors import FallbackWarning, ShapeError

pytestmark = QUIET_TORCH


def with_two_unknown(x):
    return torch.special.zeta(x.sin().erfc().t() + 2, 2.0).cos() + x.t()


def test_unknown_operators_run_in_torch_after_one_warning(kernels):
    with pytest.warns(FallbackWarning, match="aten.erfc, aten.special_zeta") as caught:
        check_function(with_two_unknown, [torch.randn(3, 4)], [torch.randn(5, 2)], fallback=True)
    assert [x.category for x in caught].count(FallbackWarning) == 1
    assert len(kernels) == 6


def test_a_fallback_can_be_refused():
    with pytest.raises(Exception, match=r"no kernels for aten.erfc, aten.special_zeta.*is off"):
        compiled(with_two_unknown)(torch.randn(3, 4))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"options": {"falback": False}}, "no option 'falback': they are fallback, freezing"),
        ({"options": {"fallback": "no"}}, "True or False, not 'no'"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_bad_options(arguments, cause):
    with pytest.raises(Exception, match=cause):
        torch.compile(torch.sin, backend="weftgrad", **arguments)(torch.ones(2))


@torch.library.custom_op("weftgrad_tests::count_calls", mutates_args=["calls"])
def count_calls(x: torch.Tensor, calls: torch.Tensor, rows: int) -> torch.Tensor:
    calls.add_(1)
    return x[:rows].t().contiguous().t() * 2


count_calls.register_fake(lambda x, calls, rows: x.new_empty(x.shape))


@pytest.mark.slow
def test_a_custom_operator_that_writes_and_misstates_its_result():
    fast = compiled(lambda x, calls, rows: count_calls(x + 1, calls, rows) + calls, fallback=True)
    x, calls = torch.randn(3, 4), torch.zeros(())
    with pytest.warns(FallbackWarning, match="weftgrad_tests.count_calls"):
        same(fast(x, calls, 3), (x + 1) * 2 + 1)
    assert calls == 1
    with pytest.raises(ShapeError, match=r"of shape \(3, 4\), but it is .* of shape \(2, 4\)"):
        fast(x, calls, 2)


@pytest.mark.slow
def test_graph_breaks_and_control_flow():
    def function(x):
        y = x.exp()
        y = y * 2 if y.sum() > 5 else y - 1
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)) * x

    with pytest.warns(FallbackWarning, match="cond"):
        calls = [variable(9)], [(torch.zeros(9) - 2).requires_grad_()]
        check_function(function, *calls, fallback=True, fullgraph=False)


FAULTS = {
    "embedding": (lambda x, i: F.embedding(i, x), IndexError, -1),
    "index": (lambda x, i: x[i], IndexError, -5),
    "assignment": (lambda x, i: x.index_put((i,), x[0]), IndexError, 4),
    "gather": (lambda x, i: x[0].gather(0, i), RuntimeError, 3),
    "scatter": (lambda x, i: x[0].scatter(0, i, 1.0), RuntimeError, -1),
    "select": (lambda x, i: x.index_select(0, i), IndexError, 2**40),
    "class": (lambda x, i: F.cross_entropy(x[:2], i), IndexError, 3),
    "division": (lambda x, i: 7 // i, RuntimeError, 0),
    "remainder": (lambda x, i: 7 % i, RuntimeError, 0),
}


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("name", FAULTS)
def test_bad_data_raises_torchs_error_and_names_the_line(name):
    (function, error, bad), x = FAULTS[name], torch.randn(4, 3)
    fast, line = compiled(function), function.__code__.co_firstlineno
    with pytest.raises(error):
        function(x, torch.tensor([1, bad]))
    with pytest.raises(error, match=f"at .*test_backend.py:{line}$"):
        fast(x, torch.tensor([1, bad]))
    same(fast(x, torch.tensor([1, 2])), function(x, torch.tensor([1, 2])))


DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float64]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_torchs_promotion(dtype):
    def function(x, others):
        operands = [*others, *(y[3] for y in others), 2, 2.5, True]
        pairs = [(x + y, x * y, x / y, x < y, torch.where(x > 1, x, y)) for y in operands]
        return pairs, x.sum(), x.cumsum(0), x.sqrt(), torch.cat([x, *others]), x.long().argmax()

    values = torch.tensor([1, 100, 3, 2])
    check_function(
        function, [values.to(dtype), [values.flip(0).to(x) for x in DTYPES]], tolerance=0
    )


def test_weftgrads_own_modes_do_not_reach_it():
    x = torch.randn(8, 8)
    with weftgrad.autocast(), weftgrad.Context(DEV="NULL", DEFAULT_FLOAT="float16"):
        same(compiled(lambda x: x @ x / 3)(x), x @ x / 3, 1e-6)


@pytest.mark.slow
def test_calls_from_several_threads():
    fast, inputs = compiled(lambda x: (x @ x).tanh()), torch.randn(8, 96, 96)
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        same([*pool.map(fast, [*inputs] * 5)], [(x @ x).tanh() for x in inputs] * 5)


@pytest.mark.slow
def test_it_runs_on_torchs_threads_and_starts_none():
    source = """
        import glob, threading, time, torch
        def busy():
            paths = glob.glob("/proc/self/task/*/schedstat")
            return {path: int(open(path).read().split()[0]) for path in paths}
        x, fast = torch.randn(700, 700), torch.compile(lambda x: x @ x, backend="weftgrad")
        for count in (3, 1):
            torch.set_num_threads(count)
            want, _ = x @ x, fast(x)
            time.sleep(0.2)
            before = busy()
            for _ in range(30):
                torch.testing.assert_close(fast(x), want, atol=1e-3, rtol=1e-3)
            print(sum(time - before.get(task, 0) > 2e7 for task, time in busy().items()))
        print([x.name for x in threading.enumerate() if "worker" in x.name])
    """
    assert run_python(source).split() == ["3", "1", "[]"]


@pytest.mark.slow
def test_without_openmp_it_has_workers_of_its_own(monkeypatch):
    from weftgrad.frontends.torch import devices

    monkeypatch.setattr(devices, "_TEAM", None)
    torch.set_num_threads(2)
    check_function(lambda x: x @ x, [torch.randn(300, 300)])
    assert "weftgrad-worker-1" in [thread.name for thread in threading.enumerate()]


SCRIPT = """import torch
layer = torch.nn.Linear(64, 64)
@torch.compile(backend="weftgrad")
def model(x):
    y = layer(x)
    return y.softmax(0).sort(1).values
model(torch.randn(32, 64)).square().sum().backward()
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["profile", "viz"])
def test_the_profiler_and_the_viewer_name_the_users_lines(command, tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    options = ["-o", "page.html"] if command == "viz" else []
    arguments = [sys.executable, "-m", "weftgrad", command, *options, "mine.py"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    shown = done.stdout + done.stderr
    if options:
        page = Page(tmp_path / "page.html")
        shown = " ".join(page.lines[site["line"]]["label"] for site in page.sites)
    assert set(re.findall(r"\w+\.py:\d+(?: \(gradient\))?", shown)) == {
        f"mine.py:{line}{kind}" for line in (5, 6) for kind in ("", " (gradient)")
    }


def test_no_warning_without_a_fallback():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        check_function(lambda x: x.view(-1).t() * 2, [torch.randn(2, 2)], fallback=True)
