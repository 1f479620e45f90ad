"""A pytest plugin that skips a test at the moment when it uses a package that is not installed.

So the suite runs where there is no torch, and a file that imports it for a few tests keeps the
others. While tests are collected, their files get a stand-in for such a package. No other code
sees that. With REQUIRE_DEVICES, as in CI, nothing is skipped, and the import fails as usual.
"""

import builtins
import importlib.util
import os
from pathlib import Path

import pytest

_OPTIONAL = (
    *("torch", "transformers", "peft", "timm", "scipy", "mpmath", "gguf", "PIL"),
    *("onnx", "onnxruntime", "tokenizers", "huggingface_hub", "jinja2", "openai", "llguidance"),
    *("cuda", "pyopencl", "wgpu", "mpi4py", "elftools", "msgpack", "pygraphviz", "selenium"),
)
MISSING = frozenset(
    name
    for name in _OPTIONAL
    if not os.environ.get("REQUIRE_DEVICES") and importlib.util.find_spec(name) is None
)
_TESTS = str(Path(__file__).parents[1])
_is_collecting = False


def _skip(package):
    pytest.skip(f"needs {package}", allow_module_level=True)


class Absent:
    """Any part of a missing package. Tables of cases may name it, call it and derive from it."""

    def __init__(self, package):
        self._package = package

    def _derive(self, *_, **__):
        return self if _is_collecting else self._use()

    def _use(self, *_, **__):
        _skip(self._package)

    def __getattr__(self, name):
        if _is_collecting and (name.startswith("__") or "pytest" in name):  # pytest looks around.
            raise AttributeError(name)
        return self._derive()

    def __mro_entries__(self, _):
        return (type("Absent", (), {"__new__": self._use}),)

    def __eq__(self, other):
        return self is other if _is_collecting else self._use()

    def __repr__(self):
        return self._package

    __hash__ = object.__hash__
    __call__ = __getitem__ = __or__ = __mul__ = __add__ = _derive
    __lt__ = __gt__ = _use
    __iter__ = __bool__ = __float__ = __enter__ = __exit__ = __instancecheck__ = _use


def _is_in_tests(namespace):
    return (namespace or {}).get("__file__", "").startswith(_TESTS)


def _skip_if_for_a_package(error):
    """weftgrad's own message about an extra has the failed import as its cause."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in MISSING:
            _skip(error.name)
        error = error.__cause__


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    global _is_collecting
    if not MISSING or _is_collecting:
        return (yield)
    real = builtins.__import__

    def import_or_stand_in(name, globals=None, locals=None, fromlist=(), level=0):
        try:
            return real(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            if error.name not in MISSING or not _is_in_tests(globals):
                raise
            return Absent(error.name)

    builtins.__import__, _is_collecting = import_or_stand_in, True
    try:
        return (yield)
    finally:
        builtins.__import__, _is_collecting = real, False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        _skip_if_for_a_package(error)
        raise


pytest_runtest_setup = pytest_runtest_call
