"""Checks weftgrad on a GPU, prints a table, and packs every log into one file to send in.

python tools/gpu_check.py [--device CUDA] [--minutes 9] [--tiny] [--out FILE.zip] [stage ...]

It needs no network, installs nothing, and uses the source beside it. Each job is a process of its
own with a time limit, so a crash or a hang costs one row. The stages go from what matters most to
what matters least, and the file is whole after each, so a run that is cut short loses little.
On CUDA, the device suite and the benchmarks run with HOPPER=1 and with HOPPER=0.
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
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
AT_ONCE = min(os.cpu_count() or 1, 16)
HEADLINES = "matmul", "attention", "mlp", "pointwise", "norm_softmax"
OTHER_WORKLOADS = (
    *("mlp_gradients", "attention_gradients", "convolution", "convolution_gradients"),
    *("matmul_ragged", "mlp_decode", "small_steps", "sort_scan"),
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
    hopper: int = -1  # The setting.


def last_line(output):
    return (output.strip().splitlines() or ["no output"])[-1].strip("= ")


def pytest_summary(output):
    counts = re.findall(r"^=* ?(\d+ (?:passed|failed|skipped|error).*) in [\d.]+s", output, re.M)
    first_failure = re.findall(r"^(?:FAILED|ERROR) (?:\S*::)?(.*)", output, re.M)[:1]
    findings = re.findall(r"(?:ERROR|RACECHECK) SUMMARY: (.*)", output)[-1:]
    return "; ".join([*findings, *counts[-1:], *first_failure]) or last_line(output)


def self_test_summary(output):
    failures = re.findall(r"^  (\S.*?) +[\d.]+ s  FAILED: (.*)", output, re.M)
    if failures or not (times := re.findall(r"([\d.]+) s  passed", output)):
        return "; ".join(map(": ".join, failures)) or last_line(output)
    return f"{len(times)} families passed in {sum(map(float, times)):.1f} s"


def benchmark_row(name, result):
    times = "{ms:8.3f} ms, torch on {torch_device} {torch_ms:8.3f} ms".format(**result)
    rest = "error {error:.0e}, first call {first_call_s:.1f} s".format(**result)
    detail = f"{times} ({result['torch_ms'] / result['ms']:4.2f} of its speed), {rest}"
    return Row(name, "ok" if result["right"] else "WRONG", detail, result["seconds"])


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


class Check:
    """One run. Each stage is a method that takes its deadline, and gives rows."""

    def __init__(self, device, folder, tiny=False):
        self.device, self.tiny, self.logs = device, tiny, folder / "logs"
        self.logs.mkdir()
        self.hoppers = (1, 0) if device.startswith("CUDA") else (-1,)
        paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "TEST_DEVICE": device,
            "XDG_CACHE_HOME": str(folder / "cache"),  # A first call is timed cold.
            "SELF_TEST": "0",  # What has failed it is to be tried all the same, to learn why.
            "WAIT_TIMEOUT": "30",
        }

    def log_of(self, job):
        return self.logs / (re.sub(r"\W+", "_", job.name) + ".log")

    def run(self, job, deadline, **variables):
        start, log = time.monotonic(), self.log_of(job)
        if deadline - start < 1:
            return Row(job.name, "NOT RUN", "no time was left")
        environment = {**self.environment, **variables, "HOPPER": str(job.hopper)}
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
            return Row(job.name, "skipped", "compute-sanitizer does not support it", seconds)
        return Row(job.name, verdict, job.summary(output), seconds)

    def side_by_side(self, jobs, deadline):
        with ThreadPoolExecutor(AT_ONCE) as pool:  # Each torch would start a thread on every core.
            yield from pool.map(lambda job: self.run(job, deadline, OMP_NUM_THREADS="2"), jobs)

    def each_setting(self, *jobs):
        return [
            replace(job, name=named(job.name, hopper), hopper=hopper)
            for job in jobs
            for hopper in self.hoppers
        ]

    def timed(self, workloads, hopper, deadline):
        """In one process, as torch is slow to import. After a fault, another goes on."""
        command = [sys.executable, "benchmarks/gpu.py", "--json", f"--device={self.device}"]
        while workloads:
            arguments = [*["--tiny"] * self.tiny, *workloads]
            job = Job(named(f"from {workloads[0]}", hopper), command + arguments, last_line, hopper)
            ending, log = self.run(job, deadline), self.log_of(job)
            output = log.read_text(errors="replace") if log.exists() else ""
            results = [*map(json.loads, re.findall(r'^\{"name".*\}$', output, re.M))]
            yield from (benchmark_row(named(x["name"], hopper), x) for x in results)
            if workloads := workloads[len(results) :]:
                yield replace(ending, name=named(workloads[0], hopper))
                workloads = workloads[1:]

    # ---- The stages ----

    def opening(self, deadline):
        for module in (module for module in NEEDS if not is_installed(module)):
            yield Row(module, "skipped", f"not installed; needed for {NEEDS[module]}")
        source = f"from weftgrad import Device; print(Device[{self.device!r}].describe())"
        yield self.run(Job(self.device, [sys.executable, "-c", source], last_line), deadline)

    def self_test(self, deadline):
        command = [sys.executable, "-m", "weftgrad", "devices", "--check", self.device]
        yield self.run(Job("self-test", command, self_test_summary), deadline)

    def tests(self, deadline):
        own = [Job(name, pytest_command(path), pytest_summary) for name, path in CARD_TESTS.items()]
        own *= self.device == "CUDA"
        shares = max((AT_ONCE - len(own)) // len(self.hoppers), 1)
        commands = [pytest_command("tests/devices", share=i, shares=shares) for i in range(shares)]
        suite = [Job(f"suite {i}/{shares}", x, pytest_summary) for i, x in enumerate(commands, 1)]
        return self.side_by_side(self.each_setting(*suite) + own, deadline)

    def headlines(self, deadline):
        for hopper in self.hoppers:
            yield from self.timed(HEADLINES, hopper, deadline)

    def benchmarks(self, deadline):
        for hopper in self.hoppers:
            yield from self.timed(OTHER_WORKLOADS, hopper, deadline)

    def sanitizers(self, deadline):
        if not (self.device.startswith("CUDA") and (sanitizer := find_sanitizer())):
            return [Row("compute-sanitizer", "skipped", "it is not installed, or this is not CUDA")]
        # The bindings ask for functions that an older driver lacks.
        options = "--error-exitcode=9", "--report-api-errors=no"
        tests = pytest_command("tests/devices/test_programs.py")
        jobs = [
            Job(tool, [sanitizer, f"--tool={tool}", *options, *tests], pytest_summary)
            for tool in ("memcheck", "racecheck")
        ]
        return self.side_by_side(self.each_setting(*jobs), deadline)


# In order, each with the most that it may take of the whole time. The last get what is left.
STAGES = {
    "self-test": (Check.self_test, 0.25),
    "tests": (Check.tests, 0.35),
    "headlines": (Check.headlines, 0.25),
    "benchmarks": (Check.benchmarks, 0.3),
    "sanitizers": (Check.sanitizers, 1),
}


def named(name, hopper):
    return name if hopper < 0 else f"{name} HOPPER={hopper}"


def line_of(row):
    return f"{row.name:32}{row.verdict:11}{row.seconds:4.0f} s  {row.detail[:200]}"


def pack(rows, logs, path):
    """A new file takes the old one's place, so that there is always a whole one."""
    partial = path.with_name(path.name + ".partial")
    with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.txt", "".join(line_of(row) + "\n" for row in rows))
        for log in sorted(logs.iterdir()):
            archive.write(log, log.name)
    partial.replace(path)


def run_stages(check, names, seconds, out):
    rows, end = [], time.monotonic() + seconds
    for stage, share in [(Check.opening, 1), *(STAGES[x] for x in STAGES if x in names)]:
        try:
            for row in stage(check, min(end, time.monotonic() + share * seconds)):
                rows.append(row)
                print(line_of(row), flush=True)
        finally:
            pack(rows, check.logs, out)
        if stage is Check.opening and rows[-1].verdict != "ok":
            break
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"of {', '.join(STAGES)}")
    parser.add_argument("--device", type=str.upper, default="CUDA")
    parser.add_argument("--minutes", type=float, default=9, help="for the whole run")
    parser.add_argument("--tiny", action="store_true", help="benchmark at sizes that take no time")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check.zip")
    options = parser.parse_args()
    for name in set(options.stages) - STAGES.keys():
        parser.error(f"there is no stage {name!r}: they are {', '.join(STAGES)}")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the logs are still packed.
    with tempfile.TemporaryDirectory(prefix="weftgrad-gpu-check-") as folder:
        check = Check(options.device, Path(folder), options.tiny)
        rows = run_stages(check, options.stages or STAGES, 60 * options.minutes, options.out)
    print(f"\nPython is {sys.executable}. This table and each job's output are in {options.out}")
    return int(any(row.verdict.isupper() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
