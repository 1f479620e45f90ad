"""How long the viewer takes to open a large plan, and how much of a step the profile accounts for.

It needs chromium and chromium-driver. Run it on an idle machine.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests/helpers"))

from browser import chromium, open_page  # noqa: E402

# One plan of about 2,000 steps, with a few hundred different kernels.
MANY_KERNELS = """
from weftgrad import Tensor
x = Tensor.ones(4, 8).contiguous().realize()
for i in range(1000):
    x = (x @ Tensor.ones(x.shape[1], 8 + i % 200).contiguous()).softmax(1)
x.realize()
"""
# The demo, with a clock around the replays of its step.
TIMED_DEMO = f"""
import runpy, time, weftgrad
class Timed(weftgrad.TinyJit):
    calls, seconds = 0, 0.0
    def __call__(self):
        start, result = time.perf_counter(), super().__call__()
        Timed.calls += 1
        Timed.seconds += (time.perf_counter() - start) * (10 < Timed.calls < 600)
        return result
weftgrad.TinyJit = Timed
runpy.run_path({str(ROOT / "examples/train_digits.py")!r}, run_name="__main__")
open("seconds", "w").write(str(Timed.seconds))
"""


def weftgrad(folder, text, *command):
    (folder / "script.py").write_text(text)
    command = [sys.executable, "-m", "weftgrad", *command, "script.py"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


with tempfile.TemporaryDirectory() as name:
    weftgrad(folder := Path(name), TIMED_DEMO, "profile", "-o", "t.json")
    events = [
        e
        for e in json.loads((folder / "t.json").read_text())["traceEvents"]
        if e.get("cat") == "kernel"
    ]
    counts = Counter(e["name"] for e in events)
    once_a_step = next(name for name, count in counts.items() if count == 600)
    starts = [e["ts"] for e in events if e["name"] == once_a_step]
    period = [e["dur"] for e in events if starts[10] <= e["ts"] < starts[-1]]
    kernels, replays = sum(period) / 1e6, float((folder / "seconds").read_text())
    print(f"589 replayed steps: {kernels:.2f} s in kernels, {replays:.2f} s on the clock")

    weftgrad(folder, MANY_KERNELS, "viz", "-o", "page.html")
    with chromium() as browser:
        milliseconds = open_page(browser, folder / "page.html")
        counts = browser.execute_script("return [data.sites.length, data.programs.length]")
        start = time.perf_counter()
        browser.find_element("name", "Graph").click()
        browser.find_element("css selector", ".node").is_displayed()
        graph = time.perf_counter() - start
    size = (folder / "page.html").stat().st_size / 1e6
    print(
        "{} kernels, {} of them different:".format(*counts),
        f"{size:.1f} MB, open in {milliseconds} ms, and its graph in {1e3 * graph:.0f} ms more",
    )
