"""Programs whose sizes change on every call: how often they compile, their time and their memory.

python benchmarks/changing_sizes.py [--only training minilm whisper piper]

The three models are downloaded, and are compared with onnxruntime on the same inputs, in turns.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

from weftgrad import Context, Tensor, TinyJit, nn
from weftgrad.lazy import plans
from weftgrad.nn.onnx import OnnxRunner

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
compiles = []


def count_compiles():
    compile_ = plans._compile
    plans._compile = lambda *args: compiles.append(None) or compile_(*args)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def timed(function, *args):
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


# ---- Training ----


class Block:
    def __init__(self, width):
        self.norms = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x):
        batch, length, width = x.shape
        parts = self.qkv(self.norms[0](x)).chunk(3, -1)
        q, k, v = (part.reshape(batch, length, 4, -1).transpose(1, 2) for part in parts)
        seen = q.scaled_dot_product_attention(k, v, is_causal=True).transpose(1, 2)
        x = x + self.out(seen.reshape(batch, length, width)).dropout(0.1)
        return x + self.down(self.up(self.norms[1](x)).gelu())


def training(jit, width=256, vocabulary=2000):
    words, places = nn.Embedding(vocabulary, width), nn.Embedding(256, width)
    layers = [*(Block(width) for _ in range(4)), nn.Linear(width, vocabulary)]
    Tensor.realize(*(weights := nn.state.get_parameters([words, places, layers])))
    optimizer = nn.optim.AdamW(weights)

    @Tensor.train()
    def step(tokens):
        optimizer.zero_grad()
        x = words(tokens[:, :-1]) + places(Tensor.arange(tokens.shape[1] - 1))
        loss = x.sequential(layers).flatten(0, 1).cross_entropy(tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss

    rng, function, memory = np.random.default_rng(0), TinyJit(step) if jit else step, []
    shapes = rng.permutation([(b, n) for b in range(1, 13) for n in range(2, 200)])[:100]
    compiles.clear()
    start = time.perf_counter()
    for shape in shapes:
        function(Tensor(rng.integers(0, vocabulary, shape))).item()
        memory.append(resident_megabytes())
    print(
        f"training, {'jitted' if jit else 'eager'}: 100 shapes in "
        f"{time.perf_counter() - start:.1f} s, {len(compiles)} compiles; "
        f"MB after 25, 50, 75 and 100: {memory[24::25]}"
    )


# ---- ONNX models. Each gives its file, and a generator of inputs that is sent the outputs. ----


def minilm():
    def calls():
        for length in np.random.default_rng(0).permutation(np.arange(5, 65, 2)):
            ids = np.arange(1000, 1000 + length)[None]
            yield {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}

    return ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), calls


def whisper():
    """40 tokens of the decoder, whose cache grows by one for each."""

    def calls():
        names = [
            f"{i}.{side}.{part}"
            for i in range(4)
            for side in ("decoder", "encoder")
            for part in ("key", "value")
        ]
        past = dict.fromkeys(names, np.zeros((1, 6, 0, 64), np.float32))
        audio = np.random.default_rng(0).standard_normal((1, 1500, 384), np.float32)
        for i in range(40):
            outputs = yield {
                "input_ids": np.array([[50258, 50259, 50359] if i == 0 else [1000 + i]]),
                "encoder_hidden_states": audio,
                "use_cache_branch": np.array([i > 0]),
                **{f"past_key_values.{name}": x for name, x in past.items()},
            }
            past |= {
                name: outputs[f"present.{name}"] for name in names if i == 0 or "decoder" in name
            }

    return ("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx"), calls


def piper():
    """With no noise, so that the two engines say the same."""

    def calls():
        rng = np.random.default_rng(0)
        for length in rng.permutation(np.arange(41, 161, 12)):
            phonemes = rng.integers(14, 60, (1, length)) * (np.arange(length) % 2)
            scales = np.array([0, 1, 0], np.float32)
            yield {"input": phonemes, "input_lengths": np.array([length]), "scales": scales}

    return PIPER, calls


def one_pass(run, calls):
    """Gives each call's seconds, its first output, and how many compiles it made."""
    results, outputs, inputs = [], None, calls()
    while True:
        try:
            given = inputs.send(outputs)
        except StopIteration:
            return results
        before = len(compiles)
        seconds, outputs = timed(run, given)
        results.append((seconds, np.asarray(next(iter(outputs.values()))), len(compiles) - before))


def against_onnxruntime(model):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    source, calls = model()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.add_session_config_entry("session.force_spinning_stop", "1")  # It shares the cores.
    session = onnxruntime.InferenceSession(path := hf_hub_download(*source), options)
    names = [output.name for output in session.get_outputs()]
    engines = (
        OnnxRunner(path),
        lambda given: dict(zip(names, session.run(None, given), strict=True)),
    )
    (ours, theirs), *later = [[one_pass(run, calls) for run in engines] for _ in range(4)]
    error = max(
        np.linalg.norm(a[1] - b[1]) / np.linalg.norm(b[1])
        for a, b in zip(ours, theirs, strict=True)
    )

    def total(results):
        return sum(seconds for seconds, _, _ in results)

    warm = [min(total(turn[i]) for turn in later) for i in range(2)]
    print(
        f"{model.__name__}: {len(ours)} sizes, error {error:.0e}; compiles in each call: "
        f"{''.join(str(n) for _, _, n in ours)}; first pass {total(ours):.2f} s against "
        f"{total(theirs):.2f}; later ones {warm[0]:.2f} s against {warm[1]:.2f}"
    )


CASES = {
    "training": lambda: [training(jit) for jit in (True, False)],
    **{m.__name__: lambda m=m: against_onnxruntime(m) for m in (minilm, whisper, piper)},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    count_compiles()
    with Context(CACHELEVEL=0):
        for name in parser.parse_args().only:
            CASES[name]()
