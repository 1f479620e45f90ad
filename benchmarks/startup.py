"""Time to the first results, from an empty cache and from a warm one, and calls beside a compile.

python benchmarks/startup.py [--onnx FILE ...] [--size 2] [--only onnx training layers beside]

Each case is a new process. `--size` is that of an ONNX input's dynamic axes: one for all files, or
one for each.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from timing import seconds

DTYPES = {"tensor(float)": "float32", "tensor(int64)": "int64", "tensor(int32)": "int32"}


# ---- The cases. Each gives some times in seconds, and imports what it needs itself. ----


def weftgrad_onnx(path, inputs):
    def first_three():
        from weftgrad.nn.onnx import OnnxRunner

        runner = OnnxRunner(path)
        for _ in range(3):
            for output in runner(arrays).values():
                output.numpy()

    arrays = dict(np.load(inputs))
    return [seconds(first_three)]


def onnxruntime_onnx(path, inputs):
    def first_three():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(path, options)
        for _ in range(3):
            session.run(None, arrays)

    arrays = dict(np.load(inputs))
    return [seconds(first_three)]


def training_step():
    from networks import EfficientNetB0

    from weftgrad import Tensor, TinyJit, nn

    model = EfficientNetB0()
    optimizer = nn.optim.Adam(nn.state.get_parameters(model))

    @TinyJit
    @Tensor.train()
    def step(images, labels):
        optimizer.zero_grad()
        loss = model(images).sparse_categorical_crossentropy(labels)
        loss.backward()
        optimizer.step()
        return loss

    images, labels = Tensor(np.random.rand(2, 3, 224, 224).astype("f")), Tensor([0, 1])
    return lambda: step(images, labels).item()


def training():
    start, step = time.perf_counter(), training_step()
    return [time.perf_counter() - start, *(seconds(step) for _ in range(3))]


def layers():
    from networks import Widening

    from weftgrad import Tensor, TinyJit

    forward, x = TinyJit(Widening()), Tensor(np.random.rand(1, 16, 32, 32).astype("f"))
    return [seconds(lambda: forward(x).numpy()) for _ in range(3)]


def beside():
    """A warm call's median time alone, then its median and worst while another thread compiles."""
    from networks import Widening

    from weftgrad import Tensor, TinyJit

    weight, x = (Tensor(np.random.rand(512, 512).astype("f") / 256) for _ in range(2))
    warm = TinyJit(lambda x: x @ weight @ weight @ weight)
    alone = [seconds(lambda: warm(x).numpy()) for _ in range(50)]
    forward, image = TinyJit(Widening(40)), Tensor(np.random.rand(1, 16, 32, 32).astype("f"))
    (compiler := threading.Thread(target=lambda: forward(image).numpy())).start()
    shared = []
    while compiler.is_alive():
        shared.append(seconds(lambda: warm(x).numpy()))
        time.sleep(0.005)
    return [np.median(alone), np.median(shared), max(shared)]


# ---- Running them ----


def measure(case, *arguments, cache):
    call = f"import startup; print(*startup.{case.__name__}(*{arguments!r}))"
    source = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); {call}"
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    command = [sys.executable, "-c", source]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    return [float(word) for word in printed.split()]


def write_inputs(path, size, to):
    import onnxruntime

    arrays, rng = {}, np.random.default_rng(0)
    for spec in onnxruntime.InferenceSession(path).get_inputs():
        shape = [n if isinstance(n, int) else size for n in spec.shape]
        arrays[spec.name] = (2 * rng.random(shape)).astype(DTYPES[spec.type])
    np.savez(to, **arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    cases = ["onnx", "training", "layers", "beside"]
    parser.add_argument("--onnx", nargs="+", default=[], metavar="FILE")
    parser.add_argument("--size", nargs="+", type=int, default=[2])
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()
    sizes = args.size * len(args.onnx) if len(args.size) == 1 else args.size
    with tempfile.TemporaryDirectory() as folder:
        for i, (path, size) in enumerate(zip(args.onnx, sizes, strict=True)):
            if "onnx" not in args.only:
                break
            write_inputs(path, size, inputs := f"{folder}/inputs.npz")
            engines = weftgrad_onnx, weftgrad_onnx, onnxruntime_onnx
            times = [measure(x, path, inputs, cache=f"{folder}/{i}")[0] for x in engines]
            figures = "{:.2f} s cold, {:.2f} s warm; onnxruntime {:.2f} s".format(*times)
            print(f"{Path(path).stem:14} import, load and three calls: {figures}", flush=True)
        for state in ("cold", "warm"):
            if "training" in args.only:
                times = measure(training, cache=f"{folder}/training")
                figures = "weights and optimiser {:.2f} s, steps {:.2f}, {:.2f} and {:.2f} s"
                print(f"EfficientNet-B0, batch 2, {state}: {figures.format(*times)}", flush=True)
            if "layers" in args.only:
                times = measure(layers, cache=f"{folder}/layers")
                figures = "calls {:.2f}, {:.2f} and {:.2f} s".format(*times)
                print(f"120 convolutions of different sizes, {state}: {figures}", flush=True)
        if "beside" in args.only:
            times = [1e3 * x for x in measure(beside, cache=f"{folder}/beside")]
            figures = "{:.1f} ms alone; beside a compile {:.1f} ms, and {:.0f} ms at worst"
            print(f"A warm call: {figures.format(*times)}")


if __name__ == "__main__":
    main()
