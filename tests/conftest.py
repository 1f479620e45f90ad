"""Every test run verifies kernel IR between passes, and starts with an empty compile cache."""

import importlib.util
import os
import shutil
import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

import pytest

pytest.register_assert_rewrite("graph_support", "kernel_support", "support")
pytest_plugins = ["absent", "wine"]

# Set before weftgrad is imported, which reads the environment once. Subprocesses inherit them.
os.environ["VERIFY"] = "1"
os.environ.setdefault("SELF_TEST", "0")  # It has tests of its own, and would add seconds to others.
os.environ.setdefault("DEV", "CPU")  # Also where there is a GPU: tests/devices is for that.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="weftgrad-tests-")


def pytest_configure():
    """PyPI's torchvision cannot load its operators into a torch without CUDA, and then fails to
    import unless two of them are declared. timm brings it, and transformers imports it if it can.
    """
    if found := importlib.util.find_spec("torchvision"):
        import torch

        if torch.version.cuda:
            return
        try:
            torch.ops.load_library(Path(found.origin).with_name("_C.so"))
        except OSError:
            for name in (x for x in ("nms", "qnms") if not hasattr(torch.ops.torchvision, x)):
                torch.library.define(
                    f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor"
                )


def pytest_addoption(parser):
    parser.addoption("--tier", choices=("quick", "slow", "rest"), help="run one tier only")


def pytest_collection_modifyitems(config, items):
    """A test marked `slow(keep=n, sample=m)` has n cases in the quick tier, and m in the slow one.

    A hash picks which. Without `sample`, the slow tier has all the others, and none is left over.
    """
    if (tier := config.getoption("tier")) is None:
        return
    cases, tiers = defaultdict(list), dict.fromkeys(items, "quick")
    for item in items:
        if marker := item.get_closest_marker("slow"):
            counts = marker.kwargs.get("keep", 0), marker.kwargs.get("sample")
            cases[item.path, item.originalname, *counts].append(item)
    for (_, _, keep, sample), own in cases.items():
        others = sorted(own, key=lambda item: zlib.crc32(item.name.encode()))[keep:]
        tiers |= dict.fromkeys(others, "rest") | dict.fromkeys(others[:sample], "slow")
    config.hook.pytest_deselected(items=[x for x in items if tiers[x] != tier])
    items[:] = [x for x in items if tiers[x] == tier]


def pytest_unconfigure(config):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)


@pytest.fixture(autouse=True, scope="session")
def dirty_memory():
    """Fresh memory is NaN, and not the zeros that would hide a read past a buffer's end."""
    from weftgrad.backends.cpu.memory import HostMemory

    allocate = HostMemory.allocate

    def dirty(self, nbytes):
        address, block = allocate(self, nbytes + 256)
        block[: 1 << 24] = 0xFF
        return address, block

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HostMemory, "allocate", dirty)
        yield


@pytest.fixture(autouse=True)
def seeded():
    from weftgrad import Tensor

    Tensor.manual_seed(0)


@pytest.fixture(autouse=True)
def no_checks_left_over():
    """An index check that a test never read may lie in the memory of a fake driver that is gone."""
    from weftgrad.runtime import checks

    checks.unread.clear()


@pytest.fixture(autouse=True)
def no_sizes_left_over():
    """Whether a graph is compiled for its own sizes must not depend on the tests before it."""
    from weftgrad.lazy import realize

    realize.families.clear()


@pytest.fixture
def machine(request, monkeypatch):
    """A processor by name: an ISA of this one, `EMU/target`, or `soft/target` on stand-ins."""
    from software_dots import pretend

    from weftgrad import Context

    kind, _, name = request.param.partition("/")
    if kind == "soft":
        pretend(monkeypatch, name)
    settings = {"EMU": {"DEV": "EMU", "EMU_TARGET": name}, "soft": {}}
    with Context(**settings.get(kind, {"CPU_ISA": kind})):
        yield request.param


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that run."""
    from weftgrad.runtime.executable import Executable

    names, begin = [], Executable.begin

    def noting(self, *given):
        names.extend(map(self.name_of, self.steps))
        return begin(self, *given)

    monkeypatch.setattr(Executable, "begin", noting)
    return names


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that miss the plan cache from here on. That starts out empty."""
    from weftgrad.lazy import plans

    graphs, compile_ = [], plans.executable_for
    plans._plans.clear()
    monkeypatch.setattr(
        plans, "executable_for", lambda graph: graphs.append(graph) or compile_(graph)
    )
    return graphs
