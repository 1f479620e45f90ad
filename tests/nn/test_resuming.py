import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import Interrupting, check, close, run_python

from weftgrad import Context, Tensor, TinyJit, checkpoint, nn
from weftgrad.errors import FormatError
from weftgrad.nn import optim, schedules
from weftgrad.nn.state import get_parameters, get_state_dict, safe_load, safe_save

KINDS = "adamw", "group"
DATA = Path(__file__).with_name("data")


class Run:
    """It has random batches, dropout, statistics, a tied weight and schedules."""

    def __init__(self, kind, seed):
        Tensor.manual_seed(seed)
        self.model = {"first": nn.Linear(4, 4), "norm": nn.BatchNorm(4), "last": nn.Linear(4, 4)}
        self.model["last"].weight = self.model["first"].weight
        if kind == "adamw":
            self.optimizer = optim.AdamW(get_parameters(self.model), lr=0.05)
            self.schedules = [schedules.CosineAnnealingLR(self.optimizer, 8, warmup=2)]
        else:
            rest = [self.model["first"].bias, self.model["last"].bias, self.model["norm"].weight]
            self.optimizer = optim.OptimizerGroup(
                optim.SGD([self.model["first"].weight], lr=0.05, momentum=0.9),
                optim.LAMB(rest, lr=0.05),
            )
            self.schedules = [schedules.StepLR(member, 2, 0.5) for member in self.optimizer]
        self.parts = self.model, self.optimizer, self.schedules

    @Context(TRAINING=1)
    def step(self):
        x = Tensor.randn(8, 4)
        self.optimizer.zero_grad()
        y = x.sequential([*self.model.values()]).dropout(0.25)
        loss = (y - x).square().mean().backward()
        self.optimizer.step()
        for schedule in self.schedules:
            schedule.step()
        return loss

    def train(self, step, count):
        """All that shows of these steps, bit for bit."""
        losses = [step().item() for _ in range(count)]
        return [losses, [tensor.tolist() for tensor in get_parameters(self.model)]]


def stepper(run, is_jitted):
    return TinyJit(run.step) if is_jitted else run.step


def resumed(folder):
    for kind in KINDS:
        for is_jitted in (False, True):
            run = Run(kind, seed=99)
            progress = nn.load_training(f"{folder}/{kind} {is_jitted}", *run.parts)
            yield run.train(stepper(run, is_jitted), 8 - progress["step"])


def test_a_new_process_repeats_the_uninterrupted_run_exactly(tmp_path):
    wanted = []
    for kind in KINDS:
        for is_jitted in (False, True):
            step = stepper(run := Run(kind, seed=2**64 - 5), is_jitted)
            run.train(step, 4)
            nn.save_training(tmp_path / f"{kind} {is_jitted}", *run.parts, progress={"step": 4})
            wanted.append(run.train(step, 4))
    source = f"""
        import json, sys
        sys.path[:0] = {[str(Path(__file__).parent), *sys.path]!r}
        from test_resuming import resumed
        print(json.dumps(list(resumed({str(tmp_path)!r}))))"""
    assert json.loads(run_python(source)) == wanted


def test_a_replay_draws_what_its_trace_would():
    """A resumed run traces again at a step that the first run replayed."""

    def draw():
        first, _unused, last = Tensor.rand(2), Tensor.rand(3), Tensor.rand(4)
        return last, first

    def sequence(function):
        Tensor.manual_seed(3)
        return [t.tolist() for _ in range(5) for t in (*function(), Tensor.rand(1))]

    assert sequence(TinyJit(draw)) == sequence(draw)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_a_captured_step_follows_a_load_and_forgets_the_file(path):
    step = TinyJit((run := Run("adamw", seed=0)).step)
    run.train(step, 3)
    nn.save_training(path, *run.parts)
    wanted = run.train(step, 3)
    assert nn.load_training(path, *run.parts) == {}
    path.write_bytes(bytes(path.stat().st_size))
    assert run.train(step, 3) == wanted


def small(make=optim.Adam, order=1, size=2):
    model = {"a": Tensor.ones(size), "b": Tensor.ones(2)}
    optimizer = make(get_parameters(model)[::order], lr=1.0)
    return model, optimizer, schedules.ExponentialLR(optimizer, 0.5)


def test_version_1_stays_as_it_is_documented(path):
    """Users keep these files. Add a test for a new version, and leave this one alone."""
    floats = {"model.a": [1, 2], "model.b": [3, 4], "optimizer.0.lr": [0.25]}
    floats |= {"optimizer.0.m.a": [5, 6], "optimizer.0.m.b": [7, 8], "optimizer.0.b1_t": [0.5]}
    floats |= {"optimizer.0.v.a": [9, 10], "optimizer.0.v.b": [11, 12], "optimizer.0.b2_t": [0.75]}
    arrays = {name: np.float32(values) for name, values in floats.items()}
    arrays |= {"schedule.0.steps": np.int64([3]), "schedule.0.initial.0": np.float64([2])}
    arrays |= {"random.seed": np.uint64([7]), "random.counter": np.uint64([2])}
    metadata = {"weftgrad.training.version": "1", "weftgrad.training.progress": '{"epoch": 3}'}
    safetensors.numpy.save_file(arrays, path, metadata)

    Tensor.manual_seed(7)
    draws = Tensor.rand(5).tolist()
    model, optimizer, schedule = small(order=-1)  # State finds its parameter by name.
    assert nn.load_training(path, model, optimizer, schedule) == {"epoch": 3}
    nn.save_training(path, model, optimizer, schedule, progress={"epoch": 3})
    np.testing.assert_equal(safetensors.numpy.load_file(path), arrays | {"random.forks": [0]})
    assert Tensor.rand(3).tolist() == draws[2:]
    assert [m.tolist() for m in optimizer.m] == [[7, 8], [5, 6]]
    schedule.step()
    assert schedule.get_last_lr() == [0.125]


def test_the_state_of_momentum_and_of_a_subclass(path):
    class Averaging(optim.SGD):
        def __init__(self, params, lr):
            super().__init__(params, lr, momentum=0.5)
            self.mean, self.count = self.new_state(), self.new_scalar(0)

    nn.save_training(path, *small(Averaging))
    keys = {key.removeprefix("optimizer.0.") for key in safe_load(path) if "optimizer" in key}
    assert keys == {"lr", "b.a", "b.b", "mean.a", "mean.b", "count"}


def test_a_sharded_run_resumes_on_other_devices(path):
    def sharded(devices):
        weight = Tensor.arange(4.0).shard(devices, 0)
        return {"w": weight}, optim.SGD([weight], lr=1.0, momentum=0.5)

    @Context(TRAINING=1)
    def step(model, optimizer):
        optimizer.zero_grad()
        model["w"].square().sum().backward()
        optimizer.step()
        return model["w"].numpy()

    first, second = sharded(["CPU:0", "CPU:1"]), sharded(["CPU:2", "CPU:1"])
    step(*first)
    nn.save_training(path, *first)
    nn.load_training(path, *second)
    check(step(*second), step(*first))
    assert second[1].b[0].device == ("CPU:2", "CPU:1") and second[1].b[0].shard_axis == 0


@pytest.mark.parametrize(
    ("saver", "loader", "cause"),
    [
        ({}, {"size": 3}, r"'model.a' has shape \(2,\) there, and \(3,\) here"),
        ({}, {"make": optim.SGD}, "nothing here takes 'optimizer.0."),
        ({"make": optim.SGD}, {}, "it lacks 'optimizer.0.m.a'"),
    ],
)
def test_another_kind_of_run_is_refused_and_nothing_changes(path, saver, loader, cause):
    saved, parts = small(**saver), small(**loader)
    saved[0]["b"].assign(5.0)
    nn.save_training(path, *saved)
    Tensor.manual_seed(1)
    draw = Tensor.rand(1).item()
    Tensor.manual_seed(1)
    with pytest.raises(FormatError, match=rf"run\.safetensors: .*{cause}"):
        nn.load_training(path, *parts)
    assert parts[0]["b"].tolist() == [1, 1] and Tensor.rand(1).item() == draw


def test_other_files_and_bad_arguments(path):
    model, optimizer, schedule = small()
    for metadata, cause in [
        (None, "save_training did not write it"),
        ({"weftgrad.training.version": "3"}, "version 3 of the format: upgrade"),
        ({"weftgrad.training.version": "1", "weftgrad.training.progress": "{"}, "damaged"),
    ]:
        safe_save(get_state_dict(model), path, metadata)
        with pytest.raises(FormatError, match=cause):
            nn.load_training(path, model, optimizer, schedule)
    with pytest.raises(ValueError, match="has a schedule: pass that too"):
        nn.save_training(path, model, optimizer)
    with pytest.raises(ValueError, match="not in the model"):
        nn.save_training(path, model["a"], optimizer, schedule)
    with pytest.raises(TypeError, match="expected an optimiser"):
        nn.save_training(path, model, schedule)
    with pytest.raises(TypeError, match="expected a schedule"):
        nn.save_training(path, model, optimizer, {"step": 1})
    with pytest.raises(TypeError, match="JSON"):
        nn.save_training(path, model, optimizer, schedule, progress={"loss": Tensor(1)})


def test_ctrl_c_does_not_part_the_weights_from_the_random_state(tmp_path):
    Tensor.manual_seed(1)
    nn.save_training(tmp_path / "run", [weight := Tensor([1.0])], optim.SGD([weight]))
    wanted = Tensor.rand(2).tolist()
    with pytest.raises(KeyboardInterrupt):
        nn.load_training(tmp_path / "run", [weight := Interrupting([0.0])], optim.SGD([weight]))
    assert (weight.item(), Tensor.rand(2).tolist()) == (1, wanted)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_run_that_version_1_saved_goes_on_as_it_did_then(kind, is_jitted):
    """The release that wrote each file after 4 steps also noted the next 4 in its `progress`."""
    run = Run(kind, seed=99)
    progress = nn.load_training(DATA / f"version_1_{kind}.safetensors", *run.parts)
    losses, weights = run.train(stepper(run, is_jitted), 4)
    close(losses, progress["losses"])
    for name, got, want in zip(
        get_state_dict(run.model), weights, progress["weights"], strict=True
    ):
        # The norm cancels that bias. So its gradient is rounding error, which Adam magnifies.
        if name not in ("first.bias", "norm.running_mean"):
            close(got, want)


def test_version_1_opens_for_a_model_with_a_layer_that_it_left_out():
    run, wrapped = Run("adamw", seed=99), checkpoint(nn.Linear(2, 2))
    run.model["wrapped"], (model, optimizer, *rest) = wrapped, run.parts
    optimizer.params.extend(get_parameters(wrapped))
    optimizer.zero_grad()
    first = wrapped.__wrapped__.weight.tolist()
    nn.load_training(path := DATA / "version_1_adamw.safetensors", model, optimizer, *rest)
    check(model["first"].weight, safetensors.numpy.load_file(path)["model.first.weight"])
    assert wrapped.__wrapped__.weight.tolist() == first


def test_version_2_stays_as_it_is_documented(path):
    floats = {"model.a": [1, 2], "model.b": [3, 4], "optimizer.0.lr": [0.25]}
    floats |= {"optimizer.0.m.a": [5, 6], "optimizer.0.v.a": [9, 10]}
    floats |= {"optimizer.0.b1_t": [0.5], "optimizer.0.b2_t": [0.75]}
    floats |= {"optimizer.0.beta_powers.a": [0.9, 0.99], "optimizer.0.master_weights.a": [1, 2]}
    arrays = {name: np.float32(values) for name, values in floats.items()}
    arrays |= {"model.a": np.float16([1, 2]), "optimizer.0.rounding_offset": np.uint32([7])}
    arrays |= {"schedule.0.steps": np.int64([3]), "schedule.0.initial.0": np.float64([2])}
    arrays |= {"schedule.0.planned.0": np.float64([0.25])}
    arrays |= {f"random.{key}": np.uint64([7]) for key in ("seed", "counter", "forks")}
    notes = {"version": "2", "progress": "{}", "trained": '[{"b": false, "a": true}]'}
    metadata = {f"weftgrad.training.{key}": note for key, note in notes.items()}
    safetensors.numpy.save_file(arrays, path, metadata)

    model, *rest = small()
    model["b"].requires_grad = False
    nn.load_training(path, model, *rest)
    nn.save_training(path, model, *rest)
    np.testing.assert_equal(safetensors.numpy.load_file(path), arrays)
    assert nn.state.safe_load_metadata(path)[2]["__metadata__"] == metadata


@pytest.mark.parametrize("stop", [1, 4, 7])
@pytest.mark.parametrize("starts_frozen", [False, True])
@Context(TRAINING=1, OPTIM_DTYPE="bfloat16")
def test_a_run_that_unfreezes_narrow_weights_and_sets_its_rate_resumes(path, stop, starts_frozen):
    def make(is_frozen):
        model = {name: Tensor([1.0, 2.0]).bfloat16() for name in ("body", "neck", "head")}
        model["body"].requires_grad = not is_frozen
        optimizer = optim.OptimizerGroup(optim.Adam(get_parameters(model), lr=0.01))
        return model, optimizer, schedules.ExponentialLR(optimizer, 0.9)

    def train(parts, steps):
        model, optimizer, schedule = parts
        for step in steps:
            model["body"].requires_grad, model["neck"].requires_grad = step >= 3, step % 3 > 0
            optimizer.zero_grad()
            (model["body"] * model["neck"] * model["head"]).sum().backward()
            optimizer.step()
            schedule.step()
            if step == 3:
                optimizer[0].lr = 0.002
        return [master.tolist() for master in optimizer[0].master_weights]

    train(first := make(True), range(stop))
    nn.save_training(path, *first)
    nn.load_training(path, *(second := make(starts_frozen)))
    assert train(second, range(stop, 9)) == train(first, range(stop, 9))


def test_a_finished_schedule_can_be_resumed_as_a_longer_one(path):
    def make(length):
        optimizer = optim.SGD([weight := Tensor([1.0])], lr=1.0)
        return [weight], optimizer, schedules.CosineAnnealingLR(optimizer, length)

    first, second = make(1), make(4)
    first[2].step()
    nn.save_training(path, *first)
    nn.load_training(path, *second)
    second[2].step()
    close(second[2].get_last_lr(), [0.5])


def test_each_process_keeps_its_seed_when_it_loads_the_file_of_another(path, monkeypatch):
    def start(rank, seed):
        monkeypatch.setenv("PMI_RANK", str(rank))
        Tensor.manual_seed(seed)

    monkeypatch.setenv("PMI_SIZE", "2")
    wanted = []
    for rank in (1, 0):
        start(rank, seed=rank)
        Tensor.rand(3)
        nn.save_training(path, *small())
        wanted.append(Tensor.rand(2).tolist())
    for rank, seed, want in zip((1, 0), (1, 99), wanted, strict=True):
        start(rank, seed)
        nn.load_training(path, *small())
        assert Tensor.rand(2).tolist() == want
