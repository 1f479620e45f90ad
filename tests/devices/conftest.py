"""Runs each test on the CPU and on every emulated target, or only on TEST_DEVICE if that is set."""

import os

import pytest

from weftgrad import Context
from weftgrad.support import settings

CHOSEN = os.environ.get("TEST_DEVICE")
EMULATED = [f"EMU/{target}" for target in (*settings.EMU_TARGET.allowed, "sm_80+HOPPER")]
DEVICES = [CHOSEN] if CHOSEN else ["CPU", *EMULATED]


@pytest.fixture(params=DEVICES, autouse=True)
def device(request):
    name, _, target = request.param.partition("/")
    target, _, switch = target.partition("+")
    more = {switch: 1} if switch else {}
    with Context(DEV=name, EMU_TARGET=target or settings.EMU_TARGET.value, **more):
        yield name
