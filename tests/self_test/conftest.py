import pytest

from weftgrad import Device
from weftgrad.lazy import plans
from weftgrad.runtime import self_test
from weftgrad.runtime.cache import Recent
from weftgrad.support import settings


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Turns the self-test on, with nothing stored. Takes Python for each child to run first.

    Gives a list, to which each child that starts adds the families that it is to try.
    """
    children, run_child, main = [], self_test._run_child, self_test.CHILD
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(settings.SELF_TEST, "default", 1)
    monkeypatch.setattr(Device, "_open", {"CPU": Device["CPU"]})
    monkeypatch.setattr(plans, "_plans", Recent(512))
    monkeypatch.setattr(
        self_test, "_run_child", lambda task: children.append(task["try"]) or run_child(task)
    )

    def with_faults(*lines):
        monkeypatch.setattr(self_test, "CHILD", "\n".join(["from planting import *", *lines, main]))
        return children

    return with_faults
