"""Time public models on weftgrad and on the engines that their users have, and check the results.

As in ../peers, each engine has a process with empty caches, and they take short turns.

    first   seconds from an unloaded model to the last of its first three results; with --vary,
            to the end of one pass over every size. It includes imports.
    step    median time of one call after that; with --vary, the mean over the sizes
    error   relative L2 distance from the reference: torch in float32, or for int8 onnxruntime
    speed   the fastest other engine's time over the first engine's: above 1 wins

It needs timm, transformers, onnxscript, onnxruntime and `pip install --no-deps openvino` (its
dependencies include telemetry). Exported files are kept in --files.

    python run.py --engines weftgrad-onnx onnxruntime openvino torch --only resnet50 bert
    python run.py --engines weftgrad-torch inductor torch --train --skip lstm
"""

import argparse
import json
import multiprocessing
import os
import runpy
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from engines import ENGINES, READ_ONNX, export
from models import Model

Result = dict[str, Any]
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.1, "int8": 0.15}
SPAWN = multiprocessing.get_context("spawn")


def model_named(name: str, args: argparse.Namespace) -> Model:
    return runpy.run_path(args.models)["MODELS"][name]


def file_of(name: str, args: argparse.Namespace) -> Path:
    return args.files / f"{name}{'-int8' * (args.dtype == 'int8')}.onnx"


def quieten(args: argparse.Namespace, name: str) -> None:
    log = (args.files / f"{name}.log").open("w")
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)


def export_once(name: str, args: argparse.Namespace) -> None:
    quieten(args, "export")
    export(model_named(name, args), args.dtype, draft := args.files / "draft.onnx")
    draft.rename(file_of(name, args))


def serve(engine: str, name: str, dtype: str, args: argparse.Namespace, pipe: Any) -> None:
    quieten(args, engine)
    model = model_named(name, args)
    sizes = model.sizes() if args.vary else [None] * 3
    inputs = [model.example(seed, size) for seed, size in enumerate(sizes)]
    try:
        start = time.perf_counter()
        run = ENGINES[engine](model, dtype, args.train, file_of(name, args))
        for x in inputs:
            run(x)
        first = time.perf_counter() - start
        output = [np.array(run(x)) for x in inputs * 2][-1]
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
        pipe.send({"first": first, "output": output, "memory": peak})
        while pipe.recv():
            run(inputs[-1])  # Wakes the threads after the pause.
            start = time.perf_counter()
            for x in inputs:
                run(x)
            pipe.send((time.perf_counter() - start) / len(inputs))
    except Exception as error:
        pipe.send({"failure": f"{type(error).__name__}: {error}".split("\n")[0][:160]})
        raise


class Contestant:
    """A process that runs only while it is answering."""

    def __init__(self, engine: str, name: str, dtype: str, args: argparse.Namespace) -> None:
        self.caches, self.timeout = tempfile.TemporaryDirectory(), args.timeout
        os.environ["XDG_CACHE_HOME"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = self.caches.name
        self.pipe, theirs = SPAWN.Pipe()
        self.process = SPAWN.Process(target=serve, args=(engine, name, dtype, args, theirs))
        self.process.start()
        theirs.close()
        self.result: Result = {"steps": []}
        self.listen()

    def listen(self) -> None:
        try:
            answer = self.pipe.recv() if self.pipe.poll(self.timeout) else {"failure": "timed out"}
            os.kill(self.process.pid, signal.SIGSTOP)
        except (EOFError, ProcessLookupError):
            answer = {"failure": "died"}
        if isinstance(answer, dict):
            self.result |= answer
        else:
            self.result["steps"].append(answer)

    def take_turn(self) -> None:
        if "failure" not in self.result:
            os.kill(self.process.pid, signal.SIGCONT)
            self.pipe.send(True)
            self.listen()

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.caches.cleanup()


def compare(name: str, args: argparse.Namespace) -> dict[str, Result]:
    if READ_ONNX & set(args.engines) and not file_of(name, args).exists():
        (exporter := SPAWN.Process(target=export_once, args=(name, args))).start()
        exporter.join()
    judge = "onnxruntime" if args.dtype == "int8" else "torch"
    field: dict[str, Contestant] = {}
    try:
        for engine in args.engines:
            field[engine] = Contestant(engine, name, args.dtype, args)
        for _ in range(args.turns):
            for contestant in field.values():
                contestant.take_turn()
        results = {engine: contestant.result for engine, contestant in field.items()}
        if judge not in field or args.dtype == "bfloat16":
            field[judge := "reference"] = Contestant(
                "onnxruntime" if args.dtype == "int8" else "torch", name, "float32", args
            )
        want = field[judge].result.get("output")
    finally:
        for contestant in field.values():
            contestant.close()
    for result in results.values():
        got = result.pop("output", None)
        if "failure" in result:
            continue
        if want is None or got.shape != want.shape:
            result["failure"] = "no reference of this shape"
        else:
            result["error"] = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    # Rounding to 16 or 8 bits hurts some models more than others, so the peers set the scale. So
    # they do for gradients: a ReLU that flips moves ResNet-50's by percents, in torch itself.
    ours, *peers = results.values()
    is_noisy = args.train or args.dtype != "float32"
    errors = [peer["error"] for peer in peers if "error" in peer and is_noisy]
    allowed = max(TOLERANCE[args.dtype], 2 * max(errors, default=0))
    if not ours.get("error", 0) <= allowed:
        ours["failure"] = f"wrong by {ours['error']:.2g}"
    return results


def speed(results: dict[str, Result]) -> float:
    ours, *peers = results.values()
    if "failure" in ours:
        return 0.0
    ratios = [np.divide(p["steps"], ours["steps"]) for p in peers if "failure" not in p]
    return min((float(np.median(ratio)) for ratio in ratios), default=0.0)


def describe(result: Result) -> str:
    return result.get("failure") or (
        f"step {np.median(result['steps']) * 1e3:8.2f} ms  first {result['first']:6.1f} s  "
        f"memory {result['memory']:5} MB  error {result['error']:.0e}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, required=True)
    parser.add_argument("--only", nargs="+", metavar="MODEL")
    parser.add_argument("--dtype", choices=TOLERANCE, default="float32")
    parser.add_argument("--skip", nargs="+", metavar="MODEL", default=[])
    parser.add_argument("--train", action="store_true", help="forward and backward, from torch")
    parser.add_argument("--vary", action="store_true", help="another size on every call")
    parser.add_argument("--models", default=str(Path(__file__).with_name("models.py")))
    parser.add_argument("--files", type=Path, default=Path(__file__).parents[2] / "build/zoo")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one answer")
    parser.add_argument("--at-least", type=float, default=0, help="fail if any speed is lower")
    parser.add_argument("--mean", type=float, default=0, help="fail if the mean is lower")
    parser.add_argument("--json", type=Path, help="write all figures here")
    args = parser.parse_args()
    if args.train and READ_ONNX & set(args.engines):
        parser.error("--train is for the engines that run torch modules")
    if args.dtype == "int8" and set(args.engines) - READ_ONNX:
        parser.error("int8 is for the engines that read ONNX")
    args.files.mkdir(parents=True, exist_ok=True)
    os.environ |= {"DEV": "CPU", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Leaves no stopped process behind.

    models = runpy.run_path(args.models)["MODELS"]
    table = {}
    names = args.only or [n for n, m in models.items() if m.axis is not None or not args.vary]
    for name in (name for name in names if name not in args.skip):
        table[name] = results = compare(name, args)
        print(f"{name}: speed {speed(results):.2f}")
        for engine, result in results.items():
            print(f"  {engine:16}{describe(result)}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(table, indent=1))
    speeds = {name: speed(results) for name, results in table.items()}
    ran, worst = [s for s in speeds.values() if s], min(speeds, key=speeds.__getitem__)
    mean = statistics.geometric_mean(ran) if ran else 0
    summary = f"geometric mean {mean:.2f}, worst {speeds[worst]:.2f} ({worst})"
    print(f"{len(ran)} of {len(speeds)} ran; speed: {summary}")
    return int(len(ran) < len(speeds) or speeds[worst] < args.at_least or mean < args.mean)


if __name__ == "__main__":
    sys.exit(main())
