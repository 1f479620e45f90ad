"""Weights of 2 and 4 bits. The node tests cover the casts and the quantising operators."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_support import assert_matches, model_of, normal, runner_of

from weftgrad import GlobalCounters
from weftgrad.errors import DTypeError, FormatError
from weftgrad.nn.onnx import OnnxRunner

TYPES = [getattr(ml_dtypes, x) for x in ("int4", "uint4", "float4_e2m1fn", "int2", "uint2")]
PRODUCT = """(float[n, 256] x) => (y) {
    d = DequantizeLinear<axis = 0, block_size = 32>(w, s, z)  y = MatMul(x, d)
}"""


def weight(dtype, *shape):
    count = 4 if dtype.__name__.endswith("int2") else 16
    return np.random.default_rng(shape).integers(0, count, shape, np.uint8).view(dtype)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("shape", [(), (3, 5), (33, 35), (40, 32)], ids=str)
@pytest.mark.parametrize("dtype", TYPES)
def test_a_weight_has_its_values(dtype, shape):
    w = np.asarray(weight(dtype, *shape))
    model = model_of(
        "() => (y, same) { t = Transpose(w)  y = Cast<to=1>(t)  same = Identity(w) }", 25, w=w
    )
    outputs = runner_of(model)({})
    np.testing.assert_array_equal(outputs["y"].numpy(), w.astype("f").T, strict=True)
    np.testing.assert_array_equal(outputs["same"].numpy(), w.astype("f"))


@pytest.mark.slow
def test_a_weight_may_be_listed_or_external(tmp_path):
    w = weight(ml_dtypes.int4, 33, 35)
    listed, external = (model_of("() => (y) { y = Cast<to=1>(w) }", 21, w=w) for _ in range(2))
    (tensor,) = listed.graph.initializer
    tensor.int32_data.extend(tensor.raw_data)
    tensor.ClearField("raw_data")
    onnx.save(external, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    for source in listed, tmp_path / "m.onnx":
        np.testing.assert_array_equal(OnnxRunner(source)({})["y"].numpy(), w.astype("f"))


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("dtype", TYPES[:2])
def test_weights_stay_packed(dtype, rows):
    weights = {"w": weight(dtype, 256, 256), "s": normal(8, 256) / 99, "z": weight(dtype, 8, 256)}
    model, before = model_of(PRODUCT, 21, **weights), GlobalCounters.mem_used
    runner = runner_of(model)
    x = normal(rows, 256)
    got = runner({"x": x})["y"].numpy()
    assert GlobalCounters.mem_used - before < 256 * 256
    w, s, z = (x.astype("f") for x in weights.values())
    np.testing.assert_allclose(got, x @ ((w - z.repeat(32, 0)) * s.repeat(32, 0)), 1e-4, 1e-4)


def test_a_zero_point_keeps_its_type_when_it_is_moved():
    text = """(float[5] x) => (y) {
        m = Identity(z)  q = QuantizeLinear(x, s, m)  y = DequantizeLinear(q, s, m)
    }"""
    model = model_of(text, 21, s=np.float32(0.5), z=np.array(1, ml_dtypes.int4))
    assert_matches(runner_of(model), model, {"x": np.array([-9, -1.25, 0, 0.75, 9], "f")})


def test_arithmetic_in_such_a_type_is_refused():
    text = "(float[2] x) => (y, z) { a = Cast<to=22>(x)  y = Add(a, a)  z = EyeLike<dtype=21>(x) }"
    with pytest.raises(FormatError, match=r"not supported: Add of int4, the element type uint4$"):
        runner_of(model_of(text, 22))


def test_a_weight_with_too_few_bytes_is_refused():
    model = model_of("() => (y) { y = Cast<to=1>(w) }", 21, w=weight(ml_dtypes.int4, 6))
    model.graph.initializer[0].dims[0] = 7
    with pytest.raises(FormatError, match="takes 4 bytes, but it has 3"):
        runner_of(model)


def test_an_input_must_have_the_type():
    runner = runner_of(model_of("(int4[2] x) => (y) { y = Cast<to=1>(x) }", 21))
    with pytest.raises(DTypeError, match=r"must be int4\[2\]: pass an array of ml_dtypes"):
        runner({"x": np.array([1, 100], np.int8)})
