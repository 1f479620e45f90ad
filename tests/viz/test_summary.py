"""The causes that the viewer and the profiler give for compiling again, and for not replaying."""

import pytest
from viewing import recorded

from weftgrad import Context, Tensor, TinyJit, dtypes
from weftgrad.viz import summary
from weftgrad.viz.profile import report
from weftgrad.viz.recompiles import recompiles

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::weftgrad.errors.JitWarning")]


def ones(size, dtype=dtypes.float32, device=None):
    return Tensor([1] * size, device, dtype)


def compute(size=4, scale=2, is_long=False, axis=0, noopt=0, **options):
    x = ones(size, **options)
    y = (x.reshape(2, -1) * scale).flip(axis).contiguous()
    if is_long:
        y = y.abs()
    with Context(NOOPT=noopt):
        y.realize()


@pytest.mark.parametrize(
    ("options", "what", "detail", "line"),
    [
        ({"size": 6}, "a shape changed", "an input is float32[6], and was float32[4]; this", ""),
        ({"dtype": dtypes.float64}, "a dtype changed", "an input is float64[4], and", ""),
        ({"scale": 3}, "a number changed", "it is an input from now on", "y = (x.reshape"),
        ({"is_long": True}, "the operations changed", "the earlier plan had none", "y = y.abs()"),
        ({"axis": 1}, "an operation's arguments changed", "", "y = (x.reshape"),
        ({"noopt": 1}, "the setting NOOPT changed", "", ""),
        ({"device": "CPU:1"}, "a device changed", "", ""),
    ],
)
def test_a_plan_that_is_compiled_again_has_its_cause(options, what, detail, line):
    with recorded() as recording:
        for more in ({}, {}, options):
            compute(**more)
    ((plans, change),) = summary.repeats(recording)
    assert plans == recording.compilations[1:] and plans[0].line.text == "y.realize()"
    assert change.what == what and change.detail.startswith(detail)
    assert (change.line.text if change.line else "").startswith(line)
    assert what in report(recording, 5).partition("Compiled again")[2]


def test_the_cause_comes_from_the_closest_earlier_plan():
    with recorded() as recording:
        for size, noopt in (4, 0), (4, 1), (6, 0):
            compute(size, noopt=noopt)
        compute(8, scale=3)  # The plan for 6 takes any size.
    found = [(x.earlier, x.change.what) for x in recompiles(recording.compilations).values()]
    first, _, general, _ = recording.compilations
    assert found == [
        (first, "the setting NOOPT changed"),
        (first, "a shape changed"),
        (general, "a number changed"),
    ]


def test_a_size_that_is_used_often_gets_a_plan_of_its_own_whatever_its_numbers():
    with recorded() as recording:
        for step in range(30):
            compute(6 if step else 4, scale=step + 2)
    _, own, _ = recompiles(recording.compilations).values()  # The last is for the next number.
    assert own.change.detail == "this plan is for these sizes alone"


def test_the_trials_of_a_search_count_as_compiling():
    with recorded() as recording, Context(BEAM=1, IGNORE_BEAM_CACHE=1):
        (ones(64) + 1).realize()
    assert [site.runs.total() for site in recording.sites] == [1]
    assert recording.compiling_seconds == pytest.approx(recording.compilations[0].seconds)


def test_torch_compiles_again_at_the_line_that_called_it():
    import torch

    function = torch.compile(lambda x: x.sin().mean(), backend="weftgrad")
    with recorded() as recording:
        for size in 4, 6:
            function(torch.ones(size, 3, requires_grad=True))
    ((plans, change),) = summary.repeats(recording)
    assert plans[0].line.file == __file__
    assert change.detail.startswith("an input is float32[6, 3], and was float32[4, 3]")


def test_different_work_through_one_helper_is_not_a_repeat():
    with recorded() as recording:
        a = ones(4).exp()
        b = ones(4).sum()
        for x in a, b:
            x.realize()
        assert a.min().item() == a.max().item()
    assert len(recording.compilations) == 4 and summary.repeats(recording) == []


def causes(work):
    with recorded() as recording:
        work()
    return {
        (x.cause, x.line.text): tally.count for x, tally in summary.misses(recording)
    }, recording


def test_the_first_two_calls_are_traced_and_the_rest_replayed():
    @TinyJit
    def double(x):
        return x * 2

    found, recording = causes(lambda: [double(ones(4)) for _ in range(7)])
    assert {cause: count for (cause, _), count in found.items()} == {
        "it is the first call": 1,
        "two traces must agree": 1,
    }
    assert recording.replays == {"double": 5}
    parts = summary.clock(recording).values()
    assert min(parts) > 0 and sum(parts) == pytest.approx(recording.end - recording.start)


def test_a_side_effect_has_its_own_line():
    log = []

    @TinyJit
    def noting(x):
        log.append(1)
        return x * 2

    found, _ = causes(lambda: [noting(ones(4)) for _ in range(40)])
    assert found["it changes log", "log.append(1)"] >= 38 and sum(found.values()) == 40


class Scale:
    def __init__(self):
        self.factor = 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda f, scale: f(ones(5), "secret"), "argument 1 has another shape"),
        (lambda f, scale: f(ones(4, dtypes.int32), "secret"), "argument 1 has another dtype"),
        (lambda f, scale: f(ones(4), "another secret"), "argument 2 changed"),
        (lambda f, scale: f(ones(4), text="secret"), "it has other arguments"),
        (Context(TRAINING=1)(lambda f, scale: f(ones(4), "secret")), "setting TRAINING changed"),
        (Context(JIT=0)(lambda f, scale: f(ones(4), "secret")), "JIT is 0"),
        (lambda f, scale: (setattr(scale, "factor", 3), f(ones(4), "secret")), "factor changed"),
    ],
)
def test_a_call_that_is_not_replayed_has_its_cause(call, cause):
    scale = Scale()
    function = TinyJit(lambda x, text: x * scale.factor)
    for _ in range(3):
        function(ones(4), "secret")
    found, _ = causes(lambda: call(function, scale))
    (((said, _), count),) = found.items()
    assert said.endswith(cause) and count == 1
