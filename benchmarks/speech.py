"""Text to speech in weftgrad and in onnxruntime: Piper, and Kokoro in float32 and quantised.

They take turns at the same sentences. Times are for each second of speech, since the quantised
model's output differs a little in length between the two.
"""

import os
import time

import numpy as np
from huggingface_hub import hf_hub_download

from weftgrad.nn.onnx import OnnxRunner

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
LENGTHS, TURNS = (23, 60, 41), 3
REST = 0.2  # Seconds between turns, for the other library's threads to stop spinning.
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


def for_piper(rng, length):
    phonemes = rng.integers(14, 60, (1, 2 * length)) * (np.arange(2 * length) % 2)
    scales = np.array([0, 1, 0], np.float32)  # No noise.
    return {"input": phonemes, "input_lengths": np.array([2 * length]), "scales": scales}


def for_kokoro(rng, length):
    ids = np.pad(rng.integers(43, 69, (1, length)), ((0, 0), (1, 1)))
    style = rng.standard_normal((1, 256), np.float32) / 10
    return {"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}


MODELS = {
    "Piper": (PIPER, for_piper, 22050),
    "Kokoro": ((KOKORO, "onnx/model.onnx"), for_kokoro, 24000),
    "Kokoro, quantised": ((KOKORO, "onnx/model_quantized.onnx"), for_kokoro, 24000),
}


def compare(name, file, sentence, rate):
    import onnxruntime

    options, path = onnxruntime.SessionOptions(), hf_hub_download(*file)
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    runner = OnnxRunner(path)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    engines = (
        lambda x: runner(x)[runner.graph_outputs[0]].numpy(),
        lambda x: session.run(None, x)[0],
    )
    sentences = [sentence(np.random.default_rng(n), n) for n in LENGTHS]

    def turn(speak):
        time.sleep(REST)
        start = time.perf_counter()
        samples = sum(speak(x).size for x in sentences)
        return (time.perf_counter() - start) / (samples / rate)

    ours, theirs = np.array([[*map(turn, engines)] for _ in range(1 + TURNS)])[1:].T
    speed = f"{np.median(theirs / ours):.2f} times onnxruntime's speed"
    print(f"{name}: {np.median(ours) * 1e3:.0f} ms for a second of speech, {speed}", flush=True)


if __name__ == "__main__":
    for name, model in MODELS.items():
        compare(name, *model)
