import threading

import pytest
from support import run_python

from weftgrad import Context, Tensor, dtypes, getenv
from weftgrad.errors import SettingError
from weftgrad.support.settings import BEAM, DEBUG, DEFAULT_FLOAT, NOOPT, SETTINGS, TRAINING, reader

HINTS = "TC IMAGE FLOAT16 FUSE_OPTIM PARALLEL VIZ"


def test_contexts_nest_and_restore_after_an_error():
    with Context(DEBUG=1, NOOPT=1):
        with pytest.raises(ZeroDivisionError), Context(DEBUG=3):
            assert DEBUG == 3 and DEBUG > 2 and DEBUG <= 3 and int(DEBUG) == 3 and NOOPT
            raise ZeroDivisionError
        assert DEBUG.value == 1
    assert not DEBUG and not NOOPT


def test_a_decorated_function_may_call_itself():
    @Context(TRAINING=1)
    def depth(n):
        return (depth(n - 1) if n else 0) + TRAINING.value

    assert depth(3) == 4 and not TRAINING


def test_a_context_holds_for_its_thread_only():
    seen, snapshot = [], reader(TRAINING)
    with Context(TRAINING=1):
        seen.append(snapshot())
        (thread := threading.Thread(target=lambda: seen.append(snapshot()))).start()
        thread.join()
        seen.append(snapshot())
    assert seen == [(1,), (0,), (1,)]


def test_values_may_be_dtypes_bools_or_other_settings():
    with Context(DEFAULT_FLOAT=dtypes.half, TRAINING=True), Context(BEAM=TRAINING):
        assert (DEFAULT_FLOAT.value, TRAINING.value, BEAM.value) == ("float16", 1, 1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"DEBUGG": 1}, "unknown setting DEBUGG"),
        ({"DEBUG": 8}, "DEBUG=8, but it must be a whole number from 0 to 7"),
        ({"DEBUG": 1.5}, "DEBUG=1.5"),
        ({"DEBUG": float("inf")}, "DEBUG=inf"),
        ({"DEBUG": "true"}, "DEBUG='true'"),
        ({"DEV": None}, "DEV=None"),
        ({"BEAM": "wide"}, "BEAM='wide'"),
        ({"CPU_ISA": "mmx"}, "one of native, avx512"),
    ],
)
def test_bad_settings_raise(values, message):
    with pytest.raises(KeyError, match=message):
        Context(**values)


def test_hints_are_accepted_and_change_nothing():
    with Context(**dict.fromkeys(HINTS.split(), 2)):
        assert all(SETTINGS[name] == 2 for name in HINTS.split())
        assert (Tensor([[1.0, 2.0]]) @ Tensor([[3.0], [4.0]])).item() == 11


@pytest.mark.parametrize("debug", ["true", "*", "express:router", "release"])
def test_variables_meant_for_other_programs_are_left_alone(debug):
    source = """
        from weftgrad import Device
        from weftgrad.support import settings as s
        print(Device.DEFAULT, s.DEBUG, s.IMAGE, s.PROFILE, s.PARALLEL, s.NO_COLOR, s.BEAM)"""
    others = {"IMAGE": "ubuntu", "PROFILE": "default", "PARALLEL": "-j4", "NO_COLOR": "yes"}
    printed = run_python(source, DEBUG=debug, DEV="true", BEAM=2, **others)
    assert printed.strip() == "CPU DEBUG=0 IMAGE=0 PROFILE=0 PARALLEL=0 NO_COLOR=1 BEAM=2"


@pytest.mark.parametrize(("name", "text"), [("DEBUG", "two"), ("JIT", "9"), ("CHECK", "true")])
def test_any_other_bad_variable_is_named(name, text):
    source = "try:\n import weftgrad\nexcept ValueError as error:\n print(error)"
    assert f"environment variable {name}='{text}', but" in run_python(source, **{name: text})


@pytest.mark.parametrize(
    ("text", "default", "want"),
    [
        ("3", 0, 3),
        ("3", 0.5, 3.0),
        ("3", "", "3"),
        ("3", None, "3"),
        ("0", True, False),
        ("True", False, True),
        ("", 7, 7),
        ("", "x", ""),
    ],
)
def test_getenv_converts_to_the_type_of_the_default(text, default, want, monkeypatch):
    assert getenv("SOME_KNOB", default) is default
    monkeypatch.setenv("SOME_KNOB", text)
    assert repr(getenv("SOME_KNOB", default)) == repr(want)


def test_getenv_names_a_variable_that_it_cannot_convert(monkeypatch):
    monkeypatch.setenv("SOME_KNOB", "0.5")
    with pytest.raises(SettingError, match=r"SOME_KNOB='0\.5' is not a valid int"):
        getenv("SOME_KNOB")
