"""Decoding on the CPU, against transformers.

python benchmarks/language.py [--model NAME] [--turns 5]

Each turn runs each contestant as a new process with a warm cache. A ratio is the median over turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import huggingface_hub

PROMPT, TOKENS = "Once upon a time, in a small village by the sea, there lived an old", 128
OURS = f"""
import time
start = time.perf_counter()
import json, pathlib, sys
from weftgrad import llm
times = [time.perf_counter() for _ in llm.load(sys.argv[1]).tokens({PROMPT!r}, max_tokens={TOKENS})]
peak = int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
rate = (len(times) - 1) / (times[-1] - times[0])
print(json.dumps(dict(rate=rate, first=times[0] - start, MB=peak)))"""
TRANSFORMERS = f"""
import json, sys, time
sys.modules["torchvision"] = None  # transformers would import it, which fails beside a CPU's torch.
import transformers
class Clock(list):
    def put(self, _): self.append(time.perf_counter())
    def end(self): pass
given = transformers.AutoTokenizer.from_pretrained(sys.argv[1])({PROMPT!r}, return_tensors="pt")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])
model.generate(**given, max_new_tokens={TOKENS}, do_sample=False, streamer=(times := Clock()))
print(json.dumps({{"rate": (len(times) - 2) / (times[-1] - times[1])}}))"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    found = json.loads(done.stdout)
    return found if isinstance(found, dict) else {"rate": found[0]["avg_ts"]}


def compare(title, weights, ours, peers, turns):
    run(sys.executable, "-c", OURS, ours)
    size = weights.stat().st_size >> 20
    commands = {"weftgrad": (sys.executable, "-c", OURS, ours), **peers}
    results = [{name: run(*command) for name, command in commands.items()} for _ in range(turns)]
    own = {
        key: statistics.median(r["weftgrad"][key] for r in results)
        for key in results[0]["weftgrad"]
    }
    print(f"{title}: {own['rate']:.1f} tokens/s; the first after {own['first']:.2f} s")
    print(f"  {own['MB']:.0f} MB for weights of {size}")
    for name in peers:
        ratio = statistics.median(r["weftgrad"]["rate"] / r[name]["rate"] for r in results)
        rate = statistics.median(r[name]["rate"] for r in results)
        print(f"  {ratio:.2f} times {name}'s {rate:.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    os.environ["DEV"] = "CPU"
    weights = Path(huggingface_hub.hf_hub_download(options.model, "model.safetensors"))
    peers = {
        f"transformers in {dtype}": (sys.executable, "-c", TRANSFORMERS, options.model, dtype)
        for dtype in ("float32", "bfloat16")
    }
    compare(options.model, weights, options.model, peers, options.turns)


if __name__ == "__main__":
    main()
