"""A model is traced and compiled once for all sizes, also those that depend on its data."""

import numpy as np
import pytest
from onnx_support import assert_matches, model_of, normal, runner_of

from weftgrad.errors import ShapeError
from weftgrad.frontends.onnx import stages

pytest.importorskip("onnxruntime")


def ints(*values):
    return np.array(values, np.int64)


CONSTANTS = {
    "zero": ints(0),
    "one": ints(1),
    "two": ints(2),
    "last": ints(-1),
    "end": ints(2**63 - 1),
}
CONSTANTS |= {"s0": np.array(0), "s1": np.array(1), "s2": np.array(2)}
CONSTANTS |= {"f0": np.float32(0), "f1": np.float32(1), "table": normal(200, 4)}
CONSTANTS |= {"w": normal(3, 1, 3, 3), "scales": np.array([1, 1, 2, 2], "f")}
CONSTANTS |= {"halves": np.array([1, 1, 0.5, 0.5], "f")}
# Of x: float[b, n, 4], and its shape s.
GRAPHS = {
    "reshape": """b = Slice(s, zero, one)  t = Concat<axis=0>(b, last, two)  y = Reshape(x, t)""",
    "arithmetic": """n = Gather(s, one)  m = Add(n, one)  h = Div(m, two)  k = Max(h, one)
        y = Slice(x, zero, k, one)""",
    "in 32 bits": """t = Cast<to=6>(s)  u = Slice(t, zero, two)  p = ReduceProd(u)
        q = Cast<to=7>(p)  r = Concat<axis=0>(q, last)  y = Reshape(x, r)""",
    "positions": """n = Gather(s, one)  p = Slice(table, zero, n)  y = Add(x, p)""",
    "range": """n = Gather(s, s1)  f = Cast<to=1>(n)  r = Range(f0, f, f1)
        c = Unsqueeze(r, one)  y = Mul(x, c)""",
    "as a number": """f = Cast<to=1>(s)  r = Sqrt(f)  t = ReduceSum(r)  y = Div(x, t)""",
    "through floats": """n = Gather(s, one)  f = Cast<to=1>(n)  r = Sqrt(f)  k = Cast<to=7>(r)
        y = Slice(x, zero, k, one)""",
    "expand": """e = Equal(s, last)  t = Where(e, one, s)  m = ReduceMax(x, one)
        y = Expand(m, t)""",
    "last step": """y = Gather<axis=1>(x, last)""",
    "image": """i = Unsqueeze(x, one)  c = Conv<auto_pad="SAME_UPPER">(i, w)
        y = Resize<mode="nearest">(c, , scales)""",
    "linear": """i = Unsqueeze(x, one)  r = Resize<mode="linear">(i, , scales)
        y = Resize<mode="linear">(r, , halves)""",
    "nonzero": """m = Greater(x, f0)  p = NonZero(m)  t = Transpose(p)  g = GatherND(x, t)
        y = Exp(g)""",
    "durations": """a = Abs(x)  c = Ceil(a)  t = ReduceSum<keepdims=0>(c)  n = Cast<to=7>(t)
        r = Range(s0, n, s1)  f = Cast<to=1>(r)  v = Slice(x, zero, one, one)
        m = ReduceSum<keepdims=0>(v)  y = Mul(f, m)""",
}


@pytest.fixture
def traces(monkeypatch):
    calls, trace = [], stages.Tracer.trace
    monkeypatch.setattr(stages.Tracer, "trace", lambda *args: calls.append(1) or trace(*args))
    return calls


def model_with(body, inputs="float[b, n, 4] x"):
    used = {name: np.asarray(x) for name, x in CONSTANTS.items() if name in body}
    model = model_of(f"({inputs}) => (float y) {{ s = Shape(x)  {body} }}", **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("name", GRAPHS)
def test_one_trace_serves_all_sizes(name, compiled, traces):
    runner = runner_of(model := model_with(GRAPHS[name]))
    assert_matches(runner, model, {"x": normal(1, 5, 4)}, tolerance=1e-4)
    first = len(compiled)
    for b, n in (3, 2), (1, 1), (2, 2), (4, 70):
        assert_matches(runner, model, {"x": normal(b, n, 4)}, tolerance=1e-4)
    assert (len(traces), len(compiled)) == (1, first)


def test_no_elements_are_a_branch_of_their_own(traces):
    runner = runner_of(model := model_with(GRAPHS["nonzero"]))
    for x in normal(2, 3, 4), -np.ones((1, 2, 4), "f"), normal(1, 9, 4), -np.ones((2, 5, 4), "f"):
        assert_matches(runner, model, {"x": x})
    assert len(traces) == 2
    assert_matches(runner, model, {"x": normal(2, 0, 4)})


def test_a_cache_and_its_mask_are_unified(compiled):
    inputs = "float[b, new] x, float[b, past] cache, float[b, total] mask"
    runner = runner_of(
        model := model_with("k = Concat<axis=1>(cache, x)  y = Mul(k, mask)", inputs)
    )

    def call(new, past, total):
        return {"x": normal(2, new), "cache": normal(2, past), "mask": normal(2, total)}

    for new, past in (3, 0), (1, 3), (1, 4), (5, 40), (7, 0):
        assert_matches(runner, model, call(new, past, new + past))
    assert len(compiled) == 2
    with pytest.raises(ShapeError, match=r"Mul.*\(2, 6\) and \(2, 7\)"):
        runner(call(1, 5, 7))


def test_a_size_beyond_a_table_raises():
    runner = runner_of(model_with(GRAPHS["positions"]))
    runner({"x": normal(1, 5, 4)})
    with pytest.raises(ShapeError, match=r"\(1, 201, 4\) and \(200, 4\)"):
        runner({"x": normal(1, 201, 4)})


def test_an_operator_that_needs_the_number_compiles_for_few_of_them(compiled):
    body = 'i = Unsqueeze(x, one)  y = Resize<mode="cubic">(i, , scales)'
    runner = runner_of(model := model_with(body))
    for n in range(2, 9):
        assert_matches(runner, model, {"x": normal(2, n, 4)})
    assert len(compiled) <= 3
