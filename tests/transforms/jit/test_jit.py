"""TinyJit gives what the plain function would, and skips Python while that is safe."""

import copy
import functools
import gc
import random
import sys
import types
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from support import check, close, normal, stored

from weftgrad import Context, Tensor, TinyJit, Variable, dtypes, nn, no_grad
from weftgrad.errors import GradientError, JitError
from weftgrad.runtime.executable import Executable
from weftgrad.transforms.jit import function as jit

A = np.arange(6, dtype=np.float32)
SCALE = 2.0


def runs_of(function):
    """A jitted function, and a callable that tells how often its Python has run."""
    jitted = TinyJit(function)
    return jitted, lambda: jitted.cnt - jitted.replays


def test_later_calls_are_one_run_of_one_plan(monkeypatch):
    f, runs = runs_of(lambda x: ((x @ x.T).realize().softmax() + 1).sum())
    x = stored(normal(5, 5))
    results = [f(x).item() for _ in range(3)]
    plans, run = [], Executable.begin
    monkeypatch.setattr(Executable, "begin", lambda *args: plans.append(args) or run(*args))
    results.append(f(x).item())
    assert (runs(), len(plans), f.cnt, f.captured) == (2, 1, 4, True)
    close(results, [30] * 4)
    f.reset()
    assert (f.cnt, f.captured) == (0, None)


@pytest.mark.filterwarnings("ignore:.*traced 10 times")
def test_arguments_of_another_shape_dtype_or_value_get_their_own_capture():
    f, runs = runs_of(lambda x, factor=1, *, power=1: x**power * factor)
    for _ in range(4):
        for a in (A, A[:4], A.reshape(2, 3), A.astype(np.int32)):
            for factor in (1, 1.0, 3):
                result = f(Tensor(a), factor, power=2)
                assert result.dtype.is_float == (a.dtype.kind == "f" or isinstance(factor, float))
                check(result, a**2 * factor)
    assert runs() <= 24
    check(1 / f(Tensor([1.0]), 0.0), [np.inf])
    check(1 / f(Tensor([1.0]), -0.0), [-np.inf])


@dataclass
class Settings:
    scale: float = 2.0


class Slotted:
    __slots__ = ("scale",)


class Scaler:
    shared = 2.0

    def __init__(self):
        self.scale, self.layers = 2.0, [{"inner": Settings()}]
        self.weight = Tensor([2.0])

    @property
    def derived(self):
        return self.scale

    def __call__(self, x):
        return x * self.scale


def _closure():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 5.0

    return lambda x: x * scale, change


def _stale_cases(patch):
    """Each is a function that doubles, and something that makes it multiply by five."""

    def setting(thing, name, value=5.0):
        return lambda: patch.setattr(thing, name, value)

    def item(container, key):
        return lambda: container.__setitem__(key, 5)

    def helper(x):
        return x * helper.scale

    def importing(x):
        import made_up_settings

        return x * made_up_settings.scale

    helper.scale, slotted, model = 2.0, Slotted(), Scaler()
    slotted.scale, space = 2.0, types.SimpleNamespace(scale=2.0)
    module = types.ModuleType("made_up_settings")
    module.scale = 2.0
    patch.setitem(sys.modules, module.__name__, module)
    listed, table, long = [2.0], {"scale": 2.0}, [2.0] * 50_000
    small, large, raw = np.full(3, 2.0), np.full((300, 300), 2.0), bytearray([2])
    five = {"weight": Tensor([5.0])}
    return {
        "closure": _closure(),
        "global": (lambda x: x * SCALE, setting(sys.modules[__name__], "SCALE")),
        "method": (model.__call__, setting(model, "scale")),
        "callable": (model, setting(model, "scale")),
        "partial": (functools.partial(Scaler.__call__, model), setting(model, "scale")),
        "property": (lambda x: x * model.derived, setting(model, "scale")),
        "getattr": (lambda x: x * getattr(model, "SCALE".lower()), setting(model, "scale")),
        "nested": (
            lambda x: x * model.layers[0]["inner"].scale,
            setting(model.layers[0]["inner"], "scale"),
        ),
        "class attribute": (lambda x: x * model.shared, setting(Scaler, "shared")),
        "shadowed": (lambda x: x * model.shared, lambda: vars(model).update(shared=5.0)),
        "patched method": (lambda x: model(x), setting(Scaler, "__call__", lambda _, x: x * 5)),
        "slots": (lambda x: x * slotted.scale, setting(slotted, "scale")),
        "namespace": (lambda x: x * space.scale, setting(space, "scale")),
        "module": (lambda x: x * module.scale, setting(module, "scale")),
        "local import": (importing, setting(module, "scale")),
        "function attribute": (helper, setting(helper, "scale")),
        "default": (lambda x, given=listed: x * given[0], item(listed, 0)),
        "list": (lambda x: x * listed[0], item(listed, 0)),
        "appended": (lambda x: x * sum(listed), lambda: listed.append(3.0)),
        "long list": (lambda x: x * long[-1], item(long, -1)),
        "dict": (lambda x: x * table["scale"], item(table, "scale")),
        "array": (lambda x: x * float(small[1]), item(small, 1)),
        "large array": (lambda x: x * Tensor(large[7, :6] * 1).float(), item(large, 7)),
        "bytes": (lambda x: x * raw[0], item(raw, 0)),
        "new tensor": (lambda x: x * model.weight, setting(model, "weight", Tensor([5.0]))),
        "assigned": (lambda x: x * model.weight, lambda: model.weight.assign([5.0])),
        "written through a view": (lambda x: x * model.weight, item(model.weight, 0)),
        "replaced": (lambda x: x * model.weight, lambda: model.weight.replace(five["weight"])),
        "inner jit": (TinyJit(model.__call__), setting(model, "scale")),
        "training": (
            lambda x: x * (2 + 3 * Tensor.training),
            lambda: setattr(Tensor, "training", True),
        ),
    }


with pytest.MonkeyPatch.context() as _patch:
    STALE = list(_stale_cases(_patch))


@pytest.mark.parametrize("name", STALE)
def test_a_change_in_the_surroundings_is_followed(name, monkeypatch):
    function, change = _stale_cases(monkeypatch)[name]
    f = TinyJit(function)
    with Context():
        for _ in range(3):
            check(f(Tensor(A)), A * 2)
        assert f.captured
        change()
        for _ in range(3):
            check(f(Tensor(A)), A * 5)


def test_each_instance_has_its_own_weights():
    class Model(Scaler):
        @TinyJit
        def forward(self, x):
            return x * self.weight

    first = Model()
    second = copy.deepcopy(first)
    second.weight += 1
    for _ in range(4):
        check(first.forward(Tensor(A)), A * 2)
        check(second.forward(Tensor(A)), A * 3)


def test_an_array_argument_that_changes_in_place():
    f, a = TinyJit(lambda a: Tensor(a * 2)), np.zeros(10_000, np.float32)
    for i in (0, 0, 0, 1, 2):
        a[-1] = i
        check(f(a), a * 2)


@pytest.mark.parametrize("source", ["module", "instance", "legacy", "generator"])
def test_random_numbers_from_python_are_not_frozen(source):
    """Two calls will often agree by chance, so agreeing is not enough."""
    instance, generator = random.Random(1), np.random.default_rng(1)
    random.seed(1)
    np.random.seed(1)
    f = TinyJit(
        {
            "module": lambda x: x * (random.random() < 0.1),
            "instance": lambda x: x * (instance.random() < 0.1),
            "legacy": lambda x: x * bool(np.random.rand() < 0.1),
            "generator": lambda x: x * bool(generator.random() < 0.1),
        }[source]
    )
    with pytest.warns(UserWarning, match="draws random numbers in Python"):
        assert {f(Tensor([1.0])).item() for _ in range(60)} == {0, 1}


def test_state_that_the_function_rebinds_is_carried_on():
    class Recurrent:
        state, steps = Tensor([0.0]), 0

        @TinyJit
        def step(self, x):
            self.steps += 1
            self.state = self.state + x * self.steps
            return self.state

    cell = Recurrent()
    with pytest.warns(UserWarning, match="keeps a new tensor in Recurrent.state"):
        assert [cell.step(Tensor([1.0])).item() for _ in range(6)] == [1, 3, 6, 10, 15, 21]


def test_a_cache_made_by_the_first_call():
    class Cached:
        @TinyJit
        def add(self, x):
            if not hasattr(self, "total"):
                self.total = Tensor.zeros(6).contiguous().realize()
            self.total += x

    cached = Cached()
    for i in range(1, 6):
        cached.add(Tensor(A))
        check(cached.total, A * i)
    assert Cached.add.captured


def test_recapturing_warns_with_the_cause_and_keeps_few_captures():
    model = Scaler()
    f = TinyJit(model.__call__)
    with pytest.warns(UserWarning, match=r"\.scale changed"):
        for model.scale in range(12):
            check(f(Tensor(A)), A * model.scale)

    g, references = TinyJit(lambda x, settings: x * settings.scale), []
    with pytest.warns(UserWarning, match="argument 2 is another object"):
        for i in range(jit.MOST_SIGNATURES + 20):
            references.append(weakref.ref(settings := Settings(2.0)))
            check(g(Tensor(A + i), settings), (A + i) * 2)
    gc.collect()
    assert sum(reference() is not None for reference in references) <= jit.MOST_SIGNATURES


def test_jit_check_finds_what_the_guards_cannot(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := types.SimpleNamespace(scale=2))
    f = TinyJit(lambda x: x * stream.scale)  # It is not guarded, so that printing costs nothing.
    with Context(JIT_CHECK=1):
        for _ in range(3):
            check(f(Tensor(A)), A * 2)
        stream.scale = 5
        with pytest.raises(JitError, match="does something else"):
            f(Tensor(A))


def test_switched_off_it_always_runs_python():
    f = TinyJit(lambda x: x * x.sum().item())
    with Context(JIT=0):
        for i in range(4):
            check(f(Tensor(A * i)), A * i * 15 * i)
    assert not f.captured


# ---- Arguments and results ----


def test_views_and_lazy_tensors_are_arguments_like_any_other():
    a = normal(4, 4)
    x, (f, runs) = stored(a), runs_of(lambda p: p * 2)
    given = [x, x.T, x.flip(0), x[:1].expand(4, 4), x + 1, Tensor.ones(4, 4, device="CPU")]
    for tensor, want in zip(given, [a, a.T, a[::-1], a[[0] * 4], a + 1, a * 0 + 1], strict=True):
        check(f(tensor), want * 2)
    assert runs() == 2


def test_one_tensor_passed_twice_or_also_closed_over():
    state = stored(A)

    @TinyJit
    def f(p, q):
        p += 1
        return q + state

    for _ in range(2):
        for _ in range(3):
            check(f(stored(A), stored(A)), A + state.numpy())
        x, before = stored(A), state.numpy()
        check(f(x, x), A + 1 + before)
        check(f(x[:], x.flip(0)), A[::-1] + 2 + before)
        check(f(state, stored(A)), A + before + 1)
        check(f(state[:], state), (before + 2) * 2)


def test_writes_reach_arguments_and_the_tensors_behind_views():
    @TinyJit
    def bump(row):
        row += 1

    x = stored(np.zeros((5, 3), np.float32))
    earlier = []
    for i in range(5):
        earlier.append(x.sum())
        bump(x[i])
    check(x, np.ones((5, 3)))
    assert [total.item() for total in earlier] == [0, 3, 6, 9, 12]


def test_nested_containers_both_ways():
    Pair = namedtuple("Pair", "low high")

    @TinyJit
    def f(batch, extra):
        x, y = batch["x"][0], batch["x"][1].high
        return {"pair": Pair(x - y, [x + extra, None]), "settings": Settings(y * 2), "name": "f"}

    for i in range(4):
        result = f({"x": [Tensor(A), Pair(0, Tensor(A * i))]}, extra=Tensor([float(i)]))
        check(result["pair"].low, A - A * i)
        check(result["pair"].high[0], A + i)
        check(result["settings"].scale, A * i * 2)
        assert (result["pair"].high[1], result["name"]) == (None, "f")


def test_results_fed_back_and_kept_never_change():
    state = stored(A * 0)

    @TinyJit
    def f(x):
        state.assign(state + 1)
        return x + 1, x, state

    x, kept = stored(A), []
    for _ in range(6):
        kept.append(f(x))
        x = kept[-1][0]
    for i, results in enumerate(kept):
        for got, want in zip(results, (A + i + 1, A + i, A * 0 + i + 1), strict=True):
            check(got, want)


@pytest.mark.parametrize("writes", [False, True])
def test_an_argument_that_is_returned_or_made_a_gradient(writes):
    weight = Tensor(A, requires_grad=True)

    @TinyJit
    def f(x):
        weight.grad = x.assign(x + 1) if writes else x
        return x

    for i in range(5):
        check(f(stored(A * i)), A * i + writes)
        check(weight.grad, A * i + writes)
    assert f.replays == 3


def test_a_jitted_function_within_another():
    inner = TinyJit(lambda x: (x * 2).realize())
    outer = TinyJit(lambda x: inner(inner(x) + 1))
    for i in range(4):
        check(inner(Tensor(A + i)), (A + i) * 2)
        check(outer(Tensor(A + i)), (A + i) * 4 + 2)


def test_random_numbers_are_those_of_the_plain_function():
    def draw(x):
        return x + Tensor.rand(6), Tensor.randn(3).realize()

    def sequence(f):
        Tensor.manual_seed(3)
        return [t.tolist() for _ in range(5) for t in f(Tensor(A))]

    f = TinyJit(draw)
    assert sequence(f) == sequence(draw) == sequence(f)


@pytest.mark.parametrize("read", [Tensor.item, Tensor.tolist, float, np.asarray, np.from_dlpack])
def test_reading_inside_is_refused(read):
    with pytest.raises(JitError, match="jitted function cannot"):
        TinyJit(lambda x: read(x.sum()))(Tensor(A))
    check(Tensor(A).sum(), 15)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclass
class Derived:
    half: Tensor

    def __post_init__(self):
        self.y = self.half * 2


def _tagged(x):
    (result := x + 1).y = x * 1
    return result


@pytest.mark.parametrize(
    "make",
    [
        lambda x: types.SimpleNamespace(y=x),
        lambda x: Attributes(y=x),
        lambda x: Derived(x / 2),
        _tagged,
    ],
)
def test_a_result_that_a_replay_could_not_build_is_made_by_python(make):
    f = TinyJit(make)
    with pytest.warns(UserWarning, match="because it returns a"):
        for i in range(14):
            check(f(Tensor(A * i)).y, A * i)


def test_an_older_object_that_is_returned_is_that_object():
    f, settings = TinyJit(lambda settings, x: (settings, x + 1)), Settings()
    assert all(f(settings, Tensor(A))[0] is settings for _ in range(5))


def test_the_gradient_of_a_result_raises_where_it_was_not_kept():
    weight = Tensor(A, requires_grad=True)
    f = TinyJit(lambda: ((hidden := weight * 2), hidden.sum().backward())[0])
    for _ in range(4):
        with pytest.raises(GradientError, match="inside a jitted function"):
            _ = f().grad


@pytest.mark.parametrize(
    "function",
    [
        lambda xs: xs.append(xs[0] + 1),
        lambda xs: xs[1].replace(xs[0] + 1),
        lambda xs: xs[0].assign(xs[0] + 1) is xs.reverse(),
    ],
)
def test_a_function_may_change_a_list_of_arguments(function):
    f = TinyJit(function)
    for i in range(5):
        f(xs := [Tensor(A + i), Tensor(A)])
        check(xs[-1], A + i + 1)


# ---- Variables ----


def test_a_growing_cache_is_captured_once():
    cache, rows = Tensor.zeros(2, 40, 8).realize(), normal(40, 2, 1, 8)

    def attend(x, position):
        cache[:, position : position + 1] = x
        seen = cache[:, : position + 1]
        return x.scaled_dot_product_attention(seen, seen) + position

    f, runs = runs_of(attend)
    for i, row in enumerate(rows):
        seen = rows[: i + 1, :, 0].transpose(1, 0, 2)
        weights = np.exp(row @ seen.mT / 8**0.5)
        want = weights / weights.sum(-1, keepdims=True) @ seen + i
        close(f(Tensor(row), Variable("position", 0, 39).bind(i)), want)
    assert runs() == 2


def test_a_branch_on_a_variable_is_guarded():
    f, x = TinyJit(lambda x, i: x[i - 3] + x[:i][-2:].sum()), stored(A)
    for i in (4, 5, 4, 1, 2, 0, 5, 3):
        check(f(x, Variable("i", 0, 5).bind(i)), A[i - 3] + A[:i][-2:].sum())


def test_two_variables_that_happened_to_be_equal():
    f, x, n = TinyJit(lambda x, i, j: x[i] * 10 + x[j]), stored(A), Variable("n", 0, 5)
    for i, j in (1, 1), (2, 2), (3, 3), (1, 4), (5, 0), (2, 2):
        check(f(x, n.bind(i), n.bind(j)), i * 10 + j)


# ---- Gradients ----


def test_a_training_step_matches_the_plain_one_and_is_replayed():
    def losses(wrap):
        Tensor.manual_seed(0)
        layers = [nn.Linear(4, 8), nn.BatchNorm(8), Tensor.dropout, nn.Linear(8, 1)]
        optimizer = nn.optim.Adam(nn.state.get_parameters(layers), 0.01)

        @Tensor.train()
        def step(x):
            optimizer.zero_grad()
            loss = x.sequential(layers).square().mean().backward()
            optimizer.step()
            return loss

        step, batches = wrap(step), [stored(normal(16, 4, seed=i)) for i in range(2)]
        return [step(batches[i % 2]).item() for i in range(20)]

    counters = []
    close(
        losses(lambda step: counters.extend(runs_of(step)) or counters[0]),
        losses(lambda step: step),
    )
    assert counters[1]() <= 3


def test_gradients_accumulate_across_calls_and_reach_arguments():
    weight = Tensor(A, requires_grad=True)
    f = TinyJit(lambda x: (weight * x).sum().backward())
    for i in (1, 2, 3, 4, 5, 1, 2):
        weight.grad = None if i == 1 else weight.grad
        f(Tensor(A))
        check(weight.grad, A * i)

    g = TinyJit(lambda x: (x * x).sum().backward())
    for _ in range(3):
        x = Tensor(A)
        for i in (1, 2, 3):
            g(x)
            check(x.grad, 2 * A * i)


@pytest.mark.parametrize("tracked", [True, None])
def test_a_gradient_flows_on_through_the_expression_behind_an_argument(tracked):
    weight = Tensor(A, requires_grad=tracked)
    f = TinyJit(lambda x: (x * weight).sum().gradient(weight)[0])
    for i in range(4):
        check(f(stored(A * i)), A * i)
        check(f(weight * i), 2 * A * i)
        check(f(weight[:]), 2 * A)
        check(f(weight), 2 * A)


def test_a_gradient_through_a_replay_raises():
    f, x = TinyJit(lambda x: x * x), Tensor(A)
    for _ in range(3):
        with pytest.raises(GradientError, match=r"test_jit\.py"):
            f(x).sum().gradient(x)
    with no_grad():
        y = f(x)
    check(y.sum().gradient(x)[0], A * 0)


def test_default_dtypes_are_guarded():
    f = TinyJit(lambda: Tensor.ones(2))
    for _ in range(3):
        assert f().dtype == dtypes.float32
        with Context(DEFAULT_FLOAT="half"):
            assert f().dtype == dtypes.half


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("compute", [Tensor.tolist, Tensor.realize])
def test_a_view_that_was_computed_still_follows_its_base(dtype, compute):
    base = Tensor.arange(1, 5, dtype=dtype)
    view = base[:2]
    column = view.reshape(2, 1)
    compute(view)
    f, runs = runs_of(lambda x: (x + view, column + 0, view))
    for scale in (1, 1, 1, 10, 100):
        if scale > 1:
            base.assign(base * 10).realize()
        for result in f(Tensor([0, 0])):
            check(result.flatten(), [scale, 2 * scale])
    assert runs() == 2


def test_a_computed_view_gets_its_gradients_within_and_after_a_trace():
    view = Tensor.ones(4)[:2].realize().requires_grad_()
    earlier = view * 3
    f = TinyJit(lambda x: (x * view + view).sum().gradient(view)[0])
    for _ in range(3):
        check(f(Tensor([1.0, 2.0])), [2, 3])
    (earlier + view).sum().backward()
    check(view.grad, [4, 4])


@pytest.mark.parametrize("base", [list, dict, tuple])
def test_attributes_of_a_subclass_of_a_container_are_watched(base):
    class Model(base):
        shift = 0

    a, b, x = Model(), Model(), Tensor([1.0])
    f, runs = runs_of(lambda model, x: x * getattr(model, "weight", 2) + model.shift)
    assert [f(Model(), x).item() for _ in range(3)] == [2] * 3 and runs() == 2
    Model.shift = 10
    assert f(Model(), x).item() == 12
    a.weight, b.weight = Tensor([3.0]), Tensor([5.0])
    assert [f(model, x).item() for model in (a, a, a, b)] == [13, 13, 13, 15]
    a.weight = 7
    assert f(a, x).item() == 17


def test_a_weak_result_stays_weak():
    f = TinyJit(lambda i: i * 0.5)
    for _ in range(3):
        assert (f(Tensor([1])) * Tensor([1.0]).half()).dtype is dtypes.float16


def test_each_call_gives_lists_and_dicts_of_its_own():
    f = TinyJit(lambda x: (x + 1, ([],), {"names": ["a"]}))
    for _ in range(4):
        _, (empty,), table = f(Tensor([1.0]))
        assert (empty, table) == ([], {"names": ["a"]})
        empty.append(1)
        table["names"].clear()
        table["more"] = 1


def test_what_it_did_to_its_arguments_before_it_raised_stays():
    @TinyJit
    def f(part, y):
        part += 1
        (y * 3).sum().backward()
        raise KeyError

    x, y = Tensor([0.0, 0.0]), Tensor([1.0])
    for count in (1, 2, 3):
        with pytest.raises(KeyError):
            f(x[1:], y)
        check(x, [0, count])
        check(y.grad, [3 * count])
