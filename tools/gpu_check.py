"""Checks weftgrad on a GPU, and prints one table. It needs no network and installs nothing.

make gpu-check, or: python tools/gpu_check.py [--device CUDA] [--tiny] [--logs FOLDER] [job ...]

Each job is a process of its own with a time limit, so a crash or a hang costs one row. Tests run
side by side, and benchmarks one at a time after them. Each stage ends at its deadline, come what
may, and the stages add up to less than eight minutes. On CUDA, the device suite and the benchmarks
run both without and with HOPPER=1.
"""

import argparse
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROBE_SECONDS, TEST_SECONDS, BENCHMARK_SECONDS = 30, 170, 265
ONE_BENCHMARK_SECONDS = 50
MOST_AT_ONCE = 16
SUITE_SHARES = 4
WORKLOADS = (
    *("matmul", "pointwise", "norm_softmax", "attention", "mlp", "convolution", "sort_scan"),
    *("small_steps", "matmul_ragged", "mlp_decode", "mlp_gradients", "convolution_gradients"),
    "attention_gradients",
)
CARD_TESTS = {
    "operations": "tests/codegen/render/test_c.py",
    "back end": "tests/backends/cuda/test_backend.py",
    "DLPack": "tests/backends/cuda/test_sharing.py",
}
# Each module, and what cannot be done without it.
NEEDS = {
    **dict.fromkeys(("numpy", "safetensors", "tqdm"), "everything"),
    "cuda.bindings": "everything on CUDA",
    "torch": "tests and benchmarks",
    "pytest": "tests",
    "ml_dtypes": "some tests",
    "llvmlite": "tests that use the CPU back end",
}
# Runs every n-th test. Unlike pytest-xdist it is always there, and a fault ruins only one share.
PYTEST = """
import sys, pytest
class Share:
    def pytest_collection_modifyitems(self, items):
        items[:] = items[int(sys.argv[1]) :: int(sys.argv[2])]
sys.exit(pytest.main(["-q", "-rfE", "--tb=short", "-pno:cacheprovider", *sys.argv[3:]], [Share()]))
"""


@dataclass
class Row:
    name: str
    verdict: str  # "ok", "skipped", or in capitals what went wrong.
    detail: str
    seconds: float = 0


@dataclass
class Job:
    name: str
    command: list[str]
    summary: Callable[[str], str]  # Of its output.
    hopper: int = 0  # The setting.


def last_line(output):
    return (output.strip().splitlines() or ["no output"])[-1].strip("= ")


def pytest_summary(output):
    counts = re.findall(r"^=* ?(\d+ (?:passed|failed|skipped|error).*) in [\d.]+s", output, re.M)
    first_failure = re.findall(r"^(?:FAILED|ERROR) (?:\S*::)?(.*)", output, re.M)[:1]
    findings = re.findall(r"(?:ERROR|RACECHECK) SUMMARY: (.*)", output)[-1:]
    return "; ".join([*findings, *counts[-1:], *first_failure]) or last_line(output)


def benchmark_summary(output):
    if not (found := re.search(r'^\{"name".*', output, re.M)):
        return last_line(output)
    row = json.loads(found[0])
    times = "{ms:8.3f} ms, torch on {torch_device} {torch_ms:8.3f} ms".format(**row)
    rest = "error {error:.0e}, first call {first_call_s:.1f} s".format(**row)
    return f"{times} ({row['ms'] / row['torch_ms']:5.2f}x), {rest}"


def is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def find_sanitizer():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def pytest_command(*paths, share=0, shares=1):
    return [sys.executable, "-c", PYTEST, str(share), str(shares), *paths]


def with_and_without_hopper(jobs, device):
    """Side by side, so that both get their turn before a deadline."""
    if device != "CUDA":
        return jobs
    return [x for job in jobs for x in (job, replace(job, name=f"{job.name} HOPPER", hopper=1))]


def test_jobs(device, sanitizer):
    jobs = []
    for share in range(SUITE_SHARES):
        tests = pytest_command("tests/devices", share=share, shares=SUITE_SHARES)
        jobs.append(Job(f"device suite {share + 1}/{SUITE_SHARES}", tests, pytest_summary))
    if sanitizer:  # The bindings ask for functions that an older driver lacks.
        for tool in ("memcheck", "racecheck"):
            checked = [sanitizer, f"--tool={tool}", "--error-exitcode=9", "--report-api-errors=no"]
            tests = pytest_command("tests/devices/test_programs.py")
            jobs.append(Job(tool, checked + tests, pytest_summary))
    own = [Job(name, pytest_command(path), pytest_summary) for name, path in CARD_TESTS.items()]
    return own * (device == "CUDA") + with_and_without_hopper(jobs, device)


def benchmark_jobs(device, tiny):
    command = [sys.executable, "benchmarks/gpu.py", "--json", f"--device={device}"]
    jobs = [
        Job(name, [*command, *["--tiny"] * tiny, name], benchmark_summary) for name in WORKLOADS
    ]
    return with_and_without_hopper(jobs, device)


def run(job, deadline, environment, logs):
    start, log = time.monotonic(), logs / (re.sub(r"\W+", "_", job.name) + ".log")
    if deadline - start < 1:
        return Row(job.name, "NOT RUN", "its stage had no time left")
    environment = {**environment, "HOPPER": str(job.hopper)}
    with log.open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        process = subprocess.Popen(
            job.command, cwd=ROOT, env=environment, start_new_session=True, **streams
        )
        try:
            verdict = "FAILED" if process.wait(deadline - start) else "ok"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # The group is this job's alone.
                with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver.
                    process.wait(1)
    seconds, output = time.monotonic() - start, log.read_text(errors="replace")
    if re.search(r"^=====.*Device not supported", output, re.M):  # As in some sandboxes.
        return Row(job.name, "skipped", "compute-sanitizer does not support this device", seconds)
    print(f"{job.name}: {verdict}", file=sys.stderr, flush=True)
    return Row(job.name, verdict, job.summary(output), seconds)


def check(options, logs):
    """Gives the table's rows."""
    device = options.device.upper()
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "TEST_DEVICE": device, "PYTHONUNBUFFERED": "1"}
    environment["XDG_CACHE_HOME"] = str(logs / "cache")  # A first call is timed cold.

    def chosen(jobs):
        return [job for job in jobs if not options.jobs or job.name.startswith(tuple(options.jobs))]

    missing = [module for module in NEEDS if not is_installed(module)]
    rows = [
        Row(module, "skipped", f"not installed; needed for {NEEDS[module]}") for module in missing
    ]
    source = f"from weftgrad import Device; print(Device[{device!r}].describe())"
    probe = Job(device, [sys.executable, "-c", source], last_line)
    rows.append(run(probe, time.monotonic() + PROBE_SECONDS, environment, logs))
    if rows[-1].verdict != "ok":
        return rows

    sanitizer = find_sanitizer() if device == "CUDA" else None
    if sanitizer is None:
        rows.append(Row("compute-sanitizer", "skipped", "it is not installed, or this is no GPU"))
    deadline = time.monotonic() + TEST_SECONDS
    threads = {"OMP_NUM_THREADS": "2"}  # Or each torch would start one for every core.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_AT_ONCE)) as pool:
        jobs = chosen(test_jobs(device, sanitizer))
        rows += pool.map(lambda job: run(job, deadline, environment | threads, logs), jobs)

    deadline = time.monotonic() + BENCHMARK_SECONDS
    for job in chosen(benchmark_jobs(device, options.tiny)):
        limit = min(deadline, time.monotonic() + ONE_BENCHMARK_SECONDS)
        rows.append(run(job, limit, environment, logs))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="job", help="run only those that start so")
    parser.add_argument("--device", default="CUDA")
    parser.add_argument("--tiny", action="store_true", help="benchmark at sizes that take no time")
    parser.add_argument("--logs", type=Path, help="where each job's output goes")
    options = parser.parse_args()
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="weftgrad-gpu-check-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    rows = check(options, logs)
    print(f"\n{'job':30}{'result':11}{'time':>6}  detail")
    for row in rows:
        print(f"{row.name:30}{row.verdict:11}{row.seconds:4.0f} s  {row.detail[:160]}")
    print(f"\nPython is {sys.executable}, and each job's output is in {logs}")
    return int(any(row.verdict.isupper() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
