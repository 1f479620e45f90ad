"""Random programs with nested loops and branches, which run the same way on weftgrad and on torch.

A program is Python source, so a failure prints something that can be pasted. Every value is
[batch, WIDTH], and every sequence [time, batch, WIDTH]. Integers decide all branches, so that
rounding cannot.
"""

import random

import numpy as np
import torch

import weftgrad
from weftgrad import Tensor

MOST_TIME, MOST_BATCH, ROWS = 5, 3, 4

VALUES = (
    "{a}.tanh()",
    "({a} * {b}).sin()",
    "{a} - {b} * 0.5",
    "({a} @ w).tanh()",
    "({a} @ w.T + bias).sigmoid()",
    "({a} @ (w * bias).cos() * 0.1)",
    "{a} * bias.exp().log1p().tanh()",
    "{a} - {b}.mean(1, True)",
    "{a} + {b}.sum(0).cos()",
    "{a}.softmax(1)",
    "{a}.flip((1,))",
    "{a}.cumsum(1).sin()",
    "cat({a}[:, 2:], {b}[:, :2])",
    "written({a}, {b})",
    "{a} * table[{n} % 4]",
    "{a} + {n} * 0.1",
    "{a} * {s}.sum(0).cos()",
    "{a}.detach()",
    "{a} * 0 + bias",
)


class Program:
    def __init__(self, seed):
        self.rng, self.lines, self.count = random.Random(seed), [], 0
        self.width, self.seed = self.rng.choice([3, 4, 17]), seed
        names = {"value": ["h"], "sequence": ["xs"], "number": ["k"]}
        self.line(0, "def program(h, xs, w, bias, table, k, ks):")
        self.block(1, names, 3)
        self.line(1, f"return {names['value'][-1]}, {self.pick(names)}, {names['sequence'][-1]}")
        self.source = "\n".join(self.lines)

    def line(self, depth, text):
        self.lines.append("    " * depth + text)

    def new(self, names, kind):
        self.count += 1
        names[kind].append(f"{kind[0]}{self.count}")
        return names[kind][-1]

    def pick(self, names, kind="value"):
        return self.rng.choice(names[kind][-4:] + names[kind][-1:] + names[kind][:1])

    def block(self, depth, names, count):
        for _ in range(count):
            kinds = [self.scan, self.scan, self.cond, self.repeat, self.wrapped]
            is_nested = self.rng.random() < (0.7, 0.25, 0.15, 0)[depth - 1]
            (self.rng.choice(kinds) if is_nested else self.value)(depth, names)

    def value(self, depth, names):
        picks = self.pick(names), self.pick(names), self.pick(names, "number")
        form = self.rng.choice(VALUES)
        text = form.format(**dict(zip("abn", picks, strict=True)), s=self.pick(names, "sequence"))
        self.line(depth, f"{self.new(names, 'value')} = {text}")

    def function(self, depth, names, kinds, returned):
        """Gives its name. `returned` makes its result from its names and its parameters."""
        own = {kind: list(x) for kind, x in names.items()}
        parameters = [self.new(own, kind) for kind in kinds]
        self.line(depth, f"def {(name := f'f{len(self.lines)}')}({', '.join(parameters)}):")
        self.block(depth + 1, own, self.rng.randint(0, 3))
        self.line(depth + 1, f"return {returned(own, parameters)}")
        return name

    def picks(self, names, count):
        return "".join(f"{self.pick(names)}, " for _ in range(count))

    def results(self, names, count):
        return "".join(f"{self.new(names, 'value')}, " for _ in range(count))

    def scan(self, depth, names):
        count = self.rng.randint(1, 3)

        def returned(own, parameters):
            return f"({self.picks(own, count)}{parameters[count]} + 1), {self.pick(own)}"

        kinds = ["value"] * count + ["number", "value", "number"]
        f = self.function(depth, names, kinds, returned)
        init = f"({self.picks(names, count)}{self.pick(names, 'number')})"
        xs = f"({self.pick(names, 'sequence')}, ks), reverse={self.rng.random() < 0.3}"
        results = f"({self.results(names, count)}{self.new(names, 'number')})"
        call = f"scan(lambda c, x: {f}(*c, *x), {init}, {xs})"
        self.line(depth, f"{results}, {self.new(names, 'sequence')} = {call}")

    def cond(self, depth, names):
        count = self.rng.randint(1, 2)
        f, g = (
            self.function(depth, names, ["value"], lambda own, _: self.picks(own, count))
            for _ in range(2)
        )
        call = f"cond({self.pick(names, 'number')} % 2 == 0, {f}, {g}, {self.pick(names)})"
        self.line(depth, f"{self.results(names, count)}= {call}")

    def repeat(self, depth, names):
        count = self.rng.randint(1, 2)

        def returned(own, parameters):
            return f"{parameters[0]} + 1, {self.picks(own, count)}"

        f = self.function(depth, names, ["number"] + ["value"] * count, returned)
        init = f"({self.pick(names, 'number')} % 4, {self.picks(names, count)})"
        call = f"while_loop(lambda c: c[0] < 3, lambda c: {f}(*c), {init})"
        self.line(depth, f"_, {self.results(names, count)}= (x.detach() for x in {call})")

    def wrapped(self, depth, names):
        f = self.function(depth, names, ["value", "number"], lambda own, _: own["value"][-1])
        a, b, n = self.pick(names), self.pick(names), self.pick(names, "number")
        forms = (
            f"checkpoint({f})({a}, {n})",
            f"vmap({f})(stack({a}, {b}), stack({n}, {n} + 1)).sum(0)",
        )
        self.line(depth, f"{self.new(names, 'value')} = {self.rng.choice(forms)}")

    def inputs(self, call, time, batch):
        rng, width = np.random.default_rng([self.seed, call]), self.width
        shapes = (batch, width), (time, batch, width), (width, width), (width,), (ROWS, width)
        floats = [rng.standard_normal(shape).astype(np.float32) / 2 for shape in shapes]
        return [*floats, rng.integers(0, 4, (), np.int32), rng.integers(0, 4, time, np.int32)]

    def function_for(self, library):
        """It gives the program's results, and then the gradients of its float inputs."""
        exec(self.source, scope := dict(library))

        def run(*inputs):
            results = scope["program"](*inputs)
            loss = sum((x + 0.3).sin().sum() for x in results) + (inputs[2] * 0).sum()
            return [*results, *library["gradients"](loss, inputs[:5])]

        return run

    def expected(self, arrays):
        leaves = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        return [x.detach().numpy() for x in self.function_for(TORCH)(*leaves)]


def _written(a, b):
    a = a.clone()
    a[:, 1] = b[:, 0]
    return a


def _scan(f, carry, xs, reverse):
    ys = [None] * len(xs[0])
    for t in sorted(range(len(ys)), reverse=reverse):
        carry, ys[t] = f(carry, [x[t] for x in xs])
    return carry, torch.stack(ys) if ys else xs[0].detach()


def _while_loop(cond, body, carry):
    while cond(carry):
        carry = body(carry)
    return carry


TORCH = {
    "scan": _scan,
    "while_loop": _while_loop,
    "cond": lambda pred, if_true, if_false, x: (if_true if pred else if_false)(x),
    "checkpoint": lambda f: f,
    "vmap": lambda f: lambda *xs: torch.stack([f(*x) for x in zip(*xs, strict=True)]),
    "stack": lambda *xs: torch.stack(xs),
    "cat": lambda *xs: torch.cat(xs, 1),
    "written": _written,
    "gradients": lambda loss, xs: torch.autograd.grad(loss, xs, materialize_grads=True),
}
WEFTGRAD = {
    **{x: getattr(weftgrad, x) for x in ("scan", "while_loop", "cond", "checkpoint", "vmap")},
    "stack": Tensor.stack,
    "cat": lambda *xs: Tensor.cat(*xs, dim=1),
    "written": _written,
    "gradients": lambda loss, xs: loss.gradient(*xs),
}
