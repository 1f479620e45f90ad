"""Times the scheduler, and sizes a large training step on devices that compute nothing.

    python benchmarks/queues.py [scheduling] [seven_billion] [flat_memory]

With no names it runs all, each in a process of its own, with an empty compile cache.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from weftgrad import Context, GlobalCounters, Tensor, TinyJit, dtypes, nn
from weftgrad.ir.plan import Access, Copy, Execute
from weftgrad.runtime.scheduler import schedule


def scheduling():
    """On eight devices, steps touch random slices of an arena. One in five is a copy."""
    rng, devices = random.Random(0), [f"CPU:{i}" for i in range(8)]

    def access(region, written):
        return Access(region, 64 * rng.randrange(4096), 64 * rng.randint(1, 64), written)

    for count in (1_000, 2_000, 5_000, 10_000, 100_000):
        steps = []
        for _ in range(count):
            i = rng.randrange(8)
            if rng.random() < 0.2:
                steps.append(Copy(devices[i], (access(rng.randrange(8), False), access(i, True))))
            else:
                accesses = access(i, False), access(i, False), access(i, True)
                steps.append(Execute(devices[i], accesses, 0))
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            (batch,) = schedule(steps, devices, dict.fromkeys(devices, "CPU"))
            seconds.append(time.perf_counter() - start)
        each = f"{min(seconds) / count * 1e6:5.1f} us each, {len(batch.commands):7} commands"
        print(f"scheduling {count:7} steps {min(seconds) * 1e3:8.1f} ms, {each}")


WIDTH, HIDDEN, HEADS, LAYERS, VOCABULARY, BATCH, LENGTH = 4096, 11008, 32, 32, 32000, 8, 2048


class Block:
    """Llama 2's."""

    def __init__(self):
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def __call__(self, x, cos, sin):
        def rotated(y):
            a, b = y.chunk(2, -1)
            return (a * cos - b * sin).cat(a * sin + b * cos, dim=-1)

        normed, heads = self.first_norm(x), (BATCH, LENGTH, HEADS, -1)
        q, k, v = (f(normed).reshape(heads).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = rotated(q).scaled_dot_product_attention(rotated(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        normed = self.second_norm(x)
        return x + self.down(self.gate(normed).silu() * self.up(normed))


def tensor_parallel(name):
    return None if "norm" in name else 1 if name.endswith(("out.weight", "down.weight")) else 0


# The axis of each weight, by its name, and that of the batch.
WAYS = {
    "data": (lambda name: None, 0),
    "tensor": (tensor_parallel, None),
    "fully_sharded": (lambda name: 0, 0),
}


@Context(DEV="NULL", DEFAULT_FLOAT="bfloat16", TRAINING=1)
def seven_billion(way):
    start, devices = time.perf_counter(), [f"NULL:{i}" for i in range(8)]
    model = {"embed": nn.Embedding(VOCABULARY, WIDTH), "blocks": [Block() for _ in range(LAYERS)]}
    model |= {"norm": nn.RMSNorm(WIDTH), "head": nn.Linear(WIDTH, VOCABULARY, bias=False)}
    weights = nn.state.get_state_dict(model)
    for name, weight in weights.items():
        weight.shard_(devices, WAYS[way][0](name))
    optimizer = nn.optim.AdamW(weights.values())
    tokens = Tensor.zeros(BATCH, LENGTH + 1, dtype=dtypes.int32).shard(devices, WAYS[way][1])
    angles = Tensor.arange(LENGTH)[:, None] * 1e4 ** -Tensor.linspace(0, 1, WIDTH // HEADS // 2)
    cos, sin = angles.cos().to(devices), angles.sin().to(devices)
    Tensor.realize(tokens, cos, sin)

    GlobalCounters.reset()
    x = model["embed"](tokens[:, :-1])
    for block in model["blocks"]:
        x = block(x, cos, sin)
    model["head"](model["norm"](x)).sparse_categorical_crossentropy(tokens[:, 1:]).backward()
    del x
    optimizer.step()
    count = sum(weight.numel() for weight in weights.values())
    peak = max(GlobalCounters.mem_peak_per_device.values()) / 2**30
    print(
        f"{count / 1e9:.2f}B parameters, {way:13} {GlobalCounters.kernel_count:6} kernels and "
        f"copies, {GlobalCounters.global_ops / 1e12:4.0f} TFLOP, {peak:5.1f} GiB a device, "
        f"sized in {time.perf_counter() - start:4.1f} s"
    )


def flat_memory(way):
    """The process's resident memory, along 10,000 training steps on two devices."""
    devices, layers = ("CPU", "CPU:1"), [nn.Linear(64, 256), Tensor.relu, nn.Linear(256, 10)]
    optimizer = nn.optim.Adam([w.shard_(devices) for w in nn.state.get_parameters(layers)])

    @Context(TRAINING=1)
    def step(x):
        optimizer.zero_grad()
        loss = x.shard(devices, 0).sequential(layers).dropout(0.1).square().mean().backward()
        optimizer.step()
        return loss

    step, resident = TinyJit(step) if way == "jit" else step, []
    for number in range(1, 10_001):
        step(Tensor.randn(32, 64)).item()
        if number in (100, 1_000, 5_000, 10_000):
            kib = Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]
            resident.append(f"{int(kib) / 1024:.1f} MB at {number}")
    print(f"{way:5} training: {', '.join(resident)}")


CASES = {
    "scheduling": [()],
    "seven_billion": [(w,) for w in WAYS],
    "flat_memory": [("jit",), ("eager",)],
}


def main():
    if sys.argv[1:2] == ["--here"]:
        globals()[sys.argv[2]](*sys.argv[3:])
        return
    for name in sys.argv[1:] or CASES:
        for arguments in CASES[name]:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, "--here", name, *arguments]
                subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": cache}, check=True)


if __name__ == "__main__":
    main()
