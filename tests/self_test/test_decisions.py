"""What follows from each outcome. The child is a script here, and the card a name."""

import sys
from types import SimpleNamespace

import pytest
from runtimes import needs_posix

from weftgrad import Context, Device
from weftgrad.cli.main import main
from weftgrad.errors import DeviceError, DeviceWarning
from weftgrad.runtime import cache, self_test
from weftgrad.runtime.backend import AbsentError
from weftgrad.runtime.self_test import OF_HOPPER, KernelFamily, SelfTest
from weftgrad.support.supervising import MARK

PLAIN, GRAPHS, IMAGES, MATRIX, COPIES, PRODUCTS, ATTENTION = KernelFamily


@pytest.fixture
def child(plant, monkeypatch):
    """Takes a statement, which it runs in the case of each `family`."""

    def running(statement="pass"):
        children = plant()
        source = f"""
import json, os, sys
def tell(**message): print({MARK!r} + json.dumps(message), flush=True)
for family in json.loads(sys.argv[1])["try"]:
    tell(case="only", progress=[0, 1])
    problem = ""
    {statement}
    tell(outcome=[problem, 0])
    if problem: break"""
        monkeypatch.setattr(self_test, "CHILD", source)
        return children

    return running


def admitted(card="H100, driver 1", serial="a"):
    (test := SelfTest("CUDA", card, set(KernelFamily) - {IMAGES}, serial)).admit()
    return test


def allowed(test):
    return [family for family in KernelFamily if test.allows(family)]


def test_it_runs_once_for_each_card_driver_and_version(child, monkeypatch):
    children = child()
    for _ in range(2):
        admitted(), admitted(serial="b"), admitted("H100, driver 2")
    assert len(children) == 3
    monkeypatch.setattr(cache, "source_digest", lambda: b"the next version")
    assert allowed(admitted()) == children[3]


def test_attention_can_fail_alone(child):
    child(f"problem = 'no good' * (family == {ATTENTION.value!r})")
    with pytest.warns(DeviceWarning, match="attention: no good. Slower ones"):
        assert allowed(admitted()) == [PLAIN, GRAPHS, MATRIX, COPIES, PRODUCTS]


def test_hopper_0_keeps_those_kernels_even_out_of_the_test(child):
    children = child()
    with Context(HOPPER=0):
        assert allowed(test := admitted()) == [PLAIN, GRAPHS, MATRIX]
    assert children == [[PLAIN, GRAPHS, MATRIX]]
    assert allowed(test)[3:] == children[1] == list(OF_HOPPER)


def test_hopper_1_overrides_a_failure_and_says_so(child):
    child(f"problem = 'no good' * (family == {COPIES.value!r})")
    with Context(HOPPER=1), pytest.warns(DeviceWarning, match="HOPPER=1 uses them") as caught:
        assert allowed(admitted())[3:] == list(OF_HOPPER)
    assert len(caught) == 1


def test_it_can_be_turned_off(child):
    children = child()
    with Context(SELF_TEST=0):
        test = admitted()
    assert allowed(test) == [PLAIN, GRAPHS, MATRIX] and not children


def test_the_child_has_no_settings_of_the_users(child, monkeypatch):
    monkeypatch.setenv("BEAM", "4")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    child("problem = repr([os.environ.get(x) for x in ('BEAM', 'CUDA_VISIBLE_DEVICES')])")
    with pytest.raises(DeviceError, match=r"\[None, '3'\]"):
        admitted()


def test_a_crash_is_reported_with_its_last_words(child):
    child("print('x' * 10**6, 'Xid 79', file=sys.stderr, flush=True); os._exit(3)")
    with pytest.raises(DeviceError, match=r"'only', .* the status 3: x{300,400} Xid 79\. SELF"):
        admitted()


@needs_posix("SIGKILL")
def test_a_child_that_is_killed_from_outside_is_not_held_against_the_card(child):
    child("os.kill(os.getpid(), 9)")
    with pytest.raises(DeviceError, match="signal 9"):
        admitted()
    child()
    assert ATTENTION in allowed(admitted())


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("executable", "/no/python", "cannot start"), ("frozen", True, "no Python to run it in")],
)
def test_without_a_child_the_card_is_refused_for_now(name, value, words, child):
    child()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DeviceError, match=words):
        patch.setattr(sys, name, value, raising=False)
        admitted()
    assert ATTENTION in allowed(admitted())


@pytest.mark.slow
def test_a_card_that_the_child_cannot_find_is_refused_for_now(plant):
    children = plant()
    for _ in range(2):
        with pytest.raises(DeviceError, match="opening it, a new process finds an emulator"):
            SelfTest("EMU", "a card", []).admit()
    assert len(children) == 2


def test_the_report_goes_through_every_card_and_past_a_broken_driver(child, monkeypatch, capsys):
    def probe(name):
        if name in ("CUDA:1", "CUDA:2"):
            return SimpleNamespace(
                self_test=SelfTest(name, name.lower(), [MATRIX]), synchronize=int
            )
        errors = {"CUDA": DeviceError("too old"), "CUDA:3": AbsentError(), "CL": OSError("no ICD")}
        raise errors.get(name, DeviceError("no permission"))

    child("problem = 'no good' * ('CUDA:2' in sys.argv[1])")
    monkeypatch.setattr(Device, "probe", probe)
    assert main(["devices", "--check"]) == 1
    assert [" ".join(x.split()) for x in capsys.readouterr().out.splitlines()[2:] if x] == [
        "CUDA: not usable: too old",
        *("CUDA:1: cuda:1", "plain kernels 0.0 s passed", "matrix instructions 0.0 s passed"),
        *("CUDA:2: cuda:2", "plain kernels 0.0 s FAILED: no good"),
        *("matrix instructions not tried: it needs plain kernels", "CUDA:2 is refused."),
        *("AMD: not usable: no permission", "CL: not usable: no ICD"),
    ]


def test_the_report_says_why_a_device_is_not_tested(capsys):
    assert main(["devices", "--check", "cpu"]) == 0
    assert main(["devices", "--check", "CL:99"]) == 1
    printed = capsys.readouterr().out
    assert "CPU: has no self-test" in printed and "CL:99: not usable: " in printed
