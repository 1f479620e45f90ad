"""Kokoro from Hugging Face, in float32 and quantised, against onnxruntime.

It is chaotic: onnxruntime's own waveform moves by a third when the style does by a millionth,
since it takes the phases of near-empty frequencies. Quantising magnifies last bits too. So the
graph is cut after each such node, and both engines go on from onnxruntime's values there.
"""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx_support import normal, reference

from weftgrad.nn.onnx import OnnxRunner

REPOSITORY = "onnx-community/Kokoro-82M-v1.0-ONNX"
SENSITIVE = "STFT", "CumSum", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"


def sentence(length):
    phonemes = np.random.default_rng(length).integers(43, 69, (1, length))
    ids = np.pad(phonemes, ((0, 0), (1, 1)))
    return {"input_ids": ids, "style": normal(1, 256, seed=length) / 10, "speed": np.ones(1, "f")}


def distance(got, wanted):
    assert got.shape == wanted.shape
    return np.linalg.norm(got.astype("f8") - wanted) / max(
        np.linalg.norm(wanted.astype("f8")), 1e-9
    )


@pytest.mark.parametrize(("file", "tolerance"), [("model", 2e-3), ("model_quantized", 0.03)])
def test_each_part_agrees(file, tolerance):
    model = onnx.load(hf_hub_download(REPOSITORY, f"onnx/{file}.onnx"))
    graph, inputs = model.graph, sentence(8)
    read = {name for node in graph.node for name in node.input}
    cuts = [x for node in graph.node if node.op_type in SENSITIVE for x in node.output if x in read]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, cuts))
    expected = reference(model, inputs)
    given = {name: f"given {name}" for name in cuts}
    for node in graph.node:
        node.input[:] = [given.get(name, name) for name in node.input]
    for name in cuts:
        inputs[given[name]] = value = expected[name]
        code = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(given[name], code, value.shape))
    outputs = OnnxRunner(model)(inputs)
    distances = {name: distance(outputs[name].numpy(), x) for name, x in expected.items()}
    assert not {name: x for name, x in distances.items() if not x < tolerance}


@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_a_new_sentence_is_spoken_without_compiling(file, compiled):
    runner = OnnxRunner(path := hf_hub_download(REPOSITORY, f"onnx/{file}.onnx"))
    runner(sentence(8))
    first = len(compiled)
    wanted = reference(path, inputs := sentence(11))["waveform"]
    got = runner(inputs)["waveform"].numpy()
    assert len(compiled) == first
    assert got.size == pytest.approx(wanted.size, rel=0 if file == "model" else 0.1)
    assert 0.5 < got.std() / wanted.std() < 2
