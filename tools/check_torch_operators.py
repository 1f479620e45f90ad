"""Runs torch's own database of operators through the torch.compile back end, with gradients.

An operator is right if every sample gives eager's values, dtypes, gradients and mutated inputs. Of
random or uninitialised results, only the types are compared. Where float32 differs, float64 is the
judge. An operator that is not right under `aot_eager` either is torch's fault, and does not count.

    python tools/check_torch_operators.py [OPTION ...] [NAME ...]
"""

import argparse
import logging
import multiprocessing
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch._dynamo.utils import counters
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from weftgrad.errors import FallbackWarning
from weftgrad.frontends.torch import backend

OPERATORS = {op.full_name: op for op in database.op_db}
# It seeds the generator around a random operator, which would break the graph.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float64: 1e-9}
AT_ONCE = 12  # Samples in one graph, which saves most of the time.


class Verdict(NamedTuple):
    name: str
    outcome: str  # native, fallback, broken (by Dynamo), wrong, error, or torch's
    detail: str = ""


class _Chance(TorchDispatchMode):
    was_drawn = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_idle = "attention" in str(op)  # It has the tag even without dropout.
        self.was_drawn |= torch.Tag.nondeterministic_seeded in op.tags and not is_idle
        return op(*args, **(kwargs or {}))


def _copy(x, wide):
    """With the same strides and offset."""
    if x.layout != torch.strided:
        return x.detach().clone().requires_grad_(x.requires_grad)
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone())
    if wide and (x.is_floating_point() or x.is_complex()):
        whole = whole.to(torch.promote_types(x.dtype, torch.float64))
    copy = whole.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
    return (copy.conj() if x.is_conj() else copy).requires_grad_(x.requires_grad)


def _results(op, samples, compile_with=None, wide=False):
    """For each sample: its results, its inputs afterwards, and their gradients."""
    calls = [((s.input, *s.args), s.kwargs) for s in samples]
    calls = pytree.tree_map_only(torch.Tensor, lambda x: _copy(x, wide), calls)
    target = op.op

    def function(calls):
        return [target(*args, **kwargs) for args, kwargs in calls]

    torch._dynamo.reset()
    outputs = (compile_with(function) if compile_with else function)(calls)
    outputs = [pytree.tree_leaves(y) for y in outputs]
    inputs = [[x for x in pytree.tree_leaves(c) if isinstance(x, torch.Tensor)] for c in calls]
    loss = [
        _weighted(y)
        for sample, own in zip(samples, outputs, strict=True)
        for y in pytree.tree_leaves(_differentiable(sample, own))
        if isinstance(y, torch.Tensor) and y.requires_grad
    ]
    if loss:
        sum(loss).backward()
    return [[*y, *x, *(each.grad for each in x)] for y, x in zip(outputs, inputs, strict=True)]


def _differentiable(sample, outputs):
    return sample.output_process_fn_grad(outputs[0] if len(outputs) == 1 else outputs)


def _weighted(y):
    y = y.to_dense()
    y = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
    return (y * (torch.arange(y.numel()) % 7 - 2.5).reshape(y.shape).to(y.dtype)).sum()


def _difference(got, want, exact, is_random):
    """None if there is none that matters. `exact` gives the value in float64."""
    if want is None and isinstance(got, torch.Tensor) and not got.any():
        return None  # A graph gives zeros for an input that only other outputs depend on.
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return None if type(got) is type(want) and repr(got) == repr(want) else f"{got} != {want}"
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype} {tuple(got.shape)} is not {want.dtype} {tuple(want.shape)}"
    if is_random:
        return None
    got, want = (x.detach().to_dense() for x in (got, want))
    if not (want.is_floating_point() or want.is_complex()):
        return None if torch.equal(got, want) else f"{got} != {want}"
    got, want = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (got, want))
    tolerance = TOLERANCES.get(exact.dtype, 2e-5)
    is_close = torch.isclose(got, want, 2 * tolerance, tolerance, equal_nan=True)
    if not is_close.all() and (truth := exact()) is not None:
        scale = truth.abs().nan_to_num(0, 0).max()
        allowed = 4 * (want - truth).abs().nan_to_num(0, 0).max() + tolerance * scale / 10
        is_close |= (got - truth).abs() <= allowed
    return None if is_close.all() else f"{got[~is_close][:4]} != {want[~is_close][:4]}"


def _fault(op, samples, compile_with, dtype):
    """The first thing that goes wrong, as an outcome and its detail."""
    with _Chance() as chance:
        wanted = _results(op, samples)
    try:
        found = _results(op, samples, compile_with)
    except Exception as error:
        return "error", f"{type(error).__name__}: {error}"[:400]
    is_random = chance.was_drawn or "empty" in op.name or op.name.startswith("resize")
    for sample, got, want in zip(samples, found, wanted, strict=True):
        for i, pair in enumerate(zip(got, want, strict=True)):

            def exact(sample=sample, i=i):
                try:
                    return _results(op, [sample], wide=True)[0][i].detach().to_dense()
                except (RuntimeError, TypeError):
                    return None

            exact.dtype = dtype
            if difference := _difference(*pair, exact, is_random):
                return "wrong", f"value {i} of {sample.summary()}: {difference}"[:600]
    return None


def _is_extreme(sample):
    x = sample.input
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.isfinite().all()


def _samples(op, dtype, most, harder):
    """Evenly spread, and without those that eager torch refuses."""
    torch.manual_seed(0)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    source = op.reference_inputs if harder else op.sample_inputs
    try:
        samples = list(source("cpu", dtype, requires_grad=has_gradient))
    except (ValueError, RuntimeError):  # Some of the harder ones mix in integers.
        samples = list(source("cpu", dtype))
    if most and len(samples) > most:
        chosen = [samples[i * (len(samples) - 1) // max(most - 1, 1)] for i in range(most)]
        samples = chosen + [x for x in samples if harder and _is_extreme(x)][:most]
    for sample in samples:
        try:
            _results(op, [sample := sample.noncontiguous() if harder else sample])
        except Exception:
            continue
        yield sample


def check(name, most=0, dtype=torch.float32, dynamic=False, harder=False):
    op, (faults, of_torch) = OPERATORS[name], ([], [])
    backend._reported.clear()
    counters.clear()

    def under(name):
        return lambda function: torch.compile(function, backend=name, dynamic=dynamic)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samples = list(_samples(op, dtype, most, harder))
        for start in range(0, len(samples), AT_ONCE):
            if not _fault(op, batch := samples[start : start + AT_ONCE], under("weftgrad"), dtype):
                continue
            for sample in batch:
                if fault := _fault(op, [sample], under("weftgrad"), dtype):
                    is_ours = not _fault(op, [sample], under("aot_eager"), dtype)
                    (faults if is_ours else of_torch).append(fault)
    if faults:
        return Verdict(name, *max(faults))
    if of_torch or not samples:
        return Verdict(name, "torch's", " ".join(of_torch[0]) if of_torch else "no samples")
    if lacking := [
        str(x.message).partition(": ")[2] for x in caught if x.category is FallbackWarning
    ]:
        return Verdict(name, "fallback", ", ".join(lacking))
    return Verdict(name, "broken" if counters["graph_break"] else "native")


def _check_alone(job):
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    return check(*job)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")
    parser.add_argument("--samples", type=int, default=0, help="for each operator; by default, all")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--dynamic", action="store_true", help="with symbolic sizes")
    parser.add_argument("--harder", action="store_true", help="extreme values, and odd strides")
    parser.add_argument("--processes", type=int)
    args = parser.parse_args()
    names = [
        n for n in args.names or OPERATORS if args.dtype in OPERATORS[n].supported_dtypes("cpu")
    ]
    jobs, totals = (
        [(name, args.samples, args.dtype, args.dynamic, args.harder) for name in names],
        Counter(),
    )
    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        for verdict in pool.imap_unordered(_check_alone, jobs):
            totals[verdict.outcome] += 1
            print(verdict.outcome, verdict.name, " ".join(verdict.detail.split()), flush=True)
    runs = totals.total() - totals["torch's"]
    right = runs - totals["wrong"] - totals["error"]
    print(dict(totals), f"\nOf the {runs} that aot_eager runs right, {right / runs:.1%} are right,")
    print(f"and {totals['native'] / runs:.1%} need neither a fallback nor a graph break.")
    return int(right < runs)


if __name__ == "__main__":
    sys.exit(main())
