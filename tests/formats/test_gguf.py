import struct

import gguf
import numpy as np
import pytest
from support import check, close, kernels_for, normal, stored, supported_isas
from to_gguf import finish

from weftgrad import Context, Device, Tensor
from weftgrad.errors import FormatError
from weftgrad.formats.gguf import read_gguf
from weftgrad.formats.input import InputFile
from weftgrad.formats.quantized import SCHEMES
from weftgrad.llm.gguf import gguf_load
from weftgrad.llm.interleaved import Interleaved

Kind = gguf.GGMLQuantizationType
METADATA = {
    "text": "größe",
    "count": -7,
    "flag": True,
    "words": ["a", "é"],
    "nested": [[1], [2, 3]],
}


HALVES_FIRST = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K IQ4_NL IQ4_XS"


def write(path, kind, shape=(24, 512), alignment=None):
    """Random bytes, since the package cannot quantise to every kind. Gives their values."""
    if "Q" in kind.name:
        size = gguf.quant_shape_to_byte_shape(shape, kind)
        raw = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        blocks = raw.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
        blocks[:, [1, 3] if kind.name in HALVES_FIRST else [-3, -1]] &= (
            0xAF  # No scale is infinite or NaN.
        )
    else:
        raw = gguf.quantize(normal(*shape), kind)
    writer = gguf.GGUFWriter(path, "test")
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in METADATA.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("numbers", np.arange(3, dtype=np.int16))
    writer.add_tensor("weight", raw, raw_dtype=kind)
    finish(writer)
    return gguf.dequantize(raw, kind)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(
    "kind", [Kind.F32, Kind.F16, Kind.BF16, *map(Kind, SCHEMES)], ids=lambda k: k.name
)
def test_values_are_the_packages_and_unpack_within_a_product(kind, tmp_path):
    want = write(path := tmp_path / "a b.gguf", kind, alignment=256)

    def weight():
        return gguf_load(path)[1]["weight"].float()

    check(weight(), want)
    for rows in (1, 13):
        product = stored(x := normal(rows, 512)) @ weight().T
        assert kernels_for(product) <= 1 + (rows > 1)  # Packing may have a kernel of its own.
        close(product, x @ want.T)
    picked = weight()[stored([3, 23, 3])]
    assert kernels_for(picked) == 2  # The positions, and the rows.
    check(picked, want[[3, 23, 3]])
    with Context(DEV="EMU"):
        close(stored(x[:1]) @ weight().T, x[:1] @ want.T)


MACHINES = ["native", "EMU/neoverse", "EMU/haswell"] + ["soft/zen4"] * ("sse2" in supported_isas())


@pytest.mark.slow(keep=2, sample=22)
@pytest.mark.parametrize("machine", MACHINES, indirect=True)
@pytest.mark.parametrize("kind", [*map(Kind, SCHEMES)], ids=lambda k: k.name)
def test_interleaved_weights_lose_nothing_and_multiply_as_bytes(kind, machine, tmp_path, kernels):
    """A run of `x` is whole numbers up to 127 times a power of two, which bytes hold exactly."""
    want = write(path := tmp_path / "a.gguf", kind)
    with InputFile.open(path) as file:
        weight = Interleaved.of(read_gguf(file)[1]["weight"], Device[Device.DEFAULT].target)
    check(weight.float(), want)
    rng = np.random.default_rng(0)
    for rows in (1, 11) if "EMU" not in machine else (2,):
        codes = rng.choice([-127, -90, 0, 3, 126, 127], (rows, 32, 16))
        codes[..., 5], codes[0, :2] = 127, 0
        steps = np.repeat(2.0 ** rng.integers(-3, 3, (rows, 16, 1)), 2, axis=1)
        x = (codes * steps).reshape(rows, 512).astype(np.float32)
        kernels.clear()
        close(weight.linear(stored(x)), x.astype(float) @ want.T)
        assert any("blockwise" in name for name in kernels)


def test_metadata_and_a_tensor_of_bytes(tmp_path):
    write(path := tmp_path / "a.gguf", Kind.Q8_0)
    metadata, tensors = gguf_load(Tensor(path.read_bytes()))
    assert metadata == METADATA | {"general.architecture": "test"}
    assert tensors["numbers"].tolist() == [0, 1, 2] and tensors["weight"].shape == (24, 512)


def after(marker, skip, code, value):
    def change(data):
        at = data.index(marker) + len(marker) + skip
        return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]

    return change


FAULTS = {
    "it is not GGUF": lambda data: b"GGML" + data[4:],
    "of version 1": after(b"GGUF", 0, "<I", 1),
    "big-endian": after(b"GGUF", 0, ">I", 3),
    "claims 1,099,511,627,776 tensors": after(b"GGUF", 4, "<Q", 2**40),
    "bytes in a string": after(b"GGUF", 20, "<Q", 2**50),
    "items in an array": after(b"words", 8, "<Q", 2**40),
    "unknown type 99": after(b"count", 0, "<I", 99),
    "more than 4 deep": lambda data: (
        data[: data.index(b"nested") + 10] + struct.pack("<IQ", 9, 1) * 9
    ),
    "a name occurs twice": lambda data: data.replace(b"flag", b"text"),
    "claims 9 axes": after(b"weight", 0, "<I", 9),
    "not in whole Q8_0 blocks": after(b"weight", 4, "<Q", 500),
    "truncated or inconsistent": after(b"weight", 12, "<Q", 2**39),
    "'weight' is IQ2_XXS; weftgrad reads": after(b"weight", 20, "<I", 16),
    "overlap": after(b"weight", 24, "<Q", 0),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_file(message, tmp_path):
    write(path := tmp_path / "a.gguf", Kind.Q8_0)
    path.write_bytes(FAULTS[message](path.read_bytes()))
    with pytest.raises(FormatError, match=f"a.gguf: .*{message}"):
        gguf_load(path)


def test_any_cut_is_refused_and_any_changed_byte_is_survived(tmp_path):
    write(path := tmp_path / "a.gguf", Kind.Q8_0, (1, 512))
    data, refused = path.read_bytes(), 0
    for size in range(1, len(data), 7):
        with pytest.raises(FormatError):
            gguf_load(Tensor(data[:size]))
    for at in range(len(data) - 544):
        try:
            gguf_load(Tensor(data[:at] + b"\xff" + data[at + 1 :]))
        except FormatError:
            refused += 1
    assert refused > 100
