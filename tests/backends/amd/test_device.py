"""A sample of the device suite, as machine code through the lifter. `make test-amd` runs it all."""

import pytest
from device_programs import PROGRAMS

from weftgrad import Context, Device, Tensor
from weftgrad.backends.amd import lifted
from weftgrad.backends.amd.lifter import native
from weftgrad.errors import DeviceError

SAMPLE = {
    "gfx1100": ("half matmul", "few writes", "short sorts", "symbolic rows"),
    "gfx1201": ("bytes", "argmax", "embedding", "row scans"),
    "gfx942": ("split sum", "half softmax", "integer map", "scatter maximum"),
}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(
    ("architecture", "name"), [(key, name) for key, names in SAMPLE.items() for name in names]
)
def test_program(architecture, name):
    with Context(DEV="AMD", AMD_LIFT=architecture):
        PROGRAMS[name].check()


@pytest.mark.parametrize("architecture", SAMPLE)
def test_a_product_of_halves_uses_the_matrix_unit(architecture, capsys):
    with Context(DEV="AMD", AMD_LIFT=architecture, DEBUG=4):
        x = Tensor.arange(32 * 32).reshape(32, 32).mod(5).half().realize()
        assert (x @ x).tolist() == (x.numpy() @ x.numpy()).tolist()
    assert ("amdgcn.mfma" if architecture == "gfx942" else "amdgcn.wmma") in capsys.readouterr().out


def test_another_llvm_finds_nothing_in_the_cache(monkeypatch):
    with Context(AMD_LIFT="gfx942"):
        identity, key = Device["AMD"].identity, native._key("a routine")
        monkeypatch.setattr(lifted, "VERSION", "LLVM 99")
        monkeypatch.setattr("llvmlite.binding.llvm_version_info", (99, 0, 0))
        assert Device["AMD"].identity != identity and native._key("a routine") != key


def test_the_lifter_does_not_turn_into_a_card():
    with Context(AMD_LIFT="gfx942"):
        Device["AMD"]
    with pytest.raises(DeviceError, match="was opened with AMD_LIFT"):
        (Tensor([1], "AMD") + 1).realize()
