"""Small ONNX models from text, and onnxruntime to compare with."""

import os

import numpy as np
import onnx
import onnx.parser

from weftgrad.nn.onnx import OnnxRunner

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def model_of(text, opset=18, **weights):
    """`text` is a graph after its name, in ONNX's syntax, and then any functions."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights.items())
    return model


def runner_of(model):
    return OnnxRunner(model)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def reference(model, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_matches(runner, model, inputs, calls=1, tolerance=1e-5):
    expected = reference(model, inputs)
    for _ in range(calls):
        outputs = runner(inputs)
        assert list(outputs) == list(expected)
        for name, wanted in expected.items():
            got = outputs[name].numpy()
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
