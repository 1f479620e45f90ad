import pytest
from device_programs import FOR_ASYNC_COPIES, FOR_WARPGROUPS, PROGRAMS

from weftgrad import Context, Device

SLOW_WITHOUT_THREADS = (
    *("radix sort", "radix sort of words", "symbolic long sort"),
    *("wide attention", "masked grouped attention", "heads cut from rows"),
)


@pytest.mark.slow(keep=45, sample=330)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, device):
    is_amx = device == "EMU" and Device[device].target.threads is None
    if is_amx and name in SLOW_WITHOUT_THREADS:
        pytest.skip("these use no matrix unit, so the CPU's own run has the same templates")
    PROGRAMS[name].check()


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", FOR_WARPGROUPS | FOR_ASYNC_COPIES)
def test_asynchronous_program(name, capsys, device):
    threads = Device[device].target.threads
    if not (threads and threads.has_async_copies):
        pytest.skip("these are for asynchronous copies and warpgroups")
    with Context(DEBUG=4):
        (FOR_WARPGROUPS | FOR_ASYNC_COPIES)[name].check()
    source = capsys.readouterr().out
    if name in FOR_ASYNC_COPIES:
        assert "async_copy(" in source and "ldmatrix" in source
    else:
        assert ("wgmma" in source) == threads.has_warpgroups
