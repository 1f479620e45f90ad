"""`weftgrad serve` under load, against llama.cpp's server.

python benchmarks/serving.py [MODEL ...] [--llama-server PROGRAM] [--turns 3] [--soak 2000]

One server runs at a time, and shares the machine with this client. llama.cpp runs GGUF files only.
`--soak` instead sends so many mixed requests from 16 clients, of which a fifth are cut off or
malformed, and then sends each good one alone.
"""

import argparse
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

SMOL, CLIENTS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 128
CHAT = "/v1/chat/completions"
STORY = "the old man and a small boat on the sea in winter with his dog near home at night"
WORDS = STORY.split()
NO_END = {"logit_bias": {"0": -100, "2": -100}}  # SmolLM2's stop tokens.
MALFORMED = [b'{"messages": [', b"[" * 5000, b'{"messages": [], "mirostat": 2}', b"\xff\xfe"]


def send(port, body, path=CHAT):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("POST" if body else "GET", path, data, {"Content-Type": "application/json"})
    return closing(connection)


def ask(port, body, path=CHAT):
    with send(port, body, path) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def streamed(port, messages, tokens):
    """Gives the seconds to the first text, the text, and the usage."""
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True, **NO_END}
    start, first, text = time.perf_counter(), None, ""
    with send(port, body | {"stream_options": {"include_usage": True}}) as connection:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                text += "".join(x["delta"].get("content") or "" for x in chunk["choices"])
                first = first or (text and time.perf_counter() - start)
    return first, text, chunk["usage"]


def user(rng, words, question="Tell a long story about it."):
    return {"role": "user", "content": f"{' '.join(rng.choices(WORDS, k=words))}. {question}"}


@contextmanager
def running(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    if ask(port, None, "/health")[0] == 200:
                        break
                time.sleep(0.1)
            else:
                sys.exit(f"{command} did not start")
            yield port, process.pid
        finally:
            process.terminate()


def rate(port, clients, rng):
    """Tokens a second in all, with the time that the prompts take."""
    conversations = [[user(rng, 10)] for _ in range(clients)]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        replies = list(threads.map(lambda x: streamed(port, x, TOKENS), conversations))
    return sum(usage["completion_tokens"] for *_, usage in replies) / (time.perf_counter() - start)


def second_turn(port, rng):
    """Another conversation comes between the two turns."""
    turns = [user(rng, 1930)]
    _, text, _ = streamed(port, turns, 32)
    streamed(port, [user(rng, 200)], 8)
    turns += [{"role": "assistant", "content": text}, user(rng, 5, "And then?")]
    seconds, _, usage = streamed(port, turns, 8)
    assert usage["prompt_tokens"] >= 2000
    return seconds


def compare(commands, turns):
    found = {name: [] for name in commands}
    for turn in range(turns):
        for name, command in commands.items():
            rng = random.Random(turn)
            with running(*command) as (port, _):
                streamed(port, [user(rng, 10)], 8)
                found[name].append(
                    (rate(port, 1, rng), rate(port, CLIENTS, rng), second_turn(port, rng))
                )
    for name, rows in found.items():
        one, many, seconds = map(statistics.median, zip(*rows, strict=True))
        gain = statistics.median(row[1] / row[0] for row in rows)
        ours = statistics.median(x[1] / y[1] for x, y in zip(found["weftgrad"], rows, strict=True))
        print(f"  {name}: {one:.0f} tokens/s for 1, {many:.0f} for {CLIENTS} ({gain:.2f} times);")
        against = f"; weftgrad has {ours:.2f} times its rate for {CLIENTS}" * (name != "weftgrad")
        print(f"    a second turn starts in {seconds:.3f} s{against}", flush=True)


def mixed_request(number):
    rng = random.Random(number)
    system = [{"role": "system", "content": " ".join(WORDS * 3)}] * rng.randrange(2)
    messages = [
        *system,
        user(rng, rng.choice([1, 3, 5, 10, 10, 20, 20, 30, 40, 300 * rng.randrange(2)])),
    ]
    body = {"messages": messages, "max_tokens": rng.randint(1, 16), "logprobs": True}
    return body | rng.choice(
        [
            {},
            {"seed": number, "temperature": 1.2, "top_p": 0.9},
            {"seed": number, "min_p": 0.05, "frequency_penalty": 1, "stop": " the"},
            {"seed": number, "response_format": {"type": "json_object"}},
        ]
    )


def soak(command, count):
    def client(number):
        body = mixed_request(number)
        if number % 10 == 3:
            assert ask(port, MALFORMED[number // 10 % len(MALFORMED)])[0] == 400
        elif number % 10 == 7:
            with send(port, body | {"max_tokens": 500, "stream": number % 20 == 7}):
                time.sleep(random.Random(number).random())
        else:
            status, answer = ask(port, body)
            assert status == 200, answer
            return answer["choices"]

    def megabytes():
        return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) >> 10

    with running(*command) as (port, pid), ThreadPoolExecutor(16) as threads:
        replies, memory = [], []
        for number, reply in enumerate(threads.map(client, range(count)), 1):
            replies.append(reply)
            memory += [megabytes()] * (number % (count // 10) == 0)
        print(f"  MB after each tenth: {memory}; then {ask(port, None, '/health')[1]}", flush=True)
    good = {number: reply for number, reply in enumerate(replies) if reply}
    with running(*command) as (port, pid):  # A new one, whose cache has nothing from the load.
        same = sum(client(number) == good[number] for number in reversed(good))
    print(f"  {same} of {len(good)} good replies equal those given alone, with their logprobs")
    return same == len(good)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=[SMOL], metavar="MODEL")
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--soak", type=int, metavar="REQUESTS")
    options = parser.parse_args()
    os.environ["DEV"] = "CPU"
    for model in options.models:
        print(model, flush=True)
        commands = {"weftgrad": (sys.executable, "-m", "weftgrad", "serve", model)}
        if options.llama_server and model.endswith(".gguf"):
            sizes = "--parallel", CLIENTS, "--ctx-size", 4096 * CLIENTS
            commands["llama.cpp"] = options.llama_server, "--model", model, *sizes
        if not options.soak:
            compare(commands, options.turns)
        elif not soak(commands["weftgrad"], options.soak):
            sys.exit(1)


if __name__ == "__main__":
    main()
