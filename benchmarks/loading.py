"""Peak memory of loading weights, against the bound of 1.3 times their size plus 200 MB.

python benchmarks/loading.py [--layers 16] [--models NAME_OR_PATH ...]

Each case is a new process, which loads and then runs once. A layer has 64 MB.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import onnx
import safetensors.numpy
import torch

WIDTH = 4096
FRAME = """
import pathlib, sys, time
from weftgrad import Tensor, nn
path, start = sys.argv[1], time.process_time()
{load}
seconds = time.process_time() - start
{use}
print(seconds, pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])"""
LAYERS = f"""
from weftgrad.llm.gguf import gguf_load
from weftgrad.nn.state import load_state_dict, safe_load, torch_load
weights = {{}}
model = [nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in weights]
load_state_dict(model, weights, verbose=False)"""
ONES = f"Tensor.ones(1, {WIDTH})"


def measure(title, path, nbytes, load, use=""):
    command = [sys.executable, "-c", FRAME.format(load=load, use=use), str(path)]
    seconds, kib = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    size, peak = nbytes / 2**20, int(kib) / 1024
    figures = f"{size:5.0f} MB of weights, peak {peak:5.0f}, bound {1.3 * size + 200:5.0f}"
    print(f"{title:52} {figures}; loaded in {float(seconds):.2f} s of CPU time", flush=True)


def write_gguf(weights, path):
    writer = gguf.GGUFWriter(path, "layers")
    for name, weight in weights.items():
        writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(weights, path, **options):
    steps = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(len(weights)))
    text = f"layers (float[1, {WIDTH}] x0) => (float[1, {WIDTH}] x{len(weights)}) {{ {steps} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    for i, weight in enumerate(weights.values()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    onnx.save(model, path, **options)


def synthetic(layers, path):
    weight = np.full((WIDTH, WIDTH), 1 / WIDTH, np.float32)
    weights, nbytes = {f"{i}.weight": weight for i in range(layers)}, layers * weight.nbytes
    forward = f"{ONES}.sequential(model).realize()"
    for call, write in {
        "safe_load(path)": safetensors.numpy.save_file,
        "torch_load(path)": lambda w, to: torch.save({k: torch.tensor(w[k]) for k in w}, to),
        "gguf_load(path)[1]": write_gguf,
    }.items():
        write(weights, path)
        measure(f"{call} and load_state_dict", path, nbytes, LAYERS.format(call), forward)
    measure("Tensor(path)", path, nbytes, "data = Tensor(pathlib.Path(path))")
    load = "from weftgrad.nn.onnx import OnnxRunner; runner = OnnxRunner(path)"
    for title, is_external in (("OnnxRunner", False), ("OnnxRunner, with external data", True)):
        write_onnx(weights, path, save_as_external_data=is_external)
        measure(title, path, nbytes, load, f"runner({{'x0': {ONES}}})")


def language(name):
    if not (path := Path(name)).exists():
        path = Path(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    nbytes = sum(
        x.stat().st_size for x in (path.glob("*.safetensors") if path.is_dir() else [path])
    )
    for dtype in ("float32", "bfloat16"):
        load = f"from weftgrad import llm; model = llm.load(path, {dtype!r})"
        use = "model.generate('Once upon a time', max_tokens=8)"
        measure(f"{name[-38:]} in {dtype}", name, nbytes, load, use)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=16)
    usual = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    parser.add_argument("--models", nargs="*", default=usual)
    options = parser.parse_args()
    if options.layers:
        with tempfile.TemporaryDirectory() as folder:
            synthetic(options.layers, Path(folder, "weights"))
    for name in options.models:
        language(name)


if __name__ == "__main__":
    main()
