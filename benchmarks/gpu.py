"""Times workloads in weftgrad and in eager PyTorch on one device, and compares their results.

python benchmarks/gpu.py [--device CUDA] [--tiny] [--json] [workload ...]

Both get the same inputs. Results are compared with torch's in float32, and on a GPU the timed
runs are in bfloat16. The exit status is 1 if a result is wrong.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F  # noqa: N812

from weftgrad import Context, Device, Tensor, TinyJit


@dataclass
class Workload:
    ours: Callable
    theirs: Callable
    shapes: Callable  # Of the inputs, given the sizes.
    sizes: tuple
    tiny_sizes: tuple
    weights: int = 0  # The last inputs, which are scaled to keep the values near 1.
    gradients: bool = False  # Of the result's sum of squares, by the weights, or else by all.
    is_narrow: bool = True


def product(x, y):
    return x @ y


def product_shapes(m, k, n):
    return [(m, k), (k, n)]


def mlp(gelu):
    return lambda x, up, down: x + gelu(x @ up.T) @ down.T


def mlp_shapes(rows, width):
    return [(rows, width), (4 * width, width), (width, 4 * width)]


def convolutions(conv2d, pool):
    return lambda x, a, b: conv2d(pool(conv2d(x, a, padding=1).relu(), 2), b, padding=1)


def convolution_shapes(batch, channels, side):
    return [(batch, channels, side, side), (channels, channels, 3, 3), (channels, channels, 3, 3)]


def small_steps(x, w):
    for _ in range(50):
        x = (x @ w).relu() * 0.1 + x * 0.9
    return x


def torch_gelu(x):
    return F.gelu(x, approximate="tanh")


MLP = mlp(Tensor.gelu), mlp(torch_gelu), mlp_shapes
CONVOLUTIONS = (
    convolutions(Tensor.conv2d, Tensor.max_pool2d),
    convolutions(F.conv2d, F.max_pool2d),
    convolution_shapes,
)
ATTENTION = (
    lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    lambda *shape: [shape] * 3,
)
WORKLOADS = {
    "matmul": Workload(product, product, product_shapes, (4096, 4096, 4096), (32, 32, 32)),
    "matmul_ragged": Workload(product, product, product_shapes, (4000, 3000, 5000), (19, 23, 29)),
    "mlp": Workload(*MLP, (8192, 768), (16, 16), weights=2),
    "mlp_decode": Workload(*MLP, (1, 4096), (1, 16), weights=2),
    "mlp_gradients": Workload(*MLP, (8192, 768), (16, 16), weights=2, gradients=True),
    "pointwise": Workload(
        lambda x, y, z: x.gelu() * y + z.relu() * 0.5,
        lambda x, y, z: torch_gelu(x) * y + z.relu() * 0.5,
        lambda n: [(n,)] * 3,
        (1 << 26,),
        (1000,),
    ),
    "norm_softmax": Workload(
        lambda x, y: (x + y).layernorm().softmax(-1),
        lambda x, y: F.layer_norm(x + y, x.shape[-1:]).softmax(-1),
        lambda *shape: [shape] * 2,
        (16384, 4096),
        (8, 100),
    ),
    "attention": Workload(*ATTENTION, (4, 16, 4096, 64), (1, 2, 20, 8)),
    "attention_gradients": Workload(*ATTENTION, (4, 16, 2048, 128), (1, 2, 20, 8), gradients=True),
    "convolution": Workload(*CONVOLUTIONS, (64, 64, 56), (2, 4, 8), weights=2),
    "convolution_gradients": Workload(
        *CONVOLUTIONS, (64, 64, 56), (2, 4, 8), weights=2, gradients=True
    ),
    "sort_scan": Workload(
        lambda x: x.sort(0)[0] + (x * x).cumsum(0) / len(x),
        lambda x: x.sort(0)[0] + (x * x).cumsum(0) / len(x),
        lambda n: [(n,)],
        (1 << 22,),
        (300,),
        is_narrow=False,
    ),
    "small_steps": Workload(
        small_steps, small_steps, lambda: [(8, 32), (32, 32)], (), (), weights=1, is_narrow=False
    ),
}


def our_function(workload):
    def run(*inputs):
        result = workload.ours(*inputs)
        if not workload.gradients:
            return [result]
        return list(result.float().square().sum().gradient(*inputs[-workload.weights :]))

    return TinyJit(run)


def their_function(workload):
    def run(*inputs):
        if not workload.gradients:
            return [workload.theirs(*inputs)]
        weights = [w.detach().requires_grad_() for w in inputs[-workload.weights :]]
        result = workload.theirs(*inputs[: -workload.weights], *weights)
        return torch.autograd.grad(result.float().square().sum(), weights)

    return run


def draw(workload, sizes, device, dtype):
    shapes = workload.shapes(*sizes)
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    for weight in inputs[len(inputs) - workload.weights :]:
        weight *= weight[0].numel() ** -0.5
    return [x.to(dtype) for x in inputs]


def milliseconds(run, wait, seconds):
    """The median of batches of calls, each batch long enough for the wait not to count."""

    def batch(calls):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    batch(4)  # A plan that is reused becomes a graph.
    calls = max(1, int(seconds / 5 / batch(1)))
    return 1000 * statistics.median(batch(calls) for _ in range(5))


def error_of(got, want):
    """The norm of the difference, relative to the result's. NaN counts as infinite."""
    assert got.shape == want.shape, f"the result has shape {got.shape}, not {want.shape}"
    error = (got.to(want.device).double() - want.double()).norm() / want.double().norm()
    return error.nan_to_num(nan=torch.inf).item()


def measure(name, device, tiny):
    workload, is_gpu = WORKLOADS[name], device.startswith("CUDA")
    # Without a GPU of its own, torch still gives the right results.
    place = device.lower() if is_gpu and torch.cuda.is_available() else "cpu"
    dtype = "bfloat16" if is_gpu and workload.is_narrow else "float32"
    sizes = workload.tiny_sizes if tiny else workload.sizes
    theirs, ours = their_function(workload), our_function(workload)

    def inputs():
        drawn = draw(workload, sizes, place, getattr(torch, dtype))
        return drawn, [Tensor(x.float().cpu().numpy()).cast(dtype).realize() for x in drawn]

    def wait():
        Device[device].synchronize()
        if place != "cpu":
            torch.cuda.synchronize(place)

    their_inputs, our_inputs = inputs()
    start = time.perf_counter()
    Tensor.realize(*ours(*our_inputs))
    wait()
    first_call, seconds = time.perf_counter() - start, 0.01 if tiny else 0.3
    our_time = milliseconds(lambda: ours(*our_inputs), wait, seconds)
    their_time = milliseconds(lambda: theirs(*their_inputs), wait, seconds)

    their_inputs, our_inputs = inputs()  # New ones, which the replay must be pointed at.
    exact = theirs(*(x.float() for x in their_inputs))
    results = [torch.from_numpy(result.numpy()) for result in ours(*our_inputs)]
    error = max(map(error_of, results, exact))
    # A narrow type can change which element a maximum picks, so torch's own error is a guide.
    their_error = max(map(error_of, theirs(*their_inputs), exact))
    tolerance = max(1e-4 if dtype == "float32" else 2e-2, 3 * their_error)
    return {
        "name": name,
        "right": error <= tolerance < 0.5,
        "error": error,
        "ms": our_time,
        "torch_ms": their_time,
        "torch_device": place,
        "first_call_s": first_call,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="CUDA")
    parser.add_argument("--tiny", action="store_true", help="sizes that only check the results")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each")
    options = parser.parse_args()
    for name in set(options.names) - WORKLOADS.keys():
        parser.error(f"there is no workload {name!r}")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # Float32 is the reference.
    device, all_right = Device.canonicalize(options.device), True
    for name in options.names or WORKLOADS:
        start = time.perf_counter()
        with Context(DEV=device):
            row = measure(name, device, options.tiny)
        row["seconds"] = time.perf_counter() - start
        all_right &= row["right"]
        line = "{name:24}{ms:9.3f} ms, torch {torch_ms:9.3f} ms, error {error:.1e}".format(**row)
        print(json.dumps(row) if options.json else line + " WRONG" * (not row["right"]), flush=True)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
