"""Quantised language models against llama.cpp: decoding speed, and the error of both.

python benchmarks/language_gguf.py FOLDER [--models small large] [--kinds Q8_0 Q4_K_M] [--turns 5]

FOLDER has llama-bench, llama-quantize and llama-perplexity, built for this processor. The small
model is SmolLM2-135M. The large one has Llama 3.2 1B's layers, with random weights.

The error is the mean KL divergence of the next token, from that of the same weights dequantised.
So it is what rounding the activations costs, and not what quantising the weights does.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
from language import TOKENS, compare

SMALL, CONTEXT, CHUNKS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 4
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
ROOT = Path(__file__).resolve().parent.parent


def call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout + done.stderr


def unquantized(size, path):
    folder = huggingface_hub.snapshot_download(SMALL, allow_patterns=["*.json", "model.*"])
    with tempfile.TemporaryDirectory() as copy:
        if size == "large":
            sys.modules["torchvision"] = None  # It fails to import beside a CPU's torch.
            import transformers

            transformers.set_seed(0)
            config = transformers.AutoConfig.from_pretrained(folder, **LARGE)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(copy)
            for tokenizer in Path(folder).glob("tokenizer*"):
                shutil.copy(tokenizer, copy)
            folder = copy
        call(sys.executable, ROOT / "tools/to_gguf.py", folder, path, "F16")


def their_divergence(programs, path, folder):
    """Also gives the tokens. It is measured on the second half of each chunk of them."""
    plain, logits = folder / "plain.gguf", folder / "logits"
    call(programs / "llama-quantize", "--allow-requantize", path, plain, "F32")
    common = programs / "llama-perplexity", "-c", CONTEXT, "-ctk", "f32", "-ctv", "f32"
    common += "--kl-divergence-base", logits
    call(*common, "-m", plain, "-f", ROOT / "docs/tour.md", "--chunks", CHUNKS)
    report = call(*common, "-m", path, "--kl-divergence")
    tokens = np.fromfile(logits, np.int32, CHUNKS * CONTEXT, offset=20)  # After the header.
    return float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1]), tokens.reshape(CHUNKS, CONTEXT)


def our_divergence(path, chunks):
    from weftgrad import llm

    models, found = [llm.load(path, context=CONTEXT, exact=x) for x in (True, False)], []
    for tokens in chunks.tolist():
        for length in range(CONTEXT // 2 + 1, CONTEXT):
            p, q = (x.logits(tokens[:length]).double().log_softmax().numpy() for x in models)
            found.append(np.exp(p) @ (p - q))
    return np.mean(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", type=Path, metavar="FOLDER")
    parser.add_argument("--models", nargs="+", default=["small", "large"])
    parser.add_argument("--kinds", nargs="+", default=["Q8_0", "Q4_K_M"])
    parser.add_argument("--files", type=Path, default=ROOT / "build/gguf")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--speed-only", action="store_true")
    options = parser.parse_args()
    os.environ["DEV"] = "CPU"
    options.files.mkdir(parents=True, exist_ok=True)
    for size in options.models:
        if not (source := options.files / f"{size}-F16.gguf").exists():
            unquantized(size, source)
        for kind in options.kinds:
            if not (path := options.files / f"{size}-{kind}.gguf").exists():
                call(options.programs / "llama-quantize", source, path, kind)
            peer = options.programs / "llama-bench", "-m", path, "-p", 0, "-n", TOKENS, "-r", 1
            peers = {"llama.cpp": (*peer, "-o", "json")}
            compare(f"{size} {kind}", path, path, peers, options.turns)
            if size == "small" and not options.speed_only:
                with tempfile.TemporaryDirectory() as folder:
                    theirs, tokens = their_divergence(options.programs, path, Path(folder))
                ours = our_divergence(path, tokens)
                print(f"  KL divergence {ours:.2e}, and llama.cpp's {theirs:.2e}", flush=True)


if __name__ == "__main__":
    main()
