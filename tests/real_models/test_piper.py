"""A voice from Hugging Face, whose output's length depends on its data, against onnxruntime."""

import numpy as np
from huggingface_hub import hf_hub_download
from onnx_support import reference

from weftgrad.nn.onnx import OnnxRunner

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def sentence(length, noise):
    phonemes = np.random.default_rng(length).integers(14, 60, (1, length)) * (np.arange(length) % 2)
    scales = np.array([0.667 * noise, 1, 0.8 * noise], np.float32)
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": scales}


def test_a_new_sentence_is_spoken_without_compiling(compiled):
    runner = OnnxRunner(path := hf_hub_download(*VOICE))
    runner(sentence(41, noise=True))
    first = len(compiled)
    for length in (23, 121):
        wanted = reference(path, inputs := sentence(length, noise=False))["output"]
        got = runner(inputs)["output"].numpy()
        assert got.shape == wanted.shape
        assert np.linalg.norm(got - wanted) < 1e-3 * np.linalg.norm(wanted)
        assert np.isfinite(runner(sentence(length + 2, noise=True))["output"].numpy()).all()
    assert len(compiled) == first
