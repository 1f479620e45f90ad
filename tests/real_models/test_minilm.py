"""A sentence encoder from Hugging Face, in ONNX, against onnxruntime."""

import numpy as np
from huggingface_hub import hf_hub_download
from onnx_support import reference
from tokenizers import Tokenizer

from weftgrad.nn.onnx import OnnxRunner

NAME = "Xenova/all-MiniLM-L6-v2"
BATCHES = [
    ["Hi"],
    ["A loom crosses the warp with the weft.", "Zwölf Boxkämpfer", "Padding follows. " * 20],
    ["The first call traces the graph, and later ones replay it."],
]


def test_minilm_matches_onnxruntime():
    path = hf_hub_download(NAME, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding()
    runner = OnnxRunner(path)
    for texts in BATCHES:
        encoded = tokenizer.encode_batch(texts)
        inputs = {
            "input_ids": np.array([text.ids for text in encoded]),
            "attention_mask": np.array([text.attention_mask for text in encoded]),
            "token_type_ids": np.array([text.type_ids for text in encoded]),
        }
        wanted = reference(path, inputs)["last_hidden_state"]
        for _ in range(2):  # Traced if need be, and replayed.
            got = runner(inputs)["last_hidden_state"].numpy()
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4, strict=True)
