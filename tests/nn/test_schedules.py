import numpy as np
import pytest
import torch
from support import check

from weftgrad import Context, Tensor, TinyJit, nn
from weftgrad.errors import JitError
from weftgrad.nn import optim, schedules
from weftgrad.nn.state import get_state_dict, load_state_dict

STEPS = 12
CASES = [
    ("StepLR", (3, 0.5), {}),
    ("MultiStepLR", ([7, 2, 2],), {}),
    ("ExponentialLR", (0.9,), {}),
    ("LinearLR", (), {}),
    ("LinearLR", (1.0, 0.0, 10), {}),
    ("CosineAnnealingLR", (8, 0.01), {}),
    ("OneCycleLR", (2.0, 13), {}),
    ("OneCycleLR", (2.0, 13), {"pct_start": 0.5, "anneal_strategy": "linear", "div_factor": 4}),
    ("OneCycleLR", (2.0, 13), {"pct_start": 0.0}),
    ("LambdaLR", (lambda step: 1 / (1 + step) if step < 5 else 0.1,), {}),
]


def descent(lr=0.5):
    return optim.SGD([Tensor([0.0])], lr=lr)


def rates(schedule, count=STEPS):
    found = []
    for _ in range(count):
        found += schedule.get_last_lr()
        schedule.step()
    return np.array(found)


def torch_rates(name, args, options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    schedule = getattr(torch.optim.lr_scheduler, name)(optimizer, *args, **options)
    optimizer.step()
    return rates(schedule)


@pytest.mark.parametrize(("name", "args", "options"), CASES)
def test_rates_are_torchs(name, args, options):
    got = rates(getattr(schedules, name)(descent(), *args, **options))
    check(got, torch_rates(name, args, options), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(("name", "args", "options"), [CASES[0], CASES[5], CASES[6]])
@pytest.mark.parametrize("inside", [False, True])
@Context(TRAINING=1)
def test_a_jitted_step_follows_without_new_traces(name, args, options, inside, capsys):
    optimizer = descent()
    (w,), schedule = optimizer.params, getattr(schedules, name)(optimizer, *args, **options)

    @TinyJit
    def step():
        print("traced")
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()
        if inside:
            schedule.step()

    path = []
    for _ in range(STEPS):
        step()
        if not inside:
            schedule.step()
        path.append(-w.item())
    check(path, torch_rates(name, args, options).cumsum(), rtol=1e-5)
    assert capsys.readouterr().out.count("traced") == 2


def test_a_lambda_is_refused_inside_a_jit_and_nothing_changes():
    schedule = schedules.LambdaLR(descent(), lambda step: 0.5**step)
    with pytest.raises(JitError, match="Step it outside"):
        TinyJit(schedule.step)()
    check(rates(schedule, 3), [0.5, 0.25, 0.125])


def test_warmup_comes_before_the_schedule():
    got = rates(schedules.ExponentialLR(descent(1.0), 0.5, warmup=3), 6)
    check(got, [0.25, 0.5, 0.75, 1, 0.5, 0.25])


def test_one_cycle_stays_at_its_last_rate():
    got = rates(schedules.OneCycleLR(descent(), 1.0, 4, pct_start=0.5, final_div_factor=4), 6)
    check(got[3:], [0.01] * 3, rtol=1e-6)


def test_each_optimiser_of_a_group_keeps_its_own_scale():
    group = optim.OptimizerGroup(descent(1.0), descent(4.0))
    check(rates(schedules.ExponentialLR(group, 0.5), 3), [1, 4, 0.5, 2, 0.25, 1])


def test_a_schedule_resumes_from_its_state_dict():
    first, second = (schedules.CosineAnnealingLR(descent(lr), 9) for lr in (0.5, 7.0))
    rates(first, 4)
    load_state_dict(second, get_state_dict(first), verbose=False)
    check(rates(second, 4), rates(first, 4))


def test_a_newer_schedule_takes_over_from_the_present_rate():
    optimizer = descent(1.0)
    older = schedules.ExponentialLR(optimizer, 0.5)
    older.step()
    check(rates(schedules.ExponentialLR(optimizer, 0.25), 2), [0.5, 0.125])
    with pytest.raises(RuntimeError, match="a newer schedule"):
        older.step()


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("StepLR", (0,), "step_size must be above 0, not 0"),
        ("ExponentialLR", (-0.5,), "gamma must be 0 or more"),
        ("CosineAnnealingLR", (0,), "T_max"),
        ("OneCycleLR", (0.1, 0), "total_steps"),
        ("LambdaLR", (lambda step: -1,), "lr_lambda must be 0 or more"),
    ],
)
def test_bad_arguments(name, args, message):
    with pytest.raises(ValueError, match=message):
        getattr(schedules, name)(descent(), *args)


@pytest.mark.parametrize(("name", "args", "options"), CASES)
@pytest.mark.parametrize("manual", [{0: 0.004}, {2: 0.0, 4: 2.0, 8: 0.3}, {10: 0.7}])
def test_a_rate_set_by_hand_goes_on_as_in_torch(name, args, options, manual):
    optimizer, reference = descent(), torch.optim.SGD([torch.zeros(1)], lr=0.5)
    ours = getattr(schedules, name)(optimizer, *args, **options)
    theirs = getattr(torch.optim.lr_scheduler, name)(reference, *args, **options)
    reference.step()
    step = ours.step if name == "LambdaLR" else TinyJit(ours.step)
    for i in range(STEPS):
        if i in manual:
            optimizer.lr = reference.param_groups[0]["lr"] = manual[i]
        step(), theirs.step()
        check(ours.get_last_lr(), theirs.get_last_lr(), rtol=1e-5, atol=1e-8)
    assert getattr(step, "captured", True)


def test_a_rate_set_by_hand_during_warmup_and_from_zero():
    schedule = schedules.ExponentialLR(optimizer := descent(0.0), 0.5, warmup=3)
    optimizer.lr += 1
    check(rates(schedule, 6), [1, 2, 3, 4, 2, 1])


def test_a_state_dict_without_the_plan_loads():
    first, second = (schedules.ExponentialLR(descent(lr), 0.5) for lr in (1.0, 7.0))
    saved = {key: t for key, t in get_state_dict(first).items() if "planned" not in key}
    load_state_dict(second, saved, verbose=False)
    check(rates(second, 3), [1, 0.5, 0.25])


METRICS = [3, 2, 2, 2.1, 1.99, 2, 1, 1, 1, 1, 1, 4, 4, float("nan"), 4, 4, 4, 4, 4]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"patience": 1},
        {"patience": 0, "cooldown": 2, "factor": 0.5, "min_lr": 0.05, "threshold": 0.01},
        {"mode": "max", "patience": 2, "threshold_mode": "abs", "threshold": 1.5},
    ],
)
def test_a_plateau_cuts_the_rate_as_in_torch(options, jitted):
    ours = schedules.ReduceLROnPlateau(descent(), **options)
    optimizer = torch.optim.SGD([torch.ones(1)], 0.5)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)
    step = TinyJit(ours.step) if jitted else ours.step
    for metric in METRICS:
        step(Tensor([float(metric)]) if jitted else metric)
        theirs.step(metric)
        check(ours.get_last_lr(), theirs.get_last_lr(), rtol=1e-5)
    assert getattr(step, "replays", 1)


def test_a_plateau_goes_with_a_warmup_and_is_saved(tmp_path):
    def run():
        optimizer = optim.SGD([weight := Tensor([1.0])], 1.0)
        warmup = schedules.LinearLR(optimizer, 0.5, total_iters=2)
        return weight, optimizer, [warmup, schedules.ReduceLROnPlateau(optimizer, patience=1)]

    first, second = run(), run()
    for metric in (1, 2):
        first[2][1].step(metric)
    with pytest.raises(ValueError, match="has a schedule"):
        nn.save_training(tmp_path / "run", *first[:2], first[2][:1])
    nn.save_training(tmp_path / "run", *first)
    nn.load_training(tmp_path / "run", *second)
    second[2][1].step(2)
    second[2][0].step()
    check(second[1].lr, [0.075], rtol=1e-6)
