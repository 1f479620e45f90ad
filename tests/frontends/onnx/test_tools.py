"""Small models as onnxruntime's optimisers and quantisers write them, against onnxruntime."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx_support import normal, reference

from weftgrad.nn.onnx import OnnxRunner

ort = pytest.importorskip("onnxruntime")
torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
nn, functional = torch.nn, torch.nn.functional


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
        self.gate, self.hidden, self.last = nn.Conv2d(8, 8, 1), nn.Linear(16, 16), nn.Linear(16, 5)

    def forward(self, x):
        x = self.first(x).relu()
        x = x + functional.leaky_relu(self.second(x), 0.1)
        gated = x * self.gate(functional.adaptive_avg_pool2d(x, 1)).sigmoid()
        x = torch.cat([functional.avg_pool2d(gated, 2), functional.max_pool2d(x, 2)], 1)
        x = functional.adaptive_avg_pool2d(x, 1).flatten(1)
        return self.last(self.hidden(x).relu()).softmax(-1)


class Transformer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"vocab_size": 50, "intermediate_size": 64, "initializer_range": 0.2}
        config = transformers.AutoConfig.for_model(kind, **sizes, use_cache=False)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def inputs_of(kind, n):
    if kind == "cnn":
        return {"x": normal(2, 3, n, n)}
    ids = np.random.default_rng(n).integers(0, 50, (2, n))
    return {"ids": ids, "mask": (np.arange(n) < [[n], [n - 3]]).astype(np.int64)}


@functools.cache
def exported(kind, folder):
    torch.manual_seed(0)
    module, inputs = Cnn() if kind == "cnn" else Transformer(kind), inputs_of(kind, 10)
    axes = {0: "batch", 2: "height", 3: "width"} if kind == "cnn" else {0: "batch", 1: "length"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            *(module.eval(), tuple(map(torch.tensor, inputs.values())), folder / f"{kind}.onnx"),
            input_names=list(inputs),
            dynamic_axes=dict.fromkeys(inputs, axes),
            opset_version=17,
            dynamo=False,
        )
    return folder / f"{kind}.onnx"


def optimised(source, target, kind):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.intra_op_num_threads = str(target), 1
    ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def fused(source, target, kind):
    from onnxruntime.transformers.optimizer import optimize_model

    family = "bert" if kind == "bert" else "gpt2"
    optimize_model(str(source), family, 2, 32, opt_level=0).save_model_to_file(str(target))


def dynamic(source, target, kind):
    from onnxruntime.quantization import quantize_dynamic

    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(source, target, reduce_range=True, extra_options=types)


def static(source, target, kind, form):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        samples = iter([inputs_of(kind, 10), inputs_of(kind, 12)])

        def get_next(self):
            return next(self.samples, None)

    quantization.quantize_static(
        *(source, target, Samples(), quantization.QuantFormat[form]),
        # Masks hold the least float, which leaves a sum of them with no steps for anything else.
        op_types_to_quantize=None if kind == "cnn" else ["MatMul", "Gemm", "Gather"],
        activation_type=quantization.QuantType.QUInt8,
        per_channel=kind == "cnn",
        reduce_range=True,
    )


TOOLS = {"optimised": optimised, "fused": fused, "dynamic": dynamic}
TOOLS |= {form: functools.partial(static, form=form) for form in ("QOperator", "QDQ")}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "tools", "operator"),
    [
        ("cnn", "optimised", "FusedConv"),
        ("cnn", "QOperator", "QLinearAdd"),
        ("cnn", "QDQ", "QuantizeLinear"),
        ("cnn", "QDQ optimised", "QGemm"),
        ("bert", "optimised", "BiasGelu"),
        ("bert", "fused", "SkipLayerNormalization"),
        ("bert", "fused dynamic optimised", "DynamicQuantizeMatMul"),
        ("bert", "QOperator", "QLinearMatMul"),
        ("gpt2", "fused optimised", "FastGelu"),
        ("gpt2", "dynamic optimised", "DynamicQuantizeMatMul"),
        ("llama", "optimised", "SimplifiedLayerNormalization"),
        ("llama", "dynamic optimised", "MatMulIntegerToFloat"),
    ],
)
def test_what_the_tools_write(kind, tools, operator, tmp_path, tmp_path_factory):
    path = exported(kind, tmp_path_factory.getbasetemp())
    for tool in tools.split():
        TOOLS[tool](path, path := tmp_path / f"{tool}.onnx", kind)
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    # Among bytes, a last bit can round a value the other way.
    tolerance = 1e-4 if set(tools.split()) <= {"fused", "optimised"} else 0.03
    runner = OnnxRunner(path)
    for n in 10, 14:
        ((name, wanted),) = reference(path, inputs := inputs_of(kind, n)).items()
        got = runner(inputs)[name].numpy()
        assert got.shape == wanted.shape
        assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)
