"""What ONNX's node tests leave out: old opsets, odd attributes, and folding on the host."""

import numpy as np
import onnx
import pytest
from onnx_support import model_of, normal, reference, runner_of

from weftgrad import Context
from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx import folding, interpreter

IMAGE, MATRIX, FILTERS = normal(2, 4, 7, 6), normal(3, 4), normal(4, 2, 3, 2)
BYTES, SIGNED = (IMAGE * 30 + 128).astype(np.uint8), (FILTERS * 20).astype(np.int8)
LENGTHS = np.int32([4, 1, 3])


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def recurrent(gates, directions=2):
    weights = normal(directions, gates * 2, 5), normal(directions, gates * 2, 2)
    states = normal(directions, gates * 4), LENGTHS, normal(directions, 3, 2)
    return normal(4, 3, 5), *weights, *states


def one_node(opset, call, inputs, constant=False):
    """`call` is an operator with its attributes, after `y, z =` if it has several outputs."""
    outputs, call = call.split(" := ") if " := " in call else ("y", call)
    names = ['""' if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if x is not None}
    text = f"() => ({outputs}) {{ {outputs} = {call}({', '.join(names)}) }}"
    model = model_of(text, opset, **given if constant else {})
    for output in model.graph.output:
        output.ClearField("type")
    for name, x in {} if constant else given.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, x.shape))
    return model, {} if constant else given


CASES = [
    (9, "Softmax", IMAGE),
    (11, "LogSoftmax<axis = 2>", IMAGE),
    (11, "Hardmax<axis = 2>", IMAGE),
    (9, "Slice<starts = [1, -3], ends = [100, -1], axes = [3, 2]>", IMAGE),
    (13, "Slice", MATRIX, ints(-9), ints(-(2**63)), ints(1), ints(-1)),
    (13, "Slice", MATRIX, ints(3), ints(-(2**63)), ints(1), ints(-2)),
    (13, "Slice", MATRIX, ints(1), ints(2**63 - 1), ints(1), ints(2**62)),
    (9, "Clip<min = -0.5>", MATRIX),
    (9, "Pad<pads = [1, 0, -1, 2], value = 3.0>", MATRIX),
    (18, 'Pad<mode = "edge">', MATRIX, ints(2, -1, 0, 3)),
    (11, "Squeeze", normal(1, 3, 1)),
    (11, "Unsqueeze<axes = [-1, 0]>", MATRIX),
    (11, "y, z := Split<axis = 1, split = [1, 3]>", MATRIX),
    (9, "y, z := TopK<k = 2>", MATRIX),
    (11, "ReduceSum<axes = [0, -1], keepdims = 0>", IMAGE),
    (13, "ReduceMean<axes = [1]>", np.int32([[1, 2], [-1, -4]])),
    (13, "ReduceProd", ints(2, 3, -4)),
    (9, "Upsample", IMAGE, floats(1, 1, 2, 3)),
    (7, 'Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]>', IMAGE),
    (10, "Resize", IMAGE, floats(1, 1, 0.6, 0.5)),
    (10, 'Resize<mode = "linear">', IMAGE, floats(1, 1, 1.7, 0.5)),
    (13, 'Resize<mode = "cubic">', IMAGE, None, None, ints(2, 4, 3, 11)),
    (13, 'Resize<nearest_mode = "floor">', IMAGE, None, None, ints(2, 4, 21, 9)),
    (18, 'Resize<mode = "linear", antialias = 1>', IMAGE, None, None, ints(2, 4, 3, 2)),
    (11, "Conv<group = 2, pads = [0, 2, 1, 0], dilations = [2, 1]>", IMAGE, FILTERS, normal(4)),
    (11, 'Conv<group = 2, auto_pad = "SAME_LOWER", strides = [2, 3]>', IMAGE, FILTERS),
    (11, "Conv<pads = [2, 0]>", normal(1, 2, 5), normal(3, 2, 3)),
    (11, "ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 0, 1]>", IMAGE, FILTERS),
    (11, 'ConvTranspose<strides = [2, 2], auto_pad = "SAME_LOWER">', IMAGE, FILTERS),
    (11, "ConvTranspose<strides = [2, 2], output_shape = [14, 11]>", IMAGE, FILTERS),
    (12, "y, z := MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 0, 1]>", IMAGE),
    (12, "y, z := MaxPool<kernel_shape = [3, 2], storage_order = 1>", IMAGE),
    (12, "MaxPool<kernel_shape = [2, 2], pads = [1, 1, 1, 1]>", BYTES),
    (
        19,
        "AveragePool<kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>",
        IMAGE,
    ),
    (18, "LpPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1, p = 3>", IMAGE),
    (13, "LRN<size = 3, alpha = 0.5>", IMAGE),
    (9, "BatchNormalization", MATRIX, *[np.abs(normal(4, seed=i)) for i in range(4)]),
    (13, "GatherND<batch_dims = 1>", IMAGE, ints([[-1, 2]], [[0, -7]])),
    (13, "Gather<axis = 2>", IMAGE, ints([0, -1], [3, 3])),
    (
        11,
        "y, a, b, c := Unique<axis = 0, sorted = 0>",
        np.float32([[2, 1], [1, 5], [2, 1], [1, 0]]),
    ),
    (14, "Div", ints(7, -7, 7, -7), ints(2, 2, -2, -2)),
    (15, "Pow", ints(2, 3, -4), ints(10, 0, 3)),
    (13, "Mod", ints(7, -7, 7, -7), ints(2, 2, -2, -2)),
    (10, "ConvInteger<group = 2, pads = [1, 1, 1, 1]>", BYTES, BYTES[:, :2, :2, :2], np.uint8(120)),
    (10, "MatMulInteger", BYTES[0, 0], SIGNED.reshape(6, 8), np.uint8(9), SIGNED.ravel()[:8]),
    (14, 'y, h := RNN<hidden_size = 2, direction = "bidirectional">', *recurrent(1)),
    (14, 'y, h := GRU<hidden_size = 2, direction = "reverse">', *recurrent(3, 1)),
    (14, "y, h := GRU<hidden_size = 2, linear_before_reset = 1>", *recurrent(3, 1)),
    (14, 'y, h, c := LSTM<hidden_size = 2, direction = "bidirectional">', *recurrent(4)),
    (14, "y, h, c := LSTM<hidden_size = 2, input_forget = 1, clip = 0.7>", *recurrent(4, 1)),
    (
        14,
        """y, h, c := LSTM<hidden_size = 2, activations = ["HardSigmoid", "Relu", "LeakyRelu"],
            activation_alpha = [0.3, 0.1], activation_beta = [0.4]>""",
        *recurrent(4, 1),
        normal(1, 3, 2, seed=1),
        normal(1, 6),
    ),
    (
        16,
        "RoiAlign<output_height = 2, output_width = 3>",
        IMAGE,
        floats([0, 0, 5, 6], [1.5, 2, 2.5, 3], [-2, 3, 8, 9]),
        ints(1, 0, 1),
    ),
    *(
        (16, f"RoiAlign<{options}>", IMAGE, floats([2, 2, 2, 2], [1, 2, 4, 2]), ints(1, 0))
        for options in ('mode = "avg"', 'mode = "max"', "sampling_ratio = 2")
    ),
    (17, "STFT", normal(2, 40), np.int64(5), normal(4), np.int64(4)),
]


@pytest.mark.slow(keep=18)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[1][:40]}-{case[0]}")
def test_against_onnxruntime(case):
    opset, call, *inputs = case
    model, given = one_node(opset, call, [x if x is None else np.asarray(x) for x in inputs])
    outputs = runner_of(model)(given)
    for name, wanted in reference(model, given).items():
        np.testing.assert_allclose(outputs[name].numpy(), wanted, 1e-5, 2e-5, strict=True)


@pytest.mark.parametrize("scale", [0.6, 0.8, 1.2, 1.3, 1.6])
@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel", "half_pixel_symmetric"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resize_by_a_scale_that_float32_does_not_hold(scale, transform, rounding):
    call = f'Resize<coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}">'
    test_against_onnxruntime((19, call, np.arange(25, dtype=np.float32), None, floats(scale)))


@pytest.mark.parametrize(
    "opset, call, inputs, wanted",
    [
        (6, "Add<broadcast = 1, axis = 0>", [MATRIX, MATRIX[:, 0]], MATRIX + MATRIX[:, :1]),
        (4, "Reshape<shape = [0, 2, -1]>", [MATRIX], MATRIX.reshape(3, 2, 2)),
        (5, 'Cast<to = "INT32">', [MATRIX], MATRIX.astype(np.int32)),
        (3, "Concat", [MATRIX, MATRIX], np.hstack([MATRIX, MATRIX])),
    ],
)
def test_opsets_too_old_for_onnxruntime(opset, call, inputs, wanted):
    model, given = one_node(opset, call, inputs)
    np.testing.assert_array_equal(runner_of(model)(given)["y"].numpy(), wanted, strict=True)


A, B, FLAGS = ints(7, -7, 6, -1), ints(2, 2, -4, -1), np.array([True, False, True, False])
REALS = floats(0.5, 1.5, 2.5, 7.25)
FOLDED = [
    *((name, A, B) for name in ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Equal")),
    *((name, A, B) for name in ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")),
    *((name, FLAGS, A > 6) for name in ("And", "Or", "Xor")),
    *((name, REALS) for name in ("Ceil", "Floor", "Round", "Sqrt", "Reciprocal", "Cast<to = 7>")),
    *((name, A) for name in ("Abs", "Neg", "ReduceMax", "ReduceMin", "ReduceProd")),
    ("Not", FLAGS),
    ("Div", REALS, floats(3)),
    ("Mod<fmod = 1>", A, B),
    ("ReduceSum<keepdims = 0>", A.reshape(2, 2).astype(np.int32), ints(-1)),
    ("Where", FLAGS, A, B),
    ("Concat<axis = -1>", A, B),
    ("Gather", A, np.array(-1)),
    ("Expand", A, ints(2, 1)),
    ("ConstantOfShape", ints(2, 3)),
    ("Range", np.array(9), np.array(-2), np.array(-3)),
]


@pytest.mark.parametrize("case", FOLDED, ids=lambda case: case[0])
def test_folding_gives_what_the_compiler_does(case, monkeypatch):
    model, _ = one_node(18, case[0], case[1:], constant=True)
    folded = []
    monkeypatch.setattr(interpreter, "fold", lambda *given: folded.append(folding.fold(*given)))
    compiled = runner_of(model)({})["y"].numpy()
    np.testing.assert_array_equal(folded[0], compiled, strict=True)


def test_every_folding_rule_is_tested():
    assert {case[0].partition("<")[0] for case in FOLDED} == set(folding._RULES)


def test_a_large_constant_is_left_to_the_compiler():
    node = runner_of(one_node(18, "Expand", [A, ints(1000, 1)], constant=True)[0])._graph.nodes[0]
    assert folding.fold(node, [A, ints(1000, 1)]) is None


@pytest.mark.parametrize(
    "operator, inputs, shape",
    [
        ("Gather", "x, i", [1]),
        ("GatherElements", "x, i", [1]),
        ("GatherND", "x, i", [1, 1]),
        ("ScatterElements", "x, i, u", [1]),
        ("ScatterND", "x, i, u", [1, 1]),
    ],
)
def test_an_index_in_a_tensor_is_checked_also_in_a_replay(operator, inputs, shape):
    text = f"(float[3] x, int64{shape} i, float[1] u) => (y) {{ y = {operator}({inputs}) }}"
    runner, x = runner_of(model_of(text)), np.float32([1, 2, 3])

    def run(index):
        return runner({"x": x, "i": np.full(shape, index), "u": [0.0]})["y"].tolist()

    for _ in range(4):
        assert run(-3) == run(0)
        for index in 3, -4:
            with pytest.raises(IndexError, match=f"index {index} is .* size 3, at {operator} node"):
                run(index)
    with Context(CHECK=0):
        assert run(3) == ([1, 2, 3] if "Scatter" in operator else [0])


def test_a_length_or_a_condition_beyond_the_axis_raises():
    reverse = runner_of(model_of("(float[3,1] x, int64[1] n) => (y) { y = ReverseSequence(x, n) }"))
    for length in -1, 4:
        with pytest.raises(IndexError, match=f"length {length} is out of bounds"):
            reverse({"x": normal(3, 1), "n": [length]})
    compress = runner_of(model_of("(float[2] x, bool[3] c) => (y) { y = Compress(x, c) }"))
    assert compress({"x": [1.0, 2.0], "c": [False, True, False]})["y"].tolist() == [2]
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        compress({"x": [1.0, 2.0], "c": [True, False, True]})


def test_a_constant_index_out_of_range_raises():
    model = model_of("(float[3] x) => (y) { y = Gather(x, i) }", i=ints(0, 3))
    with pytest.raises(ShapeError, match="index 3 is out of bounds"):
        runner_of(model)({"x": normal(3)})


@pytest.mark.parametrize("signal", [normal(40), np.full(40, -0.03, "f"), np.zeros(40, "f")])
def test_the_phases_of_a_spectrum_survive_the_way_that_torch_exports_angle(signal):
    model = model_of(
        "(float[1, 40, 1] x) => (y) { y = STFT(x, step, , length) }",
        step=np.array(5),
        length=np.array(20),
    )
    real, imaginary = runner_of(model)({"x": signal.reshape(1, 40, 1)})["y"].numpy()[0].T
    with np.errstate(divide="ignore"):
        phases = np.arctan(imaginary / real) + (real < 0) * np.where(imaginary > 0, np.pi, -np.pi)
    want = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(signal, 20)[::5]).T
    np.testing.assert_allclose(real + 1j * imaginary, want, atol=1e-5)
    assert np.isfinite(phases).all()
    np.testing.assert_allclose(phases[0], np.pi * (want[0].real < 0), atol=1e-6)


@pytest.mark.parametrize("most", [64, 65, 127])
def test_only_weights_of_seven_bits_may_meet_an_instruction_that_saturates(most):
    """All the terms are at their largest, so that pairs of them overflow 16 bits from 65 on."""
    weights = np.tile(np.array([most, -most], np.int8), (64, 16))
    model = model_of("(uint8[8, 64] x) => (y, w) { y = MatMulInteger(x, w) }", w=weights)
    outputs = runner_of(model)({"x": np.full((8, 64), 255, np.uint8)})
    np.testing.assert_array_equal(outputs["y"].numpy(), np.full((8, 64), 255) @ weights)
    np.testing.assert_array_equal(outputs["w"].numpy(), weights)
