"""The plumbing of `tools/gpu_check.py`, with the CPU standing in for the card."""

import re
import subprocess
import sys
import time
import zipfile

import pytest
from runtimes import needs_posix
from support import ROOT, load_script

gpu_check = load_script("tools/gpu_check.py")
Job = gpu_check.Job


def soon():
    return time.monotonic() + 60


def table(folder, *arguments):
    """Its status, the table that it packed, and the names of the logs."""
    command = [sys.executable, ROOT / "tools/gpu_check.py", "--out", "sent.zip", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=540, cwd=folder)
    with zipfile.ZipFile(folder / "sent.zip") as archive:
        packed = archive.read("table.txt").decode()
        assert done.stdout.startswith(packed)
        return done.returncode, "\n" + packed, archive.namelist()[1:]


@pytest.mark.slow
def test_benchmarks_share_a_process_and_stages_keep_their_order(tmp_path):
    pytest.importorskip("torch")
    status, rows, logs = table(tmp_path, "--device=cpu", "--tiny", "headlines", "self-test")
    assert status == 0 and re.search(r"\nCPU +ok .*LLVM.*\nself-test +ok .*\nmatmul +ok ", rows)
    assert re.search(r"\npointwise +ok .* ms, torch on cpu .* of its speed\), error ", rows)
    assert logs == ["CPU.log", "from_matmul.log", "self_test.log"]


def test_a_device_that_does_not_open_says_why_and_fails(tmp_path):
    status, rows, logs = table(tmp_path, "--device=METAL")
    assert status == 1 and re.search(r"\nMETAL +FAILED .*no back end for Metal", rows)
    assert logs == ["METAL.log"]


@pytest.mark.parametrize(
    ("source", "seconds", "verdict"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, "FAILED"),
        ("import time; time.sleep(600)", 1.5, "TIMED OUT"),
        ("print('========= Error: Device not supported'); exit(9)", 60, "skipped"),
        ("pass", 0, "NOT RUN"),
    ],
)
@needs_posix("process groups to kill")
def test_a_crash_or_a_hang_costs_one_row(source, seconds, verdict, tmp_path):
    job = Job("job", [sys.executable, "-c", source], gpu_check.last_line)
    assert gpu_check.Check("CPU", tmp_path).run(job, time.monotonic() + seconds).verdict == verdict


def test_the_benchmarks_go_on_after_one_that_crashes(tmp_path, monkeypatch):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/gpu.py").write_text("""
import json, sys
for name in sys.argv[3:]:
    assert name != "b", "no good"
    numbers = dict.fromkeys(("ms", "torch_ms", "error", "first_call_s", "seconds"), 1)
    print(json.dumps({"name": name, "right": name != "c", "torch_device": "cpu", **numbers}))""")
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    rows = list(gpu_check.Check("CPU", tmp_path).timed(list("abcd"), -1, soon()))
    assert [row.verdict for row in rows] == ["ok", "FAILED", "WRONG", "ok"]
    assert (rows[1].name, rows[1].detail) == ("b", "AssertionError: no good")


@pytest.mark.slow
def test_shares_divide_the_tests_and_name_a_failure(tmp_path):
    (path := tmp_path / "test_three.py").write_text(
        "def test_a(): pass\ndef test_b(): assert 0\ndef test_c(): pass\n"
    )
    commands = [gpu_check.pytest_command(str(path), share=i, shares=2) for i in range(2)]
    jobs = [Job(str(i), x, gpu_check.pytest_summary) for i, x in enumerate(commands)]
    first, second = gpu_check.Check("CPU", tmp_path).side_by_side(jobs, soon())
    assert first.detail == "2 passed" and second.detail.startswith("1 failed; test_b")


def test_it_runs_what_there_is():
    workloads = sorted(gpu_check.HEADLINES + gpu_check.OTHER_WORKLOADS)
    assert workloads == sorted(load_script("benchmarks/gpu.py").WORKLOADS)
    assert all((ROOT / path).exists() for path in gpu_check.CARD_TESTS.values())


def test_both_settings_of_hopper_are_covered(tmp_path):
    source = "from weftgrad.support.settings import HOPPER; print(HOPPER)"
    check = gpu_check.Check("CUDA", tmp_path)
    jobs = check.each_setting(Job("job", [sys.executable, "-c", source], gpu_check.last_line))
    assert [row.detail for row in check.side_by_side(jobs, soon())] == ["HOPPER=1", "HOPPER=0"]
