"""all-MiniLM-L6-v2 in weftgrad and in onnxruntime, side by side.

Each library has a process of its own, and they take turns. A timed call goes from NumPy arrays to
a NumPy array. Memory is the peak of a fresh process that runs the model at one size.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
LIBRARIES = "weftgrad", "onnxruntime"
REST = 0.1  # Seconds between turns, for the other library's threads to stop spinning.
worker = {}


def inputs_of(batch, length):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    lengths = np.linspace(length, length // 2, batch).round()[:, None]
    mask = (np.arange(length) < lengths).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def start(library, path, size):
    """Loads the model and warms it up. Gives its output."""
    inputs = inputs_of(*size)
    if library == "weftgrad":
        from weftgrad.nn.onnx import OnnxRunner

        runner = OnnxRunner(path)
        worker["call"] = lambda: runner(inputs)["last_hidden_state"].numpy()
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        worker["call"] = lambda: session.run(None, inputs)[0]
    for _ in range(4):
        output = worker["call"]()
    return output


def turn(seconds):
    times = []
    while len(times) < 3 or sum(times) < seconds:
        begin = time.perf_counter()
        worker["call"]()
        times.append(time.perf_counter() - begin)
    return statistics.median(times)


def peak_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def compare(path, size, turns, seconds):
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context) as first,
        ProcessPoolExecutor(1, context) as second,
    ):
        pools = dict(zip(LIBRARIES, (first, second), strict=True))
        ours, theirs = (
            pool.submit(start, name, path, size).result() for name, pool in pools.items()
        )
        times = {name: [] for name in pools}
        for _ in range(turns):
            for name, pool in pools.items():
                time.sleep(REST)
                times[name].append(pool.submit(turn, seconds).result())
        peaks = [pool.submit(peak_megabytes).result() for pool in pools.values()]
    a, b = (statistics.median(times[name]) * 1e3 for name in LIBRARIES)
    label, error = "{} x {}".format(*size), np.abs(ours - theirs).max()
    print(f"{label:>14}{a:10.2f}{b:13.2f}{b / a:7.2f}{peaks[0]:10.0f}{peaks[1]:13.0f}{error:12.1e}")


def main():
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["1x16", "1x128", "8x64", "4x256", "32x128"])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn")
    options = parser.parse_args()
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    weights = os.path.getsize(path) / 1e6
    print(
        f"The weights take {weights:.0f} MB; 1.3 times that plus 200 is {1.3 * weights + 200:.0f}."
    )
    print(f"{'':14}{'milliseconds a call':>23}{'':7}{'peak MB':>23}")
    print("batch x tokens  weftgrad  onnxruntime  speed  weftgrad  onnxruntime  difference")
    for size in options.sizes:
        compare(path, tuple(map(int, size.split("x"))), options.turns, options.seconds)


if __name__ == "__main__":
    main()
