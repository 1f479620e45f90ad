"""`weftgrad profile`, and how both commands run a script."""

import itertools
import json
import re
import subprocess
import sys
from collections import defaultdict

import pytest
from runtimes import needs_fork

from weftgrad.cli.main import main
from weftgrad.ir import watching
from weftgrad.lazy import record

SCRIPT = """\
import os, sys
from weftgrad import Tensor, TinyJit, Variable
import neighbour
w = Tensor.ones(64, 64).contiguous().realize()
@TinyJit
def step(x):
    return (x @ w).relu()
for i in range(int(sys.argv[1])):
    step(w + i).realize()
for n in (3, 5):
    w[: Variable("n", 1, 64).bind(n)].sum().item()
w.shard(("CPU:1", "CPU:2"), 0).sqrt().sum(0).realize()
os.chdir("/")
"""


def profile(folder, text, *arguments):
    (folder / "script.py").write_text(text)
    (folder / "neighbour.py").touch()
    command = [sys.executable, "-m", "weftgrad", "profile", "-o", "t.json", "--top", "99"]
    return subprocess.run(
        [*command, "script.py", *arguments],
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
    )


def test_each_iteration_of_a_loop_counts(tmp_path):
    script = """\
from weftgrad import Tensor, scan
w = Tensor.ones(16, 16).contiguous().realize()
scan(lambda h, _: (h @ w, h), w, length=7)[1].realize()"""
    done = profile(tmp_path, script)
    row = next(line for line in done.stdout.splitlines() if " contract_16_16_16 " in line)
    assert row.split()[2] == "7" and "script.py:3 " in row


def test_the_table_and_the_trace(tmp_path):
    done = profile(tmp_path, SCRIPT, "9")
    assert done.returncode == 0, done.stderr
    row = next(line for line in done.stdout.splitlines() if " contract_64_64_64 " in line)
    total_ms, _, runs, _, gflops = row.split()[:5]
    assert row.endswith("script.py:7  return (x @ w).relu()")
    assert re.search(r"script.py:12  w.shard", done.stdout)
    assert re.search(r" 2 .*script.py:11 ", done.stdout)
    assert re.search(r" 1 x  script.py:9  step: it is the first call", done.stdout)
    assert re.search(r"copy_\d+ +script.py:12 ", done.stdout)
    table = done.stdout.partition(" line\n")[2].partition("\n\n")[0]
    assert all(float(row.split()[5]) > 0 for row in table.splitlines())  # However slow it is.
    for stage in (
        "canonicalize",
        "shard",
        "fuse_kernels",
        "templates",
        "render",
        "device's compiler",
    ):
        assert re.search(rf"\d ms  (the )?{stage}", done.stdout)

    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert sorted(names.values()) == ["CPU", "CPU:1", "CPU:2", "JIT", "compiler"]
    products = [e for e in events if e["name"] == "contract_64_64_64"]
    assert len(products) == 9 and {names[e["pid"]] for e in products} == {"CPU"}
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(products))
    assert runs == "9"
    assert sum(e["dur"] for e in products) / 1e3 == pytest.approx(float(total_ms), abs=0.02)
    assert float(gflops) > 0
    assert max(e["args"]["bytes"] for e in events if e["ph"] == "C") >= 2 * 4 * 64 * 64
    copies = [e for e in events if e.get("cat") == "copy"]
    assert ("CPU", "CPU:2") in {(e["args"]["from"], names[e["pid"]]) for e in copies}

    # Perfetto drops a slice that overlaps another of its thread without lying inside it.
    slices = sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"]))
    open_until = defaultdict(list)
    for event in slices:
        start, end = round(1e3 * event["ts"]), round(1e3 * (event["ts"] + event["dur"]))
        ends = open_until[event["tid"]] = [x for x in open_until[event["tid"]] if x > start]
        assert 0 <= start <= end <= min(ends, default=end)
        ends.append(end)


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [("1 / 0", 1, 'script.py", line 3'), ("exit(3)", 3, ""), ("raise KeyboardInterrupt", 130, "")],
)
def test_a_script_that_fails_still_gets_its_report(tmp_path, ending, status, words):
    done = profile(tmp_path, f"from weftgrad import Tensor\nTensor([1, 2]).sum().item()\n{ending}")
    assert (done.returncode, "runpy" in done.stderr) == (status, False)
    assert words in done.stderr and "script.py:2" in done.stdout
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_threads_are_waited_for_but_an_idle_pool_is_not(tmp_path):
    script = """\
import concurrent.futures, pickle, threading
from weftgrad import Tensor
(pool := concurrent.futures.ThreadPoolExecutor()).submit(int)
def late():
    threading.main_thread().join()
    Tensor([1, 2]).sum().item() if pickle.dumps(late) else None
threading.Thread(target=late).start()
"""
    done = profile(tmp_path, script)
    assert done.returncode == 0 and "script.py:6" in done.stdout, done.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "with open('log', 'w') as sys.stdout: pass",
        "sys.stdout.close(); sys.stderr.close()",
        pytest.param("os.wait() if os.fork() else sys.exit()", marks=needs_fork),
    ],
)
def test_there_is_one_report_whatever_becomes_of_the_process(tmp_path, ending):
    start = "import os, sys\nfrom weftgrad import Tensor\n"
    done = profile(tmp_path, f"{start}print(Tensor([1, 2]).sum().item(), flush=True)\n{ending}")
    assert (done.returncode, done.stdout[:2]) == (0, "3\n"), done.stderr
    assert done.stdout.count("wrote ") == 1 and "script.py:3" in done.stdout
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


@pytest.mark.parametrize("command", ["viz", "profile"])
def test_what_cannot_work_is_refused_before_the_script_runs(command, tmp_path, capsys):
    (script := tmp_path / "script.py").write_text("raise SystemExit(7)")
    for output, given, words in (
        (tmp_path / "no" / "out", script, "cannot write"),
        (script, script, "the script itself"),
        (tmp_path / "out", tmp_path / "missing.py", "no such file"),
    ):
        assert main([command, "-o", str(output), str(given)]) == 1
        assert words in capsys.readouterr().err
    assert not watching.watcher.is_on and record.serial_for_record is record.next_serial
