"""Runs each test on the CPU and on every emulated target, or only on TEST_DEVICE if that is set."""

import os

import pytest

from weftgrad import Context, settings

CHOSEN = os.environ.get("TEST_DEVICE")
DEVICES = [CHOSEN] if CHOSEN else ["CPU", *(f"EMU/{t}" for t in settings.EMU_TARGET.allowed)]


@pytest.fixture(params=DEVICES, autouse=True)
def device(request):
    name, _, target = request.param.partition("/")
    with Context(DEV=name, EMU_TARGET=target or settings.EMU_TARGET.value):
        yield name
