"""The index simplifier: random expressions against Python's arithmetic, then each rule by name."""

import itertools
import json
import operator
import random

import pytest
from support import run_python

from weftgrad.errors import ShapeError
from weftgrad.ir.index import (
    INDEX_RULES,
    Axis,
    Bound,
    FloorDiv,
    Lane,
    Mod,
    Sum,
    Var,
    ceil_div,
    divide_exactly,
    evaluate,
    high,
    known_factor,
    low,
    maximum,
    minimum,
    stride_of,
)
from weftgrad.ir.kernel.parser import parse_size
from weftgrad.ir.rewrite import tracing_rules
from weftgrad.ir.tabulate import from_table, tabulated

NUMBERS = (1, 2, 2, 3, 4, 4, 6, 8, 12, -1, -2, -4)


def random_variables(rng):
    """Three that may be negative, and two sizes that are at least one."""
    starts = [rng.choice((0, 0, 0, 1, -3, -9)) for _ in "ijk"]
    counters = [Var(n, s, s + rng.randrange(1, 12)) for n, s in zip("ijk", starts, strict=True)]
    return [*counters, Var("n", 1, rng.randrange(2, 6)), Var("m", 2, 4)]


def random_formula(rng, depth):
    """A function of five numbers, which works on ints and on indices alike."""
    if depth == 0:
        number = rng.randrange(-20, 20)
        return operator.itemgetter(rng.randrange(5)) if rng.random() < 0.85 else lambda v: number
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    c, d = rng.choice(NUMBERS), rng.choice(NUMBERS)
    sizes = (lambda v: v[3], lambda v: v[3] * v[4], lambda v: 2 * v[4] + 1, lambda v: -v[3])
    size = rng.choice(sizes)
    return rng.choice(
        [
            lambda v: a(v) + b(v),
            lambda v: a(v) - b(v),
            lambda v: a(v) * c + b(v),
            lambda v: a(v) * size(v) + b(v),
            lambda v: a(v) // c,
            lambda v: a(v) % c,
            lambda v: (a(v) * c + b(v)) // (c * d),
            lambda v: (a(v) * c + b(v)) % (c * d),
            lambda v: a(v) // size(v),
            lambda v: a(v) % size(v),
            lambda v: a(v) // c % d * c + a(v) % c,
            lambda v: a(v) // size(v) * size(v) + a(v) % size(v),
            lambda v: minimum(a(v), b(v)),
            lambda v: maximum(a(v), b(v)),
        ]
    )


def cases(seed, count):
    """Variables, a simplified expression in them, and its true value at some points."""
    rng = random.Random(seed)
    for _ in range(count):
        variables, formula = random_variables(rng), random_formula(rng, rng.randrange(1, 4))
        picks = [[v.low, v.high, *range(v.low, v.high + 1)] for v in variables]
        points = [tuple(map(rng.choice, picks)) for _ in range(12)]
        yield variables, formula(variables), {point: formula(point) for point in points}


@pytest.mark.parametrize("seed", range(4))
def test_values_bounds_and_factors_match_brute_force(seed):
    for variables, x, truth in cases(seed, 200):
        factor = known_factor(x)
        for point, want in truth.items():
            assert evaluate(x, dict(zip(variables, point, strict=True))) == want, (x, point)
            assert low(x) <= want <= high(x), (x, point)
            assert want % factor == 0 if factor else want == 0, (x, point)


def test_random_expressions_reach_every_rule():
    with tracing_rules() as fired:
        list(cases(0, 200))
    assert set(fired) == {rule.name for rule in INDEX_RULES.rules}


def test_text_reads_back_with_the_same_value():
    for variables, x, truth in cases(10, 500):
        again = parse_size(str(x), variables)
        for point, want in list(truth.items())[:3]:
            assert evaluate(again, dict(zip(variables, point, strict=True))) == want, x


def test_exact_quotients_and_strides_hold_at_every_point():
    exact = strided = 0
    for variables, x, truth in cases(20, 200):
        first, n = variables[0], variables[3]
        stride = stride_of(x, first)
        quotients = [(by, divide_exactly(x * 2 * n, by)) for by in (2, 4, n, 2 * n, n + 1)]
        for point, want in list(truth.items())[:4]:
            values = dict(zip(variables, point, strict=True))
            for by, quotient in quotients:
                if quotient is not None:
                    exact += 1
                    assert evaluate(quotient * by, values) == want * 2 * values[n]
            if stride is not None and point[0] < first.high:
                strided += 1
                following = evaluate(x, values | {first: point[0] + 1})
                assert following - want == evaluate(stride, values)
    assert exact > 100 and strided > 100


def test_axes_with_symbolic_extents_match_brute_force():
    n, m = Var("n", 1, 4), Var("m", 1, 3)
    variables = [Axis("a", 3), Axis("b", n), Axis("c", m), n, m]
    formulas = [
        lambda a, b, c, n, m: (a * n + b) // n,
        lambda a, b, c, n, m: (a * n + b + 1) // n,
        lambda a, b, c, n, m: (a * n + b - 1) % n,
        lambda a, b, c, n, m: (a * n * m + b * m + c) % (n * m),
        lambda a, b, c, n, m: (a * n * m + b * m + c) // m % n,
        lambda a, b, c, n, m: (a * (n + 1) + b + 1) // (n + 1),
        lambda a, b, c, n, m: (b + c) // n,
        lambda a, b, c, n, m: (b * c) % (n * m),
    ]
    for formula, sizes in itertools.product(formulas, itertools.product(range(1, 5), range(1, 4))):
        x = formula(*variables)
        for place in itertools.product(range(3), *map(range, sizes)):
            values = dict(zip(variables, place + sizes, strict=True))
            assert evaluate(x, values) == formula(*place, *sizes)


i, j, x, s, n = Var("i", 0, 7), Var("j", 0, 3), Var("x", 0, 999), Var("s", -9, 9), Var("n", 1, 9)
row = Axis("row", n)
NAMES = [i, j, x, s, n, row]

REWRITES = [
    ("fold_known_quotient", "i % 8", "i"),
    ("fold_known_quotient", "(i + 16) // 8", "2"),
    ("fold_known_quotient", "(j - 4) % 4", "j"),
    ("fold_known_quotient", "row % n", "row"),
    ("take_out_multiples", "(3*x + i) // 3", "x + i//3"),
    ("take_out_multiples", "(3*x + s) % 3", "s%3"),
    ("take_out_multiples", "(n*i + row) // n", "i"),
    ("cancel_common_factor", "(4*x + j) // 8", "x//2"),
    ("cancel_common_factor", "(4*x + lane(4)) % 8", "4*(x%2) + lane(4)"),
    ("merge_divisions", "x // 3 // 5", "x//15"),
    ("merge_divisions", "(s // 2 + 1) // 3", "(s + 2)//6"),
    ("see_through_mod", "x % 12 // 4", "(x//4)%3"),
    ("see_through_mod", "x % 12 % 4", "x%4"),
    ("rejoin_digits", "x // 5 * 5 + x % 5", "x"),
    ("rejoin_digits", "x // n * n + x % n", "x"),
    ("rejoin_digits", "x // 5 % 3 * 5 + x % 5", "x%15"),
]
MUST_STAY = [
    ("fold_known_quotient", Mod, (i, 7)),
    ("fold_known_quotient", FloorDiv, (s, 10)),
    ("fold_known_quotient", Mod, (row + 1, n)),
    ("take_out_multiples", FloorDiv, (2 * x + i, 3)),
    ("take_out_multiples", FloorDiv, (n * i + j, n)),
    ("cancel_common_factor", FloorDiv, (4 * x + i, 8)),
    ("merge_divisions", FloorDiv, (2 * (x // 3), 5)),
    ("see_through_mod", Mod, (x % 12, 5)),
    ("see_through_mod", FloorDiv, (x % 12, 5)),
    ("rejoin_digits", Sum, (((x // 5, 4), (x % 5, 1)), 0)),
    ("rejoin_digits", Sum, (((x // 5, 5), (s % 5, 1)), 0)),
]


@pytest.mark.parametrize(("name", "before", "after"), REWRITES)
def test_rule_rewrites(name, before, after):
    with tracing_rules() as fired:
        assert str(parse_size(before, NAMES)) == after
    assert fired[name]


@pytest.mark.parametrize(("name", "kind", "fields"), MUST_STAY)
def test_rule_leaves_what_it_cannot_prove(name, kind, fields):
    assert kind.make(*fields) is kind(*fields)


def test_every_rule_has_both_kinds_of_case():
    names = {rule.name for rule in INDEX_RULES.rules}
    assert {case[0] for case in REWRITES} == names == {case[0] for case in MUST_STAY}


def test_equal_sums_are_one_object():
    assert (i + j) * 2 + x is x + j + 2 * i + j
    assert (i + 1) * (n + 2) is n * i + 2 * i + n + 2
    assert i + j - i is j
    assert i - i == 0


def test_terms_come_in_the_same_order_in_every_process():
    source = "from weftgrad.ir.index import Var; print(sum(Var(name, 0, 9) for name in 'abcdef'))"
    here = sum(Var(name, 0, 9) for name in "fedcba")
    assert run_python(source, PYTHONHASHSEED=5).strip() == str(here)


def test_minimum_is_decided_by_bounds_or_by_the_difference():
    assert minimum(j, 3) is j
    assert minimum(x, x + j) is x
    assert maximum(x, x + j) is x + j
    assert str(minimum(i, j)) == "min(i, j)"


def test_ceil_div_and_lanes():
    assert [evaluate(ceil_div(x, 4), {x: v}) for v in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert ((4 * x + Lane(4)).shape, (4 * x + Lane(4)) // 4) == ((4,), x)


def test_an_unknown_value_is_an_error():
    with pytest.raises(ShapeError, match="may or may not be zero"):
        bool(i)
    with pytest.raises(ShapeError, match="has no value"):
        evaluate(i + j, {i: 1})


def test_a_divisor_of_either_sign_must_not_be_bound_to_a_negative_value():
    assert evaluate(7 // Bound(s, 2), {Bound(s, 2): 2}) == 3
    for divide in (operator.floordiv, operator.mod):
        with pytest.raises(ShapeError, match="divide by -2"):
            divide(7, Bound(s, -2))


def test_a_table_reads_back_as_the_same_nodes():
    sizes = [7, *(x for _, x, _ in cases(3, 200))]
    assert from_table(json.loads(json.dumps(tabulated(sizes)))) == tuple(sizes)
